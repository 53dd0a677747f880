import numpy as np
import pytest
from safetensors.numpy import load_file

import ugg4d
from ugg4d.model.motion import DEFAULT_MOTION_PATH, INPUT_CHANNELS, MOTION_FILE
from ugg4d.training.config_loading import load_recipe
from ugg4d.training.run import train

TINY = {"clips": 1, "first_clips": 1, "frames": 3, "pixels": 12_000, "batch": 1, "runtime": {"precision": "float32"}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("motion")
    train(load_recipe("motion", TINY | {"steps": 2}), directory, "cpu")
    return directory


def test_trained_network_replaces_the_default_and_resumes(run, nano):
    model, inputs = ugg4d.Pipeline.load(run, device="cpu").model, np.ones((INPUT_CHANNELS, 20, 30), np.float32)
    assert (nano.model.motion_path, model.motion_path) == (DEFAULT_MOTION_PATH, run / MOTION_FILE)
    # The output layer starts at zero, which is a logit of -2, and two warm-up steps barely change it.
    np.testing.assert_allclose(model.motion(inputs), 1 / (1 + np.exp(2)), atol=0.02)
    before = (run / MOTION_FILE).read_bytes()
    train(load_recipe("motion", TINY | {"steps": 3}), run, "cpu")
    assert (run / MOTION_FILE).read_bytes() != before
    assert len((run / "log.jsonl").read_text().splitlines()) == 3


def test_more_motion_starts_from_the_models_network(tmp_path):
    train(load_recipe("more-motion", TINY | {"steps": 1, "runtime": {"workers": 0}}), tmp_path, "cpu")
    initial, trained = load_file(DEFAULT_MOTION_PATH), load_file(tmp_path / MOTION_FILE)
    assert max(np.abs(trained[name] - initial[name]).max() for name in initial) < 1e-3
