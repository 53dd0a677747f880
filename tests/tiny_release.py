"""A tiny model with the release's architecture and random weights."""

import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from ugg4d.options import LoadOptions

GOLDEN_DIRECTORY = Path(__file__).parent / "golden/release"
TINY_CHECKPOINT = GOLDEN_DIRECTORY / "tiny_ugg.safetensors"

WORDS = ["a", "the", "room", "street", "red", "blue", "garden", "walk"]


def write_tiny_release(directory):
    """Write a model directory that needs no download: 96 x 64 frames, a 10-frame window, two steps and DIS flow."""
    from ugg4d.model.torch_loading import open_model
    from ugg4d.model.weights import save_model_directory

    options = LoadOptions(frame_size=(96, 64), window=10, flow="dis", vae="vae", text_encoder=".")
    config, weights, _ = open_model(TINY_CHECKPOINT, options)
    tasks = {task: changes | {"steps": 2} for task, changes in config.inference.tasks.items()}
    inference = replace(config.inference, settings=replace(config.inference.settings, steps=2), tasks=tasks)
    save_model_directory(directory, replace(config, inference=inference), dict(weights))
    shutil.copytree(GOLDEN_DIRECTORY / "tiny_vae", directory / "vae")
    write_text_encoder(directory, config.transformer.text_width)
    return directory


def write_text_encoder(directory, width):
    import torch
    from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in WORDS), *"abcdefghijklmnopqrstuvwxyz&"]
    tokenizer = T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=0)
    tokenizer.save_pretrained(directory / "tokenizer")
    config = UMT5Config(vocab_size=len(pieces), d_model=width, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        UMT5EncoderModel(config).save_pretrained(directory / "text_encoder")


def load_golden(name):
    with np.load(GOLDEN_DIRECTORY / f"{name}.npz") as file:
        return dict(file)


@cache
def load_golden_model():
    """Load the tiny checkpoint and its VAE in float32. The result is shared, so tests must not modify it."""
    from ugg4d.model.loading import load_model

    return load_model(TINY_CHECKPOINT, LoadOptions(device="cpu", precision="float32", frame_size=(96, 64)))


def assert_within(actual, expected, tolerance):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), atol=tolerance, rtol=0)
