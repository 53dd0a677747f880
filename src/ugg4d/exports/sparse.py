"""A shot's sparse points with their measured 2D observations, as COLMAP requires."""

from collections.abc import Sequence

import numpy as np

from ugg4d.fusion.point_cloud import read_rgbd_frame
from ugg4d.geometry.tracks import Tracks
from ugg4d.geometry.viewport import limit_size
from ugg4d.runtime.array_types import Float, UInt8
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene_data import SceneData

MAX_MEASURED_TRACKS = 200_000
_MIN_LONG_TRACKS = 100
"""An image with this many tracks of three or more views needs no two-view tracks."""
_UNMATCHED_POINTS_PER_IMAGE, _UNMATCHED_POINTS_PER_SHOT = 20, 50_000
"""Single-view points for each image that matches no other, and for a shot in which no image does."""
_COLOUR_PIXELS = 640 * 480


def collect_sparse_tracks(scene: SceneData, shot: Sequence[int]) -> Tracks:
    """Return the scene's tracks, plus new ones for the frames that those do not cover."""
    tracks = Tracks.concatenate([])
    if scene.tracks is not None:
        tracks = scene.tracks.select_observations(np.isin(scene.tracks.frames, shot))
        tracks = tracks.select_observations(np.isfinite(compute_reprojection_errors(scene, tracks)))
        tracks = tracks.select_observations(tracks.lengths[tracks.track_indices] > 1)
    if len(shot) > 1 and (uncovered := _find_uncovered_frames(tracks, shot)):
        from ugg4d.exports.guided_tracks import measure_tracks  # imports Numba

        tracks = Tracks.concatenate([tracks, measure_tracks(scene, shot, uncovered, MAX_MEASURED_TRACKS)])
    tracks = _remove_redundant_two_view_tracks(tracks, len(scene))
    # Trainers expect points in every image, although COLMAP's own tools reject single-view points.
    point_count = max(_UNMATCHED_POINTS_PER_IMAGE, 0 if len(tracks) else _UNMATCHED_POINTS_PER_SHOT // len(shot))
    uncovered = _find_uncovered_frames(tracks, shot)
    single_view_tracks = threaded_map(lambda frame: _sample_single_view_tracks(scene, frame, point_count), uncovered)
    return Tracks.concatenate([tracks, *single_view_tracks])


def compute_reprojection_errors(scene: SceneData, tracks: Tracks) -> Float[np.ndarray, " M"]:
    """Return each observation's error in pixels; infinite if it is outside its image or behind its camera."""
    errors, track_indices = np.empty(len(tracks.frames)), tracks.track_indices
    for frame, observations in tracks.split_by_frame(np.unique(tracks.frames).tolist()).items():
        camera, pixels = scene.camera(frame), tracks.pixels[observations]
        projections, depths = camera.project(tracks.points[track_indices[observations]])
        distances = np.linalg.norm(projections - pixels, axis=1)
        errors[observations] = np.where((depths > 0) & camera.contains(pixels), distances, np.inf)
    return errors


def sample_point_colours(scene: SceneData, tracks: Tracks) -> UInt8[np.ndarray, "N 3"]:
    """Return each point's colour in the first image of its track."""
    first_observations = tracks.select_observations(np.isin(np.arange(len(tracks.frames)), tracks.starts))
    groups = first_observations.split_by_frame(np.unique(first_observations.frames).tolist())
    colours = np.empty((len(tracks), 3), np.uint8)

    def sample_frame(frame: int) -> np.ndarray:
        size = scene.camera(frame).size
        image = scene.frames.get_reduced(limit_size(size, _COLOUR_PIXELS))[frame]
        x, y = (first_observations.pixels[groups[frame]] / size * image.shape[1::-1]).astype(int).T
        return image[y, x]

    for track_indices, frame_colours in zip(groups.values(), threaded_map(sample_frame, groups), strict=True):
        colours[track_indices] = frame_colours
    return colours


def _find_uncovered_frames(tracks: Tracks, shot: Sequence[int]) -> list[int]:
    return np.setdiff1d(shot, tracks.frames).tolist()


def _remove_redundant_two_view_tracks(tracks: Tracks, frame_count: int) -> Tracks:
    """Keep two-view tracks only in images with few others. Like COLMAP: errors along an epipolar line go undetected."""
    track_indices = tracks.track_indices
    in_long_track = tracks.lengths[track_indices] > 2
    has_few_tracks = np.bincount(tracks.frames[in_long_track], minlength=frame_count) < _MIN_LONG_TRACKS
    is_needed = np.isin(track_indices, track_indices[has_few_tracks[tracks.frames]])
    return tracks.select_observations(in_long_track | is_needed)


def _sample_single_view_tracks(scene: SceneData, frame: int, point_count: int) -> Tracks:
    view = read_rgbd_frame(scene, frame, max(point_count, _COLOUR_PIXELS // 16))
    points = view.to_point_cloud(view.static_mask).subsample(point_count).points
    pixels, ones = scene.camera(frame).project(points)[0], np.ones(len(points), np.int32)
    return Tracks(points, ones, frame * ones, pixels.astype(np.float32), np.zeros((len(points), 3), np.float32))
