"""Slice a frame's moving objects by depth into mattes, which a renderer can place as holdout cards."""

import cv2
import numpy as np

from ugg4d.geometry.projection import fill_depth_holes, resize_depth
from ugg4d.imaging.morphology import dilate_mask
from ugg4d.runtime.array_types import Image, Series
from ugg4d.scene_data import SceneData

SLICE_COUNT = 3
_CLUSTER_ITERATIONS = 5


def slice_matte(scene: SceneData, frame: int) -> tuple[Image, Series | None]:
    """Return the matte with one slice in each channel, and each slice's depth; None if nothing moves."""
    matte, motion = scene.matte[frame], scene.maps.motion[frame]
    depth = resize_depth(scene.maps.depth[frame], motion.shape[::-1]) * motion
    if not depth.any():
        return np.zeros((*matte.shape, SLICE_COUNT), np.uint8), None
    values = np.log(depth[depth > 0])
    near, far = np.quantile(values, [0.05, 0.95])
    centres = np.linspace(near, far, SLICE_COUNT)
    for _ in range(_CLUSTER_ITERATIONS):
        labels = np.abs(values[:, None] - centres).argmin(1)
        centres = np.array([np.median(values[labels == i]) if i in labels else c for i, c in enumerate(centres)])
    labels = np.abs(np.log(fill_depth_holes(depth))[..., None] - centres).argmin(-1).astype(np.uint8)
    labels = cv2.resize(labels, matte.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    # The slices overlap, or filtering would leave a transparent seam between them.
    channels = [cv2.convertScaleAbs(matte * dilate_mask(labels == i, 2), alpha=255) for i in range(SLICE_COUNT)]
    return cv2.merge(channels), np.exp(centres)
