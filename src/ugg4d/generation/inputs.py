"""Validate the arguments of `generate` and read them into an Observation."""

from typing import Any, get_args

import numpy as np

from ugg4d.geometry.camera_paths import compute_keyframe_times, interpolate_intrinsics, interpolate_keyframe_poses
from ugg4d.geometry.projection import compute_median_depth
from ugg4d.geometry.viewport import Viewport, resize_image
from ugg4d.io.cameras import CameraRecords, read_cameras, scale_intrinsics_to_frames
from ugg4d.io.depth import DepthRecords, read_depth
from ugg4d.io.files import is_result
from ugg4d.io.inputs import is_metric
from ugg4d.io.limits import check_length, check_size
from ugg4d.io.media.frame_source import FrameSource, read_frame_source
from ugg4d.io.undistort import undistort_observation
from ugg4d.observation import Observation
from ugg4d.options import CameraMove, GeometryOptions, VideoPath, coerce_type
from ugg4d.runtime.array_types import Intrinsics, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import SparseStack, Stack
from ugg4d.scene import Scene

DEFAULT_FRAME_COUNT = 50


def read_generation_inputs(
    first: Any,
    last: Any,
    *,
    path: str | None,
    cameras: Any,
    depth: Any,
    prompt: str | None,
    frames: int | None,
    options: GeometryOptions,
) -> Observation:
    """Read the clip's known frames, cameras and depth. A named `path` is scaled later, by the first image's depth."""
    _check_combination(first, last, path, cameras, depth, prompt)
    images = [
        _read_single_image(image, name) for name, image in (("first", first), ("last", last)) if image is not None
    ]
    camera_records = None if cameras is None else read_cameras(cameras)
    depth_records = None if depth is None else read_depth(depth, options.depth_unit)
    depth_video = depth_records if depth_records is not None and len(depth_records) > 1 else None
    if depth_video is not None and path:
        raise UserError("a depth video already determines the camera path: omit --path, or pass one depth map")
    length = _resolve_frame_count(coerce_type("frames", frames, int | None), camera_records, depth_video)
    size = images[0].size if images else _resolve_size_without_images(camera_records, depth_records)
    c2w, intrinsics = (None, None) if camera_records is None else fit_cameras(camera_records, length, size, options)
    image_frames, focal_hints = [0, length - 1][: len(images)], np.full(length, np.nan)
    focal_hints[image_frames] = [np.nan if image.focal_hints is None else image.focal_hints[0] for image in images]
    depth_maps = None if depth_records is None else SparseStack(range(len(depth_records)), depth_records.maps)
    observation = Observation(
        SparseStack(image_frames, Stack.wrap([image.frames[0] for image in images])),
        depth=None if depth_maps is None else depth_maps.take(range(length)),
        c2w=c2w,
        intrinsics=intrinsics,
        prompt=prompt or None,
        length=length,
        image_size=size,
        focal_hints=focal_hints,
        metric=is_metric(camera_records, depth_records, options),
        source=images[0].source if images else None,
    )
    if camera_records is None or camera_records.distortion is None or intrinsics is None:
        return observation
    nearest_records = np.linspace(0, len(camera_records) - 1, length).round().astype(int)
    return undistort_observation(
        observation, [camera_records.distortion[index] for index in nearest_records], intrinsics, camera_records.source
    )


def resize_observation(observation: Observation, size: Size) -> Observation:
    """Centre-crop every frame to the aspect ratio of `size`, and resize it to `size`."""
    check_size(size, "the clip")
    if observation.image_size is None:
        return observation.replace(image_size=size)
    viewports = [
        Viewport.from_centre_crop(observation.get_frame_size(frame), size) for frame in range(observation.length)
    ]
    transforms = np.stack([viewport.from_frame for viewport in viewports])
    images = Stack.wrap(
        [resize_image(viewports[frame].crop(image), size) for frame, image in observation.frames.items()]
    )

    def crop_maps(maps: SparseStack) -> SparseStack:
        frames = list(maps)
        return SparseStack(frames, Stack(len(frames), lambda i: viewports[frames[i]].crop(maps.stack[i]).copy()))

    return observation.replace(
        frames=SparseStack(observation.frames, images),
        depth=crop_maps(observation.depth),
        masks=crop_maps(observation.masks),
        intrinsics=transforms @ observation.intrinsics,
        focal_hints=transforms[:, 0, 0] * observation.focal_hints,
        image_size=size,
    )


