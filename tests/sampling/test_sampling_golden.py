"""The schedule, solver and full sampling runs match the authors' golden vectors."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.tiny_release import GOLDEN_DIRECTORY, assert_within, load_golden, load_golden_model
from ugg4d import Observation
from ugg4d.model.config import SamplerSettings
from ugg4d.options import SamplingOptions
from ugg4d.sampling.sampler import Sampler
from ugg4d.sampling.schedule import Schedule
from ugg4d.sampling.solver import UniPC
from ugg4d.sampling.window import Window

SLOT_COUNT = 4
STORED_FRAMES = [0, 4, 9]


@pytest.mark.parametrize(
    "case", json.loads((GOLDEN_DIRECTORY / "schedules.json").read_text()), ids=lambda case: case["steps"]
)
def test_golden_schedule(case):
    schedule = Schedule.from_settings(SamplerSettings(case["steps"], case["shift"]))
    assert list(schedule.timesteps) == case["timesteps"]
    assert_within(schedule.sigmas, case["sigmas"], 1e-7)


def test_golden_solver():
    data, sigmas = load_golden("solver"), Schedule.from_settings(SamplerSettings(40, 3.0)).sigmas
    solver, state = UniPC(sigmas), torch.from_numpy(data["start"])
    for sigma, velocity, expected in zip(sigmas[:-1], data["velocities"], data["states"], strict=True):
        state = solver.step(state, state - sigma * torch.from_numpy(velocity))
        assert_within(state, expected, 1e-4)


def as_streams(state):
    """Split the authors' single state array into streams."""
    rgb, direction, moment, depth = torch.from_numpy(state).chunk(4, 2)
    return {"rgb": rgb, "ray": torch.cat([direction[:, :12], moment[:, :12]], 1), "depth": depth}


def scatter_to_slots(values, slots):
    state = np.zeros((1, 48, 4 * SLOT_COUNT, *values.shape[3:]), np.float32)
    state[:, :, slots] = values
    return as_streams(state)


def create_observation(run, data):
    video = data["video"]
    if run == "video":
        return Observation(video)
    if run == "first_depth":
        return Observation({0: video[0]}, depth=data["depth"])
    return Observation({0: video[0], 9: video[9]}, c2w=data["c2w"], intrinsics=data["intrinsics"], prompt="given")


def run_golden_case(run, data):
    """Sample from pixels with the authors' noise and context timestep, and compare the latents with theirs."""
    settings = json.loads((GOLDEN_DIRECTORY / "sampler.json").read_text())[run]
    slots = settings["context_slots"]
    texts = {"given": data["prompt"], "": data["negative"]}
    model = replace(load_golden_model(), text_encoder=lambda prompt: torch.from_numpy(texts[prompt])[None])
    overrides = {name: settings[name] for name in ("steps", "shift", "history_guidance", "text_guidance")}
    window = Window(model, create_observation(run, data), SamplingOptions(**overrides), fill_holes=False)

    context = scatter_to_slots(data[f"{run}_context"], slots)
    for name, known in window.context.known.items():
        assert_within(window.context.latents[name] * known[:, None, None], context[name], 5e-4)

    draws = [as_streams(data[f"{run}_noise"])]
    draws += [scatter_to_slots(noise, slots) for noise in data.get(f"{run}_context_noise", [])]
    schedule = Schedule.from_settings(window.settings)
    assert list(schedule.timesteps) == settings["timesteps"]
    schedule = replace(schedule, context_timestep=schedule.timesteps[-1])
    sampler = Sampler(window.denoise, window.context, window.settings, [lambda like: draws.pop(0)], schedule)
    (sample,) = window.to_samples(sampler.run(), [0])

    assert not draws
    for name, expected in as_streams(data[f"{run}_final"]).items():
        assert_within(sample.latents[name], expected, 5e-4)
    return sample


def test_golden_run_on_video():
    data = load_golden("sampler")
    sample = run_golden_case("video", data)
    code = 2 / (1 + sample.depth[STORED_FRAMES]) - 1
    assert_within(code, data["video_depth_norm"].clip(code.min(), code.max()), 5e-4)
    assert np.mean(code == code.min()) < 0.1


def test_golden_run_between_two_frames_with_cameras_and_both_guidances():
    data = load_golden("sampler")
    sample = run_golden_case("first_last_cameras", data)
    assert_within(sample.rgb[STORED_FRAMES].astype(int), data["first_last_cameras_rgb"], 1)


def test_golden_run_from_frame_and_depth():
    run_golden_case("first_depth", load_golden("sampler"))
