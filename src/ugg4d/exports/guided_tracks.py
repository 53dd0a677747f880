"""Measure tracks in a finished scene by patch matching, guided by its cameras and depth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from scipy.spatial import KDTree

from ugg4d.fusion.point_cloud import find_visible_points, read_rgbd_frame
from ugg4d.fusion.view_selection import embed_views
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import invert_poses, transform_points
from ugg4d.geometry.projection import fill_depth_holes, resize_depth
from ugg4d.geometry.tracks import Tracks
from ugg4d.geometry.viewport import compute_size_for_area, resize_image
from ugg4d.matching.patch_tracking import CELL_SIZE, PatchImage, match_points, select_grid_points
from ugg4d.runtime.array_types import Float, Grey, Map, Pixels
from ugg4d.runtime.threads import WORKER_COUNT, threaded_map
from ugg4d.scene_data import SceneData

_GROUP_SIZE = 9
"""The number of nearest views in which a frame's corners are matched, including the frame itself."""
_TRACKING_PIXELS = 640 * 480
_MAX_REPROJECTION_ERROR = 4.0
"""COLMAP's outlier threshold, in pixels at the tracking resolution."""


@dataclass(frozen=True)
class _TrackingView:
    """A frame at the tracking resolution, with its depth at half that resolution."""

    camera: Camera
    grey: Grey
    depth: Map


def measure_tracks(scene: SceneData, shot: Sequence[int], uncovered_frames: Sequence[int], max_tracks: int) -> Tracks:
    """Return up to about `max_tracks` tracks of two or more views, in as many of `uncovered_frames` as possible."""
    groups = _find_nearest_views(scene, shot)
    sources: list[int] = []
    covered: set[int] = set()
    for frame in uncovered_frames:
        if frame not in covered:
            sources.append(frame)
            covered.update(groups[frame])
    read_view = lru_cache(_GROUP_SIZE * WORKER_COUNT)(lambda frame: _read_view(scene, frame))
    max_corners = max_tracks // len(sources) + 1

    def track_from(frames: list[int]) -> Tracks:
        parts = threaded_map(lambda frame: _track_corners(scene, groups[frame], read_view, max_corners), frames)
        return Tracks.concatenate(list(parts))

    tracks = track_from(sources)
    # If no neighbour's corners matched in a frame, its own corners may still match in the neighbours.
    unmatched = np.setdiff1d(uncovered_frames, np.union1d(sources, tracks.frames))
    return Tracks.concatenate([tracks, track_from(unmatched.tolist())])


def _find_nearest_views(scene: SceneData, shot: Sequence[int]) -> dict[int, list[int]]:
    """Map each frame to itself and its nearest views. For a static camera, those are the nearest in time."""
    embeddings = np.column_stack([embed_views(scene, shot), np.multiply(shot, 1e-6)])
    nearest = KDTree(embeddings).query(embeddings, min(_GROUP_SIZE, len(shot)))[1]
    return dict(zip(shot, np.asarray(shot)[nearest].tolist(), strict=True))


def _read_view(scene: SceneData, frame: int) -> _TrackingView:
    camera = scene.camera(frame)
    sides = compute_size_for_area(camera.size, min(_TRACKING_PIXELS, camera.size[0] * camera.size[1]), CELL_SIZE)
    width, height = (max(side, 4 * CELL_SIZE) for side in sides)
    grey = cv2.cvtColor(scene.frames.get_reduced((width, height))[frame], cv2.COLOR_RGB2GRAY)
    depth = resize_depth(scene.maps.depth[frame], (width // 2, height // 2))
    return _TrackingView(camera.resize((width, height)), resize_image(grey, (width, height)), depth)


def _track_corners(
    scene: SceneData, frames: list[int], read_view: Callable[[int], _TrackingView], max_corners: int
) -> Tracks:
    """Unproject the static corners of `frames[0]` with its depth, and match them in the other frames."""
    source, rgbd = read_view(frames[0]), read_rgbd_frame(scene, frames[0], _TRACKING_PIXELS)
    corners, source_patches = select_grid_points(source.grey), PatchImage(source.grey)
    x, y = (corners / source.camera.size * rgbd.camera.size).astype(int).T
    selected = np.random.default_rng(0).permutation(np.flatnonzero(rgbd.static_mask[y, x]))[:max_corners]
    if not len(selected):
        return Tracks.concatenate([])
    corners = corners[selected]
    points = source.camera.unproject(corners, rgbd.depth[y[selected], x[selected]])
    filled_depth = fill_depth_holes(source.depth)

    observations = [_scale_to_frame(scene, frames[0], source, corners, np.zeros((len(points), 3)))]
    for frame in frames[1:]:
        target = read_view(frame)
        depth_camera = target.camera.resize_like(target.depth)
        flow = source.camera.resize_like(filled_depth).compute_rigid_flow(depth_camera, filled_depth)
        matches = match_points(source_patches, PatchImage(target.grey), corners, flow, search=True)
        camera_points = transform_points(invert_poses(depth_camera.c2w), points)
        valid = find_visible_points(camera_points, depth_camera.intrinsics, target.depth)[0] & matches.valid
        valid &= np.linalg.norm(matches.target - target.camera.project(points)[0], axis=1) < _MAX_REPROJECTION_ERROR
        observations.append(np.full_like(observations[0], np.nan))
        inliers = matches[valid]
        observations[-1][valid] = _scale_to_frame(scene, frame, target, inliers.target, inliers.covariances)

    values = np.stack(observations, 1).astype(np.float32)
    valid = np.isfinite(values[..., 0])
    lengths, values = np.full(len(points), len(frames)), values.reshape(-1, 5)
    tracks = Tracks(points, lengths, np.tile(frames, len(points)), values[:, :2], values[:, 2:])
    return tracks.select_observations((valid & (valid.sum(1, keepdims=True) > 1)).ravel())


def _scale_to_frame(
    scene: SceneData, frame: int, view: _TrackingView, pixels: Pixels, covariances: Float[np.ndarray, "N 3"]
) -> Float[np.ndarray, "N 5"]:
    """Stack `pixels` and `covariances` as columns, scaled from the resolution of `view` to that of `frame`."""
    x, y = scene.image_sizes[frame] / view.camera.size
    return np.hstack([pixels, covariances]) * [x, y, x * x, x * y, y * y]
