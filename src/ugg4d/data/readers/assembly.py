"""Shared steps of the readers: list files, and combine frames, cameras and depth into a clip."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ugg4d.data.clip import Clip
from ugg4d.geometry.distortion import Distortion
from ugg4d.io.association import parse_frame_number
from ugg4d.io.cameras import CameraRecords, scale_intrinsics_to_frames
from ugg4d.io.cameras.records import build_intrinsics
from ugg4d.io.depth.formats import read_single_map
from ugg4d.io.files import IMAGE_SUFFIXES, list_files
from ugg4d.io.media.frame_source import FrameSource
from ugg4d.io.undistort import undistort_observation
from ugg4d.observation import Observation
from ugg4d.options import GeometryOptions
from ugg4d.runtime.array_types import Indices, Map, Poses, Series, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack

OPENCV_CENTRE_OFFSET = np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
"""Added to intrinsics whose pixel centres are at integer coordinates."""


def list_numbered_images(directory: Path) -> dict[int, Path]:
    """Map the last number in each image's name to its path, in ascending order."""
    numbered = {parse_frame_number(path.name): path for path in list_files(directory, IMAGE_SUFFIXES)}
    images = {number: path for number, path in numbered.items() if number is not None}
    if not images:
        raise UserError(f"{directory} contains no numbered images")
    return dict(sorted(images.items()))


def find_in_ancestors(directory: Path, *relative_paths: str) -> Path | None:
    """Return the first of `relative_paths` that exists in `directory` or in one of its four nearest ancestors."""
    candidates = (base / name for base in (directory, *directory.parents[:4]) for name in relative_paths)
    return next((path for path in candidates if path.exists()), None)


def open_depth_files(directory: Path, names: Iterable[str], decode: Callable[[Map], Map]) -> Stack | None:
    """Return a lazy stack of the files `names`, passed through `decode`; None if `directory` is missing."""
    paths = [directory / name for name in names]
    if not directory.is_dir():
        return None
    return Stack(len(paths), lambda index: decode(read_single_map(paths[index]).astype(np.float32)))


def build_shared_cameras(
    c2w: Poses | None, frame_count: int, pinhole: ArrayLike, size: Size, distortion: Distortion | None = None
) -> CameraRecords:
    """Return cameras that share `pinhole`: fx, fy, cx, cy for images of `size`, with half-integer pixel centres."""
    intrinsics = build_intrinsics(np.tile(pinhole, (frame_count, 1)))
    sizes = np.tile(size, (frame_count, 1))
    return CameraRecords(c2w=c2w, intrinsics=intrinsics, image_sizes=sizes, distortion=(distortion,) * frame_count)


def to_frame_source(frames: Stack, timestamps: Series | None, paths: Sequence[Path] | None = None) -> FrameSource:
    """Wrap `frames` for matching with cameras or depth maps, without opening every image."""
    indices = np.arange(len(frames))
    return FrameSource(
        frames=frames, input_indices=indices, input_count=len(frames), timestamps=timestamps, paths=paths
    )


def attach_cameras(clip: Clip, records: CameraRecords, rows: Indices | None = None) -> Clip:
    """Return `clip` with a camera from `records` for each frame: in order, or at `rows`, where -1 is none.

    Frames without a camera are dropped, intrinsics are scaled to the frames, and the frames are undistorted.
    """
    if rows is None and len(records) != len(clip):
        raise UserError(f"the clip has {len(clip)} frames, but {len(records)} cameras")
    rows = np.arange(len(clip)) if rows is None else rows
    has_camera = rows >= 0
    for matrices in (records.c2w, records.intrinsics):
        if matrices is not None:
            has_camera &= np.isfinite(matrices[rows]).all((1, 2))
    if not has_camera.any():
        raise UserError("no frame of the clip has a camera")
    clip, records = clip.take(np.flatnonzero(has_camera)), records.take(rows[has_camera])
    intrinsics = records.intrinsics
    if records.image_sizes is not None:
        is_normalised = (records.image_sizes == 1).all() and not records.square_pixels
        options = GeometryOptions(camera_pixels="stretched" if is_normalised else None)
        intrinsics = scale_intrinsics_to_frames(records, clip.image_size, options, same_images=True)
    clip = replace(clip, c2w=records.c2w, intrinsics=intrinsics)
    if not (records.distortion and any(records.distortion)) or intrinsics is None:
        return clip
    observation = Observation(clip.frames, depth=clip.depth)
    undistorted = undistort_observation(observation, records.distortion, intrinsics, "the clip")
    return replace(clip, frames=undistorted.frames.stack, depth=clip.depth and undistorted.depth.stack)
