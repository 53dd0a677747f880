"""User masks from files, directories and arrays. Black pixels are excluded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from ugg4d.imaging.masks import as_mask
from ugg4d.io.association import FrameRecords, match_frames, parse_name_labels
from ugg4d.io.files import IMAGE_SUFFIXES, list_files, make_natural_sort_key, require_existing_path
from ugg4d.io.media.frame_source import FrameSource, is_path
from ugg4d.io.media.image_discovery import MASK_NAME_PATTERN
from ugg4d.io.media.images import apply_exif_orientation, open_image
from ugg4d.observation import to_numpy
from ugg4d.runtime.array_types import Mask
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import SparseStack, Stack

_MASK_AFFIX = re.compile(r"^mask[._-]|[._-]mask$", re.IGNORECASE)
_JPEG_NOISE = 32  # grey levels


@dataclass(frozen=True, kw_only=True)
class MaskRecords(FrameRecords):
    entries: Sequence[Any] | Stack
    """Paths, images or arrays, with None for a frame that has no mask."""
    is_shared: bool = False

    def __len__(self) -> int:
        return len(self.entries)

    def match_masks(self, frame_source: FrameSource) -> SparseStack:
        rows = np.zeros(len(frame_source), int) if self.is_shared else match_frames(self, frame_source, "masks")
        frames = [frame for frame, row in enumerate(rows) if row >= 0 and self.entries[row] is not None]
        decode = lru_cache(maxsize=1)(lambda row: _read_mask(self.entries[row]))

        def read(index: int) -> Mask:
            mask = decode(rows[frames[index]])
            frame_source.check_map_orientation(frames[index], mask.shape[::-1], f"masks in {self.source}")
            return mask

        return frame_source.build_map_stack(frames, read)


def read_masks(source: Any) -> MaskRecords:
    """Read one mask for all frames, or a directory, a list, a [T,H,W] array or a dict keyed by frame index."""
    if is_path(source):
        path = require_existing_path(source)
        records = _from_files(_find_files(path), str(path)) if path.is_dir() else _from_shared_mask(path, str(path))
    elif isinstance(source, Mapping):
        if not source or not all(isinstance(frame, int | np.integer) and frame >= 0 for frame in source):
            raise UserError("a dict of masks must map frame indices to masks")
        records = MaskRecords(entries=list(source.values()), input_indices=np.array(list(source)))
    elif isinstance(source, list | tuple) and source and all(map(is_path, source)):
        records = _from_files([require_existing_path(name) for name in source], "the list of masks")
    elif isinstance(source, list | tuple | Stack):
        records = MaskRecords(entries=source)
    else:
        shape = np.shape(source)
        is_single = len(shape) < 3 or (len(shape) == 3 and shape[2] <= 4)
        records = _from_shared_mask(source, "the input") if is_single else MaskRecords(entries=source)
    return records


def _from_shared_mask(entry: Any, source: str) -> MaskRecords:
    if not _read_mask(entry).any():
        raise UserError(f"the mask in {source} is all black, which excludes every pixel: white pixels are kept")
    return MaskRecords(entries=[entry], is_shared=True, source=source)


def _read_mask(entry: Any) -> Mask:
    if is_path(entry):
        with open_image(require_existing_path(entry)) as image:
            return _read_mask(image)
    if not isinstance(entry, PIL.Image.Image):
        return as_mask(to_numpy(entry))
    is_greyscale = entry.mode in ("L", "F") or entry.mode.startswith("I")
    values = np.asarray(entry if is_greyscale else entry.convert("RGBA"))
    if entry.format == "JPEG":
        values = values * (values > _JPEG_NOISE)
        values = values[..., :3].max(-1) if values.ndim == 3 else values
        values = values > values.max() / 2
    return apply_exif_orientation(entry, as_mask(values).view(np.uint8)).view(bool)


def _find_files(directory: Path) -> list[Path]:
    """List mask files recursively, because COLMAP's masks mirror the directory tree of its images."""
    root = next((directory / name for name in ("masks", "mask") if (directory / name).is_dir()), directory)
    subdirectories = [path for path in root.rglob("*") if path.is_dir() and "/." not in f"/{path.relative_to(root)}"]
    directories = sorted([root, *subdirectories], key=lambda path: make_natural_sort_key(path.as_posix()))
    paths = [path for child in directories for path in list_files(child, IMAGE_SUFFIXES)]
    if not paths:
        raise UserError(f"{root} contains no masks: they must be images, such as PNG")
    return [path for path in paths if MASK_NAME_PATTERN.search(path.name)] or paths


def _from_files(paths: Sequence[Path], source: str) -> MaskRecords:
    absolute = [path.absolute() for path in paths]
    # a.png, a_mask.png and COLMAP's a.jpg.png all reduce to the frame's name.
    stems = [_MASK_AFFIX.sub("", path.stem) for path in paths]
    frame_names = [Path(stem if Path(stem).suffix.lower() in IMAGE_SUFFIXES else f"{stem}.png") for stem in stems]
    names = tuple((path.parent / name).as_posix() for path, name in zip(absolute, frame_names, strict=True))
    return MaskRecords(entries=absolute, names=names, source=source, **parse_name_labels(frame_names))
