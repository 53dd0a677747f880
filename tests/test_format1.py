"""Results, models and checkpoints of format 1 load completely: each is compared with its stored files.

Results of formats 1 and 2 also get the fields that format 3 added.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file

from tests.training.runs import read_log, read_weights, run_training
from tests.wall_scene import make_wall_scene
from ugg4d import Pipeline, Scene
from ugg4d.findings import Finding
from ugg4d.runtime.stack import Stack
from ugg4d.training.trainer import Trainer

GOLDEN = Path(__file__).parent / "golden/format1"


def assert_matches_files(scene, directory):
    record = json.loads((directory / "scene.json").read_text())
    with np.load(directory / "cameras.npz") as cameras:
        for name in ("c2w", "intrinsics", "image_size"):
            np.testing.assert_array_equal(getattr(scene, name), cameras[name])
    for name in ("depth", "confidence", "motion"):
        np.testing.assert_array_equal(np.asarray(getattr(scene.maps, name)), np.load(directory / f"{name}.npy"))
    frames = np.array([PIL.Image.open(path) for path in sorted((directory / "frames").iterdir())], int)
    np.testing.assert_allclose(np.asarray(scene.frames), frames, atol=0 if record["generated"] else 2)
    for name in ("model", "model_hash", "seed", "settings", "source", "generated", "seconds"):
        assert getattr(scene.provenance, name) == record[name]
    for name in ("warnings", "shots", "timestamps"):
        assert list(getattr(scene, name)) == record[name]
    assert (scene.units, scene.names and list(scene.names)) == (record["units"], record["names"])
    for candidate, entry in zip(scene.candidates, record["candidates"], strict=True):
        assert [candidate.window, candidate.index, candidate.scores, [*candidate.won]] == [*entry.values()]
        with np.load(directory / f"candidates/{candidate.window:04d}_{candidate.index:03d}.npz") as arrays:
            for name, array in arrays.items():
                np.testing.assert_array_equal(np.asarray(getattr(candidate, name)), array)


@pytest.mark.parametrize(("name", "candidates"), [("searched", 2), ("generated", 0)])
def test_result_loads_and_round_trips_losslessly(tmp_path, name, candidates):
    scene = Scene.load(GOLDEN / name)
    assert (len(scene), len(scene.candidates)) == (2, candidates)
    assert_matches_files(scene, GOLDEN / name)
    assert_matches_files(Scene.load(scene.save(tmp_path / "again")), GOLDEN / name)


def save_as_format_2(scene, directory):
    record = json.loads((scene.save(directory) / "scene.json").read_text()) | {"format_version": 2}
    del record["fixed_depth"]
    (directory / "scene.json").write_text(json.dumps(record))
    with np.load(directory / "cameras.npz") as cameras:
        arrays = {name: array for name, array in cameras.items() if name != "scale_borrowed"}
    np.savez(directory / "cameras.npz", **arrays)
    return directory


def test_format_1_generated_result_fixes_depth_of_input_pixels():
    scene = Scene.load(GOLDEN / "generated")
    np.testing.assert_array_equal(scene.fixed_depth[:], scene.maps.confidence[:] == 1)
    assert scene.fixed_depth[0].any() and not scene.scale_borrowed.any()


@pytest.mark.parametrize(
    ("depth_stride", "pixel_count", "is_fixed"),
    [(1, 1, True), (2, 40, True), (2, 1, False)],
    ids=["depth of another size", "many confident pixels", "isolated confident pixel"],
)
def test_format_2_result_is_migrated(tmp_path, depth_stride, pixel_count, is_fixed):
    scene = make_wall_scene(2, frame_shots=[0, 1], findings=(Finding("scale-borrowed", "", (1,)),))
    confidence, depth = scene.maps.confidence[:], scene.maps.depth[:][:, ::depth_stride, ::depth_stride]
    confidence[1, 0, :pixel_count] = 1
    scene = replace(scene, maps=replace(scene.maps, depth=Stack.wrap(depth), confidence=Stack.wrap(confidence)))
    migrated = Scene.load(save_as_format_2(scene, tmp_path / "old"))
    assert_matches_files(migrated, tmp_path / "old")
    np.testing.assert_array_equal(migrated.fixed_depth[:], (confidence == 1) & is_fixed)
    reloaded = Scene.load(migrated.save(tmp_path / "new"))
    assert (tmp_path / "new/fixed_depth.npy").exists() == (reloaded.fixed_depth is not None) == is_fixed
    assert migrated.scale_borrowed.tolist() == reloaded.scale_borrowed.tolist() == [False, True]


def test_format_3_fields_are_stored_and_not_inferred(tmp_path):
    masks = np.arange(24).reshape(2, 3, 4) % 5 == 0
    scene = make_wall_scene(2, (8, 6), findings=(Finding("scale-borrowed", "", (1,)),), scale_borrowed=[True, False])
    loaded = Scene.load(replace(scene, fixed_depth=Stack.wrap(masks)).save(tmp_path / "out"))
    np.testing.assert_array_equal(loaded.fixed_depth[:], masks)
    assert loaded.scale_borrowed.tolist() == [True, False]


def test_model_loads_all_weights_and_runs():
    pipeline = Pipeline.load(GOLDEN / "run", device="cpu", precision="float32")
    weights = pipeline.model.transformer.state_dict()
    torch.testing.assert_close(weights, read_weights(GOLDEN / "run"), atol=0, rtol=0)
    scene = pipeline.reconstruct(GOLDEN / "searched/frames", refine=False)
    assert scene.c2w.shape == (2, 4, 4)
    assert np.isfinite(scene.c2w).all()


def test_checkpoint_restores_weights_and_optimiser_state(tmp_path, monkeypatch):
    run, states, step = shutil.copytree(GOLDEN / "run", tmp_path / "run"), [], Trainer.step

    def record_state(trainer, *arguments):
        states.append({name: tensor.clone() for name, tensor in trainer.state.items()})
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", record_state)

    assert run_training(GOLDEN / "recipe.toml", run, "--steps", 3) == 0

    (shard,) = GOLDEN.glob("run/checkpoints/*/*.safetensors")
    torch.testing.assert_close(states, [load_file(shard)], atol=0, rtol=0)
    assert read_log(run)[:2] == read_log(GOLDEN / "run")
    assert [(row["step"], row["skipped"]) for row in read_log(run)[2:]] == [(3, False)]
