import pytest
import torch

from ugg4d import UserError
from ugg4d.model.wan_initialisation import read_wan_config, read_wan_weights
from ugg4d.model.weights import build_transformer


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    """A small Wan2.2 transformer, and a directory with its sharded weights."""
    from diffusers import WanTransformer3DModel

    directory = tmp_path_factory.mktemp("wan")
    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 24,
        "ffn_dim": 64,
        "num_layers": 2,
        "text_dim": 16,
    }
    model = WanTransformer3DModel(in_channels=48, out_channels=48, **sizes).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(0, 0.2, generator=generator)
    model.save_pretrained(directory / "transformer", max_shard_size="200KB")
    return model, directory


@pytest.mark.parametrize("subdirectory", ["", "transformer"])
def test_rgb_only_forward_matches_source_wan_model(wan, subdirectory):
    reference, source = wan[0], str(wan[1] / subdirectory)
    config = read_wan_config(source).transformer
    transformer = build_transformer(config, read_wan_weights(source), torch.device("cpu"), torch.float32)
    generator = torch.Generator().manual_seed(1)
    latents = {"rgb": torch.randn(2, 48, 3, 4, 6, generator=generator)}
    text, levels = torch.randn(2, 512, 16, generator=generator), torch.rand(2, 3, generator=generator)

    velocity = transformer(latents, {"rgb": levels}, transformer.prepare_conditioning(latents, text))

    expected = reference(latents["rgb"], 1000 * levels.repeat_interleave(6, 1), text).sample
    torch.testing.assert_close(velocity["rgb"], expected, atol=1e-3, rtol=0)


def test_experts_are_initialised_as_separate_copies(wan):
    weights = dict(read_wan_weights(str(wan[1])))
    for name in [name for name in weights if ".rgb." in name]:
        copies = ["depth", "ray"] if "experts" in name else ["depth"]
        for copy in (weights[name.replace("rgb", stream)] for stream in copies):
            assert torch.equal(copy, weights[name])
            assert copy.data_ptr() != weights[name].data_ptr()
    for head in (0, 1):
        assert torch.equal(
            weights[f"streams.ray.heads.{head}.linear.bias"], weights["streams.rgb.heads.0.linear.bias"][:48]
        )
    assert weights["streams.ray.embed.weight"].abs().max() == pytest.approx((6 / (48 + 96)) ** 0.5, rel=0.01)


def test_non_wan_directory_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(UserError, match="not a diffusers Wan transformer"):
        read_wan_weights(str(tmp_path))
