"""The transformer's input and output types, and their layout conversions."""

from dataclasses import dataclass

from einops import rearrange

from ugg4d.model.config import TransformerConfig
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.arrays import Array, Device, get_device_namespace

type Latent = Float[Array, "B C S h w"]
type Latents = dict[str, Latent]
type NoiseLevels = dict[str, Float[Array, "B S"]]
"""A noise level for each stream and slot: 0 is clean and 1 is pure noise."""


@dataclass(frozen=True)
class Guide:
    """Features of the observed inputs for each RGB token. Unknown entries are zero."""

    features: Float[Array, "B S N F"]
    extent: Float[Array, "B 2"]
    """The frame's width and height, divided by its long side."""


def patchify(latent: Latent, patch: int) -> Float[Array, "B S N C*patch*patch"]:
    return rearrange(latent, "b c s (h p) (w q) -> b s (h w) (c p q)", p=patch, q=patch)


def unpatchify(tokens: Float[Array, "B S N C*patch*patch"], patch: int, rows: int) -> Latent:
    return rearrange(tokens, "b s (h w) (c p q) -> b c s (h p) (w q)", h=rows, p=patch, q=patch)


def estimate_clean_latent(network: TransformerConfig, noised: Latent, output: Latent, level: Array | float) -> Latent:
    """Convert the network's `output` for the latent `noised` at noise `level` to a clean latent."""
    return output if network.predicts == "clean" else noised - level * output


def compute_cell_centres(rows: int, columns: int, device: Device) -> Float[Array, "rows*columns 2"]:
    """Return each grid cell's (x, y) in [-0.5, 0.5], in raster order."""
    xp = get_device_namespace(device)
    y, x = ((xp.arange(n, dtype=xp.float32, device=device) + 0.5) / n - 0.5 for n in (rows, columns))
    return xp.stack(xp.meshgrid(x, y, indexing="xy"), -1).reshape(-1, 2)
