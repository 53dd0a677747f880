"""PSNR, SSIM and LPIPS."""

import os
import warnings
from pickle import UnpicklingError
from typing import Literal
from unittest.mock import patch

import cv2
import numpy as np
import torch
from torchmetrics.image import LearnedPerceptualImagePatchSimilarity

from ugg4d.evaluation.metrics import Metrics
from ugg4d.runtime.array_types import Image

_MAX_PSNR = 100.0
_SSIM_WINDOW = 7


def compute_psnr(predicted: Image, truth: Image) -> float:
    squared_error = np.square(predicted.astype(float) - truth).mean() / 255**2
    return float(-10 * np.log10(max(squared_error, 10 ** (-_MAX_PSNR / 10))))


def compute_ssim(predicted: Image, truth: Image) -> float:
    """Return SSIM with scikit-image's defaults: a uniform window, sample covariance, and no partial windows."""
    border, correction = _SSIM_WINDOW // 2, _SSIM_WINDOW**2 / (_SSIM_WINDOW**2 - 1)
    x, y = predicted / 255, truth / 255
    mean_x, mean_y, mean_squares, mean_product = (
        cv2.blur(values, (_SSIM_WINDOW, _SSIM_WINDOW))[border:-border, border:-border]
        for values in (x, y, x * x + y * y, x * y)
    )
    squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * correction * (mean_product - product) + 0.03**2) / (
        correction * (mean_squares - squares) + 0.03**2
    )
    return float((luminance * structure).mean())


class ImageMetrics:
    def __init__(self, backbone: Literal["vgg", "alex", "squeeze", "none"], device: torch.device) -> None:
        self._device, self._lpips = device, None
        self.lpips = "not asked for"
        """The backbone's name, or the reason that LPIPS is not computed. Stored in run.json."""
        if backbone != "none":
            try:
                self._lpips = _load_lpips(backbone).to(device)
                self.lpips = backbone
            except (OSError, RuntimeError, EOFError, UnpicklingError) as error:
                self.lpips = f"unavailable: could not get the weights of {backbone} ({type(error).__name__})"

    @torch.no_grad()
    def __call__(self, predicted: Image, truth: Image) -> Metrics:
        metrics = {"psnr": compute_psnr(predicted, truth), "ssim": compute_ssim(predicted, truth)}
        if self._lpips is not None:
            metrics["lpips"] = float(self._lpips(self._to_tensor(predicted), self._to_tensor(truth)))
            self._lpips.reset()
        return metrics

    def _to_tensor(self, image: Image) -> torch.Tensor:
        return torch.tensor(image, device=self._device).permute(2, 0, 1)[None] / 255


def _load_lpips(backbone: Literal["vgg", "alex", "squeeze"]) -> LearnedPerceptualImagePatchSimilarity:
    # torch's weights_only mode rejects the legacy files bundled with torchmetrics, which are as trusted as its code.
    with patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Environment variable TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
        return LearnedPerceptualImagePatchSimilarity(backbone, normalize=True)
