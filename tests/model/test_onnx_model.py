"""The ONNX networks match the torch networks. If these fail after a network changes, run `tools/export_graphs.py`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from ugg4d import Observation, UserError
from ugg4d.geometry.viewport import resize_image
from ugg4d.model.image_encoder import as_rgb
from ugg4d.model.loading import load_model
from ugg4d.model.model_directory import NANO_DIRECTORY, WEIGHTS_FILE, read_config
from ugg4d.model.motion import INPUT_CHANNELS
from ugg4d.model.onnx_model import OnnxTransformer
from ugg4d.model.weights import read_weights, save_model_directory
from ugg4d.options import LoadOptions, SamplingOptions
from ugg4d.runtime.stack import SparseStack, Stack
from ugg4d.sampling.noise import SeededNoise
from ugg4d.sampling.sharpening import sample_single_image
from ugg4d.sampling.window import Window

pytest.importorskip("onnxruntime")

ON_CPU = LoadOptions(device="cpu")


@pytest.fixture(scope="module")
def models(nano, torch_nano):
    assert isinstance(nano.model.transformer, OnnxTransformer)
    return nano.model, torch_nano.model


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, float) - np.asarray(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize("size", [(224, 168), (70, 294)])
def test_dino_matches_torch(models, room, size):
    image = resize_image(room.rgb[0], size)
    assert compute_relative_error(*(model.dino(as_rgb(image, model.device), (3, 12)) for model in models)) < 0.2


@pytest.mark.parametrize(("frames", "upright"), [(2, True), (3, False)])
def test_window_sample_matches_torch(models, room, frames, upright):
    images = np.stack([image.swapaxes(0, 1) if upright else image for image in room.rgb[:frames]])
    observation, onnx_model = Observation(SparseStack(range(frames), Stack.wrap(images))), models[0]

    def run_torch_dino(rgb, layers):
        return models[1].dino(torch.tensor(rgb), layers).numpy()

    run_torch_dino.width = onnx_model.dino.width
    compared = replace(onnx_model, dino=run_torch_dino), models[1]
    actual, expected = (next(Window(model, observation, SamplingOptions(steps=2)).draw_samples()) for model in compared)
    assert np.abs(np.log(actual.depth / expected.depth)).mean() < 0.02
    np.testing.assert_allclose(actual.c2w, expected.c2w, atol=0.02)
    np.testing.assert_allclose(actual.intrinsics, expected.intrinsics, rtol=0.02)


def test_generated_views_match_torch(models, room):
    known = {"c2w": room.c2w[:2], "intrinsics": room.intrinsics[:2], "length": 2}
    observation = Observation(SparseStack([0], Stack.wrap(room.rgb[:1])), **known)
    windows = (Window(model, observation, SamplingOptions(), scene_depth=3.0) for model in models)
    assert compute_relative_error(*(next(window.draw_samples()).rgb for window in windows)) < 0.03


@pytest.mark.parametrize("size", [(208, 144), (96, 240)])
def test_detail_decoder_matches_torch(models, room, size):
    image, pixel_count = resize_image(room.rgb[0], size), size[0] * size[1]
    sampled = sample_single_image(models[0], image, SamplingOptions())
    features = models[1].detail.compute_features(image, pixel_count)
    actual, expected = (model.detail(image, *sampled, pixel_count, features) for model in models)
    assert np.abs(np.log(actual.depth / expected.depth)).mean() < 0.005
    np.testing.assert_allclose([actual.focal, *actual.up], [expected.focal, *expected.up], atol=0.01)


def test_numpy_noise_matches_torch():
    like = {"full blocks": np.zeros((4, 16), np.float32), "partial block": np.zeros((1, 6, 7), np.float32)}
    numpy_noise, torch_noise = SeededNoise(3, 1, 4), SeededNoise(3, 1, 4)
    for _ in range(2):
        expected = torch_noise({name: torch.tensor(x) for name, x in like.items()})
        for name, noise in numpy_noise(like).items():
            np.testing.assert_allclose(noise, expected[name], atol=1e-4)


def test_corrupt_or_stale_graph_cache_is_rebuilt(room, tmp_path, monkeypatch):
    def sample_depth():
        return sample_single_image(load_model(tmp_path / "model", ON_CPU), room.rgb[0], SamplingOptions())[0]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config, weights = read_config(NANO_DIRECTORY), dict(read_weights(NANO_DIRECTORY / WEIGHTS_FILE))
    config = replace(config, codec=replace(config.codec, detail=None))
    save_model_directory(tmp_path / "model", config, weights)
    uncached = sample_depth()
    np.testing.assert_allclose(sample_depth(), uncached, rtol=1e-4)
    (cached,) = tmp_path.rglob("transformer-*.ort")
    cached.write_bytes(cached.read_bytes()[:1000])
    np.testing.assert_allclose(sample_depth(), uncached, rtol=1e-4)
    weights["streams.depth.heads.0.linear.bias"] += 0.5
    save_model_directory(tmp_path / "model", config, weights)
    assert np.median(sample_depth() / uncached) < 0.8


def test_missing_weight_error_names_tensor(tmp_path):
    weights = dict(read_weights(NANO_DIRECTORY / WEIGHTS_FILE))
    del weights["blocks.3.modulation"]
    shutil.copytree(NANO_DIRECTORY, tmp_path, dirs_exist_ok=True)
    save_model_directory(tmp_path, read_config(NANO_DIRECTORY), weights)
    with pytest.raises(UserError, match=r"blocks\.3\.modulation"):
        load_model(tmp_path, ON_CPU)


@pytest.mark.parametrize("shape", [(168, 224), (131, 77)])
def test_motion_network_matches_torch(models, shape):
    inputs = np.random.default_rng(0).normal(size=(INPUT_CHANNELS, *shape)).astype(np.float32)
    actual, expected = (model.motion(inputs) for model in models)
    assert actual.shape == shape
    np.testing.assert_allclose(actual, expected, atol=1e-4)
