"""Plan the cameras and instants with which a solved scene is rendered again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from ugg4d.fusion.view_selection import embed_views, is_continuous_path
from ugg4d.generation.inputs import DEFAULT_FRAME_COUNT, fit_cameras
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.camera_paths import DepthRange, create_named_path, interpolate_intrinsics, interpolate_pose_spline
from ugg4d.geometry.path_smoothing import smooth_poses, smooth_series
from ugg4d.geometry.projection import fill_depth_holes, make_intrinsics
from ugg4d.geometry.viewport import Viewport
from ugg4d.imaging.masks import resize_mask
from ugg4d.io.cameras import CameraRecords
from ugg4d.io.limits import check_length, check_size
from ugg4d.matching.image_ordering import order_images
from ugg4d.options import GenerateOptions, GeometryOptions
from ugg4d.runtime.array_types import Indices, Intrinsics, Poses, Series, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.scene_data import SceneData

_SMOOTHING_SECONDS = 0.4
_MAX_VIDEO_STEP = 0.1
"""Images whose views are typically farther apart, in scene depths and radians, are photos unless an object moves."""
_FLIGHT_STEP, _MAX_FLIGHT_FRAMES, _MAX_FLIGHT_STOPS = 0.012, 750, 200
_FLIGHT_SMOOTHING_FRAMES = 10
_MIN_SUBJECT_FRACTION = 0.003


@dataclass(frozen=True)
class ScenePath:
    """One entry per output frame."""

    c2w: Poses
    intrinsics: Intrinsics
    size: Size
    positions: Series
    """The fractional index of the source frame whose instant is shown. With `has_time` false, only its shot counts."""
    has_time: bool

    @property
    def instants(self) -> Indices:
        return self.positions.round().astype(int)

    @property
    def cameras(self) -> list[Camera]:
        return [Camera(*camera, self.size) for camera in zip(self.c2w, self.intrinsics, strict=True)]

    def take(self, frames: Indices) -> "ScenePath":
        return replace(self, c2w=self.c2w[frames], intrinsics=self.intrinsics[frames], positions=self.positions[frames])


def is_video(scene: SceneData) -> bool:
    """Return whether the frames are consecutive instants, unlike a set of photos."""
    if scene.names is None and scene.provenance.source is not None:  # a video file, or a generated clip
        return len(scene) > 1
    if len(shot := scene.shot()) < 2 or len(np.unique(scene.image_sizes, axis=0)) > 1:
        return False
    steps = np.linalg.norm(np.diff(embed_views(scene, shot), axis=0), axis=1)
    has_motion = all(scene.maps.motion[frame].any() for frame in sample_uniform_frames(shot, 5)[1:-1] or shot)
    return is_continuous_path(scene, shot) and (has_motion or bool(np.median(steps) < _MAX_VIDEO_STEP))


def plan_scene_path(
    scene: SceneData,
    move: str | None,
    cameras: CameraRecords | None,
    frame_count: int | None,
    options: GenerateOptions,
    geometry_options: GeometryOptions,
) -> ScenePath:
    if options.freeze is not None and options.freeze >= len(scene):
        raise UserError(f"--freeze must be a frame index from 0 to {len(scene) - 1}, not {options.freeze}")
    if frame_count is None and cameras is not None and cameras.c2w is not None:
        frame_count = len(cameras) if len(cameras) > 1 else None
    if frame_count is not None:
        if frame_count < 1:
            raise UserError(f"a generated clip needs at least 1 frame, got {frame_count}")
        check_length(frame_count, "the clip")
    path = _follow_source(scene, frame_count, options.freeze) if is_video(scene) else _plan_flight(scene, frame_count)
    if options.freeze is not None:
        path = replace(path, positions=np.full(len(path.c2w), float(options.freeze)), has_time=True)
    if cameras is not None:
        path = _apply_cameras(path, cameras, geometry_options)
    elif move is not None:
        path = _apply_move(scene, path, move, options)
    if options.size is None:
        return path
    check_size(options.size, "the clip")
    crop = Viewport.from_centre_crop(path.size, options.size).from_frame
    return replace(path, intrinsics=crop @ path.intrinsics, size=options.size)


def _follow_source(scene: SceneData, frame_count: int | None, freeze: int | None) -> ScenePath:
    """Return the source's own cameras, interpolated within each shot if `frame_count` differs from its length."""
    frames = np.arange(len(scene)) if freeze is None else np.array(scene.shot(scene.frame_shots[freeze]))
    count = frame_count or len(scene)
    positions = np.interp(np.linspace(0, len(frames) - 1, count), range(len(frames)), frames)
    shots = scene.frame_shots[positions.round().astype(int) if freeze is None else [freeze] * count]
    c2w, intrinsics = np.empty((count, 4, 4)), np.empty((count, 3, 3))
    for shot in np.unique(shots):
        known, selected = np.array(scene.shot(shot)), shots == shot
        c2w[selected] = interpolate_pose_spline(positions[selected], known, scene.c2w[known])
        intrinsics[selected] = interpolate_intrinsics(positions[selected], known, scene.intrinsics[known])
    return ScenePath(c2w, intrinsics, scene.image_size, positions, has_time=True)


