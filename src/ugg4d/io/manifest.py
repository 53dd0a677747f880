"""A hidden manifest of written files, which lets --overwrite distinguish ugg4d's output from user data."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from ugg4d.runtime.errors import UserError

MANIFEST_NAME = ".ugg4d"
"""Lists the SHA-256 of each file in an output directory. A single output file has a sibling `.ugg4d.NAME`."""

_IGNORED_PREFIXES = (MANIFEST_NAME, ".DS_Store", "._", "Thumbs.db")
"""Name prefixes of files without user data: manifests and file browser metadata."""
_CTIME_TOLERANCE_SECONDS = 2
_ADVICE = "choose another name, or move it away"


def write_manifest(output: Path) -> None:
    """Record the current hashes of `output`, a directory or a file."""
    digests = {name: hash_file(path) for name, path in _list_contents(output)}
    _get_manifest_path(output).write_text(json.dumps(digests, indent=0), "utf-8")


def check_unchanged(output: Path) -> None:
    """Raise UserError if `output` contains a file that is not in its manifest, or was modified."""
    manifest = _get_manifest_path(output)
    try:
        listed = json.loads(manifest.read_bytes())
        digests = listed if isinstance(listed, dict) else dict.fromkeys(listed)
    except (OSError, ValueError, TypeError):
        digests = {}
    for name, path in _list_contents(output):
        subject = f"{output} is a file that" if path == output else f"{output} holds {name}, which"
        if name not in digests:
            raise UserError(f"{subject} ugg4d did not put there: {_ADVICE}")
        if path.is_symlink() or not path.is_file() or digests[name] not in (None, hash_file(path)):
            raise UserError(f"{subject} was changed after ugg4d wrote it: {_ADVICE}")
        if digests[name] is None and not _is_older_than_manifest(path, manifest):
            raise UserError(f"{subject} was changed or copied after ugg4d wrote it: {_ADVICE}")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def walk_files(directory: Path) -> Iterator[str]:
    """Yield the relative paths of the files and symlinks under `directory`."""
    for entry in sorted(directory.iterdir()):
        if entry.name.startswith(_IGNORED_PREFIXES):
            continue
        if entry.is_dir() and not entry.is_symlink():
            yield from (f"{entry.name}/{name}" for name in walk_files(entry))
        else:
            yield entry.name


def _list_contents(output: Path) -> list[tuple[str, Path]]:
    return [(name, output / name) for name in walk_files(output)] if output.is_dir() else [(output.name, output)]


def _get_manifest_path(output: Path) -> Path:
    # The name is truncated so that the manifest of a maximum-length file name is valid too.
    return output / MANIFEST_NAME if output.is_dir() else output.with_name(f"{MANIFEST_NAME}.{output.name[-60:]}")


def _is_older_than_manifest(path: Path, manifest: Path) -> bool:
    """Fall back on file times for version 0.1.0, whose manifest has no hashes and was written last."""
    file_stat, manifest_stat = path.stat(), manifest.stat()
    # An old file that is moved in keeps its mtime, but not its ctime.
    is_moved_in = file_stat.st_ctime >= manifest_stat.st_ctime + _CTIME_TOLERANCE_SECONDS
    return file_stat.st_mtime_ns <= manifest_stat.st_mtime_ns and not is_moved_in
