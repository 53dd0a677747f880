"""The sampler, with denoisers that have closed-form solutions."""

import math

import numpy as np
import pytest
import torch

from ugg4d.model.config import SamplerSettings
from ugg4d.sampling.noise import SeededNoise
from ugg4d.sampling.sampler import Context, Sampler
from ugg4d.sampling.schedule import Schedule
from ugg4d.sampling.solver import UniPC

MEAN, STD = 0.7, 0.5
OBSERVED = 2.0


def create_context():
    """Return a context in which the first of three RGB slots is observed."""
    latents = {"rgb": torch.full((1, 2, 3, 4, 4), OBSERVED), "depth": torch.zeros(1, 1, 3, 4, 4)}
    return Context(latents, {"rgb": torch.tensor([True, False, False]), "depth": torch.zeros(3, dtype=torch.bool)})


def denoise_gaussian(latents, levels, sigma, *, prompted=True):
    """Return the exact posterior mean for data drawn from N(MEAN, STD^2)."""
    gain = (1 - sigma) * STD**2 / ((1 - sigma) ** 2 * STD**2 + sigma**2)
    return {name: MEAN + gain * (x - (1 - sigma) * MEAN) for name, x in latents.items()}


def create_sampler(denoiser, candidates=(0,), seed=0, batch_guidance=False, **settings):
    noises = [SeededNoise(seed, 0, candidate) for candidate in candidates]
    return Sampler(denoiser, create_context(), SamplerSettings(**settings), noises, batch_guidance=batch_guidance)


def compute_gaussian_error(steps):
    run = create_sampler(denoise_gaussian, steps=steps, shift=1.0)
    # The flow preserves each point's z-score, and the schedule starts at 0.999.
    z_score = (run.estimate["depth"] - 0.001 * MEAN) / math.hypot(0.001 * STD, 0.999)
    return (run.run()["depth"] - (MEAN + STD * z_score)).abs().max()


def test_gaussian_converges_at_second_order():
    assert compute_gaussian_error(160) < 1e-3
    assert compute_gaussian_error(160) < compute_gaussian_error(80) / 3


@pytest.mark.parametrize("steps", [1, 2, 7])
def test_point_mass_is_exact_at_any_step_count_and_context_is_unchanged(steps):
    def denoise_point_mass(latents, levels, sigma):
        assert (latents["rgb"][:, :, 0] == OBSERVED).all()
        return {name: torch.full_like(x, MEAN) for name, x in latents.items()}

    result = create_sampler(denoise_point_mass, steps=steps).run()
    assert (result["rgb"][:, :, 0] == OBSERVED).all()
    assert (result["rgb"][:, :, 1:] == MEAN).all()
    assert (result["depth"] == MEAN).all()


def test_batched_guidance_halves_the_calls_and_keeps_the_result():
    batch_sizes = []

    def denoise_with_history(latents, levels, sigma):
        batch_sizes.append(len(latents["rgb"]))
        history = (latents["rgb"][:, :, 0].mean((1, 2, 3)) + levels["rgb"][:, 0]).view(-1, 1, 1, 1, 1)
        return {name: x + history for name, x in denoise_gaussian(latents, levels, sigma).items()}

    separate, batched = (
        create_sampler(denoise_with_history, range(3), batch_guidance=flag, steps=2, history_guidance=1.5).run()
        for flag in (False, True)
    )
    assert batch_sizes == [3, 3, 3, 3, 6, 6]
    torch.testing.assert_close(batched, separate)


def test_guidance_extrapolates_from_unconditional_estimates():
    def encode_conditioning(latents, levels, sigma, *, prompted=True):
        has_history = bool((latents["rgb"][:, :, 0] == OBSERVED).all())
        assert levels["rgb"][0, 0] == (0 if has_history else 0.999)
        return {name: torch.full_like(x, 10 * has_history + prompted) for name, x in latents.items()}

    result = create_sampler(encode_conditioning, steps=3, history_guidance=1.5, text_guidance=2.0).run()
    assert (result["depth"] == 11 + 1.5 * 10 + 2.0 * 1).all()


@pytest.mark.parametrize(
    ("label", "steps", "expected"),
    [("authors", 40, 71), ("authors", 1, 71), ("authors", 10, 71), ("authors", 80, 36), ("clean", 4, 0)],
)
def test_few_steps_do_not_label_context_as_noise(label, steps, expected):
    context_timesteps = set()

    def record_timestep(latents, levels, sigma):
        context_timesteps.add(round(1000 * levels["rgb"][0, 0].item()))
        return denoise_gaussian(latents, levels, sigma)

    create_sampler(record_timestep, steps=steps, context_label=label).run()
    assert context_timesteps == {expected}


def test_candidate_is_reproducible_and_independent_of_batch():
    def sample_depth(candidates, seed=0):
        return create_sampler(denoise_gaussian, candidates, seed, steps=5, history_guidance=1.0).run()["depth"]

    batch = sample_depth([0, 1, 2])
    assert torch.equal(batch, sample_depth([0, 1, 2]))
    assert torch.equal(batch[[2, 1]], torch.cat([sample_depth([2]), sample_depth([1])]))
    assert not torch.equal(batch[0], batch[1])
    assert not torch.equal(batch[1:2], sample_depth([0], seed=1))


def test_pruning_does_not_change_remaining_candidates():
    unpruned, pruned = (create_sampler(denoise_gaussian, range(4), steps=6, history_guidance=1.0) for _ in range(2))
    for _ in range(3):
        pruned.step()
    pruned.keep_candidates([3, 1])
    assert torch.equal(pruned.run()["rgb"], unpruned.run()["rgb"][[3, 1]])


@pytest.mark.parametrize(("steps", "shift"), [(1, 3.0), (2, 5.0), (3, 1.0), (17, 0.7)])
def test_solver_matches_diffusers(steps, shift):
    from diffusers import UniPCMultistepScheduler

    sigmas = Schedule.from_settings(SamplerSettings(steps, shift)).sigmas
    reference = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=1.0)
    reference.set_timesteps(sigmas=np.array(sigmas[:-1]))
    start, *velocities = torch.randn(steps + 1, 1, 4, 2, generator=torch.Generator().manual_seed(0))
    solver, state, expected = UniPC(sigmas), start, start
    for sigma, timestep, velocity in zip(sigmas[:-1], reference.timesteps, velocities, strict=True):
        state = solver.step(state, state - sigma * velocity)
        expected = reference.step(velocity, timestep, expected).prev_sample
        torch.testing.assert_close(state, expected, atol=1e-4, rtol=0)
