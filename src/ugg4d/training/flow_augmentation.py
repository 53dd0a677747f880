"""Add DIS-like errors to ground-truth optical flow, so that training needs no flow estimator."""

import math

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor

from ugg4d.data.procedural import ProceduralBatch
from ugg4d.model.guide_features import GuideFlow
from ugg4d.runtime.array_types import Float
from ugg4d.training.rng import BatchRng

type Maps = Float[Tensor, "pairs C h w"]

_LONG_SIDE = 224
"""The pixel constants in this module refer to a frame with this long side."""
_MAX_FLOW = 150.0
_MIN_CONTRAST = 0.008


def simulate_estimated_flow(rendered: ProceduralBatch, rng: BatchRng) -> GuideFlow:
    """Blur flow across edges and textureless regions, add noise that grows with magnitude, and drop patches."""
    clip_count, frame_count = rendered.depth.shape[:2]
    exact, visible = (torch.stack(pair, 2) for pair in zip(rendered.flow(1), rendered.flow(-1), strict=True))
    scale = _LONG_SIDE / max(rendered.depth.shape[2:])
    flow = F.avg_pool2d((scale * exact).flatten(0, 2).clamp(-_MAX_FLOW, _MAX_FLOW), 2)
    visible_fraction = F.avg_pool2d(visible.flatten(0, 2)[:, None].float(), 2)
    textureless = repeat(_measure_texturelessness(rendered.rgb.flatten(0, 1)), "f c h w -> (f 2) c h w")
    strengths = repeat(rng.sample_uniform(4), "b k -> k (b n) 1 1 1", n=2 * frame_count)
    blur_weight, fill_weight, noise_level, dropout = strengths
    fine, coarse = (_sample_smooth_noise(rng, frame_count, flow, cell_size) for cell_size in (4, 12))
    magnitude = flow.square().sum(1, keepdim=True).sqrt()

    low_pass = F.interpolate(F.avg_pool2d(flow, math.ceil(7 / scale)), flow.shape[2:], mode="bilinear")
    estimate = flow.lerp(_apply_box_filter(flow, 1 + 2 * int(2 / scale)), blur_weight.sqrt())
    estimate = estimate.lerp(low_pass, textureless * fill_weight)
    sigma = 0.03 * 12**noise_level * (1 + magnitude / 15) * (1 + 2 * textureless)
    estimate = estimate + sigma * (coarse[:, :2] + 0.6 * fine[:, :2])

    # Simulate the forward-backward check, which rejects most errors but passes a few occluded pixels.
    edge_strength = (flow - low_pass).abs().sum(1, keepdim=True)
    uncertainty = 0.7 * coarse[:, 2:] + 0.3 * fine[:, 2:] + 0.5 * textureless + magnitude / 50 + 0.12 * edge_strength
    has_neighbour = visible_fraction.amax((2, 3), keepdim=True) > 0
    valid = has_neighbour & (uncertainty < 2.4 - 1.8 * dropout) & ((visible_fraction > 0.6) | (fine[:, 2:] < -0.8))
    return torch.cat([estimate / scale * valid, valid], 1).unflatten(0, (clip_count, frame_count, 2))


def _measure_texturelessness(rgb: Float[Tensor, "F 3 H W"]) -> Float[Tensor, "F 1 h w"]:
    """Return 1 where local contrast is 0, falling to 0 at _MIN_CONTRAST."""
    grey = F.avg_pool2d(rgb.mean(1, keepdim=True), 2)
    return (1 - _apply_box_filter((grey - _apply_box_filter(grey, 3)).abs(), 5) / _MIN_CONTRAST).clamp(min=0)


def _sample_smooth_noise(rng: BatchRng, frame_count: int, reference: Maps, cell_size: int) -> Maps:
    rows, columns = reference.shape[2:]
    knots = rng.sample_normal(2 * frame_count, 3, rows // cell_size + 1, columns // cell_size + 1)
    return F.interpolate(knots.flatten(0, 1), (rows, columns), mode="bilinear")


def _apply_box_filter(maps: Maps, kernel_size: int) -> Maps:
    return F.avg_pool2d(maps, kernel_size, 1, kernel_size // 2, count_include_pad=False)
