"""Timestep, rotary (RoPE) and absolute position encodings."""

import math

import torch
from torch import Tensor

from ugg4d.model.latents import compute_cell_centres
from ugg4d.runtime.array_types import Float

POSITION_FEATURES = 16

type Rope = tuple[Float[Tensor, "S N 1 pairs"], Float[Tensor, "S N 1 pairs"]]
"""Cosine and sine for each slot, token and channel pair of a head."""


def encode_timesteps(levels: Float[Tensor, "B S"], count: int) -> Float[Tensor, "B S count"]:
    """Return cosines, then sines, of the timestep, which is 1000 times the noise level."""
    frequencies = torch.pow(10000.0, -torch.arange(count // 2, device=levels.device) / (count // 2))
    angles = 1000 * levels.float()[..., None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1)


def build_rope(grid: tuple[int, int, int], spacing: float, head_width: int, base: float, device: torch.device) -> Rope:
    """Build the angles for a (slots, rows, columns) `grid` whose tokens are `spacing` RGB tokens apart."""
    spatial_pairs = head_width // 6
    pairs = (head_width // 2 - 2 * spatial_pairs, spatial_pairs, spatial_pairs)
    slot, row, column = (torch.arange(n, dtype=torch.float64) for n in grid)
    positions = torch.meshgrid(slot, (row + 0.5) * spacing - 0.5, (column + 0.5) * spacing - 0.5, indexing="ij")
    parts = [
        position[..., None] * base ** -(torch.arange(n, dtype=torch.float64) / n)
        for position, n in zip(positions, pairs, strict=True)
    ]
    angles = torch.cat(parts, -1).flatten(1, 2)[:, :, None]
    return angles.cos().float().to(device), angles.sin().float().to(device)


def apply_rope(x: Float[Tensor, "B S N heads d"], rope: Rope) -> Float[Tensor, "B S N heads d"]:
    cos, sin = rope
    pairs = x.unflatten(-1, (-1, 2))
    if not torch.compiler.is_compiling():
        # One kernel instead of seven. The compiler fuses the real form below, but does not support complex numbers.
        rotated = torch.view_as_complex(pairs.float()) * torch.complex(cos.float(), sin.float())
        return torch.view_as_real(rotated).flatten(-2).to(x.dtype)
    even, odd = pairs.unbind(-1)
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype)


def encode_positions(grid: tuple[int, int, int], extent: Float[Tensor, "B 2"]) -> Float[Tensor, "B S N 16"]:
    """Encode each token's absolute position, which ray directions depend on and RoPE does not provide."""
    slots, rows, columns = grid
    position = compute_cell_centres(rows, columns, extent.device) * extent[:, None]
    waves = [wave(position * frequency * math.tau) for frequency in (1, 3) for wave in (torch.sin, torch.cos)]
    in_frame = torch.cat([4 * position, *waves, 8 * position**2, extent[:, None].expand_as(position)], -1)
    slot = torch.arange(slots, device=extent.device)
    in_clip = torch.stack([(slot == 0).float(), slot / slot[-1].clamp(min=1)], -1)
    shape = (extent.shape[0], slots, rows * columns, -1)
    return torch.cat([in_frame[:, None].expand(shape), in_clip[None, :, None].expand(shape)], -1)
