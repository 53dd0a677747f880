"""Follow every pixel of one frame's moving objects through the other frames."""

from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.geometry.projection import fill_depth_holes, make_pixel_centres, resize_depth
from ugg4d.geometry.viewport import downsample_image
from ugg4d.imaging.morphology import dilate_mask, interpolate_push_pull
from ugg4d.matching.optical_flow import compute_dis_flow, compute_round_trip_error, warp_image
from ugg4d.runtime.array_types import Float32, Flow, Grey, Map, Mask, Pixels, Size
from ugg4d.scene_data import SceneData

_CROP_MARGIN, _OCCLUDER_MARGIN = 16, 6
_OCCLUDER_RATIO = 1.15
_TEMPLATE_RATE = 0.1
"""The fraction of the template that each frame replaces, so that it follows changes of pose and lighting."""
_GREY_SIGMA, _ROUND_TRIP_SIGMA = 14.0, 2.0
"""In grey levels and in pixels."""
_MIN_VISIBLE_CONFIDENCE = 0.15


@dataclass(frozen=True)
class TrackingFrame:
    grey: Grey
    motion: Mask
    log_depth: Map
    """Of the nearest moving object."""
    support: Float32[np.ndarray, "H W 2"]
    """1 where a moving point may be visible, and 1 where no static occluder is near enough to disturb its flow."""

    @staticmethod
    def from_scene(scene: SceneData, frame: int, size: Size) -> "TrackingFrame":
        image = downsample_image(scene.frames.get_reduced(size)[frame], size)
        grey, motion = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), scene.compute_matte(frame, image) > 0.5
        interior = ~dilate_mask(~motion, 2)
        depth = resize_depth(scene.maps.depth[frame], size)
        object_depth = fill_depth_holes(depth * (interior if interior.any() else motion if motion.any() else True))
        occluder = ~motion & (_OCCLUDER_RATIO * depth < object_depth)
        on_object = dilate_mask(motion, 2) & ~occluder
        support = np.dstack([on_object, on_object & ~dilate_mask(occluder, _OCCLUDER_MARGIN)]).astype(np.float32)
        return TrackingFrame(grey, motion, np.log(object_depth.clip(1e-12)), support)


@dataclass(frozen=True)
class FrameStep:
    """The flow between two consecutive frames, which all tracked objects share."""

    target: TrackingFrame
    flow: Flow
    confidence: Map

    @staticmethod
    def from_frames(source: TrackingFrame, target: TrackingFrame) -> "FrameStep":
        forward = compute_dis_flow(source.grey, target.grey, "quick")
        backward = compute_dis_flow(target.grey, source.grey, "quick")
        error = compute_round_trip_error(forward, backward) / np.float32(_ROUND_TRIP_SIGMA)
        is_clear = source.support[..., 1] * warp_image(target.support[..., 1], forward)
        return FrameStep(target, forward, is_clear / (1 + error * error))


class ObjectFlow:
    """The positions, in the latest frame, of the pixels in a box about the moving objects of a reference frame.

    Each step adds the flow between consecutive frames, and then removes its drift by matching a template of the box.
    An occluded pixel moves with the visible ones around it, so it is found again when it reappears.
    """

    def __init__(self, reference: TrackingFrame) -> None:
        x, y, width, height = cv2.boundingRect(reference.motion.view(np.uint8))
        box = np.s_[
            max(y - _CROP_MARGIN, 0) : y + height + _CROP_MARGIN, max(x - _CROP_MARGIN, 0) : x + width + _CROP_MARGIN
        ]
        self._positions = make_pixel_centres(reference.grey.shape[::-1])[box] - np.float32(0.5)
        self._grid = self._positions
        self._mask, self._template = reference.motion[box], reference.grey[box].astype(np.float32)
        self._reference_log_depth = reference.log_depth[box]
        self._depth_change = np.zeros(self._mask.shape, np.float32)
        self._velocity, self._confidence = np.zeros_like(self._positions), self._mask.astype(np.float32)

    def advance(self, step: FrameStep) -> None:
        previous, target = self._positions, step.target
        weight = self._confidence * self._sample(step.confidence)
        self._positions = previous + self._interpolate(self._sample(step.flow), weight, self._velocity)

        correction = compute_dis_flow(self._template.round().astype(np.uint8), self._sample(target.grey))
        corrected = warp_image(self._positions, correction)
        before, after = self._compute_similarity(target, self._positions), self._compute_similarity(target, corrected)
        is_clear = self._sample(target.support, border=cv2.BORDER_CONSTANT)[..., 1]
        change = (corrected - self._positions) * (after > before)[..., None]
        self._positions += cv2.GaussianBlur(
            self._interpolate(change, np.maximum(before, after) * is_clear, 0 * change), (0, 0), 2
        )

        # Occluded pixels take their neighbours' whole displacement, so that errors do not accumulate while hidden.
        displacement = self._positions - self._grid
        weight = is_clear * self._compute_similarity(target, self._positions)
        self._positions += (1 - is_clear[..., None]) * (
            self._interpolate(displacement, weight, displacement) - displacement
        )

        self._confidence, self._velocity = self._compute_similarity(target, self._positions), self._positions - previous
        self._template += _TEMPLATE_RATE * self._confidence * (self._sample(target.grey) - self._template)
        change = self._sample(target.log_depth) - self._reference_log_depth
        self._depth_change = self._interpolate(change, self._confidence, self._depth_change)

    def locate_points(self, pixels: Pixels) -> tuple[Pixels, np.ndarray, np.ndarray]:
        """Return the current pixels, depths and visibility of the points at `pixels` of the reference frame."""
        maps = np.dstack([self._positions + 0.5, self._reference_log_depth + self._depth_change, self._confidence])
        offsets = (pixels - 0.5 - self._grid[0, 0]).astype(np.float32)
        samples = np.concatenate(
            [
                cv2.remap(maps, chunk[None], None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)[0]
                for chunk in np.array_split(offsets, len(offsets) // 30_000 + 1)
            ]
        )
        return samples[:, :2], np.exp(samples[:, 2]), samples[:, 3] > _MIN_VISIBLE_CONFIDENCE

    def _sample(
        self, values: np.ndarray, positions: Pixels | None = None, border: int = cv2.BORDER_REPLICATE
    ) -> np.ndarray:
        return cv2.remap(
            values, self._positions if positions is None else positions, None, cv2.INTER_LINEAR, borderMode=border
        )

    def _compute_similarity(self, frame: TrackingFrame, positions: Pixels) -> Map:
        """Return, from 0 to 1, how well each object pixel's neighbourhood in `frame` matches the template."""
        mask = self._mask.astype(np.float32)
        error = cv2.blur(np.abs(self._sample(frame.grey, positions) - self._template) * mask, (5, 5))
        error /= _GREY_SIGMA * (cv2.blur(mask, (5, 5)) + 1e-3)
        on_object = self._sample(frame.support, positions, cv2.BORDER_CONSTANT)[..., 0]
        return mask * on_object / (1 + error**4)

    def _interpolate(self, values: np.ndarray, weight: Map, fallback: np.ndarray) -> np.ndarray:
        """Replace the `values` of low `weight` by their neighbours', or all by `fallback` if the object is hidden."""
        return interpolate_push_pull(values, weight) if weight.sum() > 0.02 * self._mask.sum() else fallback
