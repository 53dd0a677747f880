"""Training must encode a clip as inference does."""

import numpy as np
import pytest
import torch

from ugg4d.data import Mixture, open_dataset
from ugg4d.data.procedural import random_shot, render_shots
from ugg4d.model.loading import load_model
from ugg4d.observation import Observation
from ugg4d.options import LoadOptions, SamplingOptions
from ugg4d.sampling.window import Window
from ugg4d.training.cache import EncodingCache
from ugg4d.training.clip_sources import BatchRequest, DatasetClipSource
from ugg4d.training.config_loading import load_recipe
from ugg4d.training.encoding import BatchEncoder
from ugg4d.training.flow_augmentation import simulate_estimated_flow
from ugg4d.training.patterns import Pattern
from ugg4d.training.rng import BatchRng

CPU = torch.device("cpu")


def encode_full_clip(model, directory):
    config = load_recipe("tiny", {"data": [{"path": str(directory)}]})
    source, rng = DatasetClipSource(config, model.config, Mixture(config.data)), BatchRng(0, [0], CPU)
    clips = source.build_batch(source.prepare_clips(BatchRequest(range(1), 6, 0)), rng)
    cache = EncodingCache(directory, model.config, "float32", 0)
    encoder = BatchEncoder(model.config, config.objective, model.codec, None, cache)
    return clips, encoder(clips, rng, Pattern.from_name("all"))


def test_training_encoding_matches_inference(tiny_run, datasets):
    model = load_model(tiny_run, LoadOptions(device="cpu", frame_size=(112, 56), window=6))
    clip = open_dataset(datasets / "full")[0]
    observation = Observation(clip.frames, depth=clip.depth, c2w=clip.c2w, intrinsics=clip.intrinsics)
    window = Window(model, observation, SamplingOptions())

    _, batch = encode_full_clip(model, datasets / "full")

    for name, latent in window.context.latents.items():
        assert (batch.clean[name] - latent).abs().mean() < 0.03 * latent.abs().mean() + 0.005
    assert batch.guide.extent[0].tolist() == pytest.approx(window.view.extent)


def test_cameras_without_depth_are_scaled_by_triangulation(tiny_run, datasets):
    model = load_model(tiny_run, LoadOptions(device="cpu", frame_size=(224, 168), window=6))
    clips, batch = encode_full_clip(model, datasets / "posed")
    is_nearer = open_dataset(datasets / "full")[0].depth[0] < clips.metadata[0].scene_depth
    assert is_nearer.mean() == pytest.approx(0.5, abs=0.05)
    assert batch.present["ray"] and not batch.present["depth"]


def test_simulated_flow_is_accurate_at_valid_pixels():
    rendered = render_shots([random_shot(seed, 3, place="room") for seed in range(3)], (112, 56))
    flow = simulate_estimated_flow(rendered, BatchRng(0, range(3), CPU))
    exact = torch.nn.functional.avg_pool2d(rendered.flow(1)[0].flatten(0, 1), 2).unflatten(0, (3, 3))
    motion, valid = flow[:, :, 0, :2], flow[:, :, 0, 2] > 0

    assert not flow[:, -1, 0].any() and not flow[:, 0, 1].any()
    assert 0.3 < valid[:, :2].float().mean() < 0.95
    assert 0.02 < np.median((motion - exact).norm(dim=2)[valid]) < 1
    assert not motion.movedim(2, -1)[~valid].any()
