"""Fingerprints that let a repeated batch skip the scenes that it has completed."""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ugg4d.io.files import get_relative_names, require_existing_path
from ugg4d.io.manifest import MANIFEST_NAME, hash_file
from ugg4d.io.media.image_discovery import find_images
from ugg4d.runtime.errors import UserError
from ugg4d.scene import Scene

_FINGERPRINT_FILE = f"{MANIFEST_NAME}.job"


def compute_job_fingerprint(source: Path | list[Path], settings: dict[str, Any], mask: Path | None = None) -> str:
    """Hash the contents of `source` and `mask`, the `settings` and the ugg4d version."""
    paths = [require_existing_path(path) for path in (source if isinstance(source, list) else [source])]
    files = find_images(paths[0]) if paths[0].is_dir() else paths
    job = [version("ugg4d"), settings, get_relative_names(files), [*map(hash_file, files)]]
    job += [hash_file(require_existing_path(mask))] if mask else []
    return hashlib.sha256(json.dumps(job, sort_keys=True).encode()).hexdigest()


def mark_done(directory: Path, fingerprint: str) -> None:
    (directory / _FINGERPRINT_FILE).write_text(fingerprint)


def load_completed_result(directory: Path, fingerprint: str) -> Scene | None:
    """Load the result in `directory`. Return None if it is unreadable or has another fingerprint."""
    with suppress(OSError, UserError):
        if (directory / _FINGERPRINT_FILE).read_bytes() == fingerprint.encode():
            return Scene.load(directory)
    return None
