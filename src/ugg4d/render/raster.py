"""Convert depth maps to meshes, and rasterise them in another camera with a z-buffer."""

from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.runtime.array_types import Float, Float32, Float64, Map, Mask, Pixels
from ugg4d.runtime.kernels import kernel, scalar_kernel, strict_kernel

_CUT_RATIO = 0.06
"""Neighbouring cells whose disparities differ by this fraction belong to different surfaces."""
_NEAR_PLANE = 0.02
"""Geometry closer than this fraction of its depth in the mesh's own camera is clipped."""
_BATCH = 128
"""Quads that are projected together, so that the compiler can vectorise the loop."""
_Y_OFFSET, _D_OFFSET = 4 * _BATCH, 8 * _BATCH


@dataclass(frozen=True)
class DepthMesh:
    """One quad per pixel of a disparity map. The quads of a surface have common corners, so it has no cracks."""

    camera: Camera
    corners: Float[np.ndarray, "h w 4"]
    """Each quad's corner disparities, in row-major order; 0 where there is no quad."""

    @staticmethod
    def from_disparity(disparity: Map, camera: Camera, cut_threshold: float | None = None) -> "DepthMesh":
        """Build the mesh. `disparity` is 1 / depth over the whole image of `camera`, and 0 in holes.

        Neighbours are disconnected if they differ by more than `cut_threshold`, or by default by `_CUT_RATIO`.
        """
        # Distant points have little relative parallax, so a ground plane stays connected up to the horizon.
        if cut_threshold is None:
            min_gap, gap_ratio = _CUT_RATIO * np.median(disparity[::4, ::4]), _CUT_RATIO
        else:
            min_gap, gap_ratio = cut_threshold, 0.0
        corners = _join_corners(np.pad(disparity, 1, "edge"), float(min_gap), gap_ratio)
        return DepthMesh(camera.resize_like(disparity), corners)

    @property
    def cut_mask(self) -> Mask:
        """Cells that are disconnected from at least one neighbour."""
        disconnected = self.corners[:-1, :-1, 3] != self.corners[1:, 1:, 0]
        return np.pad(disconnected | (self.corners[:-1, 1:, 2] != self.corners[1:, :-1, 1]), (0, 1))