def load_result(source: Any) -> Scene | None:
    """Return `source` as a scene if it is one, or the directory of one."""
    if is_result(source):
        return Scene.load(source)
    return source if isinstance(source, Scene) else None


def read_result_scene_depth(cameras: Any) -> float | None:
    """Return the first frame's median depth if `cameras` is an earlier result. It sets the scale of the path."""
    return None if (result := load_result(cameras)) is None else compute_median_depth(result.maps.depth[0])


def _check_combination(first: Any, last: Any, path: str | None, cameras: Any, depth: Any, prompt: Any) -> None:
    if first is None and last is not None:
        raise UserError("a last image was given without a first image: pass both")
    if first is None and cameras is None and depth is None and not prompt and path is None:
        raise UserError("no input was given: pass an image, cameras, depth or a prompt")
    check_path(path, cameras)
    if path in get_args(VideoPath):
        raise UserError(f"path {path!r} needs a video or a result, not an image")
    if path is not None and (first is None or last is not None):
        raise UserError(f"path {path!r} needs exactly one image, the first")


def check_path(path: Any, cameras: Any) -> None:
    names = (*get_args(CameraMove), *get_args(VideoPath))
    if path is not None and (not isinstance(path, str) or path not in names):
        raise UserError(f"path must be one of {', '.join(names)}, got {path!r}: pass keyframes and files as cameras")
    if path is not None and cameras is not None:
        raise UserError(f"pass either path ({path!r}) or cameras, not both")


def _read_single_image(image: Any, name: str) -> FrameSource:
    source = read_frame_source(image)
    if len(source) != 1:
        raise UserError(f"{source.source or name} has {len(source)} frames, but one image is needed")
    return source


def _resolve_frame_count(frames: int | None, cameras: CameraRecords | None, depth_video: DepthRecords | None) -> int:
    pose_count = None if cameras is None or cameras.c2w is None else len(cameras)
    if depth_video is not None and pose_count not in (None, len(depth_video)):
        raise UserError(f"there are {pose_count} cameras for {len(depth_video)} depth maps")
    if depth_video is not None and frames not in (None, len(depth_video)):
        raise UserError(f"the depth video has {len(depth_video)} frames, but --frames is {frames}: omit --frames")
    length = (
        frames
        if frames is not None
        else pose_count or (DEFAULT_FRAME_COUNT if depth_video is None else len(depth_video))
    )
    if length < 2:
        raise UserError(f"a generated clip needs at least 2 frames, got {length}")
    check_length(length, "the clip")
    return length


def _resolve_size_without_images(cameras: CameraRecords | None, depth: DepthRecords | None) -> Size | None:
    if cameras is not None and cameras.image_sizes is not None and cameras.image_sizes[0].min() > 1:
        width, height = cameras.image_sizes[0]
    elif depth is not None:
        width, height = depth.maps.image_size
    elif cameras is not None and cameras.image_sizes is None and cameras.intrinsics is not None:
        width, height = 2 * np.nanmedian(cameras.intrinsics[:, :2, 2], axis=0)
    else:
        return None
    return round(width), round(height)


def fit_cameras(
    cameras: CameraRecords, length: int, size: Size | None, options: GeometryOptions
) -> tuple[np.ndarray | None, Intrinsics | None]:
    """Return one pose and intrinsics per frame. If there are not `length` records, interpolate them as keyframes."""
    intrinsics = None if size is None else scale_intrinsics_to_frames(cameras, size, options)
    if len(cameras) == length:
        return cameras.c2w, intrinsics
    if cameras.c2w is not None and np.isnan(cameras.c2w).any():
        raise UserError(f"some poses in {cameras.source} are unknown, so they cannot be used as keyframes")
    if intrinsics is not None:
        intrinsics = interpolate_intrinsics(np.arange(length), compute_keyframe_times(len(cameras), length), intrinsics)
    return None if cameras.c2w is None else interpolate_keyframe_poses(cameras.c2w, length), intrinsics
