"""Listing and ordering of input files, and one-line errors for unreadable ones."""

import os
import re
import struct
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile

import numpy as np

from ugg4d.runtime.array_types import Series
from ugg4d.runtime.errors import UserError, is_full_disk

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm"}
    | {".heic", ".heif", ".avif"}
)
RAW_SUFFIXES = frozenset(
    {".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf", ".rw2", ".rwl"}
    | {".pef", ".srw", ".x3f", ".3fr", ".fff", ".iiq", ".gpr", ".braw", ".r3d", ".crm"}
)
VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".ts"})

# What Pillow, NumPy, zipfile, json and OpenEXR raise on damaged files.
_CORRUPT_FILE_ERRORS = (
    *(OSError, EOFError, ValueError, TypeError, OverflowError, RuntimeError, SyntaxError),
    *(struct.error, zlib.error, BadZipFile, TokenError),
)
_SECONDS = re.compile(r"[0-9]{1,12}\.[0-9]{3,}")
_NANOSECONDS = re.compile(r"[0-9]{19}")


def expand_home(name: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on a name like "~draft.mp4")


def is_result(source: object) -> bool:
    """Return whether `source` is the path of a result directory."""
    return isinstance(source, str | os.PathLike) and (expand_home(Path(source)) / "scene.json").is_file()


def require_existing_path(name: str | os.PathLike[str]) -> Path:
    path = expand_home(name)
    if not os.fspath(name) or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on long names)
        raise UserError(f"{os.fspath(name) or 'an empty path'} does not exist")
    if not (path.is_file() or path.is_dir()):
        raise UserError(f"{path} is not a file or a directory")
    if path.is_file() and not path.stat().st_size:
        raise UserError(f"{path} is empty")
    return path


def create_raw_error(path: Path) -> UserError:
    advice = "convert it to JPEG, TIFF or an ordinary video first, for example with darktable or the camera's software"
    return UserError(f"{path} is a camera RAW file ({path.suffix[1:].upper()}), which is not supported: {advice}")


@contextmanager
def wrap_read_errors(path: object, file_type: str) -> Iterator[None]:
    """Convert a library's read error into a UserError that names `path`."""
    try:
        yield
    except UserError:
        raise
    except _CORRUPT_FILE_ERRORS as error:
        if is_full_disk(error):
            raise
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
        raise UserError(f"{path} cannot be read as {file_type}: {cause}") from error


def make_natural_sort_key(name: str) -> tuple[list[str | tuple[int, str]], str]:
    """Return a case-insensitive key that sorts frame2 before frame10."""
    parts = re.split(r"0*([0-9]+)", name.casefold())
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)], name


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """List the non-hidden files in `directory` that have one of `suffixes`, in frame order."""
    with wrap_read_errors(directory, "a directory"):
        visible = [entry.name for entry in os.scandir(directory) if entry.name[0] != "." and not entry.is_dir()]
    paths = [directory / name for name in sorted(visible, key=make_natural_sort_key)]
    return sort_by_timestamp([path for path in paths if path.suffix.lower() in suffixes])


def get_relative_names(paths: Sequence[Path]) -> list[str]:
    """Return each path relative to the common parent directory of `paths`."""
    path_parts = [Path(os.path.abspath(path)).parts for path in paths]  # noqa: PTH100 (links keep their names)
    levels = zip(*(parts[:-1] for parts in path_parts), strict=False)
    common_depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(parts[common_depth:]) for parts in path_parts]


def sort_by_timestamp(paths: list[Path]) -> list[Path]:
    times = parse_timestamps(paths)
    return paths if times is None else [paths[index] for index in np.argsort(times)]


def parse_timestamps(paths: Sequence[Path]) -> Series | None:
    """Return seconds if every file stem is a unique timestamp, as in TUM RGB-D and ROS recordings."""
    stems = [path.stem for path in paths]
    for pattern, unit in ((_SECONDS, 1), (_NANOSECONDS, 1e-9)):
        if all(pattern.fullmatch(stem) for stem in stems) and len(set(stems)) == len(stems):
            return np.array(stems, float) * unit
    return None