class Framebuffer:
    """For each pixel of a camera, the nearest surface's disparity (0 if none) and its position in the mesh's cells."""

    def __init__(self, camera: Camera) -> None:
        self.camera = camera
        self.disparity: Map = np.zeros(camera.size[::-1], np.float32)
        self.texels: Pixels = np.zeros((*camera.size[::-1], 2), np.float32)

    def draw(self, mesh: DepthMesh) -> "Framebuffer":
        transfer = mesh.camera.compute_transfer_matrix(self.camera)
        _rasterise_quads(mesh.corners, transfer, self.disparity, self.texels)
        return self

    def sample_texture(self, texture: np.ndarray, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
        return cv2.remap(texture, self.texels, None, interpolation, borderMode=cv2.BORDER_REPLICATE)


def warp_depth(depth: Map, values: Map, source: Camera, target: Camera) -> tuple[Map, Map]:
    """Warp `depth` and per-pixel `values` from `source` to `target`; 0 where nothing projects.

    The inputs cover the whole image of `source` at any resolution. The outputs have the size of `target`.
    """
    framebuffer = Framebuffer(target).draw(DepthMesh.from_disparity(_invert_positive(depth), source))
    return _invert_positive(framebuffer.disparity), framebuffer.sample_texture(values, cv2.INTER_NEAREST) * (
        framebuffer.disparity > 0
    )


def _invert_positive(values: Map) -> Map:
    return (values > 0) / np.maximum(values, 1e-20, dtype=np.float32)


@strict_kernel
def _join_corners(padded: Float32[np.ndarray, "h+2 w+2"], min_gap: float, gap_ratio: float) -> np.ndarray:
    """Group the four cells at each corner by surface, and give each cell its group's mean disparity there."""
    corners = np.empty((*padded.shape, 4), np.float32)
    cells = np.empty(4, np.float32)
    for y in range(padded.shape[0] - 1):
        for x in range(padded.shape[1] - 1):
            a, b, c, d = padded[y, x], padded[y, x + 1], padded[y + 1, x], padded[y + 1, x + 1]
            low, high = min(a, b, c, d), max(a, b, c, d)
            gap = max(min_gap, gap_ratio * high)
            cells[0], cells[1], cells[2], cells[3] = a, b, c, d
            for k in range(4):
                mean = (a + b + c + d) / 4
                if low == 0 or high - low > gap:
                    mean = _average_connected_cells(cells, cells[k], gap)
                corners[y + k // 2, x + k % 2, 3 - k] = mean
    return corners[1:-1, 1:-1].copy()


@strict_kernel
def _average_connected_cells(cells: np.ndarray, start: float, gap: float) -> float:
    """Return the mean of the `cells` connected to `start` by steps of at most `gap`; 0 if `start` is a hole."""
    if start == 0:
        return 0.0
    low = high = start
    for _ in range(3):
        total, count = 0.0, 0
        for cell in cells:
            if cell > 0 and low - gap <= cell <= high + gap:
                low, high, total, count = min(low, cell), max(high, cell), total + cell, count + 1
    return total / count


@kernel
def _rasterise_quads(
    corners: Float32[np.ndarray, "h w 4"],
    transfer: Float64[np.ndarray, "3 4"],
    disparity: Float32[np.ndarray, "H W"],
    texels: Float32[np.ndarray, "H W 2"],
) -> None:
    height, width = disparity.shape
    projected, boxes = np.empty(12 * _BATCH), np.empty(4 * _BATCH, np.int32)
    for row in range(corners.shape[0]):
        for first_column in range(0, corners.shape[1], _BATCH):
            count = min(_BATCH, corners.shape[1] - first_column)
            batch = corners[row, first_column : first_column + count].reshape(-1)
            _project_quads(batch, count, first_column, row, transfer, projected)
            for quad in range(count):
                a, b = projected[quad], projected[quad + _BATCH]
                c, d = projected[quad + 2 * _BATCH], projected[quad + 3 * _BATCH]
                boxes[quad], boxes[quad + _BATCH] = _compute_pixel_range(a, b, c, d, width)
                a, b = projected[quad + _Y_OFFSET], projected[quad + _Y_OFFSET + _BATCH]
                c, d = projected[quad + _Y_OFFSET + 2 * _BATCH], projected[quad + _Y_OFFSET + 3 * _BATCH]
                boxes[quad + 2 * _BATCH], boxes[quad + 3 * _BATCH] = _compute_pixel_range(a, b, c, d, height)
            for quad in range(count):
                left, right = boxes[quad], boxes[quad + _BATCH]
                upper, lower = boxes[quad + 2 * _BATCH], boxes[quad + 3 * _BATCH]
                min_disparity = min(
                    min(projected[quad + _D_OFFSET], projected[quad + _D_OFFSET + _BATCH]),
                    min(projected[quad + _D_OFFSET + 2 * _BATCH], projected[quad + _D_OFFSET + 3 * _BATCH]),
                )
                if (
                    (left >= right)
                    | (upper >= lower)
                    | (min_disparity < 0)
                    | (corners[row, np.uint64(first_column + quad), 0] == 0)
                ):
                    continue
                # Each triangle spans from its right-angled corner `a`, across to `b` and down or up to `c`.
                for corner in range(2):
                    a = np.uint64(quad + 3 * corner * _BATCH)
                    b, c = np.uint64(quad + (1 + corner) * _BATCH), np.uint64(quad + (2 - corner) * _BATCH)
                    xs, ys, ds, sign = projected, projected[_Y_OFFSET:], projected[_D_OFFSET:], 1.0 - 2 * corner
                    ax, ay, ad = xs[a], ys[a], ds[a]
                    bx, by, bd = xs[b] - ax, ys[b] - ay, ds[b] - ad
                    cx, cy, cd = xs[c] - ax, ys[c] - ay, ds[c] - ad
                    area = bx * cy - by * cx
                    if area < 1e-9:  # back-facing
                        continue
                    inverse = 1 / area
                    for y in range(np.uint32(upper), np.uint32(lower)):
                        for x in range(np.uint32(left), np.uint32(right)):
                            s = ((x - ax) * cy - (y - ay) * cx) * inverse
                            t = ((y - ay) * bx - (x - ax) * by) * inverse
                            pixel_disparity = ad + s * bd + t * cd
                            if (min(min(s, t), 1 - s - t) > -1e-6) & (pixel_disparity > disparity[y, x]):
                                disparity[y, x] = pixel_disparity
                                texels[y, x, 0] = first_column + quad + corner + sign * s - 0.5
                                texels[y, x, 1] = row + corner + sign * t - 0.5


@kernel
def _project_quads(
    corners: np.ndarray, count: int, first_column: int, row: int, transfer: np.ndarray, projected: np.ndarray
) -> None:
    """Project the corners of a batch of quads. Their disparity is negative in front of the near plane."""
    to_x = transfer[0, 0], transfer[0, 1], transfer[0, 2], transfer[0, 3]
    to_y = transfer[1, 0], transfer[1, 1], transfer[1, 2], transfer[1, 3]
    to_z = transfer[2, 0], transfer[2, 1], transfer[2, 2], transfer[2, 3]
    for quad in range(count):
        for k in range(4):
            u, v, d = np.float64(np.int32(first_column + quad + k % 2)), np.float64(row + k // 2), corners[4 * quad + k]
            z = to_z[0] * u + to_z[1] * v + to_z[2] + to_z[3] * d
            scale = 1 / max(z, _NEAR_PLANE)
            projected[quad + k * _BATCH] = (to_x[0] * u + to_x[1] * v + to_x[2] + to_x[3] * d) * scale - 0.5
            projected[quad + k * _BATCH + _Y_OFFSET] = (to_y[0] * u + to_y[1] * v + to_y[2] + to_y[3] * d) * scale - 0.5
            projected[quad + k * _BATCH + _D_OFFSET] = d * scale if z > _NEAR_PLANE else -1.0


@scalar_kernel
def _compute_pixel_range(a: float, b: float, c: float, d: float, side: int) -> tuple[np.int32, np.int32]:
    """Return the half-open range of pixels between the four coordinates, clipped to `side`."""
    low, high = np.ceil(min(min(a, b), min(c, d)) - 1e-6), max(max(a, b), max(c, d)) + 1 + 1e-6
    return np.int32(min(max(low, 0.0), side)), np.int32(min(max(high, 0.0), side))
