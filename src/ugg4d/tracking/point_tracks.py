"""Track pixels through a solved scene, in the images and in world space."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ugg4d.geometry.path_smoothing import smooth_series
from ugg4d.geometry.projection import fill_depth_holes
from ugg4d.geometry.viewport import compute_size_for_area
from ugg4d.observation import to_numpy
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Bool, Float, Indices, Pixels, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene_data import SceneData
from ugg4d.tracking.object_flow import FrameStep, ObjectFlow, TrackingFrame

_TRACKING_PIXELS = 200_000
_OCCLUSION_RATIO = 1.15
"""A static point is occluded if it is this many times as deep as the surface that a frame shows at its pixel."""
_DEPTH_SMOOTHING_FRAMES = 1.5
_MAX_LOST_FRAMES = 60
"""An object that stays invisible for longer is no longer followed."""


@dataclass(frozen=True)
class PointTracks:
    """Positions are NaN in the frames of another shot, and where a point is lost or behind the camera."""

    queries: Float[np.ndarray, "N 3"]
    xyz: Float[np.ndarray, "T N 3"]
    """In the scene's world and units."""
    xy: Float[np.ndarray, "T N 2"]
    """In each frame's pixels, with pixel centres at +0.5."""
    visible: Bool[np.ndarray, "T N"]
    moving: Bool[np.ndarray, " N"]
    """Whether each point is on a moving object. The others keep one `xyz`."""


def track_points(scene: SceneData, queries: Any, progress: Progress | None = None) -> PointTracks:
    """Track `queries`, which are [N,3]: frame index, x and y."""
    frames, pixels = _validate_queries(scene, queries)
    shape = len(scene), len(frames)
    xyz, xy = np.full((*shape, 3), np.nan), np.full((*shape, 2), np.nan)
    tracks = PointTracks(np.column_stack([frames, pixels]), xyz, xy, np.zeros(shape, bool), np.zeros(len(frames), bool))
    depth = np.zeros(len(frames))
    for frame in np.unique(frames).tolist():
        selected = frames == frame
        depth[selected] = _sample_map(scene, frame, fill_depth_holes(scene.depth[frame]), pixels[selected])
        tracks.moving[selected] = _sample_map(scene, frame, scene.motion[frame], pixels[selected])
        xyz[frame, selected] = scene.camera(frame).unproject(pixels[selected], depth[selected])
    for shot in np.unique(scene.frame_shots[frames]):
        in_shot, shot_frames = scene.frame_shots[frames] == shot, scene.shot(shot)
        _project_static_points(scene, shot_frames, np.flatnonzero(in_shot & ~tracks.moving), frames, tracks)
        if len(points := np.flatnonzero(in_shot & tracks.moving)):
            _follow_moving_points(scene, shot_frames, points, frames, pixels, tracks, progress or Progress())
    xy[frames, range(len(frames))], tracks.visible[frames, range(len(frames))] = pixels, True
    return tracks


def _validate_queries(scene: SceneData, queries: Any) -> tuple[Indices, Pixels]:
    try:
        values = to_numpy(queries).astype(float)
    except (TypeError, ValueError) as error:
        raise UserError(f"queries must be numbers of shape [N,3] (frame, x, y): {error}") from error
    values = values.reshape(0, 3) if not values.size else values
    if values.ndim != 2 or values.shape[1] != 3:
        raise UserError(f"queries must have shape [N,3] (frame, x, y), not {list(values.shape)}")
    if not (is_frame := np.isin(values[:, 0], range(len(scene)))).all():
        index = int(is_frame.argmin())
        raise UserError(f"query {index} has frame {values[index, 0]:g}, but the frames are 0 to {len(scene) - 1}")
    frames, pixels = values[:, 0].astype(int), values[:, 1:]
    if not (is_inside := ((pixels >= 0) & (pixels <= scene.image_sizes[frames])).all(1)).all():
        index = int(is_inside.argmin())
        (x, y), (width, height) = pixels[index], scene.image_sizes[frames[index]]
        raise UserError(f"query {index} is at ({x:g}, {y:g}), outside its frame of {width}x{height}")
    return frames, pixels


