"""The settings of procedural training that raise its throughput."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.training.runs import TINY_RECIPE, assert_same_run, read_log, run_training, write_recipe
from ugg4d.data.procedural import ProceduralBatch, casual_shots, random_shot, render_shots
from ugg4d.model.model_directory import NANO_DIRECTORY, read_config
from ugg4d.runtime.errors import UserError
from ugg4d.training.clip_sources import BatchRequest, ClipBatch, ClipMetadata, ProceduralClipSource, mirror_and_reverse
from ugg4d.training.config_loading import load_recipe
from ugg4d.training.trainer import Trainer

RECIPE = TINY_RECIPE + "mirrored_reuse = true\nframes_per_step = 7\nseed = 5\n"


def compute_exact_flow(depth, c2w, intrinsics):
    """Return the `GuideFlow` channels x and y of a static clip, at full resolution."""
    velocity = torch.zeros(*depth.shape[:2], 3, *depth.shape[2:])
    rendered = ProceduralBatch(velocity, depth, velocity, c2w[None], intrinsics[None])
    return torch.stack([rendered.flow(1)[0], rendered.flow(-1)[0]], 2)


def test_mirrored_flow_agrees_with_mirrored_cameras_and_depth():
    rendered = render_shots([random_shot(3, 3)], (28, 28))
    c2w, intrinsics = rendered.c2w[0], rendered.intrinsics[0] + [[0, 0, 2], [0, 0, 0], [0, 0, 0]]
    flow = compute_exact_flow(rendered.depth, c2w, intrinsics)
    clips = ClipBatch(rendered.rgb, rendered.depth, rendered.depth > 0, flow, [ClipMetadata(1, (c2w, intrinsics))])
    mirrored = mirror_and_reverse(clips)
    assert flow.abs().mean() > 0.1
    expected = compute_exact_flow(mirrored.depth, *mirrored.metadata[0].cameras)
    torch.testing.assert_close(mirrored.flow, expected, atol=1e-2, rtol=1e-3)
    np.testing.assert_allclose(np.linalg.det(mirrored.metadata[0].cameras[0]), 1)
    assert torch.equal(mirrored.rgb[0, 0, :, :, 0], clips.rgb[0, 2, :, :, -1])


def test_reuse_limits_frames_and_resumes_in_a_producer_on_a_reused_step(tmp_path, monkeypatch):
    step, batches = Trainer.step, []
    monkeypatch.setattr(Trainer, "step", lambda self, data, rate: batches.extend(data) or step(self, data, rate))
    assert run_training(write_recipe(tmp_path, RECIPE), tmp_path / "whole") == 0
    assert {tuple(batch.levels["rgb"].shape) for batch in batches} == {(3, 2), (2, 3)}
    assert torch.equal(batches[3].clean["rgb"], batches[2].clean["rgb"].flip(2, -1))
    assert not torch.equal(batches[3].noise["rgb"], batches[2].noise["rgb"])

    def step_or_interrupt(self, data, rate):
        if len(read_log(tmp_path / "resumed")) == 1:
            raise KeyboardInterrupt
        return step(self, data, rate)

    monkeypatch.setattr(Trainer, "step", step_or_interrupt)
    assert run_training(write_recipe(tmp_path, RECIPE, checkpoint_every=1), tmp_path / "resumed") != 0
    monkeypatch.undo()
    assert run_training(write_recipe(tmp_path, RECIPE, producers=1), tmp_path / "resumed") == 0
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")


def test_run_recorded_before_a_setting_existed_resumes_only_with_its_default(tmp_path, capsys):
    assert run_training(write_recipe(tmp_path, TINY_RECIPE), tmp_path / "run", "--steps", 1) == 0
    record = json.loads((tmp_path / "run/training.json").read_text())
    del record["config"]["mirrored_reuse"], record["config"]["frames_per_step"]
    (tmp_path / "run/training.json").write_text(json.dumps(record))
    assert run_training(write_recipe(tmp_path, RECIPE), tmp_path / "run", "--steps", 2) != 0
    assert "frames_per_step = 0, not 7" in capsys.readouterr().err
    assert run_training(write_recipe(tmp_path, TINY_RECIPE), tmp_path / "run", "--steps", 2) == 0


@pytest.mark.parametrize("fraction", [0.0, 1.0])
def test_wide_baseline_fraction_selects_faster_cameras(fraction, monkeypatch):
    speeds, sample_path = [], casual_shots.sample_unoccluded_path
    monkeypatch.setattr(casual_shots, "sample_unoccluded_path", lambda *x: speeds.append(x[-1]) or sample_path(*x))
    config = load_recipe("nano", {"scenery": "everyday", "wide_baseline_fraction": fraction})
    ProceduralClipSource(config, read_config(NANO_DIRECTORY)).prepare_clips(BatchRequest(range(4), 2, 0))
    assert {speed > 1 for speed in speeds} == {bool(fraction)}


def test_everyday_recipe_loads_and_rejects_datasets():
    recipe = Path(__file__).parents[2] / "examples/everyday.toml"
    assert load_recipe(recipe).wide_baseline_fraction == 0.45
    with pytest.raises(UserError, match="mirrored_reuse"):
        load_recipe(recipe, {"data": [{"path": "clips"}]})
