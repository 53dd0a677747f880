"""Convert a keyframe's adjusted points to the tracks that are stored in the result."""

from collections.abc import Mapping

import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import invert_poses
from ugg4d.geometry.tracks import Tracks
from ugg4d.matching.matches import Matches
from ugg4d.runtime.array_types import Float32, Float64, Indices, Int64
from ugg4d.runtime.kernels import kernel
from ugg4d.sfm.reconstruction import Reconstruction

_MAX_CORNER_SIGMA, _MAX_REPROJECTION_ERROR = 1.0, 1.5  # pixels
_SOURCE_SIGMA = 0.15  # pixels; a point is exact in its keyframe by definition, so this is the detector's noise floor
_MIN_TRACK_LENGTH = 3


def build_keyframe_tracks(
    reconstruction: Reconstruction,
    keyframe: int,
    other_frames: Mapping[int, tuple[Camera, Indices, Matches]],
    max_count: int,
) -> Tracks:
    """Return the `max_count` longest tracks, with frame indices of the flow chain and pixels at working size.

    `other_frames` maps a frame index to its camera, the indices of some of the keyframe's points, and their matches.
    """
    problem, state = reconstruction.problem, reconstruction.state
    pixels, frames = problem.graph.points[keyframe], problem.graph.frame_indices
    points = problem.get_camera(state, keyframe).unproject(pixels, np.exp(-state.log_inverse_depth[keyframe]))
    packed = problem.packed_matches[keyframe]
    point_indices, rows = packed.read_matched()
    by_frame = dict(other_frames)
    for target, target_rows in zip(packed.targets, rows, strict=True):
        matches = Matches(pixels, target_rows[:, :2], target_rows[:, 2:])
        by_frame[int(frames[target])] = problem.get_camera(state, target), point_indices, matches
    # Each point's `Matches.rows` in each frame, with 0 for outliers.
    order = sorted([int(frames[keyframe]), *by_frame])
    table = np.zeros((len(pixels), len(order), 5), np.float32)
    table[:, order.index(frames[keyframe])] = Matches.from_points(pixels, pixels, _SOURCE_SIGMA).rows
    for frame, (camera, point_indices, matches) in by_frame.items():
        projection = camera.intrinsics @ invert_poses(camera.c2w)[:3]
        corners = matches.mask_valid(matches.is_corner(_MAX_CORNER_SIGMA))
        _insert_inliers(points, projection, point_indices, corners.rows, order.index(frame), table)
    inlier_mask = table[..., 2] > 0
    lengths = np.count_nonzero(inlier_mask, 1)
    longest = np.argsort(-lengths, kind="stable")[:max_count]
    # Two-view tracks are far less reliable than longer ones, so they are kept only if longer ones are scarce.
    min_length = _MIN_TRACK_LENGTH if (lengths >= _MIN_TRACK_LENGTH).sum() > 0.2 * (lengths >= 2).sum() else 2
    kept = np.sort(longest[lengths[longest] >= min_length])
    track_indices, columns = np.nonzero(inlier_mask[kept])
    entries = table[kept[track_indices], columns]
    observations = Matches(pixels[kept[track_indices]], entries[:, :2], entries[:, 2:])
    return Tracks(points[kept], lengths[kept], np.array(order)[columns], observations.target, observations.covariances)


@kernel
def _insert_inliers(
    points: Float64[np.ndarray, "P 3"],
    projection: Float64[np.ndarray, "3 4"],
    point_indices: Int64[np.ndarray, " N"],
    rows: Float32[np.ndarray, "N 5"],
    column: int,
    table: Float32[np.ndarray, "P frames 5"],
) -> None:
    """Copy to `table[:, column]` the `rows` that are within `_MAX_REPROJECTION_ERROR` of their projected points."""
    for i in range(len(point_indices)):
        x, y, z = points[point_indices[i], 0], points[point_indices[i], 1], points[point_indices[i], 2]
        u = projection[0, 0] * x + projection[0, 1] * y + projection[0, 2] * z + projection[0, 3]
        v = projection[1, 0] * x + projection[1, 1] * y + projection[1, 2] * z + projection[1, 3]
        w = projection[2, 0] * x + projection[2, 1] * y + projection[2, 2] * z + projection[2, 3]
        if (
            rows[i, 2] > 0
            and w > 1e-9
            and (u / w - rows[i, 0]) ** 2 + (v / w - rows[i, 1]) ** 2 < _MAX_REPROJECTION_ERROR**2
        ):
            for term in range(5):
                table[point_indices[i], column, term] = rows[i, term]
