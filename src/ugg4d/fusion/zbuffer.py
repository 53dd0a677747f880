"""Z-buffer rasterisation of triangle meshes, and point projection for Numba kernels."""

import numpy as np

from ugg4d.runtime.array_types import Float, Int, Map, Size
from ugg4d.runtime.kernels import inline_kernel, kernel


def rasterise_faces(
    corners: Float[np.ndarray, "V 3"], faces: Int[np.ndarray, "F 3"], size: Size
) -> tuple[Int[np.ndarray, "H W"], Map]:
    """Return each pixel's nearest face (-1 if none) and its disparity. `corners` are homogeneous pixels."""
    face_map, disparity = np.full(size[::-1], -1, np.int32), np.zeros(size[::-1], np.float32)
    _rasterise(np.ascontiguousarray(corners, float), faces.astype(np.int32, copy=False), face_map, disparity)
    return face_map, disparity


@inline_kernel
def project_point(projection: np.ndarray, x: float, y: float, z: float, width: int, height: int) -> tuple[float, ...]:
    """Return a point's pixel under the [3,4] `projection`, and its depth, which is 0 outside the frustum."""
    depth = projection[2, 0] * x + projection[2, 1] * y + projection[2, 2] * z + projection[2, 3]
    scale = 1 / max(depth, 1e-30)
    u = (projection[0, 0] * x + projection[0, 1] * y + projection[0, 2] * z + projection[0, 3]) * scale
    v = (projection[1, 0] * x + projection[1, 1] * y + projection[1, 2] * z + projection[1, 3]) * scale
    return u, v, depth * ((depth > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height))


@kernel
def _rasterise(corners: np.ndarray, faces: np.ndarray, face_map: np.ndarray, disparity: np.ndarray) -> None:
    """Rasterise with homogeneous edge functions, so that a face that crosses the camera plane needs no clipping."""
    height, width = face_map.shape
    edges = np.empty((3, 3))
    for face in range(len(faces)):
        left, right, top, bottom, behind_count, outcode = width + 0.0, 0.0, height + 0.0, 0.0, 0, 31
        for k in range(3):
            x, y, z = corners[faces[face, k], 0], corners[faces[face, k], 1], corners[faces[face, k], 2]
            outcode &= (x < 0) | (x > width * z) << 1 | (y < 0) << 2 | (y > height * z) << 3 | (z <= 0) << 4
            if z <= 0:
                behind_count += 1
            else:
                left, right, top, bottom = min(left, x / z), max(right, x / z), min(top, y / z), max(bottom, y / z)
        if outcode:
            continue
        if behind_count:
            left, right, top, bottom = 0.0, width + 0.0, 0.0, height + 0.0
        for k in range(3):
            a, b = faces[face, (k + 1) % 3], faces[face, (k + 2) % 3]
            for axis in range(3):
                i, j = (axis + 1) % 3, (axis + 2) % 3
                edges[k, axis] = corners[a, i] * corners[b, j] - corners[a, j] * corners[b, i]
        a = faces[face, 0]
        determinant = edges[0, 0] * corners[a, 0] + edges[0, 1] * corners[a, 1] + edges[0, 2] * corners[a, 2]
        if determinant == 0:
            continue
        scale = 1 / determinant
        for row in range(int(max(top, 0.0) + 0.5), int(min(bottom, height) + 0.5)):
            for column in range(int(max(left, 0.0) + 0.5), int(min(right, width) + 0.5)):
                total, min_weight = 0.0, 0.0
                for k in range(3):
                    weight = (edges[k, 0] * (column + 0.5) + edges[k, 1] * (row + 0.5) + edges[k, 2]) * scale
                    total, min_weight = total + weight, min(min_weight, weight)
                if min_weight >= -1e-6 * total and total > disparity[row, column]:
                    disparity[row, column], face_map[row, column] = total, face
