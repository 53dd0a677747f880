"""Segment a subject that rotates in front of a static background, given its cameras and depth."""

from collections.abc import Sequence

import cv2
import numpy as np

from ugg4d.depth.propagation import GreyView, compute_photometric_error
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import compute_rotation_angle
from ugg4d.geometry.projection import fill_depth_holes
from ugg4d.imaging.morphology import dilate_mask
from ugg4d.runtime.array_types import Map, Mask, Points, Poses

_MIN_ROTATION = 5.0  # degrees
_NOISE = 2.0  # grey levels
_PATCH = (7, 7)
_REPROJECTION_MARGIN = 0.025  # of the longer side: the error of a point projected from another view
_MIN_PATCH_POINTS = 8  # sparser points are depth outliers


def select_rotated_views(c2w: Poses, index: int) -> list[int]:
    """Return the nearest camera on each side of `index` that is rotated by more than `_MIN_ROTATION`."""
    rotated = np.flatnonzero(compute_rotation_angle(c2w[index, :3, :3].T @ c2w[:, :3, :3]) > _MIN_ROTATION)
    split = int(np.searchsorted(rotated, index))
    return rotated[max(split - 1, 0) : split + 1].tolist()


def classify_rotating_pixels(view: GreyView, depth: Map, others: Sequence[GreyView]) -> tuple[Mask, Mask]:
    """Return the masks of pixels that match `others` clearly better under rigid flow, and under zero flow."""
    flows = [(other.grey, view.camera.compute_rigid_flow(other.camera, fill_depth_holes(depth))) for other in others]
    rotated_error, static_error = (
        np.min([compute_photometric_error(view.grey, grey, factor * flow) for grey, flow in flows], 0)
        for factor in (1, 0)
    )
    rotating, static = (
        cv2.blur((2 * better + _NOISE < worse).astype(np.float32), _PATCH) > 0.6
        for better, worse in ((rotated_error, static_error), (static_error, rotated_error))
    )
    return rotating & (depth > 0), static


def compute_subject_mask(camera: Camera, points: Points, rotating: Mask, static: Mask) -> Mask:
    """Return the convex hulls of `rotating` and of the subject's projected `points`, minus `static`.

    Textureless background fits any depth, so only the hull distinguishes textureless parts of the subject from it.
    """
    pixels, (width, height) = camera.project(points)[0], camera.size
    counts = np.histogram2d(pixels[:, 1], pixels[:, 0], (height, width), [(0, height), (0, width)])[0]
    dense = (counts > 0) & (cv2.boxFilter(counts, -1, _PATCH, normalize=False) > _MIN_PATCH_POINTS)
    eroded_hull = ~dilate_mask(~_fill_convex_hull(dense), _REPROJECTION_MARGIN * max(camera.size))
    return (_fill_convex_hull(rotating) | eroded_hull) & ~dilate_mask(static, 1)


def _fill_convex_hull(mask: Mask) -> Mask:
    hull = np.zeros(mask.shape, np.uint8)
    if mask.any():
        cv2.fillConvexPoly(hull, cv2.convexHull(cv2.findNonZero(mask.view(np.uint8))), 1)
    return hull.view(bool)
