"""The flow-matching objective: noise levels and loss terms."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ugg4d.model.codec import Codec
from ugg4d.model.config import TransformerConfig
from ugg4d.model.latents import Guide, Latent, Latents, NoiseLevels, estimate_clean_latent
from ugg4d.runtime.array_types import Bool, Flags, Float, Series
from ugg4d.sampling.schedule import shift_noise_level
from ugg4d.training.config import Objective
from ugg4d.training.reprojection_loss import compute_reprojection_error

_TERM_STREAMS = {"rgb": "rgb", "direction": "ray", "moment": "ray", "depth": "depth", "edges": "depth"}
_MIN_LEVEL = 1e-3


@dataclass(frozen=True)
class Batch:
    """One encoded micro-batch, the input of the network and the loss."""

    clean: Latents
    """Zero where a clip lacks the stream."""
    noise: Latents
    levels: NoiseLevels
    present: dict[str, Bool[Tensor, " B"]]
    guide: Guide | None = None
    captions: tuple[Float[Tensor, "L text_width"] | None, ...] = ()
    depth_weight: Float[Tensor, "B 1 S h w"] | None = None
    """The fraction of valid pixels in each depth latent cell, if unknown_depth is "ignored"."""
    optical_axes: Float[Tensor, "B T 3"] | None = None

    @property
    def noised(self) -> Latents:
        return {name: x.lerp(self.noise[name], _expand_levels(self.levels[name])) for name, x in self.clean.items()}

    def pad_captions(self, width: int) -> Float[Tensor, "B L width"] | None:
        """Zero-pad the caption embeddings; a missing caption is all zeros. Return None if `width` is 0."""
        if not width:
            return None
        rows = [torch.zeros(1, width) if caption is None else caption for caption in self.captions]
        return pad_sequence(rows, batch_first=True).to(self.levels["rgb"].device)

    def get_loss_mask(self, term: str) -> Bool[Tensor, "B S"]:
        """Return the slots that contribute to `term`: those with the stream present and a noise level above 0."""
        if term == "reprojection":
            either = self.get_loss_mask("direction") | self.get_loss_mask("depth")
            return either & (self.present["ray"] & self.present["depth"])[:, None]
        return (self.levels[_TERM_STREAMS[term]] > 0) & self.present[_TERM_STREAMS[term]][:, None]


def sample_timesteps(rng: np.random.Generator, observed: Mapping[str, Flags], config: Objective) -> dict[str, Series]:
    """Sample one clip's unshifted noise levels: one for all target slots and one for all `observed` slots."""
    target = 1.0 if rng.random() < config.pure_noise else rng.random()
    context = 0.0 if rng.random() < config.clean_context else rng.random()
    return {name: np.where(is_observed, context, target) for name, is_observed in observed.items()}


def compute_noise_levels(times: NoiseLevels, present: Mapping[str, Bool[Tensor, " B"]], shift: float) -> NoiseLevels:
    """Apply the timestep `shift` to `times`. A stream that is not `present` gets level 1 (pure noise)."""
    return {name: shift_noise_level(time.where(present[name][:, None], 1), shift) for name, time in times.items()}


class Loss:
    """Each term is a mean over its contributing clips in all micro-batches and ranks.

    `sum_terms` therefore returns sums, which the trainer divides by the step's total of `count_clips`.
    """

    def __init__(self, config: Objective, network: TransformerConfig, codec: Codec) -> None:
        self._config, self._network, self._codec = config, network, codec
        self.weights = {term: weight for term, weight in vars(config.weights).items() if weight}

    def count_clips(self, batch: Batch) -> Float[Tensor, " terms"]:
        return torch.stack([batch.get_loss_mask(term).any(1).sum() for term in self.weights]).float()

    def sum_terms(self, batch: Batch, outputs: Latents) -> Float[Tensor, " terms"]:
        by_slot = self._compute_slot_errors(batch, outputs)
        sums = []
        for term in self.weights:
            slots = batch.get_loss_mask(term)
            by_clip = (by_slot[term] * slots).sum(1) / slots.sum(1).clamp(min=1)
            if self._config.root:
                by_clip = (by_clip + 1e-6).sqrt() * slots.any(1)
            sums.append(by_clip.sum())
        return torch.stack(sums)

    def _compute_slot_errors(self, batch: Batch, outputs: Latents) -> dict[str, Float[Tensor, "B S"]]:
        errors = {name: self._compute_velocity_error(batch, name, output) for name, output in outputs.items()}
        direction, moment = errors["ray"].chunk(2, 1)
        by_slot = {
            "rgb": _average_per_slot(errors["rgb"].square()),
            "direction": _average_per_slot(direction.square()),
            "moment": _average_per_slot(moment.square()),
            "depth": _average_per_slot(errors["depth"].square(), batch.depth_weight),
        }
        if "edges" in self.weights:
            patch = self._network.streams["depth"].patch
            by_slot["edges"] = compute_edge_error(errors["depth"], batch.depth_weight, patch).square()
        if "reprojection" in self.weights:
            assert batch.optical_axes is not None
            estimate = self._estimate_clean_latents(batch, outputs)
            error = compute_reprojection_error(self._codec, estimate, batch.clean, batch.optical_axes)
            by_slot["reprojection"] = error[:, None].expand_as(by_slot["depth"])
        return by_slot

    def _compute_velocity_error(self, batch: Batch, name: str, output: Latent) -> Latent:
        """Scale the error down below `level_floor`, where a small clean-latent error is a large velocity error."""
        level = _expand_levels(batch.levels[name])
        divisor = level.clamp(min=self._config.level_floor or _MIN_LEVEL)
        if self._network.predicts == "clean":
            return (batch.clean[name] - output) / divisor
        return (output - (batch.noise[name] - batch.clean[name])) * (level / divisor)

    def _estimate_clean_latents(self, batch: Batch, outputs: Latents) -> Latents:
        """Return the predicted clean latents, with the input values in noise-free slots."""
        estimate = {}
        for name, noised in batch.noised.items():
            level = _expand_levels(batch.levels[name])
            estimate[name] = estimate_clean_latent(self._network, noised, outputs[name], level).where(level > 0, noised)
        return estimate


def compute_edge_error(error: Latent, weight: Tensor | None, patch: int) -> Float[Tensor, "B S"]:
    """Sum the mean absolute differences of `error` at offsets of 1 and 4 pixels and across patch borders."""
    seams = np.s_[..., patch - 1 : -1 : patch], np.s_[..., patch::patch]
    pairs = [(np.s_[..., :-1], np.s_[..., 1:]), (np.s_[..., :-4], np.s_[..., 4:]), seams]
    weight = torch.ones_like(error[:, :1]) if weight is None else weight
    terms = [
        _average_per_slot((values[first] - values[second]).abs(), weights[first] * weights[second])
        for values, weights in ((error, weight), (error.mT, weight.mT))
        for first, second in pairs
    ]
    return torch.stack(terms).sum(0)


def _average_per_slot(values: Latent, weight: Tensor | None = None) -> Float[Tensor, "B S"]:
    if weight is None:
        return values.mean((1, 3, 4))
    return (values * weight).mean(1).sum((2, 3)) / weight.sum((1, 3, 4)).clamp(min=1)


def _expand_levels(levels: Float[Tensor, "B S"]) -> Float[Tensor, "B 1 S 1 1"]:
    return levels[:, None, :, None, None]
