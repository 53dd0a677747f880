"""Cameras as read from a file, before association with frames."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.poses import make_poses
from ugg4d.io.association import FrameRecords, match_frames
from ugg4d.io.media.frame_source import FrameSource
from ugg4d.runtime.array_types import Float, Indices, Intrinsics, Points, Poses
from ugg4d.scene_data import SceneData


@dataclass(frozen=True, kw_only=True)
class CameraRecords(FrameRecords):
    """One row per camera, in OpenCV conventions. A field that the format lacks is None; an unknown row is NaN."""

    c2w: Poses | None = None
    intrinsics: Intrinsics | None = None
    image_sizes: Float[np.ndarray, "T 2"] | None = None
    """The (width, height) that the intrinsics refer to: (1, 1) if they are normalised."""
    square_pixels: bool = False
    """Whether the file gives only a horizontal field of view, which implies fy = fx."""
    distortion: tuple[Distortion | None, ...] | None = None
    result: SceneData | None = None
    """The result that the rows come from. Its frames are already undistorted."""
    shared_intrinsics: bool = False
    """Whether one set of intrinsics applies to all frames, including those without a row."""
    in_memory: bool = False
    """Whether the caller passed arrays, whose intrinsics are by convention in frame pixels."""

    def __len__(self) -> int:
        return next((len(rows) for rows in (self.c2w, self.intrinsics) if rows is not None), 0)

    def match_rows(self, frame_source: FrameSource) -> Indices:
        """Return each frame's row, or -1. Shared intrinsics without poses apply to every frame."""
        if self.c2w is None and self.shared_intrinsics:
            return np.zeros(len(frame_source), int)
        return match_frames(self, frame_source, "cameras")

    def take(self, rows: Indices) -> "CameraRecords":
        changes: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                changes[name] = value[rows]
            elif isinstance(value, tuple):
                changes[name] = tuple(value[row] for row in rows)
        return replace(self, **changes)


def build_intrinsics(parameters: Float[np.ndarray, "T 4"]) -> Intrinsics:
    """Build intrinsic matrices from rows of fx, fy, cx, cy."""
    matrices = np.tile(np.eye(3), (len(parameters), 1, 1))
    matrices[:, [0, 1, 0, 1], [0, 1, 2, 2]] = parameters
    return matrices


def build_poses_from_matrices(matrices: Float[np.ndarray, "T 12"]) -> Poses:
    """Build poses from flattened, row-major 3 x 4 matrices."""
    rows = matrices.reshape(-1, 3, 4)
    return make_poses(rows[..., :3], rows[..., 3])


def build_poses_from_quaternions(xyzw: Float[np.ndarray, "T 4"], translations: Points) -> Poses:
    """Build poses, with NaN for a NaN or zero quaternion, which trackers write when tracking is lost."""
    from scipy.spatial.transform import Rotation

    norms = np.linalg.norm(xyzw, axis=1)
    valid = norms > 0
    if (non_unit := np.flatnonzero(valid & (np.abs(norms - 1) > 0.05))).size:
        raise ValueError(f"the quaternion of camera {non_unit[0] + 1} has length {norms[non_unit[0]]:.3g}, not 1")
    rotations = Rotation.from_quat(np.where(valid[:, None], xyzw, [0, 0, 0, 1])).as_matrix()
    return np.where(valid[:, None, None], make_poses(rotations, translations), np.nan)