def _sample_map(scene: SceneData, frame: int, values: np.ndarray, pixels: Pixels) -> np.ndarray:
    """Return the nearest `values`, which cover the frame at any size, at `pixels` of the frame."""
    size = np.array(values.shape[::-1])
    x, y = np.clip(pixels * size / scene.image_sizes[frame], 0, size - 1).astype(int).T
    return values[y, x]


def _project_static_points(
    scene: SceneData, shot: Sequence[int], points: Indices, query_frames: Indices, tracks: PointTracks
) -> None:
    world = tracks.xyz[query_frames[points], points]
    for frame in shot if len(points) else ():
        camera, surface = scene.camera(frame), scene.maps.depth[frame]
        pixels, depth = camera.project(world)
        tracks.xyz[frame, points], tracks.xy[frame, points] = world, np.where(depth[:, None] > 0, pixels, np.nan)
        observed, is_moving = (_sample_map(scene, frame, x, pixels) for x in (surface, scene.maps.motion[frame]))
        tracks.visible[frame, points] = camera.contains(pixels) & (depth < _OCCLUSION_RATIO * observed) & ~is_moving


def _follow_moving_points(
    scene: SceneData,
    shot: Sequence[int],
    points: Indices,
    query_frames: Indices,
    pixels: Pixels,
    tracks: PointTracks,
    progress: Progress,
) -> None:
    """Follow `points` forwards and backwards from their query frames."""
    size = compute_size_for_area(scene.image_size, min(_TRACKING_PIXELS, math.prod(scene.image_size)), 2)
    groups = {frame: points[query_frames[points] == frame] for frame in np.unique(query_frames[points]).tolist()}
    depth = np.full(tracks.visible.shape, np.nan, np.float32)

    def store_points(flow: ObjectFlow, origin: int, frame: int) -> bool:
        group = groups[origin]
        located, depth[frame, group], visible = flow.locate_points(pixels[group] * size / scene.image_sizes[origin])
        tracks.xy[frame, group], tracks.visible[frame, group] = located * scene.image_sizes[frame] / size, visible
        return bool(visible.any())

    for order in ([f for f in shot if f >= min(groups)], [f for f in reversed(shot) if f <= max(groups)]):
        flows: dict[int, ObjectFlow] = {}
        last_visible: dict[int, int] = {}
        for frame, view, step in progress.track("tracking", _iterate_steps(scene, order, size), len(order)):
            if step is not None:
                list(threaded_map(lambda flow: flow.advance(step), flows.values()))  # noqa: B023
            if frame in groups and view.motion.any():
                flows[frame], last_visible[frame] = ObjectFlow(view), frame
            last_visible |= {origin: frame for origin, flow in flows.items() if store_points(flow, origin, frame)}
            flows = {
                origin: flow for origin, flow in flows.items() if abs(frame - last_visible[origin]) < _MAX_LOST_FRAMES
            }

    for group in groups.values():
        if len(frames := np.flatnonzero(np.isfinite(depth[:, group[0]]))):
            smooth = smooth_series(
                np.log(depth[frames][:, group]), frames * 1.0, _DEPTH_SMOOTHING_FRAMES, np.ones(len(frames))
            )
            for frame, log_depth in zip(frames.tolist(), smooth, strict=True):
                tracks.xyz[frame, group] = scene.camera(frame).unproject(tracks.xy[frame, group], np.exp(log_depth))


def _iterate_steps(
    scene: SceneData, frames: Sequence[int], size: Size
) -> Iterator[tuple[int, TrackingFrame, FrameStep | None]]:
    """Yield each frame's index, its maps, and the flow to it from the frame before."""
    views = threaded_map(lambda frame: TrackingFrame.from_scene(scene, frame, size), frames)
    first = next(views)
    yield frames[0], first, None
    steps = threaded_map(lambda pair: FrameStep.from_frames(*pair), pairwise(chain([first], views)))
    for frame, step in zip(frames[1:], steps, strict=True):
        yield frame, step.target, step
