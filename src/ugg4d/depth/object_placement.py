"""The depth of moving objects: the model's, averaged with the distance at which they touch the static ground."""

import cv2
import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import unproject_depth
from ugg4d.imaging.morphology import dilate_mask
from ugg4d.runtime.array_types import Float, Map, Mask

_MIN_PIXELS = 30
_MAX_RELIEF = 0.7  # relative to the object's size in the image plane
_GROUND_RADIUS = 14  # pixels around an object's lowest rows, in which the ground plane is fitted
_MIN_UP_COSINE = 0.5  # between the ground's normal and the image's vertical
_GAP_SCALE = 0.15  # in log depth; a larger gap below an object means hidden feet or flight


def place_objects(camera: Camera, static_depth: Map, predicted_depth: Map, mask: Mask) -> Map:
    """Return `predicted_depth`, with each component of `mask` limited in relief and moved towards the ground."""
    rays = unproject_depth(np.ones(mask.shape), camera.intrinsics)
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    depth, is_clear = predicted_depth.copy(), ~dilate_mask(mask, 2)
    for label in np.flatnonzero(np.bincount(labels[mask], minlength=count) >= _MIN_PIXELS):
        region = labels == label
        # The model blends thin parts with the background, but an object is hardly deeper than it is wide.
        log_depth, limit = np.log(depth[region]), _MAX_RELIEF * np.sqrt(region.sum()) / camera.intrinsics[0, 0]
        front = np.quantile(log_depth, 0.3)
        depth[region] = np.exp(front + limit * np.tanh((log_depth - front) / limit))
        offset = _compute_contact_offset(rays, static_depth, depth, region, is_clear)
        # Both estimates are about equally accurate: feet are often missing from the mask, or ahead of the body.
        depth[region] *= np.exp(offset / 2 / (1 + (max(offset, 0) / _GAP_SCALE) ** 2))
    return depth


def _compute_contact_offset(
    rays: Float[np.ndarray, "h w 3"], static_depth: Map, depth: Map, region: Mask, is_clear: Mask
) -> float:
    """An upright object is as far away, measured along the ground, as the ground under its lowest pixels."""
    top, bottom = np.flatnonzero(region.any(1))[[0, -1]]
    base = region & (np.arange(len(region)) >= bottom - 0.1 * (bottom - top))[:, None]
    ground = dilate_mask(base, _GROUND_RADIUS) & is_clear
    if ground.sum() < _MIN_PIXELS or (plane := _fit_ground(rays[ground], static_depth[ground])) is None:
        return 0.0
    vertical = plane / np.linalg.norm(plane)
    horizontal = np.linalg.norm(rays - (rays @ vertical)[..., None] * vertical, axis=-1)
    contact = np.quantile(horizontal[base] / (rays[base] @ plane).clip(1e-6), 0.1)
    offset = float(np.log(contact / np.median((horizontal * depth)[region])))
    # The ground behind an object that the frame cuts off is only an upper bound of its distance.
    return min(offset, 0.0) if bottom == len(region) - 1 else offset


def _fit_ground(rays: Float[np.ndarray, "N 3"], depth: Float[np.ndarray, " N"]) -> Float[np.ndarray, " 3"] | None:
    """Return the plane whose product with a ray is its inverse depth, or None if it does not face upwards."""
    weights = np.ones(len(depth))
    for _ in range(5):
        plane = np.linalg.lstsq(rays * (weights * depth)[:, None], weights)[0]
        weights = 1 / np.sqrt(1 + np.square((rays @ plane * depth - 1) / 0.02))
    return plane if plane[1] > _MIN_UP_COSINE * np.linalg.norm(plane) else None
