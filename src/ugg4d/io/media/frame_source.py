"""Frames and their metadata, from a video, a directory, image files or arrays."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from ugg4d.findings import Finding
from ugg4d.io.files import IMAGE_SUFFIXES, RAW_SUFFIXES, parse_timestamps, require_existing_path
from ugg4d.io.limits import check_length, check_size
from ugg4d.io.media.gps import compute_enu_offsets
from ugg4d.io.media.image_discovery import find_images
from ugg4d.io.media.images import (
    extract_alpha,
    extract_levels,
    from_pillow,
    open_image,
    open_image_stack,
    read_alpha,
    read_header,
    read_levels,
)
from ugg4d.io.media.levels import RangeGetter, convert_to_8_bits, create_range_getter
from ugg4d.io.media.timeline import select_frames
from ugg4d.observation import Observation
from ugg4d.options import InputOptions
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Indices, Points, Series, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import SparseStack, Stack


@dataclass(frozen=True, kw_only=True)
class FrameSource:
    frames: Stack
    input_indices: Indices
    """Each frame's index in the full input, before selection by time range or rate."""
    input_count: int
    masks: SparseStack = field(default_factory=SparseStack.create_empty)
    """From alpha channels."""
    timestamps: Series | None = None
    paths: Sequence[Path] | None = None
    focal_hints: Series | None = None
    lens_names: Sequence[str | None] | None = None
    gps_offsets: Points | None = None
    is_video: bool = False
    flipped: bool = False
    """Whether an orientation tag flips any image without transposing it."""
    source: str | None = None
    findings: tuple[Finding, ...] = ()

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def size(self) -> Size:
        """The size of the first frame."""
        return self.frames.image_size

    def check_map_orientation(self, frame_index: int, size: Size, description: str) -> None:
        """Reject a portrait map for a landscape frame, and the reverse. Other sizes are stretched to fit."""
        (width, height), (frame_width, frame_height) = size, self.frames.get_size(frame_index)
        if (width - height) * (frame_width - frame_height) < 0:
            sizes = f"{width}x{height}, but the upright frames are {frame_width}x{frame_height}"
            raise UserError(f"the {description} are {sizes}: rotate the maps to match the frames")

    def build_map_stack(self, frame_indices: Any, read: Callable[[int], np.ndarray]) -> SparseStack:
        """Return lazily read maps for `frame_indices`. One map per frame size is read now, to fail early."""
        for index in np.unique(self.frames.image_sizes[frame_indices], axis=0, return_index=True)[1]:
            read(index)
        return SparseStack(frame_indices, Stack(len(frame_indices), read))


def read_frame_source(
    source: Any, options: InputOptions = InputOptions(), progress: Progress | None = None
) -> FrameSource:
    """Read frames from a path, a list of image paths, or images in memory."""
    if isinstance(source, FrameSource):
        return source
    if isinstance(source, Iterable) and not hasattr(source, "__len__"):
        source = list(source)
    if isinstance(source, list | tuple) and source and all(map(is_path, source)):
        if len(source) > 1:
            paths = [_require_image_path(item) for item in source]
            return _read_images(paths, options, os.path.commonpath([p.absolute().parent for p in paths]))
        source = source[0]
    if not is_path(source):
        return _from_memory(source, options)
    path = require_existing_path(source)
    if path.is_dir():
        return _read_directory(path, options)
    if is_image(path):
        return _read_images([path], options, str(path))
    from ugg4d.io.media.video import read_video

    video = read_video(path, options, progress or Progress())
    return FrameSource(**vars(video), is_video=True, source=str(path))


def open_video(path: Path) -> tuple[Stack, Series]:
    """Call `video.open_video`, for modules that must be importable without loading PyAV."""
    from ugg4d.io.media import video

    return video.open_video(path)


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES | RAW_SUFFIXES and not path.is_dir()


def _require_image_path(name: str | Path) -> Path:
    path = require_existing_path(name)
    if not is_image(path):
        raise UserError(f"{path} is not an image: each video or directory is a separate scene")
    return path


