"""Read one clip's saved predictions, in the formats of ugg4d and of the paper's baselines."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ugg4d.geometry.poses import invert_poses, make_poses, project_to_rotation
from ugg4d.io.cameras.trajectory import read_trajectory
from ugg4d.io.files import IMAGE_SUFFIXES, list_files, wrap_read_errors
from ugg4d.io.media.images import open_image_stack
from ugg4d.io.npy import read_stack
from ugg4d.io.text import read_json
from ugg4d.observation import Observation
from ugg4d.options import EvaluateOptions
from ugg4d.runtime.array_types import Map, Poses
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack

_BFLOAT16_TOLERANCE = 0.05  # several operations, each with a relative error of up to 2^-8


def read_saved_depth(directory: Path, options: EvaluateOptions) -> Stack | None:
    """Return maps that are positive at valid pixels, or None if no file is found. `directory` need not exist."""
    # ChronoDepth writes one file per video, all in the same directory.
    stack_paths = [parent / f"{directory.name}_depth.npy" for parent in (directory, directory.parent)]
    native_paths = [directory / "disparity.npy"] * options.disparity + [directory / "depth.npy"]
    if path := _find_first_file(*native_paths):
        maps, relative = _read_depth_stack(path), False
    elif paths := [path for path in _list_npy_files(directory) if path.name.startswith("frame_")]:  # Geo4D, Aether
        maps, relative = _read_depth_frames(paths), False
    elif paths := _list_npy_files(directory / "depth_npy"):  # Marigold
        maps, relative = _read_depth_frames(paths), True
    elif path := _find_first_file(*stack_paths):
        maps, relative = _read_depth_stack(path), True
    elif (directory / "disparity.npy").is_file():
        raise UserError(f"{directory} contains disparity.npy: pass --disparity")
    else:
        return None
    if options.align == "scale" and relative:
        raise UserError(f"the depth for {directory} has an unknown shift: use --align scale-shift")
    if options.align == "scale" and options.disparity:
        return maps.map(lambda disparity: np.maximum(disparity, 1e-30))
    return _shift_to_positive(maps) if relative or options.disparity else maps


def read_saved_cameras(directory: Path, options: EvaluateOptions) -> Stack | None:
    readers: dict[str, Callable[[Path], Poses]] = {
        "cameras.npz": _read_ugg4d_poses,
        "pred_traj.txt": _read_trajectory_poses,
        "cameras.json": _read_gen3r_poses,
        "*/cameras.json": _read_gen3r_poses,  # infer_geo_adapter.py: <date>/
        "*/*/cameras.json": _read_gen3r_poses,  # infer.py: <task>/<date>/
    }
    for pattern, read in readers.items():
        if len(paths := sorted(directory.glob(pattern))) > 1:
            raise UserError(f"{directory} contains the cameras of {len(paths)} runs: keep one")
        if paths:
            with wrap_read_errors(paths[0], "cameras"):
                return Stack.wrap(Observation(c2w=read(paths[0])).c2w)
    return None


def read_saved_views(directory: Path, options: EvaluateOptions) -> Stack | None:
    path = directory / "frames"
    return open_image_stack(list_files(path, IMAGE_SUFFIXES)) if path.is_dir() else None


def _find_first_file(*paths: Path) -> Path | None:
    return next(filter(Path.is_file, paths), None)


def _list_npy_files(directory: Path) -> list[Path]:
    return list_files(directory, [".npy"]) if directory.is_dir() else []


def _read_depth_stack(path: Path) -> Stack:
    with wrap_read_errors(path, "depth"):
        return read_stack(path, np.float32)


def _read_depth_frames(paths: list[Path]) -> Stack:
    def read_frame(index: int) -> Map:
        with wrap_read_errors(paths[index], "depth"):
            if (depth := np.load(paths[index]).squeeze()).ndim != 2:
                raise ValueError(f"expected one [h,w] map, got shape {depth.shape}")
            return depth.astype(np.float32)

    return Stack(len(paths), read_frame)


def _shift_to_positive(maps: Stack) -> Stack:
    """Normalise `maps`, in which 0 is a valid value, to [1, 2]. The alignment removes the shift."""
    finite_maps = (values[np.isfinite(values)] for values in maps)
    extremes = [bound for values in finite_maps if values.size for bound in (values.min(), values.max())]
    low, high = min(extremes, default=0), max(extremes, default=0)
    return maps.map(lambda values: (values - low) / (high - low or 1) + 1)


def _read_ugg4d_poses(path: Path) -> Poses:
    with np.load(path) as cameras:
        return cameras["c2w"]


def _read_trajectory_poses(path: Path) -> Poses:
    if (c2w := read_trajectory(path).c2w) is None:
        raise ValueError("the file contains no poses")
    return c2w


def _read_gen3r_poses(path: Path) -> Poses:
    """Gen3R stores world-to-camera matrices, whose rotations were computed in bfloat16."""
    if "extrinsics" not in (record := read_json(path)):
        raise ValueError('the key "extrinsics" is missing')
    w2c = np.array(record["extrinsics"], float)
    rotation = project_to_rotation(w2c[:, :3, :3])
    if not np.allclose(rotation, w2c[:, :3, :3], atol=_BFLOAT16_TOLERANCE):
        raise ValueError('the 3 x 3 blocks of "extrinsics" are not rotations')
    return invert_poses(make_poses(rotation, w2c[:, :3, 3]))
