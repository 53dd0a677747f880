from pathlib import Path

import numpy as np
import pytest
import torch

from ugg4d.model.dino import Dino
from ugg4d.model.guide_features import DINO_LAYERS, compute_guide_features
from ugg4d.model.image_encoder import DINO_SMALL
from ugg4d.model.latents import Guide
from ugg4d.model.model_directory import NANO_DIRECTORY, WEIGHTS_FILE
from ugg4d.model.weights import build_transformer, read_weights

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def golden():
    with np.load(Path(__file__).parents[1] / "golden/nano.npz") as file:
        return {name: torch.from_numpy(file[name]).float() for name in file}


@pytest.fixture(scope="module")
def dino():
    return Dino(DINO_SMALL, CPU)


def run_forward(config, dino, golden, dtype):
    transformer = build_transformer(config, read_weights(NANO_DIRECTORY / WEIGHTS_FILE), CPU, dtype)
    rgb = golden["frames"][None] / 127.5 - 1
    images = {"rgb": rgb, "depth": golden["depth_in"][None], "ray": golden["rays_in"][None]}
    latents = {name: image.transpose(1, 2) for name, image in images.items()}
    levels = {name: row[None] for name, row in zip(images, golden["noise_levels"], strict=True)}
    features = compute_guide_features(rgb, torch.ones(1, 2, dtype=torch.bool), golden["flow"][None], dino)
    conditioning = transformer.prepare_conditioning(latents, guide=Guide(features, golden["extent"][None]))
    return {name: x[0].transpose(0, 1) for name, x in transformer(latents, levels, conditioning).items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.15)])
def test_nano_matches_golden_forward_pass(nano, dino, golden, dtype, tolerance):
    outputs = run_forward(nano.model.config.transformer, dino, golden, dtype)
    for name, key in {"rgb": "rgb_out", "depth": "depth_out", "ray": "rays_out"}.items():
        torch.testing.assert_close(outputs[name], golden[key], atol=tolerance, rtol=0)


def test_dino_matches_transformers(dino, golden):
    from transformers import Dinov2Model

    image = golden["frames"][:1] / 255
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.no_grad():
        outputs = Dinov2Model.from_pretrained(DINO_SMALL)((image - mean) / std, output_hidden_states=True)
    expected = [torch.nn.functional.layer_norm(outputs.hidden_states[i][:, 1:], (384,)) for i in DINO_LAYERS]
    torch.testing.assert_close(dino(image * 2 - 1, DINO_LAYERS), torch.cat(expected, -1), atol=1e-3, rtol=0)


def test_bundled_model_is_under_50_megabytes():
    assert sum(file.stat().st_size for file in NANO_DIRECTORY.iterdir()) < 50e6
