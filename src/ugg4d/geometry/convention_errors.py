"""Common convention errors in given cameras and depth, each with its correction."""

from collections.abc import Callable, Iterator
from itertools import permutations, product

import numpy as np

from ugg4d.geometry.poses import invert_poses, make_poses
from ugg4d.geometry.projection import resize_intrinsics
from ugg4d.runtime.array_types import Intrinsics, Pose, Poses, Size

type Correction = tuple[str, Poses, Intrinsics]
"""A description of a possible error, and the corrected cameras."""

_INVERTED = "the poses are world-to-camera, not camera-to-world"
_OPENCV_AXES = "x right, y down, z forward"
_KNOWN_AXES = {
    "x right, y up, z back": "OpenGL's, as in NeRF and Blender",
    "x forward, y right, z down": "NED",
    "x forward, y left, z up": "those of ROS",
    "x left, y up, z forward": "PyTorch3D's",
    "x right, y up, z forward": "left-handed, as in Unity",
    "x forward, y right, z up": "left-handed, as in Unreal",
}
_DIRECTIONS = (("left", "right"), ("up", "down"), ("back", "forward"))


def iterate_pose_corrections(c2w: Poses) -> Iterator[tuple[str, Poses]]:
    """Yield a description and the corrected poses for each possible error, the most common first."""
    from scipy.spatial.transform import Rotation

    rotation, centre = c2w[:, :3, :3], c2w[:, :3, 3]
    yield _INVERTED, invert_poses(c2w)
    for name, known in _KNOWN_AXES.items():
        yield from _iterate_with_inverse(f"the camera axes are {name} ({known}), not {_OPENCV_AXES}", c2w, _AXES[name])
    quaternions = Rotation.from_matrix(rotation).as_quat()
    for shift, stored, read in ((-1, "w x y z", "x y z w"), (1, "x y z w", "w x y z")):
        reordered = make_poses(Rotation.from_quat(np.roll(quaternions, shift, 1)).as_matrix(), centre)
        yield from _iterate_with_inverse(f"the quaternions are {stored}, but were read as {read}", reordered, np.eye(4))
    yield "the translations have the wrong sign", make_poses(rotation, -centre)
    yield "the rotations are transposed", make_poses(rotation.swapaxes(1, 2), centre)
    yield "the translations are world-to-camera", make_poses(rotation, -(rotation @ centre[..., None])[..., 0])
    for name, axes in _AXES.items():
        if name not in (_OPENCV_AXES, *_KNOWN_AXES):
            yield from _iterate_with_inverse(f"the camera axes are {name}, not {_OPENCV_AXES}", c2w, axes)


def iterate_camera_corrections(c2w: Poses, intrinsics: Intrinsics, size: Size) -> Iterator[Correction]:
    """Yield the pose corrections, then one for intrinsics that refer to another image size."""
    yield from ((description, poses, intrinsics) for description, poses in iterate_pose_corrections(c2w))
    width, height = 2 * intrinsics[0, :2, 2]
    # A principal point is often a few per cent off centre.
    if min(width, height) > 0 and not np.allclose((width, height), size, rtol=0.2):
        description = f"the intrinsics are for images of about {width:.0f}x{height:.0f}, not {size[0]}x{size[1]}"
        yield description, c2w, resize_intrinsics(intrinsics, (width, height), size)


def select_likeliest_error(errors: dict[str, float], limit: float, noise: float) -> str | None:
    """Return the first description whose residual after correction is below `limit` and near the minimum."""
    threshold = min(1.3 * min(errors.values()) + noise, limit)
    return next((description for description, error in errors.items() if error < threshold), None)


def _iterate_with_inverse(description: str, poses: Poses, axes: Pose) -> Iterator[tuple[str, Poses]]:
    yield description, poses @ axes
    yield f"{_INVERTED}, and {description}", invert_poses(poses) @ axes


def _iterate_axis_conventions() -> Iterator[tuple[str, Poses]]:
    """Yield every camera axis convention, and the matrix that converts its poses to OpenCV's."""
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        axes = np.eye(4)
        axes[:3, :3] = np.eye(3)[list(order)] * np.array(signs)[:, None]
        words = (_DIRECTIONS[axis][sign > 0] for axis, sign in zip(order, signs, strict=True))
        yield "x {}, y {}, z {}".format(*words), axes


_AXES = dict(_iterate_axis_conventions())

type DepthCorrection = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps stored values, and each pixel's ray length at depth 1, to z-depth up to scale."""

DEPTH_CORRECTIONS: dict[str, DepthCorrection] = {
    "the depth is {excess:.3g} times too large for the poses: check its unit": lambda depth, ray: depth,
    "the depth maps hold inverse depth": lambda depth, ray: 1 / depth,
    "the depth is measured along each ray, not along the optical axis": lambda depth, ray: depth / ray,
}
