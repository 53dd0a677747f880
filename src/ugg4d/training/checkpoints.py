"""Distributed checkpoints in safetensors format, which load at any world size and contain no pickle."""

import json
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from ugg4d.runtime.errors import UserError
from ugg4d.training.distributed import ProcessGroup

FORMAT_VERSION = 1
MAX_CHECKPOINTS = 2

_MANIFEST = "checkpoint.json"


class Checkpoints:
    """Each checkpoint is written to a staging directory and then renamed, so a killed run leaves no partial one."""

    def __init__(self, directory: Path, ranks: ProcessGroup) -> None:
        self._directory, self._staging, self._ranks = directory, directory / "partial", ranks

    def list_steps(self) -> list[int]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self._directory.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        self._ranks.run_on_main(self._clear_staging)
        with _convert_checkpoint_errors(f"could not write a checkpoint in {self._directory}"):
            writer = dcp.HuggingFaceStorageWriter(str(self._staging), save_distributed=True)
            dcp.save(state, storage_writer=writer, no_dist=self._ranks.world_size == 1)
        self._ranks.run_on_main(lambda: self._commit(step))

    def load(self, step: int, state: dict[str, Tensor]) -> None:
        path = self._get_step_directory(step)
        corrupt_message = f"{path} is corrupt: delete it to resume from the previous checkpoint"
        if read_versioned_json(path / _MANIFEST).get("files") != _get_file_sizes(path):
            raise UserError(corrupt_message)
        with _convert_checkpoint_errors(corrupt_message):
            reader = dcp.HuggingFaceStorageReader(str(path))
            dcp.load(state, storage_reader=reader, no_dist=self._ranks.world_size == 1)

    def _commit(self, step: int) -> None:
        manifest = {"format_version": FORMAT_VERSION, "files": _get_file_sizes(self._staging)}
        (self._staging / _MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        self._staging.rename(self._get_step_directory(step))
        for old_step in self.list_steps()[:-MAX_CHECKPOINTS]:
            self._get_step_directory(old_step).rename(self._staging)
            self._clear_staging()

    def _clear_staging(self) -> None:
        if self._staging.exists():
            shutil.rmtree(self._staging)

    def _get_step_directory(self, step: int) -> Path:
        return self._directory / format_step_name(step)


def format_step_name(step: int) -> str:
    return f"step-{step:07d}"


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Read a run's JSON record, and reject a `format_version` above FORMAT_VERSION."""
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is missing or corrupt ({error!r})") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has training format {version}, but the maximum is {FORMAT_VERSION}: upgrade ugg4d")
    return record


def _get_file_sizes(directory: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in sorted(directory.glob("*.safetensors"))}


@contextmanager
def _convert_checkpoint_errors(message: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # warns that it assumes a single process
            yield
    except CheckpointException as error:
        cause, _ = next(iter(error.failures.values()))
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise UserError(f"{message} ({cause})") from error
