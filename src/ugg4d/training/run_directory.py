"""A run's output directory: its config record, lock, checkpoints and latest model."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor

from ugg4d.model.config import ModelConfig
from ugg4d.model.model_directory import CONFIG_FILE, DETAIL_FILE, WEIGHTS_FILE
from ugg4d.model.motion import MOTION_FILE
from ugg4d.model.weights import save_model_directory
from ugg4d.runtime.errors import UserError
from ugg4d.training.checkpoints import FORMAT_VERSION, Checkpoints, format_step_name, read_versioned_json
from ugg4d.training.config import TrainConfig
from ugg4d.training.detail.config import DetailTrainConfig
from ugg4d.training.distributed import ProcessGroup
from ugg4d.training.motion.config import MotionTrainConfig

type RunConfig = TrainConfig | DetailTrainConfig | MotionTrainConfig

RECORD_FILE = "training.json"
LABELS_FILE = "labels.json"
LOCK_TIMEOUT_SECONDS = 10
"""The DataLoader workers of a killed run hold its lock until they detect the parent's exit."""

_MODEL_FILES = (CONFIG_FILE, WEIGHTS_FILE, DETAIL_FILE, MOTION_FILE)
_RUN_ENTRIES = (*_MODEL_FILES, LABELS_FILE, "checkpoints", "models", "samples", "tensorboard", "log.jsonl")
_MUTABLE_KEYS = ("steps", "start_share", "runtime")


class RunDirectory:
    def __init__(self, path: Path, config: RunConfig, ranks: ProcessGroup) -> None:
        self.path, self._config, self._ranks = path, config, ranks
        self.checkpoints = Checkpoints(path / "checkpoints", ranks)
        self.cache = Path(config.runtime.cache or path / "cache")
        self._staging = path / ".partial"

    def find_resume_step(self, fingerprint: str | None = None) -> int:
        """Return the latest checkpoint's step, or 0.

        Raise UserError if the directory contains another run, or if the initial weights' `fingerprint` has changed.
        """
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is not a directory")
        if not (self.path / RECORD_FILE).exists():
            if conflict := next((name for name in _RUN_ENTRIES if (self.path / name).exists()), None):
                raise UserError(f"training would overwrite {conflict} in {self.path}: choose another directory")
            return 0
        record, steps = read_versioned_json(self.path / RECORD_FILE), self.checkpoints.list_steps()
        if not steps:
            if (self.path / WEIGHTS_FILE).exists():
                advice = "pass it as --model, and train into another directory"
                raise UserError(f"{self.path} contains a model but no checkpoint to resume: {advice}")
            return 0
        self._check_config_unchanged(record, fingerprint)
        if steps[-1] > self._config.steps:
            raise UserError(f"{self.path} is already at step {steps[-1]}, beyond steps = {self._config.steps}")
        return steps[-1]

    @contextmanager
    def acquire_lock(self, fingerprint: str) -> Iterator[int]:
        """Lock the directory against other runs, write RECORD_FILE, and yield the step to resume from."""
        with ExitStack() as exit_stack:
            yield self._ranks.run_on_main(lambda: self._open_run(exit_stack, fingerprint))

    def write_model(
        self, step: int, model: ModelConfig, weights: dict[str, Tensor], detail: dict[str, np.ndarray]
    ) -> None:
        save_model_directory(self._staging, model, weights, detail)
        shutil.copymode(self._staging / CONFIG_FILE, self._staging / WEIGHTS_FILE)  # safetensors uses mode 0600
        if self._config.runtime.snapshots:
            shutil.copytree(self._staging, self.path / "models" / format_step_name(step), dirs_exist_ok=True)
        for name in (WEIGHTS_FILE, DETAIL_FILE, CONFIG_FILE) if detail else (WEIGHTS_FILE, CONFIG_FILE):
            (self._staging / name).replace(self.path / name)
        self._staging.rmdir()

    def _open_run(self, exit_stack: ExitStack, fingerprint: str) -> int:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            exit_stack.enter_context(FileLock(self.path / ".lock", timeout=LOCK_TIMEOUT_SECONDS))
        except Timeout:
            raise UserError(f"another run is training in {self.path}") from None
        start_step = self.find_resume_step(fingerprint)
        record = {"format_version": FORMAT_VERSION, "start": fingerprint, "config": asdict(self._config)}
        shutil.rmtree(self._staging, ignore_errors=True)
        self._staging.mkdir()
        (self._staging / RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
        (self._staging / RECORD_FILE).replace(self.path / RECORD_FILE)
        return start_step

    def _check_config_unchanged(self, record: dict[str, Any], fingerprint: str | None) -> None:
        hint = "restore the original value, or train into another directory"
        # A setting that is newer than the record had its default value.
        stored = _flatten_config(type(self._config)()) | dict(_flatten_table(record.get("config", {})))
        for name, value in _flatten_config(self._config).items():
            if not name.startswith(_MUTABLE_KEYS) and stored.get(name) != value:
                old_value, new_value = json.dumps(stored.get(name)), json.dumps(value)
                raise UserError(f"the run in {self.path} has {name} = {old_value}, not {new_value}: {hint}")
        config = self._config
        # An upgrade can replace nano, whose weights are not needed if the checkpoint has all of them.
        if isinstance(config, TrainConfig) and config.model == "nano" and not (config.lora or config.freeze):
            return
        if fingerprint is not None and fingerprint != record.get("start"):
            advice = f"restore it, or pass --model {self.path} and train into another directory"
            raise UserError(f"{config.model} has changed since the run in {self.path} began: {advice}")


def _flatten_config(config: RunConfig) -> dict[str, Any]:
    return dict(_flatten_table(json.loads(json.dumps(asdict(config)))))


def _flatten_table(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and key != "patterns":
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
