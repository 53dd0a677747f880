"""Export a COLMAP workspace: images/ and sparse/0, the latter in both binary and text."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

import numpy as np
from scipy.spatial.transform import Rotation

from ugg4d.exports.masks import write_masks
from ugg4d.exports.sparse import collect_sparse_tracks, compute_reprojection_errors, sample_point_colours
from ugg4d.exports.summary import ExportSummary
from ugg4d.fusion.point_cloud import fuse_static_cloud
from ugg4d.geometry.poses import invert_poses
from ugg4d.geometry.tracks import Tracks
from ugg4d.io.media.frame_files import format_frame_name, write_frames
from ugg4d.io.ply import write_ply
from ugg4d.runtime.array_types import Indices
from ugg4d.runtime.errors import UserError
from ugg4d.scene_data import SceneData

_PINHOLE = 1
_KEYPOINT = np.dtype([("pixel", "<f8", 2), ("point", "<u8")])
_OBSERVATIONS_PER_BATCH = 100_000
_UNKNOWN_ERROR = -1
"""COLMAP's value for a point without a reprojection error."""


def write_colmap(directory: Path, scene: SceneData, shot: Sequence[int]) -> ExportSummary:
    """Write the workspace. An image's id is its frame index plus one."""
    tracks = collect_sparse_tracks(scene, shot)
    if not len(tracks):
        raise UserError("the scene has no static surface of known depth, so COLMAP would have no points")
    matched = tracks.lengths > 1
    errors = np.bincount(tracks.track_indices, compute_reprojection_errors(scene, tracks)) / tracks.lengths
    keypoints, keypoint_indices = _gather_keypoints(tracks, shot)

    model_directory = directory / "sparse" / "0"
    model_directory.mkdir(parents=True)
    _write_images(model_directory, scene, shot, _write_cameras(model_directory, scene, shot), keypoints)
    colours = sample_point_colours(scene, tracks)
    _write_points(model_directory, tracks, colours, np.where(matched, errors, _UNKNOWN_ERROR), keypoint_indices)
    write_frames(directory / "images", scene, shot)
    if scene.masks is not None:
        write_masks(directory / "masks", scene, shot)
    # The original 3DGS code initialises from this file if it exists, and so also covers textureless surfaces.
    write_ply(model_directory / "points3D.ply", fuse_static_cloud(scene, shot))
    return ExportSummary(
        cameras=len(shot),
        points=len(tracks),
        matched_points=int(matched.sum()),
        track_length=float(tracks.lengths[matched].mean()) if matched.any() else None,
        reprojection_error=float(errors[matched].mean()) if matched.any() else None,
    )


def _gather_keypoints(tracks: Tracks, shot: Sequence[int]) -> tuple[list[np.ndarray], Indices]:
    """Return each image's keypoints, and each observation's index among the keypoints of its image."""
    keypoints = np.empty(len(tracks.frames), _KEYPOINT)
    keypoints["pixel"], keypoints["point"] = tracks.pixels, tracks.track_indices + 1
    observations_by_image, keypoint_indices = list(tracks.split_by_frame(shot).values()), np.empty(len(keypoints), int)
    for observations in observations_by_image:
        keypoint_indices[observations] = np.arange(len(observations))
    return [keypoints[observations] for observations in observations_by_image], keypoint_indices


def _write_cameras(model_directory: Path, scene: SceneData, shot: Sequence[int]) -> Indices:
    """Write one camera per distinct size and intrinsics, and return each frame's camera id."""
    parameters = scene.intrinsics[shot][:, [0, 1, 0, 1], [0, 1, 2, 2]]
    cameras, camera_indices = np.unique(np.hstack([scene.image_sizes[shot], parameters]), axis=0, return_inverse=True)
    columns = "CAMERA_ID MODEL WIDTH HEIGHT FX FY CX CY"
    with _open_table(model_directory, "cameras", len(cameras), columns) as (binary, text):
        for camera_id, (width, height, *intrinsics) in enumerate(cameras.tolist(), 1):
            binary.write(struct.pack("<IiQQ4d", camera_id, _PINHOLE, int(width), int(height), *intrinsics))
            print(camera_id, "PINHOLE", int(width), int(height), *intrinsics, file=text)
    return camera_indices.ravel() + 1


def _write_images(
    model_directory: Path, scene: SceneData, shot: Sequence[int], camera_ids: Indices, keypoints: list[np.ndarray]
) -> None:
    w2c = invert_poses(scene.c2w[shot])
    poses = np.hstack([Rotation.from_matrix(w2c[:, :3, :3]).as_quat(scalar_first=True), w2c[:, :3, 3]])
    columns = "IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME, then a line of (X Y POINT3D_ID)"
    with _open_table(model_directory, "images", len(shot), columns) as (binary, text):
        for frame, pose, camera_id, image_keypoints in zip(shot, poses.tolist(), camera_ids, keypoints, strict=True):
            name = format_frame_name(frame, scene.provenance.generated)
            binary.write(struct.pack("<I7dI", frame + 1, *pose, camera_id) + name.encode() + b"\0")
            binary.write(struct.pack("<Q", len(image_keypoints)) + image_keypoints.tobytes())
            print(frame + 1, *pose, camera_id, name, file=text)
            rows = np.column_stack([image_keypoints["pixel"], image_keypoints["point"]])
            print(_format_rows("%.4f %.4f %d", " ", rows), file=text)


def _write_points(
    model_directory: Path, tracks: Tracks, colours: np.ndarray, errors: np.ndarray, keypoint_indices: Indices
) -> None:
    columns = "POINT3D_ID X Y Z R G B ERROR, then (IMAGE_ID POINT2D_IDX) for each observation"
    starts, observations = tracks.starts, np.column_stack([tracks.frames + 1, keypoint_indices])
    with _open_table(model_directory, "points3D", len(tracks), columns) as (binary, text):
        # Tracks of equal length have the same record layout, so NumPy can write them in batches.
        for length in np.unique(tracks.lengths).tolist():
            layout = f"<u8, 3<f8, 3u1, <f8, <u8, {2 * length}<u4"
            pattern = "%d %.11g %.11g %.11g %d %d %d %.6g" + " %d %d" * length + "\n"
            same_length = np.flatnonzero(tracks.lengths == length)
            batch_count = min(len(same_length), len(same_length) * length // _OBSERVATIONS_PER_BATCH + 1)
            for batch in np.array_split(same_length, batch_count):
                pairs = observations[starts[batch, None] + np.arange(length)].reshape(len(batch), -1)
                fields = [batch + 1, tracks.points[batch], colours[batch], errors[batch]]
                binary.write(np.rec.fromarrays([*fields, tracks.lengths[batch], pairs], dtype=layout).tobytes())
                text.write(_format_rows(pattern, "", np.column_stack([*fields, pairs])))


@contextmanager
def _open_table(model_directory: Path, name: str, row_count: int, columns: str) -> Iterator[tuple[BinaryIO, TextIO]]:
    with (model_directory / f"{name}.bin").open("wb") as binary, (model_directory / f"{name}.txt").open("w") as text:
        binary.write(struct.pack("<Q", row_count))
        print("#", columns, file=text)
        yield binary, text


def _format_rows(pattern: str, separator: str, rows: np.ndarray) -> str:
    """Format all `rows` in one call, which is several times faster than one call per row."""
    return separator.join([pattern] * len(rows)) % tuple(rows.ravel().tolist())
