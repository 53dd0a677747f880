"""One image with all mipmap levels of all textures, so that one lookup serves any material."""

from collections.abc import Iterable
from functools import cache

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ugg4d.data.procedural.patterns import TEXTURE_SIDE, Texture, generate_texture
from ugg4d.runtime.array_types import Float

LEVEL_COUNT = TEXTURE_SIDE.bit_length()
ROW_HEIGHT = TEXTURE_SIDE + 2
"""Each texture occupies a row: its levels side by side, each with a one-texel wrapped border."""

type Atlas = Float[Tensor, "1 3 rows columns"]


@cache
def load_atlas(texture_count: int, device: torch.device) -> Atlas:
    """Return the atlas of the first `texture_count` textures."""
    return build_atlas(map(generate_texture, range(texture_count)), device)


def build_atlas(textures: Iterable[Texture], device: torch.device) -> Atlas:
    rows = np.concatenate([_build_mipmaps(texture) for texture in textures])
    return torch.from_numpy(rows).permute(2, 0, 1)[None].contiguous().to(device)


def _build_mipmaps(texture: Texture) -> np.ndarray:
    levels = []
    for _ in range(LEVEL_COUNT):
        blurred = cv2.GaussianBlur(np.pad(texture, ((3, 3), (3, 3), (0, 0)), "wrap"), (5, 5), 0.6)[2:-2, 2:-2]
        levels.append(np.pad(blurred, ((0, ROW_HEIGHT - len(blurred)), (0, 0), (0, 0))))
        texture = (blurred[1:-1:2, 1:-1:2] + blurred[2::2, 1:-1:2] + blurred[1:-1:2, 2::2] + blurred[2::2, 2::2]) / 4
    return np.concatenate(levels, 1)


def sample_atlas(
    atlas: Atlas, texture_index: Tensor | int, u: Tensor, v: Tensor, footprint: Tensor
) -> Float[Tensor, "3 ..."]:
    """Sample a texture trilinearly at (u, v) for a pixel of size `footprint`. All three are in texture periods."""
    level = (footprint * TEXTURE_SIDE).log2().clamp(0, LEVEL_COUNT - 1.001)
    fine_level = level.floor()
    u, v = u - u.floor(), v - v.floor()
    fine, coarse = (_sample_level(atlas, texture_index, u, v, mip_level) for mip_level in (fine_level, fine_level + 1))
    return torch.lerp(fine, coarse, level - fine_level)


def _sample_level(atlas: Atlas, texture_index: Tensor | int, u: Tensor, v: Tensor, level: Tensor) -> Tensor:
    side = TEXTURE_SIDE * torch.exp2(-level)
    x = (u - 2) * side + 2 * level + (2 * TEXTURE_SIDE + 1)
    y = v * side + (texture_index * ROW_HEIGHT + 1)
    grid = torch.stack([x * (2 / atlas.shape[3]) - 1, y * (2 / atlas.shape[2]) - 1], -1)
    return grid_sample(atlas, grid.view(1, 1, -1, 2), align_corners=False).view(3, *u.shape)
