"""Training examples for a GPU, on which the frozen networks are cheap enough to run on every augmented batch."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ugg4d.geometry.depth_encoding import encode_log_depth
from ugg4d.model.config import STREAMS
from ugg4d.model.detail import DetailInput
from ugg4d.model.guide_features import compute_guide_features
from ugg4d.model.latents import Guide, compute_cell_centres, estimate_clean_latent
from ugg4d.model.model import Model
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.arrays import to_torch_device
from ugg4d.sampling.schedule import Schedule
from ugg4d.training.detail.augmentation import augment_input
from ugg4d.training.detail.config import DetailTrainConfig
from ugg4d.training.detail.dataset import DetailExample, DetailTarget
from ugg4d.training.detail.photo_batches import PhotoBatch, PhotoBatchLoader
from ugg4d.training.prefetch import map_in_workers

_CACHE_VERSION = 1
"""Increment when the scenes or the cached arrays change."""


class DetailStream:
    def __init__(self, model: Model, config: DetailTrainConfig, cache: Path) -> None:
        assert model.dino is not None
        self._model, self._dino, self._config = model, model.dino, config
        inputs = f"{_CACHE_VERSION} {config.seed} {config.batch} {config.stills} {config.stream.pixels}"
        directory = cache / "photos" / hashlib.sha256(inputs.encode()).hexdigest()[:16]
        device = to_torch_device(model.device)
        self._loader = PhotoBatchLoader(config, directory, device, model.codec.config.size, model.dino.patch)

    def __len__(self) -> int:
        return sum(group.count for group in self._config.stills)

    def __getitem__(self, index: int) -> DetailExample:
        batch_index, row = divmod(index, self._config.batch)
        rng = np.random.default_rng(batch_index)
        photos = self._loader.load_batch(batch_index, rng)
        return self._encode_photos(PhotoBatch._make(x[row : row + 1] for x in photos), rng)

    def load_steps(self, steps: Sequence[int]) -> Iterator[list[DetailExample]]:
        """Yield one augmented batch for each of the consecutive `steps`."""
        config, loader = self._config, self._loader
        round_indices = sorted({step // config.stream.reuse for step in steps})
        worker_count = config.runtime.get_worker_count(loader.device)
        rounds = map_in_workers(partial(attrgetter("load_round"), loader), round_indices, worker_count, spawn=True)
        for round_index, batches in zip(round_indices, rounds, strict=True):
            for step, photos in enumerate(batches, round_index * config.stream.reuse):
                if steps[0] <= step <= steps[-1]:
                    rng = np.random.default_rng([config.seed, step, 1])
                    inputs, target = self._encode_photos(photos, rng)
                    yield [(augment_input(inputs, rng, has_feature_noise=True), target)]

    @torch.no_grad()
    def _encode_photos(self, photos: PhotoBatch, rng: np.random.Generator) -> DetailExample:
        photos = PhotoBatch._make(x.to(self._loader.device) for x in photos)
        rgb, encoder_rgb, model_rgb = (x.permute(0, 3, 1, 2) / 127.5 - 1 for x in photos[:3])
        height, width = rgb.shape[2:]
        extent = (width / max(width, height), height / max(width, height))
        coarse, model_focal = sample_single_images(self._model, model_rgb, extent, int(rng.integers(2**62)))
        coarse = coarse / coarse[..., ::4, ::4].flatten(1).median(1).values[:, None, None, None]
        truth = photos.depth[:, None].float()
        sampled_truth = F.interpolate(truth, coarse.shape[2:], mode="nearest-exact")
        ratios = torch.where(sampled_truth > 0, coarse / sampled_truth, torch.nan)[..., ::4, ::4]
        truth = truth * ratios.flatten(1).nanmedian(1).values.nan_to_num(1)[:, None, None, None]
        features = self._dino(encoder_rgb, self._config.decoder.dino_layers)
        inputs = DetailInput(rgb, features, encode_log_depth(coarse), model_focal)
        return inputs, DetailTarget(encode_log_depth(truth), truth == 0, photos.focal, photos.up)


def sample_single_images(
    model: Model, rgb: Float[Tensor, "B 3 h w"], extent: tuple[float, float], seed: int
) -> tuple[Float[Tensor, "B 1 h w"], Float[Tensor, " B"]]:
    """A batched `sample_single_image` in one step. `extent` is the photos' size, relative to their long side."""
    codec, device, count = model.codec, rgb.device, len(rgb)
    slot_count = model.config.inference.sparse_frames
    generator = torch.Generator(device).manual_seed(seed)
    shapes = codec.get_latent_shapes(slot_count, (rgb.shape[3], rgb.shape[2]))
    latents = {name: torch.randn(count, *shapes[name], generator=generator, device=device) for name in STREAMS}
    latents["rgb"][:, :, 0] = rgb
    schedule = Schedule.from_settings(model.config.inference.settings)
    levels = {name: rgb.new_full((count, slot_count), schedule.timesteps[0] / 1000) for name in STREAMS}
    levels["rgb"][:, 0] = schedule.context_timestep / 1000
    # The features of the unobserved slots are zero.
    features = compute_guide_features(rgb[:, None], rgb.new_ones(count, 1, dtype=torch.bool), None, model.dino)
    extents = rgb.new_tensor([extent])
    guide = Guide(F.pad(features, (0, 0, 0, 0, 0, slot_count - 1)), extents)
    outputs = model.runner.prepare(latents, None, guide)(latents, levels, ("ray", "depth"))
    ray, depth = (
        estimate_clean_latent(model.config.transformer, latents[name], outputs[name], schedule.sigmas[0])[:, :, :1]
        for name in ("ray", "depth")
    )
    # The first camera has no rotation, so its rays' slopes are proportional to the cells' positions.
    directions = codec.decode_rays(ray)[:, 0, :3]
    slopes = (directions[:, :2] / directions[:, 2:].clamp(min=0.1)).flatten(2).mT
    positions = compute_cell_centres(directions.shape[2], directions.shape[3], device) * extents
    focal = positions.square().sum() / (slopes * positions).sum((1, 2)).clamp(min=0.1)
    return codec.decode_depth(depth), focal
