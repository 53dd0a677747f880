"""Saved predictions in the file layouts of other methods."""

import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from ugg4d.data import open_dataset, write_clip
from ugg4d.data.procedural import procedural_clip
from ugg4d.evaluation import evaluate


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_clip(root / "training/alley", procedural_clip(0, frames=3, size=(32, 24), camera="orbit", amount=0.4))
    return root


@pytest.fixture
def score(data, tmp_path, skip_figures):
    """A function that writes `files` (path to array or text), evaluates them and returns the clip's result."""

    def evaluate_files(files, task="depth", **options):
        for name, content in files.items():
            (path := tmp_path / "saved" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content) if isinstance(content, str) else np.save(path, content)
        return evaluate(data, tmp_path / "out", task=task, predictions=tmp_path / "saved", **options).clips[0]

    return evaluate_files


@pytest.mark.parametrize("method", ["Geo4D", "Geo4D on a video", "Marigold", "ChronoDepth"])
def test_depth_is_read_in_each_baseline_format(data, score, method):
    depth = np.asarray(open_dataset(data)[0].depth)
    relative = (depth - depth.min()) / np.ptp(depth)
    files = {
        "Geo4D": {f"alley/frame_{i:04d}.npy": 2 * d for i, d in enumerate(depth)} | {"alley/conf_0.npy": depth[0]},
        "Geo4D on a video": {f"alley/alley/frame_{i:04d}.npy": d for i, d in enumerate(depth)},
        "Marigold": {f"alley/depth_npy/{9 + i}_depth.npy": d for i, d in enumerate(relative)},
        "ChronoDepth": {"alley_depth.npy": relative},
    }
    assert score(files[method]).final == pytest.approx({"absrel": 0, "rmse": 0, "delta": 1}, abs=1e-5)


@pytest.mark.parametrize("method", ["Aether", "Gen3R"])
def test_cameras_are_read_in_each_baseline_format(data, score, method):
    c2w = open_dataset(data)[0].c2w
    rows = np.c_[np.arange(3), c2w[:, :3, 3], np.roll(Rotation.from_matrix(c2w[:, :3, :3]).as_quat(), 1, 1)]
    files = {
        "Aether": {"alley/pred_traj.txt": "\n".join(" ".join(map(str, row)) for row in rows)},
        "Gen3R": {"alley/2026-01-01-12-00-00/cameras.json": json.dumps({"extrinsics": np.linalg.inv(c2w).tolist()})},
    }
    assert score(files[method], "pose", sparse=True).final == pytest.approx({"tae": 0, "rpe_r": 0}, abs=1e-3)


def test_gen3r_rotations_computed_in_bfloat16_are_read_from_its_task_directory(data, score):
    w2c = np.linalg.inv(open_dataset(data)[0].c2w)[:, :3]
    w2c[:, :, :3] = (w2c[:, :, :3] * 1.012 * 256).round() / 256
    files = {"alley/allview/2026-01-01-12-00-00/cameras.json": json.dumps({"extrinsics": w2c.tolist()})}
    assert score(files, "pose", sparse=True).final == pytest.approx({"tae": 0, "rpe_r": 0}, abs=0.3)


def test_aligned_depth_is_clamped_at_the_depth_limit(data, score):
    truth = np.asarray(open_dataset(data)[0].depth)
    predicted, valid = truth.copy(), (truth > 0) & (truth < 70)
    index = np.unravel_index(valid.argmax(), truth.shape)
    predicted[index] = 500
    expected = (70 / truth[index] - 1) / valid.sum()
    assert score({"alley/depth.npy": predicted}).final["absrel"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("align", "shift"), [("scale", 0), ("scale-shift", -1)])
def test_disparity_is_aligned_before_it_is_inverted(data, score, align, shift):
    disparity = 5 / np.asarray(open_dataset(data)[0].depth) + shift
    result = score({"alley/disparity.npy": disparity}, disparity=True, align=align)
    assert result.final["absrel"] < 1e-5


@pytest.mark.parametrize(("power", "hint"), [(-1, "pass --disparity"), (1, "omit --disparity")])
def test_confusing_depth_with_disparity_fails_the_clip(data, score, power, hint):
    result = score({"alley/depth.npy": np.asarray(open_dataset(data)[0].depth) ** power}, disparity=power > 0)
    assert result.status == "failed"
    assert hint in result.reason
