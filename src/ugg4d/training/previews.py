"""Preview images of the model's predictions for one fixed clip."""

import cv2
import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ugg4d.model.codec import Codec
from ugg4d.model.config import ModelConfig
from ugg4d.model.latents import Latent, Latents, NoiseLevels, estimate_clean_latent
from ugg4d.runtime.array_types import Float, Image, UInt8
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.sampling.noise import SeededNoise
from ugg4d.sampling.sampler import Context, Sampler
from ugg4d.training.data_loader import StepLoader
from ugg4d.training.network import Network
from ugg4d.training.objective import Batch
from ugg4d.training.patterns import Pattern

_MAX_COLUMNS = 6


@torch.no_grad()
def render_preview(network: Network, model: ModelConfig, codec: Codec, loader: StepLoader) -> Image:
    """Rows: true frames, frames generated from the first frame and the cameras, true depth, predicted depth."""
    reconstruction, generation = Pattern.from_name("all"), Pattern.from_name("first+cameras")
    truth = loader.build_preview_batch(reconstruction)
    depth = _sample_latents(network, model, truth, reconstruction)["depth"]
    rgb = _sample_latents(network, model, loader.build_preview_batch(generation), generation)["rgb"]
    rows = [_decode_frames(codec, truth.clean["rgb"]), _decode_frames(codec, rgb)]
    if truth.present["depth"]:
        rows.append(colourise_depth(codec.decode_depth(truth.clean["depth"])[0]))
    rows.append(colourise_depth(codec.decode_depth(depth)[0]))
    columns = sample_uniform_frames(range(len(rows[0])), _MAX_COLUMNS)
    return rearrange(np.stack(rows)[:, columns], "row column h w c -> (row h) (column w) c")


def _sample_latents(network: Network, model: ModelConfig, batch: Batch, pattern: Pattern) -> Latents:
    def denoise(latents: Latents, levels: NoiseLevels, sigma: float, *, prompted: bool = True) -> Latents:
        outputs = network(latents, levels, None, batch.guide)
        return {name: estimate_clean_latent(model.transformer, x, outputs[name], sigma) for name, x in latents.items()}

    observed = pattern.sample_observed_masks(np.random.default_rng(0), batch.clean["rgb"].shape[2])
    masks = {name: torch.tensor(observed[name], device=flag.device) & flag for name, flag in batch.present.items()}
    settings = model.inference.get_settings(pattern.name)
    return Sampler(denoise, Context(batch.clean, masks), settings, [SeededNoise(0)]).run()


def _decode_frames(codec: Codec, latent: Latent) -> UInt8[np.ndarray, "T H W 3"]:
    return _to_uint8((codec.decode_rgb(latent)[0].movedim(1, -1) + 1) / 2)


def colourise_depth(depth: Float[Tensor, "T H W"]) -> UInt8[np.ndarray, "T H W 3"]:
    inverse_depth = _to_uint8(1 / (1 + depth))
    return np.stack([cv2.applyColorMap(frame, cv2.COLORMAP_TURBO)[..., ::-1] for frame in inverse_depth])


def _to_uint8(values: Float[Tensor, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    return (255 * values).round().byte().contiguous().cpu().numpy()
