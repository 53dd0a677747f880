"""A posed pinhole camera, with the image size that its intrinsics refer to."""

from dataclasses import dataclass

import numpy as np

from ugg4d.geometry.poses import compute_relative_pose, invert_poses, transform_points
from ugg4d.geometry.projection import compute_pixel_rays, project_points, resize_intrinsics
from ugg4d.runtime.array_types import Bool, Float, Float32, Flow, Intrinsics, Map, Pixels, Points, Pose, Size
from ugg4d.runtime.kernels import strict_kernel

_BEHIND_CAMERA = np.float32(-1e6)
"""The pixel coordinate given to points behind the camera: far outside any image."""


@dataclass(frozen=True)
class Camera:
    c2w: Pose
    intrinsics: Intrinsics
    size: Size

    def resize(self, size: Size) -> "Camera":
        return Camera(self.c2w, resize_intrinsics(self.intrinsics, self.size, size), size)

    def resize_like(self, values: np.ndarray) -> "Camera":
        """Resize to the resolution of `values`, an [h,w,...] map that covers the whole image."""
        return self.resize((values.shape[1], values.shape[0]))

    def pad(self, x: int, y: int) -> "Camera":
        """Widen the image by `x` pixels on the left and right, and by `y` above and below."""
        intrinsics = self.intrinsics + np.outer([x, y, 0], [0, 0, 1])
        return Camera(self.c2w, intrinsics, (self.size[0] + 2 * x, self.size[1] + 2 * y))

    def replace_pose(self, c2w: Pose) -> "Camera":
        return Camera(c2w, self.intrinsics, self.size)

    def unproject(self, pixels: Pixels, depth: Float[np.ndarray, "*N"]) -> Points:
        """Return the world points at `pixels` and `depth`."""
        return transform_points(self.c2w, compute_pixel_rays(pixels.astype(float), self.intrinsics) * depth[..., None])

    def project(self, points: Points) -> tuple[Pixels, Float[np.ndarray, "*N"]]:
        """Return the pixels and depths of world `points`."""
        local = transform_points(invert_poses(self.c2w), points)
        return project_points(local, self.intrinsics), local[..., 2]

    def contains(self, pixels: Pixels) -> Bool[np.ndarray, "*N"]:
        return np.asarray(((pixels >= 0) & (pixels < self.size)).all(-1))

    def compute_transfer_matrix(self, target: "Camera") -> Float[np.ndarray, "3 4"]:
        """Return the matrix that maps a pixel's (x, y, 1, inverse depth) to its homogeneous pixel in `target`."""
        matrix = target.intrinsics @ compute_relative_pose(self.c2w, target.c2w)[:3]
        return np.column_stack([matrix[:, :3] @ np.linalg.inv(self.intrinsics), matrix[:, 3]])

    def compute_rigid_flow(self, target: "Camera", depth: Map) -> Flow:
        """Return the flow to `target` in a static scene. `depth` must have this camera's size."""
        return _compute_rigid_flow(
            self.compute_transfer_matrix(target).astype(np.float32), np.ascontiguousarray(depth, np.float32)
        )


@strict_kernel
def _compute_rigid_flow(
    m: Float32[np.ndarray, "3 4"], depth: Float32[np.ndarray, "H W"]
) -> Float32[np.ndarray, "H W 2"]:
    flow = np.empty((depth.shape[0], 2 * depth.shape[1]), np.float32)
    for row in range(depth.shape[0]):
        v = np.float32(row + 0.5)
        to_x, to_y = (m[0, 0], m[0, 1] * v + m[0, 2], m[0, 3]), (m[1, 0], m[1, 1] * v + m[1, 2], m[1, 3])
        to_z = m[2, 0], m[2, 1] * v + m[2, 2], m[2, 3]
        for column in range(depth.shape[1]):
            u, d = np.float32(np.int32(column)) + np.float32(0.5), depth[row, column]
            x, y = d * (to_x[0] * u + to_x[1]) + to_x[2], d * (to_y[0] * u + to_y[1]) + to_y[2]
            z = d * (to_z[0] * u + to_z[1]) + to_z[2]
            flow[row, 2 * column] = (_BEHIND_CAMERA if z <= np.float32(1e-9) else x / z) - u
            flow[row, 2 * column + 1] = (_BEHIND_CAMERA if z <= np.float32(1e-9) else y / z) - v
    return flow.reshape(depth.shape[0], depth.shape[1], 2)
