"""Pinhole projection, and operations on depth maps."""

import cv2
import numpy as np

from ugg4d.runtime.array_types import Intrinsics, Map, Mask, Pixels, Points, Size

EDGE_RATIO = 1.1
"""Neighbouring depths whose ratio exceeds this belong to different surfaces."""


def make_intrinsics(focal: float, size: Size) -> Intrinsics:
    """Return intrinsics with square pixels and a centred principal point."""
    return np.array([[focal, 0, size[0] / 2], [0, focal, size[1] / 2], [0, 0, 1.0]])


def resize_intrinsics(intrinsics: Intrinsics, size: Size, new_size: Size) -> Intrinsics:
    return np.diag([new_size[0] / size[0], new_size[1] / size[1], 1.0]) @ intrinsics


def make_pixel_centres(size: Size) -> Pixels:
    """Return [H,W,2]: the (x, y) of each pixel's centre."""
    centres = np.empty((size[1], size[0], 2), np.float32)
    centres[..., 0], centres[..., 1] = np.arange(size[0]) + 0.5, np.arange(size[1])[:, None] + 0.5
    return centres


def compute_pixel_rays(pixels: Pixels, intrinsics: Intrinsics) -> Points:
    """Return the camera-frame point at depth 1 for each pixel."""
    inverse = np.linalg.inv(intrinsics).astype(pixels.dtype)
    return pixels @ inverse[:, :2].T + inverse[:, 2]


def unproject_depth(depth: Map, intrinsics: Intrinsics) -> Points:
    """Return [H,W,3] camera-frame points. `intrinsics` are in the pixels of `depth`."""
    return compute_pixel_rays(make_pixel_centres((depth.shape[1], depth.shape[0])), intrinsics) * depth[..., None]


def project_points(points: Points, intrinsics: Intrinsics) -> Pixels:
    """Project camera-frame `points`. Those behind the camera get coordinates far outside the image."""
    image = points @ intrinsics.T.astype(points.dtype)
    in_front = image[..., 2:] > 1e-9
    return np.where(in_front, image[..., :2] / np.where(in_front, image[..., 2:], 1), -1e6)


def find_depth_edges(depth: Map, ratio: float = EDGE_RATIO) -> Mask:
    """Flag the pixels whose 3x3 neighbourhood has a depth ratio above `ratio`, or borders a hole."""
    kernel = np.ones((3, 3), np.uint8)
    return cv2.dilate(depth, kernel) > ratio * cv2.erode(depth, kernel)


def compute_depth_normals(depth: Map, intrinsics: Intrinsics) -> Points:
    """Return [H,W,3] camera-frame unit normals that face the camera. They are invalid on depth edges."""
    # A plane's disparity is affine in pixel coordinates, and the three coefficients give its normal.
    disparity = 1 / np.maximum(depth, 1e-12, dtype=np.float32)
    dx = cv2.Sobel(disparity, -1, 1, 0, scale=1 / 8, borderType=cv2.BORDER_REPLICATE) / disparity
    dy = cv2.Sobel(disparity, -1, 0, 1, scale=1 / 8, borderType=cv2.BORDER_REPLICATE) / disparity
    dx[:, [0, -1]] *= 2  # One-sided differences span half as far.
    dy[[0, -1]] *= 2
    y, x = (np.arange(side, dtype=np.float32) + 0.5 for side in depth.shape)
    planes = cv2.merge([dx, dy, 1 - dx * x - dy * y[:, None]])
    normals = cv2.transform(planes, -intrinsics.T)
    return normals / np.sqrt(np.einsum("ijk,ijk->ij", normals, normals))[..., None]


def resize_depth(depth: Map, size: Size) -> Map:
    """Resize bilinearly within surfaces, and by nearest neighbour at depth edges and holes."""
    depth = np.ascontiguousarray(depth, np.float32)
    if depth.shape == (size[1], size[0]):
        return depth
    smooth = cv2.resize(depth, size, interpolation=cv2.INTER_LINEAR)
    nearest = cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST_EXACT)
    edges = cv2.resize(find_depth_edges(depth).view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
    return cv2.copyTo(nearest, edges, smooth)


def resize_sparse_depth(depth: Map, size: Size) -> Map:
    """Resize like `resize_depth`, but keep isolated samples that fall between the new pixels."""
    resized = resize_depth(depth, size).copy()
    if not resized.all():
        rows, columns = np.nonzero(depth > 0)
        y = ((rows + 0.5) * size[1] / depth.shape[0]).astype(int)
        x = ((columns + 0.5) * size[0] / depth.shape[1]).astype(int)
        resized[y, x] = np.where(resized[y, x] > 0, resized[y, x], depth[rows, columns])
    return resized


def compute_median_depth(depth: np.ndarray) -> float:
    """Return the median of the positive depths, or 1 if there are none."""
    known = depth[depth > 0]
    return float(np.median(known)) if known.size else 1.0


def fill_depth_holes(depth: Map) -> Map:
    """Give each pixel of unknown depth the depth of the nearest known one."""
    holes = ~(depth > 0)
    if holes.all() or not holes.any():
        return depth
    return depth[~holes][find_nearest_known(~holes)]


def find_nearest_known(known: Mask) -> np.ndarray:
    """Return [H,W]: the index of each pixel's nearest `known` pixel, counting known pixels in raster order."""
    holes = (~known).view(np.uint8)
    return cv2.distanceTransformWithLabels(holes, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)[1] - 1