def _read_directory(directory: Path, options: InputOptions) -> FrameSource:
    skipped: list[Path] = []
    frame_source = _read_images(find_images(directory, skipped), options, str(directory))
    listed = ", ".join(f"{path.relative_to(directory).as_posix()}/" for path in skipped)
    message = f"the images in {listed} were not read, as such directories contain masks, depth or thumbnails"
    finding = Finding("folders-skipped", f"{message}: to read one, give it as the input")
    return replace(frame_source, findings=(finding,)) if skipped else frame_source


def _read_images(paths: list[Path], options: InputOptions, source: str) -> FrameSource:
    times = parse_timestamps(paths)
    input_indices = _select_input_indices(len(paths), times, options, source)
    selected = [paths[input_index] for input_index in input_indices]
    headers = [read_header(path) for path in selected]
    flipped = any((o.flip_x or o.flip_y) and not o.transpose for o in (header.orientation for header in headers))
    with_alpha = {frame: selected[frame].absolute() for frame, header in enumerate(headers) if header.has_alpha}
    alpha_paths = list(with_alpha.values())
    return FrameSource(
        frames=open_image_stack(selected, [header.size for header in headers], stretch=True),
        masks=SparseStack(with_alpha, Stack(len(alpha_paths), lambda index: read_alpha(alpha_paths[index]))),
        input_indices=input_indices,
        input_count=len(paths),
        timestamps=None if times is None else times[input_indices],
        paths=selected,
        focal_hints=np.array([header.focal or np.nan for header in headers]),
        lens_names=[header.lens_name for header in headers],
        gps_offsets=compute_enu_offsets([header.gps_fix for header in headers]),
        flipped=flipped,
        source=source,
    )


def _select_input_indices(count: int, times: Series | None, options: InputOptions, name: str) -> Indices:
    if times is None and options.selects_frames:
        raise UserError(f"--start, --end and --fps need timestamps, but {name} has none")
    input_indices = np.arange(count) if times is None else select_frames(times, options, name)
    check_length(len(input_indices), name)
    return input_indices


def _from_memory(source: Any, options: InputOptions) -> FrameSource:
    if isinstance(source, Stack):
        frames, masks = source, SparseStack.create_empty()
    else:
        observation = Observation(_as_list(source))
        frames, masks = observation.frames.stack, observation.masks
    for size in np.unique(frames.image_sizes, axis=0).tolist():
        check_size(size, "a frame")
    input_indices = _select_input_indices(len(frames), None, options, "an array")
    return FrameSource(frames=frames, masks=masks, input_indices=input_indices, input_count=len(frames))


def _as_list(source: Any) -> list[Any]:
    shape: Sequence[int] = getattr(source, "shape", ())
    one_colour_image = len(shape) == 3 and (shape[0] == 3 or shape[2] in (3, 4))
    if isinstance(source, PIL.Image.Image) or len(shape) == 2 or one_colour_image:
        source = [source]
    if not isinstance(source, Iterable) or isinstance(source, bytes | Mapping):
        raise UserError(f"the input must be a path, a list of paths or images, not {type(source).__name__}")
    items = list(source)
    get_range = create_range_getter(items, _extract_item_levels)
    return [_as_array(item, get_range) for item in items]


def _extract_item_levels(item: Any) -> np.ndarray | None:
    """Return the values of an image with more than 8 bits. Float arrays are excluded: they must be from 0 to 1."""
    if is_path(item):
        return read_levels(require_existing_path(item))
    if isinstance(item, PIL.Image.Image):
        return extract_levels(item)
    if not isinstance(item, np.ndarray) or item.dtype != np.uint16 or item.ndim not in (2, 3):
        return None
    return item if item.ndim == 2 or 3 in item.shape[::2] else None


def _as_array(item: Any, get_range: RangeGetter) -> Any:
    if item is None:
        raise UserError("a frame is None: to omit frames, build an Observation")
    if is_path(item):
        with open_image(require_existing_path(item)) as image:
            return _as_array(image, get_range)
    if isinstance(item, PIL.Image.Image):
        rgb = from_pillow(item, get_range)
        return np.dstack([rgb, extract_alpha(item)]) if item.has_transparency_data else rgb
    return item if (levels := _extract_item_levels(item)) is None else convert_to_8_bits(levels, get_range())
