"""Pruning during denoising: candidates whose early estimates score badly are dropped."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ugg4d.options import ReconstructOptions
from ugg4d.runtime import distributed
from ugg4d.runtime.arrays import HOST
from ugg4d.runtime.workload import scale_workload
from ugg4d.sampling.sample import Sample, collect_samples
from ugg4d.sampling.sampler import Sampler
from ugg4d.sampling.schedule import Schedule
from ugg4d.sampling.window import Window, move_latents
from ugg4d.search.ranking import Ranking

ROUNDS = ((0.95, 1 / 4), (0.8, 1 / 16))
"""A noise level, and the fraction of all candidates kept after the first estimate below that level."""

type Batch = tuple[Sampler, list[int]]
"""A sampler, and the candidate index of each of its rows."""


def is_pruning_enabled(window: Window[ReconstructOptions]) -> bool:
    return window.options.prune or window.model.config.inference.prune


def plan_rounds(schedule: Schedule, sample_count: int) -> dict[int, int]:
    """Map a number of completed steps to the number of candidates kept after it."""
    plan = {}
    for level, fraction in ROUNDS:
        step_count = 1 + next(step for step, sigma in enumerate(schedule.sigmas) if sigma <= level)
        if step_count < len(schedule.timesteps):
            plan[step_count] = max(1, round(fraction * sample_count))
    return plan


def sample_with_pruning(window: Window, rank: Callable[[Sequence[Sample]], Ranking]) -> list[Sample]:
    """Return the surviving candidates, each identical to its result without pruning."""
    indices = list(range(window.settings.samples))
    local = distributed.shard_items(indices) if distributed.is_lockstep() else indices
    groups = [list(local[start : start + window.batch_size]) for start in range(0, len(local), window.batch_size)]
    batches = [(window.create_sampler(group), group) for group in groups]
    plan, total_steps = plan_rounds(Schedule.from_settings(window.settings), len(indices)), window.settings.steps
    pruned_steps = np.diff([0, *plan, total_steps]) @ [len(indices), *plan.values()]
    with scale_workload(pruned_steps / (len(indices) * total_steps)):
        for step_count, count in plan.items():
            estimates = _advance_batches(window, batches, step_count)
            # If the verifier abstains, all candidates are kept.
            if len(estimates) > count and (ranking := rank(estimates)).scores:
                batches = _prune_batches(batches, {estimates[i].index for i in ranking.select_best(count)})
        return _advance_batches(window, batches, total_steps)


def _advance_batches(window: Window, batches: list[Batch], steps: int) -> list[Sample]:
    """Denoise up to `steps`, and return the remaining candidates' estimates in index order."""

    def advance_each() -> Iterator[Sample]:
        for sampler, indices in batches:
            while sampler.step_index < steps:
                sampler.step()
            yield from window.to_samples(sampler.estimate, indices)

    estimates = collect_samples(advance_each())
    return _gather_estimates(window, estimates) if distributed.is_lockstep() else estimates


def _gather_estimates(window: Window, estimates: list[Sample]) -> list[Sample]:
    local = {sample.index: move_latents(sample.latents, HOST) for sample in estimates}
    gathered = {index: latents for shard in distributed.gather_results([local]) for index, latents in shard.items()}
    return [window.to_samples(move_latents(gathered[n], window.model.device), [n])[0] for n in sorted(gathered)]


def _prune_batches(batches: list[Batch], survivors: set[int]) -> list[Batch]:
    kept = []
    for sampler, indices in batches:
        if rows := [row for row, index in enumerate(indices) if index in survivors]:
            sampler.keep_candidates(rows)
            kept.append((sampler, [indices[row] for row in rows]))
    return kept
