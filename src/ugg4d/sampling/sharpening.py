"""Sharpening of sampled depth with the model's detail decoder and an optional external depth model."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ugg4d.geometry.poses import normalise_vectors
from ugg4d.geometry.projection import fill_depth_holes
from ugg4d.geometry.vanishing_points import detect_line_segments, estimate_focal_from_lines
from ugg4d.geometry.viewport import compute_size_for_area, limit_size, resize_image
from ugg4d.model.detail import STRIDE, Detail, DetailDecoder
from ugg4d.model.model import Model
from ugg4d.observation import Observation
from ugg4d.options import ReconstructOptions, SamplingOptions
from ugg4d.runtime.array_types import Image, Map, Size
from ugg4d.runtime.arrays import to_torch_device
from ugg4d.runtime.stack import SparseStack, Stack
from ugg4d.sampling.window import Window

if TYPE_CHECKING:
    from ugg4d.model.depth_prior import DepthPrior

_PHOTO_PIXELS, _FRAME_PIXELS = 720 * 540, 448 * 336
MOVING_FRAME_PIXELS = 368 * 276
"""Lower than `_FRAME_PIXELS`, because every keyframe with a moving object is decoded."""
_LOW_PASS_SIGMA = 0.026  # as a fraction of sqrt(image area)
_PREDICTION_WEIGHTS = np.array([0.3, 0.2, 0.2], np.float32)  # decoded mirrored, sampled, and sampled mirrored
_MAX_LOG_DEPTH_DIFFERENCE = 0.4  # a larger difference means a displaced depth edge


def sample_single_image(model: Model, image: Image, options: SamplingOptions) -> tuple[Map, float]:
    """Return the model's depth for `image`, and the focal length divided by the image's long side."""
    observation = Observation(SparseStack([0], Stack.wrap([image])), length=model.config.inference.sparse_frames)
    sample = next(Window(model, observation, options, observed_only=True).draw_samples([0]))
    return sample.depth[0], sample.intrinsics[0, 0, 0] / max(image.shape[:2])


@dataclass(frozen=True)
class DepthSharpener:
    """Each method takes an image with its sampled `depth` and `focal` length (divided by the long side)."""

    model: Model
    options: ReconstructOptions
    decoder: DetailDecoder | None
    prior: "DepthPrior | None"

    @staticmethod
    def from_model(model: Model, options: ReconstructOptions) -> "DepthSharpener":
        prior = None
        if options.prior:
            from ugg4d.model.depth_prior import load_depth_prior

            prior = load_depth_prior(options.prior, to_torch_device(model.device))
        return DepthSharpener(model, options, model.detail if options.refine else None, prior)

    def __bool__(self) -> bool:
        return bool(self.decoder or self.prior)

    def get_photo_size(self, image_size: Size) -> Size | None:
        return compute_size_for_area(image_size, _PHOTO_PIXELS, STRIDE) if self else None

    def sharpen_frame(self, image: Image, depth: Map, focal: float, features: np.ndarray | None = None) -> Detail:
        """Sharpen one of many frames at reduced resolution. `features` must be computed for `MOVING_FRAME_PIXELS`."""
        pixel_count = _FRAME_PIXELS if features is None else MOVING_FRAME_PIXELS
        return self._apply_prior(image, self._decode_detail(image, depth, focal, pixel_count, features))

    def sharpen_photo(self, image: Image, depth: Map, focal: float) -> Detail:
        """Sharpen at full resolution, averaged with the sampled depth and the mirrored image's, whose errors differ."""
        detail = replace(self._decode_detail(image, depth, focal, _PHOTO_PIXELS), alternatives=(depth,))
        if self.decoder:
            mirrored = cv2.flip(image, 1)
            mirrored_depth, mirrored_focal = sample_single_image(self.model, mirrored, self.options)
            mirrored_detail = self._decode_detail(mirrored, mirrored_depth, mirrored_focal, _FRAME_PIXELS)
            detail = _average_predictions(detail, mirrored_detail, depth, mirrored_depth)
            detail = replace(detail, focal=_refine_focal(image, detail))
        return self._apply_prior(image, detail)

    def _decode_detail(
        self, image: Image, depth: Map, focal: float, pixel_count: int, features: np.ndarray | None = None
    ) -> Detail:
        if self.decoder is None:
            return Detail(depth, np.zeros(depth.shape, bool), focal)
        return self.decoder(image, fill_depth_holes(depth), focal, pixel_count, features)

    def _apply_prior(self, image: Image, detail: Detail) -> Detail:
        return self.prior(image, detail) if self.prior else detail


def _refine_focal(image: Image, detail: Detail) -> float:
    assert detail.up is not None
    size = limit_size((image.shape[1], image.shape[0]), _PHOTO_PIXELS)
    segments = (detect_line_segments(resize_image(image, size)) - np.divide(size, 2)) / max(size)
    return estimate_focal_from_lines(segments, detail.focal, detail.up)


def _average_predictions(detail: Detail, mirrored: Detail, sampled: Map, mirrored_sampled: Map) -> Detail:
    """Average the low frequencies of the four predictions' log depth, and keep the edges of `detail`."""
    assert detail.up is not None and mirrored.up is not None
    others, size = (cv2.flip(mirrored.depth, 1), sampled, cv2.flip(mirrored_sampled, 1)), mirrored.depth.shape[::-1]
    log_ratios = np.array([cv2.resize(np.log(fill_depth_holes(depth)), size) for depth in others])
    log_ratios -= cv2.resize(np.log(detail.depth), size, interpolation=cv2.INTER_AREA)
    log_ratios -= np.median(log_ratios[:, ::4, ::4], (1, 2), keepdims=True)
    mean = np.tensordot(_PREDICTION_WEIGHTS, log_ratios.clip(-_MAX_LOG_DEPTH_DIFFERENCE, _MAX_LOG_DEPTH_DIFFERENCE), 1)
    correction = cv2.resize(cv2.GaussianBlur(mean, (0, 0), _LOW_PASS_SIGMA * mean.size**0.5), detail.depth.shape[::-1])
    return replace(
        detail,
        depth=detail.depth * np.exp(correction * ~detail.sky),
        alternatives=(detail.depth, *others),
        focal=(detail.focal * mirrored.focal) ** 0.5,
        up=normalise_vectors(detail.up + mirrored.up * (-1, 1, 1)),
    )
