"""Text trajectories with one camera per line. The header or the column count identifies the format."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ugg4d.geometry.poses import invert_poses
from ugg4d.io.cameras.header import PoseColumns, parse_pose_columns
from ugg4d.io.cameras.records import (
    CameraRecords,
    build_intrinsics,
    build_poses_from_matrices,
    build_poses_from_quaternions,
)
from ugg4d.io.table import Table, read_table
from ugg4d.runtime.array_types import Float, Series
from ugg4d.runtime.errors import UserError

type TableValues = Float[np.ndarray, "N columns"]


def read_trajectory(path: Path) -> CameraRecords:
    table = read_table(path)
    columns, numeric = parse_pose_columns(table), table.numeric_indices
    if columns is None and len(numeric) == 8 and "pred_traj" in path.stem.lower():
        return _parse_scalar_first(table.get_values(), path)
    if columns is None and len(numeric) in (7, 8):
        columns = PoseColumns(numeric[-7:], numeric[0] if len(numeric) == 8 else None)
    if columns is not None:
        parse = _parse_tartanair if len(numeric) == 7 and columns.time is None else _parse_tum
        return parse(table, columns)
    rows = table.get_values()
    if (column_count := len(numeric)) not in _PARSERS_BY_COLUMN_COUNT:
        expected = "TUM has 8, KITTI 12, a 4 x 4 matrix 16 and RealEstate10K 19"
        raise UserError(f"{path} has {column_count} number{'s' * (column_count > 1)} per line, but {expected}")
    return _PARSERS_BY_COLUMN_COUNT[column_count](rows, path)


def _parse_tum(table: Table, columns: PoseColumns) -> CameraRecords:
    """Parse camera-to-world rows of `time tx ty tz qx qy qz qw`, in the order that `columns` gives."""
    rows = table.get_values(columns.pose if columns.time is None else [*columns.pose, columns.time])
    c2w = build_poses_from_quaternions(rows[:, 3:7], rows[:, :3])
    if columns.time is None:
        return CameraRecords(c2w=c2w)
    times = _require_finite_times(rows[:, 7])
    # A Unix time past the year 5000 must be in nanoseconds (ROS), microseconds or milliseconds.
    inferred_units = next((unit for unit in (1e9, 1e6, 1e3) if times.min() > 1e8 * unit), 1)
    return CameraRecords(c2w=c2w, timestamps=times / (columns.units_per_second or inferred_units))


def _parse_scalar_first(rows: TableValues, path: Path) -> CameraRecords:
    """Parse `frame tx ty tz qw qx qy qz`, which Geo4D, Aether and MonST3R write and label as TUM format."""
    has_frame_indices = np.array_equal(rows[:, 0], np.arange(len(rows)))
    # Their world frame is close to one camera's frame, whose quaternion scalar is therefore close to 1.
    first, last = np.abs(np.nan_to_num(rows[:, [4, 7]])).max(0)
    if not has_frame_indices or last > first:
        raise UserError(
            f"{path} has the name of Geo4D's and Aether's trajectories, whose quaternions have w first, but "
            "its numbers look like TUM's, which have w last: add a header line, either "
            "'frame tx ty tz qw qx qy qz' or 'time tx ty tz qx qy qz qw'"
        )
    return CameraRecords(c2w=build_poses_from_quaternions(rows[:, [5, 6, 7, 4]], rows[:, 1:4]))


def _parse_tartanair(table: Table, columns: PoseColumns) -> CameraRecords:
    """Parse camera-to-world rows of `tx ty tz qx qy qz qw`, with camera axes x forward, y right and z down."""
    path, c2w = table.path, _parse_tum(table, columns).c2w
    has_tartanair_name = path.name.startswith("pose_") or "tartan" in str(path.absolute()).lower()
    # A leading text column is an image name or a date, which indicates another format.
    if c2w is None or not has_tartanair_name or table.numeric_indices[0]:
        advice = "add a leading time column for TUM format, or name the file pose_*.txt for TartanAir format"
        raise UserError(f"{path} has 7 numbers per line, so the camera axes are ambiguous: {advice}")
    return CameraRecords(c2w=c2w[..., [1, 2, 0, 3]])


def _parse_kitti(rows: TableValues, path: Path) -> CameraRecords:
    """Parse 3 x 4 camera-to-world matrices, with timestamps from a sibling file if there is one."""
    for times_path in (path.with_name(f"{path.stem}_times.txt"), path.with_name("times.txt")):
        if times_path.is_file() and (times := read_table(times_path).get_values()).shape == (len(rows), 1):
            return CameraRecords(c2w=build_poses_from_matrices(rows), timestamps=_require_finite_times(times[:, 0]))
    return CameraRecords(c2w=build_poses_from_matrices(rows))


def _parse_matrices(rows: TableValues, path: Path) -> CameraRecords:
    """Parse 4 x 4 camera-to-world matrices, each on one line or on four."""
    if rows.size % 16:
        raise ValueError(f"its {len(rows)} lines of 4 numbers are not complete 4 x 4 matrices")
    return CameraRecords(c2w=rows.reshape(-1, 4, 4))


def _parse_intrinsics(rows: TableValues, path: Path) -> CameraRecords:
    """Parse one 3 x 3 intrinsic matrix."""
    if len(rows) != 3:
        raise ValueError(f"it has 3 numbers per line, like an intrinsic matrix, but {len(rows)} lines")
    return CameraRecords(intrinsics=rows[None], shared_intrinsics=True)


def _parse_realestate(rows: TableValues, path: Path) -> CameraRecords:
    """Parse rows of microseconds, normalised fx fy cx cy, two zeros, and a 3 x 4 world-to-camera matrix."""
    microseconds = _require_finite_times(rows[:, 0])
    return CameraRecords(
        c2w=invert_poses(build_poses_from_matrices(rows[:, 7:])),
        intrinsics=build_intrinsics(rows[:, 1:5]),
        image_sizes=np.ones((len(rows), 2)),
        timestamps=microseconds / 1e6,
        # Extracted frames are usually named by timestamp.
        names=tuple(f"{time:.0f}" for time in microseconds),
    )


def _parse_virtual_kitti(rows: TableValues, path: Path) -> CameraRecords:
    """Parse extrinsic.txt (world to camera) and intrinsic.txt (fx fy cx cy). Rows start with frame and camera ids."""
    paths = [path.with_name(name) for name in ("extrinsic.txt", "intrinsic.txt")]
    if path not in paths or not all(file.is_file() for file in paths):
        raise UserError(f"{path} has {rows.shape[1]} numbers per line, but is not one of Virtual KITTI's two tables")
    poses, pinholes = (read_table(file).get_values() for file in paths)
    if (poses.shape[1], pinholes.shape[1]) != (18, 6) or not np.array_equal(poses[:, :2], pinholes[:, :2]):
        raise ValueError("extrinsic.txt and intrinsic.txt do not list the same frames and cameras")
    c2w = invert_poses(build_poses_from_matrices(poses[:, 2:14]))
    intrinsics = build_intrinsics(pinholes[:, 2:] + [0, 0, 0.5, 0.5])  # its pixel centres are at integer coordinates
    names = tuple(f"Camera_{camera:.0f}/rgb_{frame:05.0f}" for frame, camera in poses[:, :2])
    return CameraRecords(c2w=c2w, intrinsics=intrinsics, names=names).take(np.argsort(poses[:, 1], kind="stable"))


def _require_finite_times(times: Series) -> Series:
    if not np.isfinite(times).all():
        raise ValueError(f"the timestamp of camera {np.isfinite(times).argmin() + 1} is not finite")
    return times


_PARSERS_BY_COLUMN_COUNT: dict[int, Callable[[TableValues, Path], CameraRecords]] = {
    3: _parse_intrinsics,
    4: _parse_matrices,
    6: _parse_virtual_kitti,
    12: _parse_kitti,
    16: _parse_matrices,
    18: _parse_virtual_kitti,
    19: _parse_realestate,
}
