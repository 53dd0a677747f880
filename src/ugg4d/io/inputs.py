"""Conversion of user input to an Observation. docs/inputs.md lists the accepted inputs."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.findings import Finding
from ugg4d.imaging.masks import intersect_masks
from ugg4d.io.association import match_frames
from ugg4d.io.cameras import CameraRecords, read_cameras, scale_intrinsics_to_frames
from ugg4d.io.depth import DepthRecords, read_depth
from ugg4d.io.files import expand_home, get_relative_names
from ugg4d.io.masks import read_masks
from ugg4d.io.media.frame_source import FrameSource, is_image, read_frame_source
from ugg4d.io.undistort import is_still_distorted, undistort_observation
from ugg4d.observation import Observation
from ugg4d.options import GeometryOptions, InputOptions
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Indices, Map
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import SparseStack
from ugg4d.runtime.subsampling import find_nearest_known


def read_observation(
    source: Any,
    *,
    cameras: Any = None,
    depth: Any = None,
    masks: Any = None,
    options: InputOptions = InputOptions(),
    progress: Progress | None = None,
) -> Observation:
    """Read frames and any known geometry. Images and depth are decoded lazily.

    `source` is a video, an image, a directory or list of images, or arrays, tensors or PIL images. `cameras`,
    `depth` and `masks` go to `read_cameras`, `read_depth` and `read_masks`, and may cover only some frames.
    """
    # Read these first, so that their errors are reported before a long video is decoded.
    camera_records = None if cameras is None else read_cameras(cameras)
    depth_records = None if depth is None else read_depth(depth, options.depth_unit)
    mask_records = None if masks is None else read_masks(masks)
    metric = is_metric(camera_records, depth_records, options)
    frame_source = read_frame_source(source, options, progress)
    given_masks = SparseStack.create_empty() if mask_records is None else mask_records.match_masks(frame_source)
    observation = Observation(
        frame_source.frames,
        depth=None if depth_records is None else _match_depth(depth_records, frame_source),
        is_depth_undistorted=depth_records is not None and depth_records.undistorted,
        masks=intersect_masks(given_masks, frame_source.masks),
        timestamps=frame_source.timestamps,
        names=None if frame_source.paths is None else get_relative_names(frame_source.paths),
        focal_hints=frame_source.focal_hints,
        lens_names=frame_source.lens_names,
        gps_offsets=frame_source.gps_offsets,
        is_video=frame_source.is_video,
        metric=metric,
        source=frame_source.source,
        findings=frame_source.findings,
    )
    if camera_records is not None:
        observation = _attach_cameras(observation, camera_records, frame_source, options)
    observation.findings += _report_missing_geometry(observation)
    observation.findings += _report_missing_masks(given_masks, observation.length)
    if options.metric and observation.units == "relative":
        message = "the result is not metric, because poses without translation define no scale: give --depth"
        observation.findings += (Finding("not-metric", message),)
    return observation


def is_metric(cameras: CameraRecords | None, depth: DepthRecords | None, options: GeometryOptions) -> bool:
    """Return whether the given geometry is in metres. Reject unit options that have no geometry to apply to."""
    if options.depth_unit is not None and depth is None:
        raise UserError("--depth-unit is the unit of input depth, but no depth was given")
    if options.metric and depth is None and (cameras is None or cameras.c2w is None):
        raise UserError("--metric declares input poses or depth to be in metres, but neither was given")
    return options.metric or any(records.metric for records in (cameras, depth) if records is not None)


def split_scenes(paths: Sequence[str | Path]) -> dict[str, Path | list[Path]]:
    """Map a directory name to each scene's source. All images form one scene, and each video or directory another."""
    if not paths:
        raise UserError("give a video, a directory of images or some images")
    expanded = [expand_home(path) for path in paths]
    images = [path for path in expanded if is_image(path)]
    scenes: dict[str, Path | list[Path]] = {}
    for path in dict.fromkeys(expanded):
        if not is_image(path):
            scenes[_find_unused_name(path, scenes)] = path
        elif path == images[0]:
            scenes[_find_unused_name(path if len(images) == 1 else path.parent, scenes)] = images
    return scenes


