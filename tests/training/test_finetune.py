"""Runs that start from pretrained weights: nano, the release model and Wan."""

import json
import shutil
from gzip import decompress

import pytest
import torch
from safetensors.torch import save_file

from tests.training.runs import RELEASE_RECIPE, assert_same_run, read_log, read_weights, run_training, write_recipe
from ugg4d.model.loading import load_model
from ugg4d.model.model_directory import DETAIL_FILE, NANO_DIRECTORY, read_config
from ugg4d.model.text_encoder import TextEncoder
from ugg4d.model.torch_loading import open_model
from ugg4d.model.wan_codec import WanCodec
from ugg4d.model.weights import build_transformer
from ugg4d.training.cache import EncodingCache
from ugg4d.training.config import TrainConfig
from ugg4d.training.distributed import ProcessGroup
from ugg4d.training.network import build_network

CPU = torch.device("cpu")


def find_changed_weights(run, initial_model):
    before, after = read_weights(initial_model), read_weights(run)
    assert before.keys() == after.keys()
    return {name for name in before if not torch.equal(before[name].float(), after[name].float())}


def test_nano_preset_starts_from_bundled_weights(tmp_path):
    recipe = write_recipe(tmp_path, 'preset = "nano"\nframes = [2]\nsize = [56, 56]\noptimizer.kind = "adamw"')
    assert run_training(recipe, tmp_path / "run", "--steps", 1, "--batch", 1) == 0
    torch.testing.assert_close(read_weights(tmp_path / "run"), read_weights(NANO_DIRECTORY), atol=1e-5, rtol=1e-3)
    assert find_changed_weights(tmp_path / "run", NANO_DIRECTORY)
    assert decompress((tmp_path / "run" / DETAIL_FILE).read_bytes()) == decompress(
        (NANO_DIRECTORY / DETAIL_FILE).read_bytes()
    )
    assert "edges" in read_log(tmp_path / "run")[0]
    assert "none" in read_config(tmp_path / "run/models/step-0000001").inference.trained_tasks
    record = tmp_path / "run/training.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"start": "the fingerprint of an earlier nano"}))
    assert run_training(recipe, tmp_path / "run", "--steps", 2, "--batch", 1) == 0
    assert len(read_log(tmp_path / "run")) == 2


def test_frozen_experts_are_unchanged(tiny_run, datasets, tmp_path):
    flags = ["--model", tiny_run, "--data", datasets / "full", "--steps", 1, "--batch", 2]
    assert run_training("finetune", tmp_path, *flags, "--freeze", "depth") == 0
    names = find_changed_weights(tmp_path, tiny_run)
    assert names == {name for name in read_weights(tiny_run) if ".depth." not in name}


def test_resume_is_rejected_if_initial_weights_changed(tiny_run, datasets, tmp_path, capsys):
    initial_model = shutil.copytree(tiny_run, tmp_path / "start")
    flags = ["--model", initial_model, "--data", datasets / "full", "--steps", 1, "--batch", 1]
    assert run_training("finetune", tmp_path / "run", *flags) == 0
    save_file({name: x + 1 for name, x in read_weights(tiny_run).items()}, initial_model / "weights.safetensors")
    assert run_training("finetune", tmp_path / "run", *flags) == 1
    assert "has changed since" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_lora_changes_only_expert_matrices(tiny_release, datasets, tmp_path, precision):
    recipe = write_recipe(tmp_path, RELEASE_RECIPE, [datasets / "full"], precision=precision)
    flags = ["--model", tiny_release, "--lora", 2, "--freeze", "ray", "--steps", 1, "--batch", 1]
    assert run_training(recipe, tmp_path / "run", *flags) == 0
    names = find_changed_weights(tmp_path / "run", tiny_release)
    assert {name.split(".", 2)[2] for name in names} == {
        f"experts.{stream}.{layer}.weight" for stream in ("rgb", "depth") for layer in ("qkv", "out", "up", "down")
    }


def test_merged_adapters_match_unmerged_output(tiny_release):
    model, weights, _ = open_model(tiny_release)
    network = build_network(model.transformer, weights, TrainConfig(lora=2), ProcessGroup(CPU)).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    latents = {
        n: torch.randn(1, s.channels, 2, 2, 2, generator=generator) for n, s in model.transformer.streams.items()
    }
    levels = dict.fromkeys(latents, torch.full((1, 2), 0.5))
    before = network(latents, levels)
    for name, parameter in network.named_parameters():
        if "lora_B" in name:
            parameter.normal_(generator=generator)

    merged = build_transformer(model.transformer, network.merge_weights(), CPU, torch.float32)

    outputs = merged(latents, levels, merged.prepare_conditioning(latents))
    torch.testing.assert_close(outputs, network(latents, levels), atol=1e-4, rtol=0)
    assert not torch.allclose(outputs["rgb"], before["rgb"], atol=0.01)


def test_second_run_reads_latents_and_captions_from_cache(tiny_release, datasets, tmp_path, monkeypatch):
    recipe = write_recipe(tmp_path, RELEASE_RECIPE, [datasets / "full"], cache="cache")
    assert run_training(recipe, tmp_path / "first", "--model", tiny_release) == 0

    def encode_rgb(*_):
        raise AssertionError("not cached")

    monkeypatch.setattr(WanCodec, "encode_rgb", encode_rgb)
    monkeypatch.setattr(TextEncoder, "__call__", encode_rgb)
    assert run_training(recipe, tmp_path / "second", "--model", tiny_release) == 0
    assert_same_run(tmp_path / "second", tmp_path / "first", exact=True)


def test_cache_invalidates_entries_and_respects_size_limit(tiny_release, tmp_path):
    model = shutil.copytree(tiny_release, tmp_path / "model")
    calls = []

    def encode(pixels):
        calls.append(pixels.item())
        return 2 * pixels

    def get_encoded_values(*values, limit=1e6):
        cache = EncodingCache(tmp_path / "cache", read_config(model), "float32", limit)
        calls.clear()
        assert [cache.get_latent(encode, torch.tensor([v])).item() for v in values] == [2 * v for v in values]
        return calls

    assert get_encoded_values(1.0, 2.0, 1.0) == [1, 2]
    assert get_encoded_values(2.0, 3.0, 3.0, limit=10) == [3, 3]
    for entry in tmp_path.glob("cache/latents/*/*"):
        entry.write_text("damaged")
    assert get_encoded_values(1.0, 1.0) == [1]
    save_file({"other": torch.ones(1)}, model / "vae/diffusion_pytorch_model.safetensors")
    assert get_encoded_values(1.0) == [1]


def test_paper_preset_trains_from_wan_with_extra_loss_and_pattern(tiny_release, datasets, tmp_path):
    from diffusers import WanTransformer3DModel

    wan = tmp_path / "wan"
    shutil.copytree(tiny_release, wan, ignore=lambda parent, _: ["config.json"] * (parent == str(tiny_release)))
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "ffn_dim": 8, "num_layers": 1, "text_dim": 40}
    WanTransformer3DModel(in_channels=48, out_channels=48, **sizes).save_pretrained(wan / "transformer")
    overrides = "objective.weights.reprojection = 1\nobjective.patterns.ends = 1"
    recipe = write_recipe(tmp_path, RELEASE_RECIPE.replace("finetune", "paper") + overrides, [datasets / "full"])

    assert run_training(recipe, tmp_path / "run", "--model", wan, "--steps", 1) == 0

    assert read_log(tmp_path / "run")[0]["reprojection"] > 0
    assert load_model(tmp_path / "run").config.inference.trained_tasks == ("ends",)
