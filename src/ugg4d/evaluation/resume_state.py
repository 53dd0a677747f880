"""Per-clip results in the report directory, from which an interrupted evaluation resumes."""

import hashlib
import json
import shutil
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.data import Clip
from ugg4d.io.atomic import check_destination, replace_atomically, replace_files
from ugg4d.io.manifest import MANIFEST_NAME
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack

FORMAT_VERSION = 1

_REPORT_FILES = ("run.json", "report.json", "report.md", "report.html", "search.png")
_CLIP_FILE_PATTERNS = ("clips/[0-9]*.json", "clips/[0-9]*.jpg")


class ResumeState:
    def __init__(self, output: Path, run: dict[str, Any], overwrite: bool) -> None:
        """Require `output` to be empty or to contain this evaluation; with `overwrite`, any evaluation.

        `run` contains everything that the scores depend on, except the content of the clips.
        """
        self._output, self._run = output, json.loads(json.dumps({"format_version": FORMAT_VERSION} | run))
        stored = _read_record(output / "run.json")
        if stored is None or not {"format_version", "protocol"} <= stored.keys():
            if output.is_dir() and any(not entry.name.startswith(".") for entry in output.iterdir()):
                raise UserError(f"{output} contains files other than an evaluation: choose another directory")
            check_destination(output, overwrite=False)
        elif stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{output} has format version {stored['format_version']}, which needs a newer ugg4d")
        elif not overwrite and (difference := _find_difference(stored, self._run)):
            advice = "choose another directory, or replace it with --overwrite"
            raise UserError(f"{output} contains an evaluation that differs in {difference}: {advice}")
        self.replaces_report = overwrite and stored is not None
        # Stage a replacement in a subdirectory, so that the old report stays intact until the new one is complete.
        self.directory = output / f"{MANIFEST_NAME}.unfinished" if self.replaces_report else output

    def begin(self) -> None:
        if self.replaces_report and _read_record(self.directory / "run.json") != self._run:
            shutil.rmtree(self.directory, ignore_errors=True)
        write_json(self.directory / "run.json", self._run)

    def finish(self) -> None:
        if self.replaces_report:
            replace_files(self._output, self.directory, (*_REPORT_FILES, *_CLIP_FILE_PATTERNS))
            shutil.rmtree(self.directory, ignore_errors=True)

    def compute_fingerprint(self, clip: Clip) -> str:
        """Hash the ugg4d version, the run's settings and every field of `clip`."""
        digest = hashlib.sha256(json.dumps([version("ugg4d"), self._run]).encode())
        for value in (getattr(clip, field.name) for field in fields(clip)):
            for item in value if isinstance(value, Stack) else [value]:
                is_array = isinstance(item, np.ndarray)
                digest.update(repr(item.shape).encode() + item.tobytes() if is_array else ascii(item).encode())
        return digest.hexdigest()

    def get_figure_name(self, index: int) -> str:
        return f"clips/{index:05d}.jpg"

    def read_result(self, index: int, fingerprint: str) -> dict[str, Any] | None:
        """Return the stored result of clip `index` if its fingerprint equals `fingerprint`."""
        record = _read_record(self._get_result_path(index))
        return record if record and record.pop("fingerprint", None) == fingerprint else None

    def write_result(self, index: int, fingerprint: str | None, record: dict[str, Any]) -> None:
        write_json(self._get_result_path(index), record | {"fingerprint": fingerprint})

    def _get_result_path(self, index: int) -> Path:
        return (self.directory / self.get_figure_name(index)).with_suffix(".json")


def write_json(path: Path, record: dict[str, Any]) -> None:
    write_text(path, json.dumps(record, indent=1, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as staging:
        staging.write_text(text, "utf-8", errors="replace")


def _read_record(path: Path) -> dict[str, Any] | None:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return record if isinstance(record, dict) else None


def _find_difference(stored: dict[str, Any], current: dict[str, Any]) -> str | None:
    """Return the first key, at any depth, whose values differ. Keys missing from `stored` (new options) are ignored."""
    for key in (key for key in current if key in stored and stored[key] != current[key]):
        if not (isinstance(stored[key], dict) and isinstance(current[key], dict)):
            return key
        if nested_key := _find_difference(stored[key], current[key]):
            return nested_key
    return None
