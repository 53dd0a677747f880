"""The TSDF's voxel grid: uniform around the cameras, and coarser with distance beyond them."""

from dataclasses import dataclass

import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.runtime.array_types import Float, Int, Points

_BITS = 21
_OFFSET = 1 << (_BITS - 1)


@dataclass(frozen=True)
class ContractedGrid:
    """Beyond `radius`, distance is contracted logarithmically, so cells grow about as pixel footprints do."""

    centre: Float[np.ndarray, " 3"]
    radius: float
    voxel_size: float
    """The side of a cell within `radius`, in world units."""

    def from_world(self, points: Points) -> Points:
        offsets = points - self.centre
        radius_ratio = self.compute_cell_scale(points)[..., None]
        return offsets * ((1 + np.log(radius_ratio)) / radius_ratio / self.voxel_size)

    def to_world(self, grid_points: Points) -> Points:
        offsets = grid_points * self.voxel_size
        radius_ratio = np.maximum(np.linalg.norm(offsets, axis=-1, keepdims=True) / self.radius, 1)
        return self.centre + offsets * (np.exp(radius_ratio - 1) / radius_ratio)

    def compute_projection(self, camera: Camera) -> Float[np.ndarray, "3 4"]:
        """Return the matrix from offsets from `centre`, which stay precise in float32, to homogeneous pixels."""
        rotation_projection = camera.intrinsics @ camera.c2w[:3, :3].T
        return np.column_stack([rotation_projection, rotation_projection @ (self.centre - camera.c2w[:3, 3])])

    def compute_cell_scale(self, points: Points) -> Float[np.ndarray, "*N"]:
        """Return the radial cell size at the world `points`, as a multiple of `voxel_size`."""
        return np.maximum(np.linalg.norm(points - self.centre, axis=-1) / self.radius, 1)


def pack_cells(cells: Int[np.ndarray, "N 3"]) -> Int[np.ndarray, " N"]:
    """Encode each cell's three coordinates as one integer key, which sorts and compares faster."""
    x, y, z = (cells.astype(np.int64) + _OFFSET).T
    return x << 2 * _BITS | y << _BITS | z


def unpack_cells(keys: Int[np.ndarray, " N"]) -> Int[np.ndarray, "N 3"]:
    return (keys[:, None] >> np.array([2 * _BITS, _BITS, 0]) & (1 << _BITS) - 1) - _OFFSET
