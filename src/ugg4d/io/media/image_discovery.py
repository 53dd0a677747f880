"""Recursive search of a directory for input images."""

import os
import re
from pathlib import Path

from ugg4d.io.files import (
    IMAGE_SUFFIXES,
    RAW_SUFFIXES,
    create_raw_error,
    list_files,
    make_natural_sort_key,
    sort_by_timestamp,
    wrap_read_errors,
)
from ugg4d.io.manifest import MANIFEST_NAME
from ugg4d.runtime.errors import UserError

MASK_NAME_PATTERN = re.compile(r"(^mask[._-].*|[._-]mask|\.jpe?g)\.png$", re.IGNORECASE)
"""Distinguishes masks from photos in the same directory."""

_FRAME_DIRECTORIES = ("rgb", "images", "frames")
_DEPTH_NAME_PATTERN = re.compile(r"depth.*\.(png|pgm|tiff?)$", re.IGNORECASE)
_DERIVED_DIRECTORY = re.compile(
    r"(?<![a-z])(mask|depth|disparity|normal|confidence|segmentation|thumb|thumbnail|preview)(map)?s?(?![a-z])",
    re.IGNORECASE,
)
_DOWNSAMPLED_DIRECTORY = re.compile(r"(rgb|images|frames)_(2|4|8|16)")
_SYSTEM_PREFIXES = (".", "@eaDir", "__MACOSX")


def find_images(directory: Path, skipped_directories: list[Path] | None = None) -> list[Path]:
    """Find the images under rgb/, images/ or frames/ in `directory`, or else under `directory` itself.

    Subdirectories named like masks, depth or downsampled copies are appended to `skipped_directories`.
    """
    skipped = [] if skipped_directories is None else skipped_directories
    paths = _search_directory(directory, IMAGE_SUFFIXES, skipped, set())
    if not paths:
        if raw_paths := _search_directory(directory, RAW_SUFFIXES, [], set()):
            raise create_raw_error(raw_paths[0])
        hint = f", except in {skipped[0]}: give that directory if they are the photos" if skipped else ""
        raise UserError(f"{directory} contains no images{hint}")
    # RGB-D recorders and masking tools write their maps next to the photos.
    photos = [p for p in paths if not (_DEPTH_NAME_PATTERN.search(p.name) or MASK_NAME_PATTERN.search(p.name))]
    return sort_by_timestamp(photos or paths)


def _search_directory(
    directory: Path, suffixes: frozenset[str], skipped_directories: list[Path], visited: set[Path]
) -> list[Path]:
    if directory.resolve() in visited:
        return []
    visited.add(directory.resolve())
    for child in (directory / name for name in _FRAME_DIRECTORIES):
        if _is_user_directory(child) and (paths := _search_directory(child, suffixes, skipped_directories, visited)):
            return paths
    paths = list_files(directory, suffixes)
    with wrap_read_errors(directory, "a directory"):
        names = [entry.name for entry in os.scandir(directory) if entry.is_dir()]
    for child in filter(_is_user_directory, (directory / name for name in sorted(names, key=make_natural_sort_key))):
        if not _is_derived(child):
            paths += _search_directory(child, suffixes, skipped_directories, visited)
        elif _search_directory(child, suffixes, [], set(visited)):
            skipped_directories.append(child)
    return paths


def _is_user_directory(directory: Path) -> bool:
    """Return whether `directory` is readable and was written by neither the operating system nor ugg4d."""
    is_readable = directory.is_dir() and os.access(directory, os.R_OK | os.X_OK)
    if directory.name.startswith(_SYSTEM_PREFIXES) or not is_readable:
        return False
    return not any((directory / name).exists() for name in (MANIFEST_NAME, "scene.json"))


def _is_derived(directory: Path) -> bool:
    if downsampled := _DOWNSAMPLED_DIRECTORY.fullmatch(directory.name):
        # If images_1 exists, images_2 is a second batch of photos, not a half-size copy.
        return not directory.with_name(f"{downsampled[1]}_1").is_dir()
    return bool(_DERIVED_DIRECTORY.search(directory.name))