def _plan_flight(scene: SceneData, frame_count: int | None) -> ScenePath:
    """Return a path at constant speed through the photos of the main shot, with their most common size."""
    photos = np.array(sample_uniform_frames(scene.select_trusted(scene.shot()) or scene.shot(), _MAX_FLIGHT_STOPS))
    points = embed_views(scene, photos.tolist())
    order = np.arange(len(photos)) if is_continuous_path(scene, photos.tolist()) else _order_by_distance(points)
    photos, steps = photos[order], np.linalg.norm(np.diff(points[order], axis=0), axis=1)
    arc_length = np.concatenate([[0], np.cumsum(steps + 1e-6)])
    count = frame_count or int(np.clip(arc_length[-1] / _FLIGHT_STEP, DEFAULT_FRAME_COUNT, _MAX_FLIGHT_FRAMES))
    samples = np.linspace(0, arc_length[-1], count)
    sizes, size_indices, size_counts = np.unique(
        scene.image_sizes[photos], axis=0, return_inverse=True, return_counts=True
    )
    width, height = sizes[size_counts.argmax()].tolist()
    focal = np.median(scene.intrinsics[photos[size_indices == size_counts.argmax()], 0, 0])
    intrinsics = np.tile(make_intrinsics(focal, (width, height)), (count, 1, 1))
    c2w = interpolate_pose_spline(samples, arc_length, scene.c2w[photos])
    return ScenePath(c2w, intrinsics, (width, height), np.full(count, float(photos[0])), has_time=len(photos) == 1)


def _order_by_distance(points: np.ndarray) -> Indices:
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    return order_images(sorted(combinations(range(len(points)), 2), key=distances.__getitem__), len(points))


def _apply_cameras(path: ScenePath, cameras: CameraRecords, options: GeometryOptions) -> ScenePath:
    c2w, intrinsics = fit_cameras(cameras, len(path.c2w), path.size, options)
    if c2w is not None and np.isnan(c2w).any():
        raise UserError(f"some poses in {cameras.source} are unknown, so they cannot be rendered")
    intrinsics = path.intrinsics if intrinsics is None else np.where(np.isnan(intrinsics), path.intrinsics, intrinsics)
    return replace(path, c2w=path.c2w if c2w is None else c2w, intrinsics=intrinsics)


def _apply_move(scene: SceneData, path: ScenePath, move: str, options: GenerateOptions) -> ScenePath:
    c2w, intrinsics = path.c2w.copy(), path.intrinsics.copy()
    if options.freeze is not None and move != "smooth":
        c2w[:], intrinsics[:] = scene.c2w[options.freeze], scene.intrinsics[options.freeze]
        path = replace(path, size=scene.camera(options.freeze).size)
    for frames in split_at_cuts(scene, path):
        instants = path.instants[frames]
        if move == "smooth":
            c2w[frames], intrinsics[frames] = _smooth_path(scene, path.take(frames), abs(options.amount))
        elif move == "fixed":
            points = np.hstack([c2w[frames, :3, 3] / _measure_depths(scene, instants).subject, c2w[frames, :3, 2]])
            central = frames[np.linalg.norm(points - points.mean(0), axis=1).argmin()]
            c2w[frames], intrinsics[frames] = c2w[central], intrinsics[central]
        else:
            offsets, zoom = create_named_path(move, len(frames), _measure_depths(scene, instants), options.amount)
            c2w[frames] = c2w[frames] @ offsets
            intrinsics[frames, :2, :2] *= zoom[:, None, None]
    return replace(path, c2w=c2w, intrinsics=intrinsics)


def split_at_cuts(scene: SceneData, path: ScenePath) -> list[Indices]:
    """Return the runs of output frames that show one shot."""
    return np.split(np.arange(len(path.c2w)), 1 + np.flatnonzero(np.diff(scene.frame_shots[path.instants])))


def _smooth_path(scene: SceneData, path: ScenePath, amount: float) -> tuple[Poses, Intrinsics]:
    count = len(path.c2w)
    if np.ptp(path.positions):
        times = np.interp(path.positions, range(len(scene)), scene.timestamps)
        sigma, weights = _SMOOTHING_SECONDS, np.where(scene.trusted[path.instants], 1.0, 1e-3)
    else:
        times, sigma, weights = np.arange(count, dtype=float), _FLIGHT_SMOOTHING_FRAMES, np.ones(count)
    sigma = max(sigma * amount, 1e-6)
    return smooth_poses(path.c2w, times, sigma, weights), smooth_series(path.intrinsics, times, sigma, weights)


def _measure_depths(scene: SceneData, instants: Sequence[int] | Indices) -> DepthRange:
    """Return the median depth statistics of a few of `instants`. A moving object, if there is one, is the subject."""
    ranges, subjects = [], []
    for frame in sample_uniform_frames(np.unique(instants).tolist(), 7):
        depth, camera = fill_depth_holes(scene.maps.depth[frame]), scene.camera(frame)
        if not depth.all():
            continue
        ranges.append(DepthRange.from_depth(depth, camera.intrinsics, camera.size))
        if (moving := resize_mask(scene.maps.motion[frame], depth.shape[::-1])).mean() > _MIN_SUBJECT_FRACTION:
            subjects.append(np.median(depth[moving]))
    if not ranges:
        raise UserError(f"frame {instants[0]} has no depth, so no camera move can be scaled to it")
    depths = DepthRange(**{name: float(np.median([vars(item)[name] for item in ranges])) for name in vars(ranges[0])})
    return replace(depths, subject=min(float(np.median(subjects)), 2 * depths.near)) if subjects else depths