def _find_unused_name(path: Path, scenes: dict[str, Any]) -> str:
    stem = (path.resolve().name if path.is_dir() else path.stem).strip(". ") or "scene"
    # File names are case-insensitive on Windows and macOS.
    used = {name.casefold() for name in scenes}
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name.casefold() not in used)


def _match_depth(records: DepthRecords, frame_source: FrameSource) -> SparseStack:
    rows = match_frames(records, frame_source, "depth maps")
    frames = np.flatnonzero(~np.isin(rows, [-1, *records.blank_rows]))

    def read(index: int) -> Map:
        row = rows[frames[index]]
        depth = records.maps[row]
        size = depth.shape[::-1] if records.image_sizes is None else records.image_sizes[row]
        frame_source.check_map_orientation(frames[index], size, f"depth maps in {records.source}")
        return depth

    return frame_source.build_map_stack(frames, read)


def _attach_cameras(
    observation: Observation, records: CameraRecords, frame_source: FrameSource, options: InputOptions
) -> Observation:
    if frame_source.flipped and not records.ordered and options.camera_pixels is None:
        problem = f"an EXIF tag flips some images, and {records.source} may describe the stored pixels, as COLMAP does"
        raise UserError(f"{problem}: if it describes the upright images, use --camera-pixels frames")
    rows = records.match_rows(frame_source)
    matched = rows >= 0
    if not matched.any():
        return observation
    records = _restore_result_distortion(records, frame_source, rows)
    intrinsics = np.full((len(rows), 3, 3), np.nan)
    distortions = np.full(len(rows), None)
    sizes, size_ids = np.unique(observation.image_sizes, axis=0, return_inverse=True)
    if len(sizes) > 1 and records.shared_intrinsics and records.image_sizes is None:
        raise UserError(f"{records.source} has one lens and no image size, but the frames differ in size")
    for size_id in np.unique(size_ids[matched]):
        same_size = size_ids == size_id
        # A frame without a camera uses the intrinsics of the nearest frame of the same size that has one.
        cameras = records.take(rows[find_nearest_known(matched & same_size)[same_size]])
        scaled = scale_intrinsics_to_frames(cameras, tuple(sizes[size_id].tolist()), options, same_images=True)
        if scaled is not None:
            intrinsics[same_size], distortions[same_size] = scaled, cameras.distortion
    return undistort_observation(observation, distortions.tolist(), intrinsics, records.source).replace(
        c2w=None if records.c2w is None else np.where(matched[:, None, None], records.c2w[rows], np.nan),
        intrinsics=np.where(matched[:, None, None] | records.shared_intrinsics, intrinsics, np.nan),
    )


def _restore_result_distortion(records: CameraRecords, frame_source: FrameSource, rows: Indices) -> CameraRecords:
    """Add a result's distortion to its cameras if the frames are the distorted originals, not the result's own."""
    if records.result is None or (distortions := records.result.distortion) is None:
        return records
    frame = next((frame for frame, row in enumerate(rows) if row >= 0 and distortions[row]), None)
    if frame is not None and is_still_distorted(frame_source.frames[frame], records.result, rows[frame]):
        return replace(records, distortion=distortions)
    return records


def _report_missing_masks(masks: SparseStack, frame_count: int) -> tuple[Finding, ...]:
    message = f"the masks cover {len(masks)} of {frame_count} frames: if this is unintended, check their names"
    missing = tuple(frame for frame in range(frame_count) if frame not in masks)
    return (Finding("partly-given", message, missing),) if masks and missing else ()


def _report_missing_geometry(observation: Observation) -> tuple[Finding, ...]:
    """Report poses or depth that cover only some frames, which can be intended or a naming error."""
    findings = []
    for name, covered in {"poses": observation.has_pose, "depth": observation.has_depth}.items():
        if covered.any() and not covered.all():
            problem = f"the given {name} covered {covered.sum()} of {len(covered)} frames, and the rest were estimated"
            advice = "if this is unintended, check their names or timestamps"
            findings.append(Finding("partly-given", f"{problem}: {advice}", tuple(np.flatnonzero(~covered))))
    return tuple(findings)
