"""A directory of clips in any supported layout."""

import os
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout
from ugg4d.data.readers import LAYOUTS, NATIVE_LAYOUTS
from ugg4d.data.readers.generic import CLIPS, VIDEOS, is_clip_directory
from ugg4d.observation import Observation
from ugg4d.runtime.array_types import Image, Map
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack

MAX_DETECTION_DIRECTORIES = 2000


@dataclass(frozen=True)
class Dataset:
    """A sequence of clips, opened on access by index or by name.

    A corrupt clip raises UserError on access, or when one of its frames is read.
    """

    root: Path
    layout: str
    names: tuple[str, ...]
    """Paths relative to the root, sorted."""
    patterns: tuple[str, ...]
    fps: float | None
    reversible: bool
    """`patterns`, `fps` and `reversible` are as in `Layout`."""
    openers: Sequence[Callable[[], Clip]]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Clip]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: int | str) -> Clip:
        if isinstance(key, str) and key not in self.names:
            raise UserError(f"{self.root} has no clip named {key}")
        index = self.names.index(key) if isinstance(key, str) else key
        name = self.names[index]
        with _wrap_read_errors(name):
            return _validate_clip(replace(self.openers[index](), name=name))


def open_dataset(root: str | Path, layout: str | None = None) -> Dataset:
    """Find the clips at any depth below `root`. If `layout` is None, it is detected from the files."""
    root = Path(os.path.abspath(Path(root).expanduser()))  # noqa: PTH100 (symlinks keep their names)
    if not root.is_dir():
        raise UserError(f"dataset path {root} is not a directory")
    if layout is not None and layout not in LAYOUTS:
        raise UserError(f"unknown layout {layout}; choose from {', '.join(LAYOUTS)}")
    reader = _detect_layout(root) if layout is None else LAYOUTS[layout]
    openers = {}
    for directory, entries, subdirectories in _walk_directories(root):
        with _wrap_read_errors(str(directory)):
            clip_openers = reader.find_clips(directory, entries)
        for clip_name, opener in clip_openers.items():
            path = (directory / clip_name).relative_to(root)
            openers[path.as_posix() if path.parts else root.name] = opener
        if "" in clip_openers or (clip_openers and not reader.nested):
            subdirectories.clear()
    if not openers:
        raise UserError(f"{root} contains no clips in {f'the {layout}' if layout else 'any known'} layout")
    names = tuple(sorted(openers))
    ordered = [openers[name] for name in names]
    return Dataset(root, reader.name, names, reader.patterns, reader.fps, reader.reversible, ordered)


def _walk_directories(root: Path) -> Iterator[tuple[Path, Set[str], list[str]]]:
    """Yield each directory once, with its non-hidden entries and the mutable list of subdirectories to visit."""
    visited = set()
    for directory, subdirectories, files in os.walk(root, followlinks=True):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        if (real_path := os.path.realpath(directory)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        yield Path(directory), {*subdirectories, *(name for name in files if not name.startswith("."))}, subdirectories


def _detect_layout(root: Path) -> Layout:
    """Prefer a native layout, because its subdirectories often match the generic layouts too."""
    fallback = VIDEOS
    for directory, entries, subdirectories in islice(_walk_directories(root), MAX_DETECTION_DIRECTORIES):
        with _wrap_read_errors(str(directory)):
            if layout := next((layout for layout in NATIVE_LAYOUTS if layout.find_clips(directory, entries)), None):
                return layout
            if is_clip_directory(directory, entries):
                fallback = CLIPS
                subdirectories.clear()
    return fallback


@contextmanager
def _wrap_read_errors(name: str) -> Iterator[None]:
    # A corrupt file can make a decoder raise any exception type.
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UserError(f"cannot read {name}: {cause or type(error).__name__}") from error


def _validate_clip(clip: Clip) -> Clip:
    """Return `clip` with the invariants of `Clip` enforced, for any reader."""
    if not len(clip):
        raise UserError("the clip has no frames")
    size, frames, depth = clip.image_size, clip.frames, clip.depth
    # Observation validates the camera matrices.
    cameras = Observation(c2w=clip.c2w, intrinsics=clip.intrinsics, length=len(clip))

    def read_frame(index: int) -> Image:
        with _wrap_read_errors(clip.name):
            frame = frames[index]
            if frame.shape[1::-1] != size:
                raise UserError(f"frame {index} is not {size[0]}x{size[1]}, the size of frame 0")
        return frame

    def read_depth(index: int) -> Map:
        assert depth is not None
        with _wrap_read_errors(clip.name):
            cleaned = np.nan_to_num(depth[index].astype(np.float32), nan=0, posinf=0).clip(min=0)
            if cleaned.ndim != 2:
                raise UserError(f"the depth of frame {index} has several channels")
            return cv2.resize(cleaned, size, interpolation=cv2.INTER_NEAREST_EXACT)

    c2w = None if clip.c2w is None else cameras.c2w
    lazy_depth = None if depth is None else Stack(len(clip), read_depth)
    return replace(clip, frames=Stack(len(clip), read_frame), depth=lazy_depth, c2w=c2w)
