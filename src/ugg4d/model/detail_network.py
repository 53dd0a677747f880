"""The detail decoder's network: a U-Net with a small transformer at its bottleneck."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from ugg4d.model.attention import attend
from ugg4d.model.config import DetailConfig
from ugg4d.model.detail import STRIDE, DetailInput, DetailOutput
from ugg4d.model.positional_encoding import POSITION_FEATURES, encode_positions
from ugg4d.runtime.array_types import Float

_DEFAULT_FOCAL = 0.75
_HEAD_WIDTH = 64


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = _create_conv(width, width), _create_conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.last(self.first(x.relu()).relu_())


class ContextBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.first, self.last = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(F.layer_norm(x, x.shape[-1:])).unflatten(-1, (3, -1, min(_HEAD_WIDTH, x.shape[-1])))
        x = x + self.out(attend(*heads.unbind(2)))
        return x + self.last(F.gelu(self.first(F.layer_norm(x, x.shape[-1:]))))


class DetailNetwork(nn.Module):
    """Each pixel selects between a near and a far depth layer. A layer's name ends in its output stride."""

    feature_mean: Tensor
    feature_spread: Tensor

    def __init__(self, config: DetailConfig, feature_width: int) -> None:
        super().__init__()
        at2, at4, at8, at16, at32 = config.widths
        self.register_buffer("feature_mean", torch.zeros(feature_width))
        self.register_buffer("feature_spread", torch.ones(feature_width))
        self.pixels2, self.edges2 = _create_conv(16, at2), _create_conv(at2, at2)
        self.down4, self.edges4 = _create_conv(at2, at4, 2), _create_conv(at4, at4)
        self.down8, self.down16 = _create_conv(at4, at8, 2), _create_conv(at8, at16, 2)
        self.features16, self.features8 = nn.Linear(feature_width, at16), nn.Linear(feature_width, 4 * at8)
        self.coarse16 = nn.Linear(16 + POSITION_FEATURES, at16)
        self.down32, self.place32 = _create_conv(at16, at32, 2), nn.Linear(POSITION_FEATURES, at32)
        self.summary = nn.Linear(3, at32)
        self.context = nn.ModuleList(ContextBlock(at32) for _ in range(config.context_layers))
        self.up16, self.up8 = nn.Linear(at32, 4 * at16), nn.Linear(at16, 4 * at8)
        self.up4, self.up2 = nn.Linear(at8, 4 * at4), nn.Linear(at4, 4 * at2)
        self.mix16, self.mix8, self.mix4 = Residual(at16), Residual(at8), Residual(at4)
        self.mix2 = _create_conv(at2, at2)
        self.camera_head, self.broad_head = nn.Linear(at32, 4), nn.Linear(at16, 1)
        self.layer_head, self.pixel_head = nn.Linear(at4, 2), _create_conv(at2, 16)

    def to_channels_last(self, device: torch.device, dtype: torch.dtype) -> "DetailNetwork":
        return self.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, inputs: DetailInput, decisiveness: float = 1.0) -> DetailOutput:
        """With `decisiveness` above 1, an uncertain pixel takes the more likely layer instead of a blend."""
        dtype, (height, width) = self.summary.weight.dtype, inputs.rgb.shape[2:]
        rows, columns = height // STRIDE, width // STRIDE
        extent = torch.stack([inputs.rgb.new_ones(1) * side for side in (width, height)], 1)
        extent = extent / extent.max()
        coarse2 = _resize(inputs.code, height // 2, width // 2)
        coarse4 = F.avg_pool2d(coarse2, 2)
        blurred = _resize(F.avg_pool2d(coarse4, 4), height // 2, width // 2)
        rgb = F.pixel_unshuffle(inputs.rgb, 2)
        contrast = 4 * (rgb[:, ::4] - _resize(F.avg_pool2d(rgb[:, ::4], 4), height // 2, width // 2))
        pixels = torch.cat([2 * rgb, contrast, 4 * (coarse2 - blurred)], 1)

        at2 = self.edges2(self.pixels2(pixels.to(dtype, memory_format=torch.channels_last)).relu_())
        at4 = self.edges4(self.down4(at2.relu()).relu_())
        at8 = self.down8(at4.relu())
        features = (inputs.features.to(dtype) - self.feature_mean) / self.feature_spread
        patches = 2 * F.pixel_unshuffle(coarse4, 4).flatten(2).mT
        positions = encode_positions((1, rows, columns), extent)[:, 0].expand(patches.shape[0], -1, -1)
        coarse = torch.cat([patches, positions], -1).to(dtype)
        at16 = self.down16(at8.relu()) + _to_grid(self.features16(features) + self.coarse16(coarse), rows)

        focal = extent.new_ones(()) * inputs.focal
        context, camera = self._compute_context(at16, extent, focal)
        at16 = self.mix16(at16 + context[..., :rows, :columns])
        tokens = _to_tokens(at16)
        at8 = self.mix8(at8 + _to_grid(self.up8(tokens) + self.features8(features), rows, 2))
        at4 = self.mix4(at4 + _to_grid(self.up4(_to_tokens(at8)), 2 * rows, 2))
        at2 = self.mix2((at2 + _to_grid(self.up2(_to_tokens(at4)), 4 * rows, 2)).relu_()).relu_()

        low_frequency = _resize(_to_grid(self.broad_head(tokens), rows).float(), height // 4, width // 4)
        shift, gap = _to_grid(self.layer_head(_to_tokens(at4)), 4 * rows).float().contiguous().split(1, 1)
        middle = _resize(coarse4 + 0.1 * (low_frequency + shift), height, width)
        half_gap = 0.1 * F.softplus(gap - 1.5)
        side, fine, sky = F.pixel_shuffle(self.pixel_head(at2)[:, :12].float().contiguous(), 2).split(1, 1)
        up = F.normalize(camera.new_tensor([0, -1, 0]) + 0.2 * camera[..., 1:], dim=-1)
        log_focal = math.log(_DEFAULT_FOCAL) + 0.1 * camera[..., 0]
        code = middle + _resize(half_gap, height, width) * (decisiveness * side).tanh() + 0.02 * fine
        return DetailOutput(code, side, half_gap, sky - 3, log_focal, up)

    def _compute_context(self, at16: Tensor, extent: Tensor, focal: Tensor) -> tuple[Tensor, Tensor]:
        """Run the bottleneck transformer. Return global context at stride 16, and the camera head's output."""
        at32 = self.down32(at16)
        rows, columns = at32.shape[2:]
        positions = encode_positions((1, rows, columns), extent)[:, 0].to(at32.dtype)
        log_focal = 4 * (focal.reshape(-1, 1) / _DEFAULT_FOCAL).log()
        camera = torch.cat([log_focal, extent.expand(log_focal.shape[0], -1)], 1).to(at32.dtype)
        x = torch.cat([self.summary(camera)[:, None], _to_tokens(at32) + self.place32(positions)], 1)
        for block in self.context:
            x = block(x)
        x = F.layer_norm(x, x.shape[-1:])
        camera = self.camera_head(x[:, 0] + x.mean(1)).float().reshape(*focal.shape, -1)
        return _to_grid(self.up16(x[:, 1:]), rows, 2), camera


def _create_conv(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride, 1)


def _resize(maps: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(maps, (height, width), mode="bilinear")


def _to_tokens(maps: Float[Tensor, "B C H W"]) -> Float[Tensor, "B H*W C"]:
    return maps.permute(0, 2, 3, 1).flatten(1, 2)


def _to_grid(tokens: Tensor, rows: int, side: int = 1) -> Tensor:
    """Unfold each token into `side` x `side` pixels, in channels-last memory format."""
    pixels = rearrange(tokens, "b (h w) (p q c) -> b (h p) (w q) c", h=rows, p=side, q=side)
    return pixels.permute(0, 3, 1, 2)
