"""Model lookup by name, downloads, and errors for invalid models."""

import json
import math
import shutil
import sys
from types import SimpleNamespace

import huggingface_hub
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.tiny_release import GOLDEN_DIRECTORY, TINY_CHECKPOINT, load_golden_model
from ugg4d import Pipeline, UserError
from ugg4d.model import release
from ugg4d.model.loading import load_model
from ugg4d.model.model_directory import CONFIG_FILE
from ugg4d.model.text_encoder import TextEncoder
from ugg4d.model.torch_loading import open_model
from ugg4d.options import LoadOptions

CPU = LoadOptions(device="cpu", precision="float32", vae=str(GOLDEN_DIRECTORY / "tiny_vae"))


def assert_is_tiny_model(model):
    torch.testing.assert_close(
        model.transformer.state_dict(), load_golden_model().transformer.state_dict(), atol=0, rtol=0
    )


def write_modified_checkpoint(directory, change):
    tensors = load_file(TINY_CHECKPOINT)
    change(tensors)
    save_file(tensors, directory / "altered.safetensors")
    shutil.copy(GOLDEN_DIRECTORY / "tiny_ugg_config.json", directory)
    return directory / "altered.safetensors"


def test_model_directory_round_trips_and_resolves_component_paths(tiny_release):
    model = load_model(tiny_release, LoadOptions(device="cpu", precision="float32"))
    assert_is_tiny_model(model)
    assert model.config.codec.vae == str((tiny_release / "vae").resolve())


def test_ignored_tensors_may_be_absent(tmp_path):
    def drop_ignored(tensors):
        for name in [name for name in tensors if "ray_embedding" in name or "cross_attn.q.1" in name]:
            del tensors[name]

    assert_is_tiny_model(load_model(write_modified_checkpoint(tmp_path, drop_ignored), CPU))


def test_extra_tensors_are_skipped_and_listed(tmp_path):
    names = ["ema.decay", "model.blocks.0.gate", "model.blocks.1.gate", "model.freqs"]
    path = write_modified_checkpoint(tmp_path, lambda tensors: tensors.update({name: torch.zeros(1) for name in names}))
    with pytest.warns(UserWarning, match=r": ema.decay, model.blocks.\*.gate \(2\), model.freqs$"):
        assert_is_tiny_model(load_model(path, CPU))


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and Linux's limit on private memory")
def test_full_size_checkpoint_opens_in_less_memory_than_file_size(tmp_path):
    import resource

    keys = json.loads((GOLDEN_DIRECTORY / "release_keys.json").read_text())
    header, size = {}, 0
    for name, shape in (keys["used"] | keys["unused_inferred_from_file_size"] | keys["unused_likely"]).items():
        start, size = size, size + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    with (tmp_path / release.CHECKPOINT).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + size)
    assert size == pytest.approx(29.6e9, rel=0.01)

    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 4 * 10**9, limits[1]))
    try:
        config, weights, _ = open_model(tmp_path)
        first_large = next(tensor for name, tensor in weights if name.endswith("qkv.weight"))
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        (tmp_path / release.CHECKPOINT).unlink()
    assert (config, first_large.shape) == (release.create_release_config(), (3 * 3072, 3072))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: tensors.pop("model.blocks.1.ffn.2.0.bias"),
            "lack the tensor model.blocks.1.ffn.2.0.bias",
        ),
        (lambda tensors: tensors.pop("model.patch_embedding.weight"), "not a UGG checkpoint"),
        (
            lambda tensors: tensors.pop("model.blocks.1.modulation"),
            "lack the tensor model.blocks.1.modulation",
        ),
        (lambda tensors: tensors.update({"model.blocks.0.norm3.bias": torch.zeros(3)}), "do not match"),
        (lambda tensors: tensors.update({"model.blocks.0.self_attn.q.0.weight": torch.zeros(3, 3)}), "do not match"),
    ],
)
def test_invalid_checkpoint_error_names_cause(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        load_model(write_modified_checkpoint(tmp_path, change), CPU)


@pytest.mark.parametrize("byte_count", [0, 100, 500_000])
def test_truncated_checkpoint_is_rejected(tmp_path, byte_count):
    (tmp_path / "cut.safetensors").write_bytes(TINY_CHECKPOINT.read_bytes()[:byte_count])
    with pytest.raises(UserError, match="not a readable safetensors file"):
        load_model(tmp_path / "cut.safetensors", CPU)


def test_invalid_model_or_load_option_is_rejected(tmp_path, tiny_release):
    def get_load_error(name, **options):
        with pytest.raises(UserError) as error:
            Pipeline.load(name, **options)
        return str(error.value)

    assert "there is no model" in get_load_error("relaese")
    assert "there is no model" in get_load_error(tmp_path / "runs/absent")
    assert "is not a ugg4d model" in get_load_error(tmp_path)
    assert "tiny_ugg_config.json beside it" in get_load_error(shutil.copy(TINY_CHECKPOINT, tmp_path))
    assert "has no vae/config.json" in get_load_error(TINY_CHECKPOINT, vae=tmp_path)
    assert "multiples of 32" in get_load_error(TINY_CHECKPOINT, frame_size=(100, 64))
    assert "window must be" in get_load_error(TINY_CHECKPOINT, window=8)
    assert "is not available" in get_load_error("nano", device="abacus")
    newer = json.loads((tiny_release / CONFIG_FILE).read_text()) | {"format_version": 3}
    (tmp_path / CONFIG_FILE).write_text(json.dumps(newer))
    assert "model format 3, newer" in get_load_error(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Mock a hub that serves the tiny checkpoint and VAE under the release's names, and ample memory and disk."""
    files = {
        release.CHECKPOINT: TINY_CHECKPOINT,
        **{f"vae/{file.name}": file for file in (GOLDEN_DIRECTORY / "tiny_vae").iterdir()},
    }
    state = SimpleNamespace(online=True, downloads=[], memory=1e12, disk=1e12)

    def get_metadata(url, timeout):
        if not state.online:
            raise ConnectionError
        return SimpleNamespace(commit_hash="a" * 40, size=29.6e9 if url.endswith(release.CHECKPOINT) else 1.4e9)

    def download(source, name, revision):
        snapshot = tmp_path / f"models--{source.replace('/', '--')}" / "snapshots" / revision
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(GOLDEN_DIRECTORY / "tiny_ugg_config.json", snapshot)
        state.downloads.append(source)
        return str(shutil.copy(files[name], snapshot / name))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", get_metadata)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=state.memory))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=state.disk))
    return state


@pytest.mark.parametrize(("name", "source"), [("release", release.REPOSITORY), ("some/fork", "some/fork")])
def test_download_is_announced_and_cached(hub, capsys, name, source):
    options = LoadOptions(device="cpu", precision="float32")
    assert_is_tiny_model(load_model(name, options))
    assert hub.downloads == [source, release.WAN, release.WAN]
    assert f"downloading 32.40 GB of {source} and {release.WAN}" in capsys.readouterr().err

    hub.online = False
    assert_is_tiny_model(load_model(name, options))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"memory": 16e9}, "needs 24.9 GB of host memory, but 16.0 GB is free"),
        ({"disk": 20e9}, "20.00 GB free, too little for 32.40 GB"),
        ({"online": False}, "could not download ugg_release.safetensors .* check the connection"),
    ],
)
def test_missing_resources_are_reported_before_download(hub, overrides, message):
    vars(hub).update(overrides)
    with pytest.raises(UserError, match=message):
        load_model("release", LoadOptions(device="cpu", precision="bfloat16"))
    assert not hub.downloads


