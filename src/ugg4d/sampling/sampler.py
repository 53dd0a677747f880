"""Conditional completion: observed slots stay clean while the others are denoised."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from ugg4d.model.config import SamplerSettings
from ugg4d.model.latents import Latents, NoiseLevels
from ugg4d.runtime.array_types import Bool
from ugg4d.runtime.arrays import Array, get_namespace
from ugg4d.sampling.schedule import Schedule
from ugg4d.sampling.solver import UniPC


@dataclass(frozen=True)
class Context:
    latents: Latents
    """Batch size 1. Only the known slots are read."""
    known: dict[str, Bool[Array, " S"]]

    @cached_property
    def generated_streams(self) -> tuple[str, ...]:
        return tuple(name for name, known in self.known.items() if not known.all())

    def apply_known(self, latents: Latents, values: Latents | None = None) -> Latents:
        """Return `latents` with the known slots taken from `values`, which default to the clean latents."""
        values = self.latents if values is None else values
        return {
            name: get_namespace(latent).where(self.known[name][:, None, None], values[name], latent)
            if name in values
            else latent
            for name, latent in latents.items()
        }


class Denoiser(Protocol):
    def __call__(self, latents: Latents, levels: NoiseLevels, sigma: float, *, prompted: bool = True) -> Latents:
        """Return the clean estimate of each generated stream, for `latents` at the solver's noise level `sigma`."""


class Noise(Protocol):
    def __call__(self, like: Latents) -> Latents:
        """Draw one candidate's next noise, with the shapes of `like`."""


class Sampler:
    """Denoises a batch of candidates, one per entry of `noises`.

    With `batch_guidance`, the passes with and without history are one call of `denoiser`, at twice the batch size.
    """

    def __init__(
        self,
        denoiser: Denoiser,
        context: Context,
        settings: SamplerSettings,
        noises: Sequence[Noise],
        schedule: Schedule | None = None,
        *,
        batch_guidance: bool = False,
    ) -> None:
        self._denoiser, self._context, self._settings = denoiser, context, settings
        self._noises, self._batch_guidance = list(noises), batch_guidance
        self._schedule = schedule or Schedule.from_settings(settings)
        self._solvers = {name: UniPC(self._schedule.sigmas) for name in context.generated_streams}
        self._observed = {name: x for name, x in context.latents.items() if context.known[name].any()}
        self._state = context.apply_known(self._draw_noise(context.latents))
        self.step_index = 0
        self.estimate: Latents = self._state
        """The latest clean estimate. After the last step it is the sample."""

    def step(self) -> None:
        clean = self._compute_guided_estimate()
        stepped = {name: solver.step(self._state[name], clean[name]) for name, solver in self._solvers.items()}
        self.estimate = self._context.apply_known(self._state | clean)
        self._state = self._context.apply_known(self._state | stepped)
        self.step_index += 1

    def run(self) -> Latents:
        """Take the remaining steps."""
        while self._solvers and self.step_index < self._settings.steps:
            self.step()
        return self.estimate

    def keep_candidates(self, candidates: Sequence[int]) -> None:
        """Drop all rows of the batch except `candidates`."""
        rows = list(candidates)
        self._noises = [self._noises[row] for row in rows]
        self._state = {name: x[rows] for name, x in self._state.items()}
        self.estimate = {name: x[rows] for name, x in self.estimate.items()}
        for solver in self._solvers.values():
            solver.keep_candidates(rows)

    def _compute_guided_estimate(self) -> Latents:
        schedule, settings = self._schedule, self._settings
        sigma, levels = schedule.sigmas[self.step_index], self._get_noise_levels(schedule.context_timestep)
        passes = [(self._state, levels)]
        if settings.history_guidance:
            noised_history = self._context.apply_known(self._state, self._draw_noise(self._observed))
            passes.append((noised_history, self._get_noise_levels(schedule.timesteps[0])))
        conditional, *without_history = self._denoise_passes(passes, sigma)
        guidance_terms = []
        if settings.text_guidance:
            guidance_terms.append((settings.text_guidance, self._denoiser(self._state, levels, sigma, prompted=False)))
        guidance_terms += [(settings.history_guidance, term) for term in without_history]
        return {
            name: conditional[name] + sum(weight * (conditional[name] - term[name]) for weight, term in guidance_terms)
            for name in self._solvers
        }

    def _denoise_passes(self, passes: list[tuple[Latents, NoiseLevels]], sigma: float) -> list[Latents]:
        if not self._batch_guidance:
            return [self._denoiser(latents, levels, sigma) for latents, levels in passes]
        latents, levels = map(_concatenate_batches, zip(*passes, strict=True))
        estimates, row_count = self._denoiser(latents, levels, sigma), len(self._noises)
        starts = range(0, len(passes) * row_count, row_count)
        return [{name: x[start : start + row_count] for name, x in estimates.items()} for start in starts]

    def _get_noise_levels(self, context_timestep: int) -> NoiseLevels:
        timesteps = context_timestep, self._schedule.timesteps[self.step_index]
        xp = get_namespace(self._context.known["rgb"])
        return {
            name: xp.tile(xp.where(known, *timesteps) / 1000, (len(self._noises), 1))
            for name, known in self._context.known.items()
        }

    def _draw_noise(self, like: Latents) -> Latents:
        return _concatenate_batches([noise(like) for noise in self._noises])


def _concatenate_batches(batches: Sequence[dict[str, Array]]) -> dict[str, Array]:
    return {name: get_namespace(x).concatenate([batch[name] for batch in batches]) for name, x in batches[0].items()}
