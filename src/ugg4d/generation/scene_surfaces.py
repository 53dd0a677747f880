"""Split the frames of a solved scene into static and moving surfaces."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.projection import fill_depth_holes, resize_depth
from ugg4d.geometry.viewport import limit_size
from ugg4d.imaging.filters import dilate_foreground
from ugg4d.imaging.masks import resize_mask
from ugg4d.imaging.morphology import compute_distance_to
from ugg4d.render.surface import MESH_CELLS, Surface, compute_cut_threshold, compute_shift_per_disparity
from ugg4d.runtime.array_types import Map, Mask
from ugg4d.scene_data import SceneData

_HALO_WIDTH = 0.012
"""In image sides: how far a moving object's colour may reach outside its mask."""
_SHADOW_ERROR, _SHADOW_RANGE = 0.12, 0.045
"""In image sides: the error beside a moving object, for its shadow and unmasked parts, and its range of decay."""
_MASKED_ERROR = 0.2
_MOVING_CUT_RATIO = 0.3
_BORDER_EXTENSION = 0.08
"""In image sides."""


@dataclass(frozen=True)
class FrameGeometry:
    """A frame's maps, at one size."""

    disparity: Map
    moving_distance: Map
    """The distance to the outline of the moving objects, in image sides: negative inside them."""
    masked: Mask

    @staticmethod
    def from_scene(scene: SceneData, frame: int, fallback_depth: float, max_cells: int = MESH_CELLS) -> "FrameGeometry":
        """`fallback_depth` is used if the frame has none."""
        depth = scene.maps.depth[frame]
        size = limit_size(depth.shape[::-1], max_cells)
        depth = (
            resize_depth(fill_depth_holes(depth), size) if depth.any() else np.full(size[::-1], fallback_depth, "f4")
        )
        moving = resize_mask(scene.maps.motion[frame], size)
        masked = np.zeros_like(moving) if scene.masks is None else resize_mask(~scene.masks[frame], size)
        return FrameGeometry(dilate_foreground(1 / depth), _compute_signed_distance(moving), masked)

    def mark_moving(self, mask: Mask) -> "FrameGeometry":
        """Treat the masked pixels in `mask` as moving objects."""
        distance = np.minimum(self.moving_distance, _compute_signed_distance(self.masked & mask))
        return replace(self, moving_distance=distance, masked=self.masked & ~mask)

    @property
    def has_motion(self) -> bool:
        return bool(self.moving_distance.min() < 0)


def _compute_signed_distance(mask: Mask) -> Map:
    if not mask.any():
        return np.ones(mask.shape, np.float32)
    distance = np.where(mask, 0.5 - compute_distance_to(~mask), compute_distance_to(mask) - 0.5)
    return (distance / np.float32(np.sqrt(mask.size))).clip(-1, 1)


def build_clean_surface(view: PosedImage, geometry: FrameGeometry, baseline: float) -> Surface:
    """Return the static scene of `view` without any trace of the moving objects, for a camera `baseline` away."""
    error = _SHADOW_ERROR * np.exp(-geometry.moving_distance.clip(0) / _SHADOW_RANGE) + _MASKED_ERROR * geometry.masked
    static = replace(view, disparity=view.disparity * (geometry.moving_distance > _HALO_WIDTH))
    return Surface.from_view(static, compute_cut_threshold(view, baseline), error)


def build_static_surface(view: PosedImage, geometry: FrameGeometry, baseline: float) -> Surface:
    """Return the surface behind the moving one. Their halo is cut out only as far as parallax would expose it."""
    disparity = view.disparity
    if geometry.has_motion:
        shift = compute_shift_per_disparity(view, baseline) * float(np.median(disparity[geometry.moving_distance < 0]))
        disparity = disparity * (geometry.moving_distance > min(_HALO_WIDTH, shift / 2 - _HALO_WIDTH))
    error = _MASKED_ERROR * geometry.masked
    return Surface.from_view(replace(view, disparity=disparity), compute_cut_threshold(view, baseline), error)


def build_moving_surface(view: PosedImage, geometry: FrameGeometry, matte: Map) -> Surface:
    """Return the moving objects, with `matte` at the image's size as their opacity."""
    distance = geometry.moving_distance
    disparity = cv2.medianBlur(fill_depth_holes(view.disparity * (distance < 0)), 5)
    image = cv2.merge([*cv2.split(view.image), cv2.convertScaleAbs(matte, alpha=255)])
    cut_threshold = _MOVING_CUT_RATIO * float(np.median(disparity[distance < 0]))
    moving = PosedImage(view.camera, image, disparity * (distance < _HALO_WIDTH))
    is_cropped = min(distance[[0, -1]].min(), distance[:, [0, -1]].min()) < 0
    return Surface.from_view(_extend_past_borders(moving) if is_cropped else moving, cut_threshold)


def _extend_past_borders(view: PosedImage) -> PosedImage:
    """Continue `view` outside its frame, fading out, so that an object that the frame crops does not end in an edge."""
    cells = round(_BORDER_EXTENSION * np.sqrt(view.disparity.size))
    x, y = (cells * np.divide(view.camera.size, view.disparity.shape[::-1])).round().astype(int).tolist()
    image = cv2.copyMakeBorder(view.image, y, y, x, x, cv2.BORDER_REPLICATE)
    for alpha, width in ((image[..., 3], y), (image[..., 3].T, x)):
        ramp = np.linspace(0, 2, width, dtype=np.float32).clip(0, 1)[:, None]
        alpha[:width], alpha[: -width - 1 : -1] = alpha[:width] * ramp, alpha[: -width - 1 : -1] * ramp
    return PosedImage(view.camera.pad(x, y), image, np.pad(view.disparity, cells, "edge"))