def test_prompt_encoding_matches_wan(tiny_release):
    from transformers import AutoTokenizer, UMT5EncoderModel

    tokenizer = AutoTokenizer.from_pretrained(tiny_release / "tokenizer")
    padded = tokenizer("a red & blue room", padding="max_length", max_length=512, return_tensors="pt")
    with torch.no_grad():
        rows = UMT5EncoderModel.from_pretrained(tiny_release / "text_encoder")(**padded).last_hidden_state
    model = load_model(tiny_release, LoadOptions(device="cpu"))

    encoded = model.encode_prompt("  a red &amp;amp; blue\n room ")

    torch.testing.assert_close(encoded, rows[:, : padded.attention_mask.sum()], atol=1e-4, rtol=0)
    # Wan's prompt cleaning also fixes mojibake and normalises full-width letters.
    for raw, cleaned in (
        ("a caf\xc3\xa9", "a caf\xe9"),
        ("\uff41 room", "a room"),
        ("a \ufb01ne room", "a fine room"),
    ):
        assert torch.equal(model.encode_prompt(raw), model.encode_prompt(cleaned))
    assert model.encode_prompt("").shape == (1, 1, 40)
    assert model.encode_prompt("a room " * 400).shape == (1, 512, 40)


def test_untied_text_encoder_loads_all_weights_or_is_rejected(tiny_release, tmp_path):
    def encode(directory):
        return TextEncoder(str(directory), 512, 40)("a red room")

    directory = shutil.copytree(tiny_release, tmp_path / "copy") / "text_encoder"
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    tensors = load_file(tiny_release / "text_encoder/model.safetensors")
    assert "encoder.embed_tokens.weight" not in tensors
    assert torch.equal(encode(directory.parent), encode(tiny_release))

    del tensors["encoder.final_layer_norm.weight"]
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks the tensor encoder\.final_layer_norm"):
        encode(directory.parent)


def test_text_encoder_is_loaded_only_for_prompt(tmp_path, nano):
    model = load_model(TINY_CHECKPOINT, LoadOptions(text_encoder=str(tmp_path)))
    with pytest.raises(UserError, match="has no text_encoder"):
        model.encode_prompt("a room")
    with pytest.raises(UserError, match="takes no prompt"):
        nano.model.encode_prompt("a room")
