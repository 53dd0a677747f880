"""One optimisation step, whose result does not depend on how clips are split over micro-batches and ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ugg4d.runtime.errors import UserError
from ugg4d.training.config import OptimizerConfig
from ugg4d.training.distributed import ProcessGroup
from ugg4d.training.network import Network
from ugg4d.training.objective import Batch, Loss
from ugg4d.training.optimizer import MuonFilter, Optimizer, is_block_matrix

MAX_NONFINITE_STEPS = 10


@dataclass(frozen=True)
class StepMetrics:
    loss: float
    terms: dict[str, float]
    """The loss terms to which at least one clip contributed."""
    gradient_norm: float
    applied: bool


class ParameterUpdater:
    """Applies the accumulated gradients, and skips the step if they or the loss are not finite."""

    def __init__(
        self, config: OptimizerConfig, parameters: Mapping[str, nn.Parameter], uses_muon: MuonFilter = is_block_matrix
    ) -> None:
        self._parameters, self._optimizer = parameters, Optimizer(config, parameters, uses_muon)
        self._nonfinite_count = 0

    @property
    def state(self) -> dict[str, Tensor]:
        """The trainable weights and optimiser state. Writing to these tensors in place restores them."""
        return {f"weights/{name}": p.detach() for name, p in self._parameters.items()} | self._optimizer.state

    def apply_gradients(self, loss: float, terms: dict[str, float], rate: float) -> StepMetrics:
        norm = float(self._optimizer.clip_gradients())
        if applied := math.isfinite(loss + norm):
            self._optimizer.step(rate)
        self._optimizer.zero_grad()
        self._nonfinite_count = 0 if applied else self._nonfinite_count + 1
        if self._nonfinite_count == MAX_NONFINITE_STEPS:
            advice = "check the data, or lower optimizer.rate"
            raise UserError(f"the loss was not finite for {MAX_NONFINITE_STEPS} steps in a row: {advice}")
        return StepMetrics(loss, terms, norm, applied)


class Trainer:
    def __init__(self, network: Network, loss: Loss, config: OptimizerConfig, ranks: ProcessGroup) -> None:
        self.network, self._loss, self._ranks = network, loss, ranks
        self._updater = ParameterUpdater(config, network.get_trainable_parameters())
        self._weights = torch.tensor(list(loss.weights.values()), device=ranks.device)

    @property
    def state(self) -> dict[str, Tensor]:
        return self._updater.state

    def step(self, batches: Sequence[Batch], rate: float) -> StepMetrics:
        counts = self._ranks.reduce_sum(torch.stack([self._loss.count_clips(batch) for batch in batches]).sum(0))
        means = self._ranks.reduce_sum(self._accumulate_gradients(batches, counts.clamp(min=1)))
        terms = zip(self._loss.weights, means.tolist(), counts.tolist(), strict=True)
        active_terms = {term: mean for term, mean, count in terms if count}
        return self._updater.apply_gradients(float((means * self._weights).sum()), active_terms, rate)

    def _accumulate_gradients(self, batches: Sequence[Batch], counts: Tensor) -> Tensor:
        """Run backward on each micro-batch, and return this rank's contribution to each term's mean."""
        text_width = self._get_text_width(batches)
        means = torch.zeros_like(counts)
        for batch in batches:
            self.network.set_gradient_sync(batch is batches[-1])
            outputs = self.network(batch.noised, batch.levels, batch.pad_captions(text_width), batch.guide)
            partial_means = self._loss.sum_terms(batch, outputs) / counts
            # FSDP averages gradients over ranks; multiply by world_size to get their sum.
            (partial_means * self._weights * self._ranks.world_size).sum().backward()
            means += partial_means.detach()
        return means

    def _get_text_width(self, batches: Sequence[Batch]) -> int:
        """Return 0 if no rank has a caption. That faster path skips some weights, so all ranks must agree on it."""
        width = self.network.transformer.config.text_width
        if not width:
            return 0
        caption_count = sum(caption is not None for batch in batches for caption in batch.captions)
        return width if self._ranks.reduce_sum(torch.tensor([caption_count], device=self._ranks.device)) else 0
