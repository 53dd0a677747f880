"""Single-process runs: outputs, resuming and error handling."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import ugg4d
from tests.training.runs import TINY_RECIPE, assert_same_run, read_log, read_weights, run_training, write_recipe
from ugg4d.data import open_dataset
from ugg4d.data.procedural import procedural_clip
from ugg4d.data.procedural.raycast import compile_cached
from ugg4d.model.loading import load_model
from ugg4d.options import SamplingOptions
from ugg4d.sampling.window import Window
from ugg4d.training.checkpoints import Checkpoints
from ugg4d.training.config import Runtime
from ugg4d.training.objective import Loss
from ugg4d.training.run_directory import RunDirectory
from ugg4d.training.trainer import Trainer


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


def test_run_directory_loads_as_model(tiny_run, datasets):
    frames = list(open_dataset(datasets / "rgb_only")[0].frames)[:3]
    scene = ugg4d.Pipeline.load(tiny_run, device="cpu").reconstruct(frames, refine=False)
    assert len(scene) == 3 and torch.tensor(scene.c2w).isfinite().all()


def test_curves_and_previews_are_logged(tiny_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(tiny_run / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([r["loss"] for r in read_log(tiny_run)])
    assert len(events.Images("samples")) == len(list(tiny_run.glob("samples/*.png"))) == 2
    assert {file.suffix for file in tiny_run.glob("checkpoints/*/*")} == {".json", ".safetensors"}


def test_accumulation_recomputation_and_workers_do_not_change_results(tiny_run, datasets, tmp_path):
    data = [datasets / "full", datasets / "rgb_only"]
    recipe = write_recipe(tmp_path, TINY_RECIPE, data, micro_batch=1, recompute=True, workers=1)
    assert run_training(recipe, tmp_path / "run") == 0
    assert_same_run(tmp_path / "run", tiny_run)


@pytest.mark.parametrize(
    ("owner", "method", "call"),
    [(Trainer, "step", 2), (Trainer, "step", 4), (Checkpoints, "_commit", 2), (RunDirectory, "write_model", 2)],
)
def test_interrupted_run_resumes_exactly(tiny_recipe, tiny_run, tmp_path, monkeypatch, owner, method, call):
    original, calls = getattr(owner, method), iter(range(1, 9))

    def call_or_interrupt(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, method, call_or_interrupt)
    assert run_training(tiny_recipe, tmp_path) == 130
    assert run_training(tiny_recipe, tmp_path) == 0
    assert_same_run(tmp_path, tiny_run, exact=True)


def test_tiny_preset_beats_constant_depth_on_held_out_scenes(tmp_path):
    recipe = write_recipe(tmp_path, 'preset = "tiny"\nsteps = 50\nframes = [2]', checkpoint_every=50)
    assert run_training(recipe, tmp_path / "run") == 0
    model = load_model(tmp_path / "run")
    model_errors, constant_errors = [], []
    for seed in range(6):
        clip = procedural_clip(seed, frames=2, size=(56, 56), moving=0)
        sample = next(Window(model, ugg4d.Observation(clip.rgb), SamplingOptions()).draw_samples())
        model_errors.append(np.log(clip.depth / sample.depth).std())
        constant_errors.append(np.log(clip.depth).std())
    assert np.mean(model_errors) < 0.8 * np.mean(constant_errors)


def test_increasing_steps_extends_run(tiny_recipe, run_copy):
    assert run_training(tiny_recipe, run_copy, "--steps", 5) == 0
    assert [row["step"] for row in read_log(run_copy)] == [1, 2, 3, 4, 5]
    assert sorted(path.name for path in run_copy.glob("checkpoints/*")) == ["step-0000004", "step-0000005"]


def write_newer_version(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))


@pytest.mark.parametrize(
    ("flags", "change", "message"),
    [
        (["--seed", 1], None, "has seed = 0, not 1"),
        (["--data", "procedural"], None, "has data = "),
        (["--steps", 3], None, "is already at step 4"),
        ([], lambda run: write_newer_version(run / "training.json"), "training format 2"),
        ([], lambda run: write_newer_version(run / "checkpoints/step-0000004/checkpoint.json"), "training format 2"),
        ([], lambda run: next(run.glob("checkpoints/*4/*.safetensors")).write_text(""), "step-0000004 is corrupt"),
        ([], lambda run: shutil.rmtree(run / "checkpoints"), "a model but no checkpoint"),
        ([], lambda run: (run / "training.json").unlink(), "training would overwrite"),
    ],
)
def test_incompatible_run_is_rejected_and_left_unchanged(
    tiny_recipe, tiny_run, run_copy, capsys, flags, change, message
):
    if change:
        change(run_copy)
    assert run_training(tiny_recipe, run_copy, *flags) == 1
    assert message in capsys.readouterr().err
    assert_same_run(run_copy, tiny_run, exact=True)


def test_locked_run_directory_is_rejected(tiny_recipe, run_copy, capsys, monkeypatch):
    monkeypatch.setattr("ugg4d.training.run_directory.LOCK_TIMEOUT_SECONDS", 0)
    with FileLock(run_copy / ".lock"):
        assert run_training(tiny_recipe, run_copy) == 1
    assert "another run is training" in capsys.readouterr().err


def test_nonfinite_loss_does_not_update_weights(tiny_recipe, tiny_run, run_copy, monkeypatch, capsys):
    sum_terms = Loss.sum_terms
    monkeypatch.setattr(Loss, "sum_terms", lambda *arguments: sum_terms(*arguments) * torch.inf)
    monkeypatch.setattr("ugg4d.training.trainer.MAX_NONFINITE_STEPS", 3)

    assert run_training(tiny_recipe, run_copy, "--steps", 20) == 1

    assert "not finite for 3 steps in a row" in capsys.readouterr().err
    assert [row["skipped"] for row in read_log(run_copy)] == [False] * 4 + [True] * 2
    before, after = (load_file(next(run_copy.glob(f"checkpoints/*{step}/*.safetensors"))) for step in (4, 6))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    torch.testing.assert_close(read_weights(run_copy), read_weights(tiny_run), atol=0, rtol=0)


def test_corrupt_clips_are_skipped_unless_they_are_the_majority(datasets, tmp_path, capsys):
    data = tmp_path / "data"
    for name in "abc":
        shutil.copytree(datasets / "rgb_only/clip", data / name)
    recipe = write_recipe(tmp_path, TINY_RECIPE, [data])
    (data / "a/clip.json").write_text("{")
    assert run_training(recipe, tmp_path / "one", "--steps", 2) == 0
    assert sum(row["corrupt_clips"] for row in read_log(tmp_path / "one")) > 0
    assert "skipping a corrupt clip: cannot read a" in capsys.readouterr().err
    (data / "b/clip.json").write_text("{")
    assert run_training(recipe, tmp_path / "two") == 1
    assert "mostly corrupt" in capsys.readouterr().err


def test_dataset_with_wrong_units_is_rejected_before_training(datasets, tmp_path, capsys):
    record = shutil.copytree(datasets / "full", tmp_path / "data") / "clip/clip.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"depth_unit_m": 1}))
    assert run_training("tiny", tmp_path / "run", "--data", tmp_path / "data") == 1
    assert "failed the data check" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_compilation_failure_falls_back_to_eager_mode(tmp_path, monkeypatch):
    def fail_compilation(graph, inputs):
        raise RuntimeError("no C compiler")

    recipe = write_recipe(tmp_path, TINY_RECIPE)
    assert run_training(recipe, tmp_path / "eager", "--steps", 1) == 0
    monkeypatch.setattr(Runtime, "should_compile", lambda runtime, device: True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=fail_compilation))
    with pytest.warns(UserWarning, match="running uncompiled"):
        assert run_training(recipe, tmp_path / "fallback", "--steps", 1) == 0
    compile_cached.cache_clear()
    assert_same_run(tmp_path / "fallback", tmp_path / "eager", exact=True)
