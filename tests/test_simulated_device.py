"""Every job is valid on a GPU: no mixed devices, no NumPy conversion of device tensors, no float64 on the device."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch

from tests.simulated_device import DEVICE, simulate_device
from tests.training.runs import RELEASE_RECIPE, read_log, write_datasets, write_recipe
from ugg4d import Pipeline
from ugg4d.cli.main import main
from ugg4d.data.procedural import procedural_clip
from ugg4d.model import detail
from ugg4d.search import appearance

SMALL_NANO = 'preset = "nano"\nbatch = 2\nframes = [3]\nsize = [56, 56]'


@pytest.mark.parametrize(
    ("operation", "expected_fault"),
    [
        (lambda x: x + torch.ones(2), "add mixes devices"),
        (lambda x: torch.cat([x[:1].exp(), x.cpu()]), "cat mixes devices"),
        (lambda x: torch.ones(2)[x.long()], "__getitem__ mixes devices"),
        (lambda x: torch.nn.Linear(2, 2).to(DEVICE)(torch.ones(2)), "linear mixes devices"),
        (lambda x: x.numpy(), "numpy()"),
        (lambda x: np.asarray(x), "numpy()"),
        (lambda x: torch.as_tensor(np.ones(2), device=x.device), "as_tensor makes float64"),
        (lambda x: torch.rand(2, generator=torch.Generator(), device=DEVICE), "rand with another"),
    ],
)
def test_simulated_device_records_invalid_operations_in_any_thread(operation, expected_fault):
    with simulate_device() as mode, ThreadPoolExecutor(1) as pool:
        x = torch.ones(2).to(DEVICE)
        assert (x[torch.arange(2)] * torch.tensor(2)).cpu().double().numpy().tolist() == [2, 2]
        assert not mode.faults
        pool.submit(operation, x).result()
    assert [fault[: len(expected_fault)] for fault in mode.faults] == [expected_fault]


@contextmanager
def check_device_rules():
    with simulate_device() as mode:
        yield
    assert sorted(mode.faults) == []
    assert "scaled_dot_product_attention" in mode.functions


@pytest.fixture(scope="module")
def clip():
    return procedural_clip(4, frames=7, size=(128, 96), camera="orbit", moving=0, amount=0.3)


@pytest.fixture(params=["nano", "release"])
def load_pipeline(request, tiny_release, monkeypatch):
    """The window is shorter than the clip, so that windows are stitched.

    DINOv2 and the detail decoder run at the clip's size, as they would otherwise upsample it up to 30 times in area.
    """
    resize_to_area = detail._resize_to_area
    monkeypatch.setattr(detail, "_resize_to_area", lambda image, _: resize_to_area(image, 128 * 96))
    monkeypatch.setattr(appearance, "_DINO_AREA", 128 * 96)
    if request.param == "nano":
        return partial(Pipeline.load, "nano", frame_size=(112, 56), window=5)
    return partial(Pipeline.load, tiny_release, window=6)


def assert_device_matches_cpu(load_pipeline, run_jobs):
    """The tolerances allow for rounding: candidates are batched on the device, but not on the CPU."""
    with check_device_rules():
        scenes = run_jobs(load_pipeline(device=str(DEVICE)))
    for actual, expected in zip(scenes, run_jobs(load_pipeline(device="cpu", precision="float32")), strict=True):
        np.testing.assert_allclose(actual.c2w, expected.c2w, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(actual.intrinsics, expected.intrinsics, rtol=1e-3)
        assert np.isclose(actual.depth[:], expected.depth[:], rtol=1e-2).mean() > 0.99
        assert np.abs(actual.frames[:].astype(int) - expected.frames[:]).mean() < 0.1
        assert [candidate.won for candidate in actual.candidates] == [
            candidate.won for candidate in expected.candidates
        ]


def test_reconstruct_and_search_match_cpu(load_pipeline, clip):
    def run_jobs(pipeline):
        cameras = {"c2w": clip.c2w, "intrinsics": clip.intrinsics}
        scenes = [
            pipeline.reconstruct(clip.rgb),
            pipeline.reconstruct(clip.rgb, cameras=cameras, depth=clip.depth, refine=False),
        ]
        searched = [
            pipeline.reconstruct(frames, samples=2, verifier=verifier, refine=False)
            for verifier in ("robust", "paper")
            for frames in (clip.rgb[:3], clip.rgb[[0, -1]])
        ]
        assert [len(scene) for scene in scenes] == [7, 7]
        assert [len(scene.candidates) for scene in searched] == [2] * 4
        return scenes + searched

    assert_device_matches_cpu(load_pipeline, run_jobs)


def test_generate_matches_cpu(load_pipeline, clip):
    def run_jobs(pipeline):
        prompt = "a red room" if pipeline.model.text_encoder else None
        scenes = [
            pipeline.generate(clip.rgb[0], path="orbit", frames=7, prompt=prompt, samples=2),
            pipeline.generate(clip.rgb[0], clip.rgb[-1], frames=3),
            pipeline.generate(clip.rgb[0], depth=clip.depth[:3]),
        ]
        assert [len(scene) for scene in scenes] == [7, 3, 3]
        return scenes

    assert_device_matches_cpu(load_pipeline, run_jobs)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    root = write_datasets(tmp_path_factory.mktemp("datasets"))
    return [root / name for name in ("full", "posed")]


@pytest.mark.parametrize("kind", ["procedural", "nano", "release", "lora"])
def test_training_step_runs_on_device(kind, tiny_release, datasets, tmp_path):
    text, flags = SMALL_NANO, ["--steps", 1, "--device", DEVICE]
    if kind == "nano":  # the procedural case covers Muon, which takes half of a step's time
        text += '\noptimizer.kind = "adamw"'
    if kind in ("release", "lora"):
        text, flags = RELEASE_RECIPE, [*flags, "--model", tiny_release, "--lora", 2 if kind == "lora" else 0]
    recipe = write_recipe(tmp_path, text, [] if kind == "procedural" else datasets, workers=0)

    with check_device_rules():
        assert main(["train", str(recipe), "-o", str(tmp_path / "run"), *map(str, flags)]) == 0

    assert [row["skipped"] for row in read_log(tmp_path / "run")] == [False]
