"""The loss terms of the detail decoder."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ugg4d.model.detail import DetailOutput
from ugg4d.runtime.array_types import Float
from ugg4d.training.detail.dataset import DetailTarget

LOSS_WEIGHTS = {"depth": 1.5, "gradients": 1.5, "sides": 0.4, "gaps": 0.3, "sky": 0.3, "focal": 0.1, "up": 0.2}

_EDGE_CONTRAST = 0.04
"""The difference from the local mean of log depth at which a pixel's edge weight is 0.5."""


def compute_loss_terms(output: DetailOutput, target: DetailTarget) -> dict[str, Float[Tensor, ""]]:
    error = output.code - target.code
    non_sky_error = error.detach()[..., ::4, ::4].masked_fill(target.sky[..., ::4, ::4], torch.nan)
    scale_error = non_sky_error.flatten(1).nanmedian(1).values.nan_to_num(0)[:, None, None, None]
    # Do not correct the scale of the sky, which is at infinity.
    error = error - 0.9 * scale_error * ~target.sky
    return {
        "depth": (error.abs() / 2 + _apply_log_penalty(error, 3) / 2).mean(),
        "gradients": _compute_gradient_error(error),
        **_compute_layer_terms(output, target.code),
        "sky": F.binary_cross_entropy_with_logits(output.sky, target.sky.float()),
        "focal": (output.log_focal - torch.as_tensor(target.focal).log()).abs().mean(),
        "up": (output.up - target.up).norm(dim=-1).mean(),
    }


def _apply_log_penalty(error: Tensor, steepness: float) -> Tensor:
    return (steepness * error.abs()).log1p() / steepness


def _compute_gradient_error(error: Float[Tensor, "B 1 H W"]) -> Tensor:
    total = error.new_zeros(())
    for _ in range(4):
        total = total + sum(_apply_log_penalty(error.diff(dim=axis), 5).mean() for axis in (2, 3))
        error = F.avg_pool2d(error, 2)
    return total / 2


def _compute_layer_terms(output: DetailOutput, code: Float[Tensor, "B 1 H W"]) -> dict[str, Tensor]:
    """Near depth edges, supervise each pixel's side (foreground or background) and its offset from the local mean.

    The other terms penalise an edge twice when it is displaced by one pixel, and so favour blur.
    """
    local_mean = F.avg_pool2d(F.pad(F.avg_pool2d(code, 4), (1, 1, 1, 1), "replicate"), 3, 1)
    contrast = code - F.interpolate(local_mean, code.shape[2:], mode="bilinear")
    squared = contrast.square()
    weight = squared / (squared + _EDGE_CONTRAST**2)
    sides = F.binary_cross_entropy_with_logits(2 * output.side, (contrast > 0).float(), weight, reduction="none")
    target_gap = F.avg_pool2d(contrast.abs(), 4)
    gaps = (((output.half_gap + _EDGE_CONTRAST) / (target_gap + _EDGE_CONTRAST)).log()).square().mean()
    return {"sides": (sides.mean((1, 2, 3)) / (weight.mean((1, 2, 3)) + 0.03)).mean(), "gaps": gaps}
