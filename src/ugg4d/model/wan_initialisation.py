"""The paper's initialisation: Wan2.2's video transformer, copied into every expert."""

import json
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ugg4d.model.config import ModelConfig
from ugg4d.model.hub import fetch_file, fetch_shards
from ugg4d.model.release import WAN, convert_weights, create_release_config
from ugg4d.model.wan_codec import RAY_CHANNELS
from ugg4d.model.weights import TensorFiles, Weights
from ugg4d.runtime.errors import UserError

# Map a tensor's name in the authors' layout to the name of the diffusers tensor that it is copied from.
_RENAMES = (
    (r"^patch_embedding_depth", "patch_embedding"),
    (r"^time_embedding\.0", "condition_embedder.time_embedder.linear_1"),
    (r"^time_embedding\.2", "condition_embedder.time_embedder.linear_2"),
    (r"^time_projection\.1", "condition_embedder.time_proj"),
    (r"^text_embedding\.0", "condition_embedder.text_embedder.linear_1"),
    (r"^text_embedding\.2", "condition_embedder.text_embedder.linear_2"),
    (r"^head_\w+\.head", "proj_out"),
    (r"(^head_\w+\.)?modulation", "scale_shift_table"),
    (r"_attn\.([qkv])\.\d", r"_attn.to_\1"),
    (r"_attn\.o\.\d", "_attn.to_out.0"),
    (r"(norm_[qk])\.\d", r"\1"),
    (r"self_attn", "attn1"),
    (r"cross_attn", "attn2"),
    (r"norm3", "norm2"),
    (r"ffn\.\d\.0", "ffn.net.0.proj"),
    (r"ffn\.\d\.2", "ffn.net.2"),
)


def read_wan_config(source: str = WAN) -> ModelConfig:
    """Return the release's architecture at the size of the Wan model in `source`, with its VAE and text encoder.

    `source` is a diffusers Wan2.2 directory or hub repository, or its `transformer` subdirectory.
    """
    try:
        sizes = json.loads(fetch_file(source, f"{_get_subdirectory(source)}/config.json").read_bytes())
        heads = sizes["num_attention_heads"]
        others = [sizes[name] for name in ("ffn_dim", "num_layers", "in_channels", "text_dim", "freq_dim")]
        config = create_release_config(heads * sizes["attention_head_dim"], heads, *others)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{source} is not a diffusers Wan transformer ({error!r})") from error
    if Path(source, "vae").is_dir():
        root = str(Path(source).resolve())
        return replace(config, codec=replace(config.codec, vae=root, text_encoder=root))
    return config


def read_wan_weights(source: str = WAN, seed: int = 0) -> Weights:
    """Return the tensors for `read_wan_config(source)`. Only the ray embedding, which Wan lacks, is random."""
    config = read_wan_config(source).transformer
    _, *shards = fetch_shards(source, _get_subdirectory(source), "diffusion_pytorch_model.safetensors")
    files = TensorFiles(*shards)
    ray_weight = torch.empty(config.width, RAY_CHANNELS * config.streams["ray"].patch ** 2)
    torch.nn.init.xavier_uniform_(ray_weight, generator=torch.Generator().manual_seed(seed))
    new = {"patch_embedding_ray.weight": ray_weight, "patch_embedding_ray.bias": torch.zeros(config.width)}

    def read(name: str) -> Tensor:
        if name in new:
            return new[name]
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        return files.read(name)

    return convert_weights(read, config)


def _get_subdirectory(source: str) -> str:
    return "." if Path(source, "config.json").is_file() else "transformer"
