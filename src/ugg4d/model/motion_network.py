"""The motion segmentation network: a small U-Net over flow residuals, depth, colour and context."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ugg4d.model.detail_network import Residual
from ugg4d.runtime.array_types import Float

_WIDTHS = (32, 48, 64, 96)
"""At strides 2, 4, 8 and 16."""


class MotionNetwork(nn.Module):
    def __init__(self, input_channels: int) -> None:
        super().__init__()
        steps = list(pairwise(_WIDTHS))
        self.stem, self.edges = nn.Conv2d(input_channels, _WIDTHS[0], 2, 2), nn.Conv2d(_WIDTHS[0], _WIDTHS[0], 3, 1, 1)
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 3, 2, 1) for fine, coarse in steps)
        self.encode = nn.ModuleList(Residual(width) for width in _WIDTHS[1:])
        self.summary, self.bottleneck = nn.Conv2d(2 * _WIDTHS[-1], _WIDTHS[-1], 1), Residual(_WIDTHS[-1])
        self.up = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in steps)
        self.decode = nn.ModuleList(nn.Conv2d(width, width, 3, 1, 1) for width in _WIDTHS[:-1])
        self.head = nn.Conv2d(_WIDTHS[0], 4, 3, 1, 1)

    def forward(self, inputs: Float[Tensor, "B C H W"]) -> Float[Tensor, "B 1 H W"]:
        """Return logits. H and W are multiples of 16."""
        x, skips = self.stem(inputs), []
        x = x + self.edges(x.relu())
        for down, encode in zip(self.down, self.encode, strict=True):
            skips.append(x)
            x = encode(down(x.relu()))
        # Statistics of the whole frame distinguish an error in the cameras from a moving object.
        statistics = torch.cat([x.mean((2, 3), keepdim=True), x.relu().mean((2, 3), keepdim=True)], 1)
        x = self.bottleneck(x + self.summary(statistics))
        for up, decode in reversed(list(zip(self.up, self.decode, strict=True))):
            x = skips.pop() + F.interpolate(up(x), scale_factor=2.0, mode="nearest")
            x = x + decode(x.relu())
        return F.pixel_shuffle(self.head(x.relu()), 2) - 2
