"""The authors' released model: its configuration, and the conversion of its checkpoint to ugg4d's tensor names."""

import json
import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from einops import rearrange
from torch import Tensor

from ugg4d.geometry.viewport import PAPER_SIZE
from ugg4d.model.config import (
    STREAMS,
    CodecConfig,
    InferenceConfig,
    ModelConfig,
    SamplerSettings,
    StreamConfig,
    TransformerConfig,
)
from ugg4d.model.wan_codec import RAY_CHANNELS
from ugg4d.model.weights import TensorFiles, Weights
from ugg4d.runtime.errors import UserError, get_first_line

REPOSITORY, CHECKPOINT = "amanim71/UGG", "ugg_release.safetensors"
WAN = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"

type TensorReader = Callable[[str], Tensor]
"""Returns a tensor by its name in the authors' checkpoint, without the `model.` prefix."""

_HEAD_WIDTH = 128
_EMBEDDINGS = {"rgb": "patch_embedding", "ray": "patch_embedding_ray", "depth": "patch_embedding_depth"}
_HEADS = {"rgb": ["head_rgb"], "ray": ["head_ray", "head_mod"], "depth": ["head_depth"]}
_BLOCK_PATTERN = re.compile(r"model\.blocks\.(\d+)\.")
_LINEARS = {
    "time.0": "time_embedding.0",
    "time.2": "time_embedding.2",
    "time_projection": "time_projection.1",
    "text.0": "text_embedding.0",
    "text.2": "text_embedding.2",
}
# Stored in the checkpoint but never used. The unused cross-attention experts alone are 4.5 GB.
_IGNORED = re.compile(r"vae_mean|vae_inv_std|.*_attn\.ray_embedding|.*\.cross_attn\.\w+\.[12]\.\w+")

_INFERENCE = InferenceConfig(
    settings=SamplerSettings(steps=40, shift=3.0, history_guidance=1.0, context_label="authors"),
    tasks={
        "first+cameras": {"history_guidance": 1.5, "shift": 0.9},
        "ends+cameras": {"history_guidance": 1.5, "shift": 0.7, "steps": 60},
        "none": {"text_guidance": 5.0},
        **{task: {"history_guidance": 2.0} for task in ("none+cameras", "none+depth", "first+depth", "ends+depth")},
    },
    # `ends` is not a training pattern, but it is the paper's two-frame benchmark.
    trained_tasks=("all", "ends", "first", "first+cameras", "ends+cameras", "first+depth"),
    flow="raft",
    sparse_frames=50,
)


def create_release_config(
    width: int = 3072,
    heads: int = 24,
    ffn_width: int = 14336,
    layers: int = 30,
    channels: int = 48,
    text_width: int = 4096,
    time_features: int = 256,
    vae: str = WAN,
) -> ModelConfig:
    """Return the release's configuration, or the same architecture at another size."""
    image = StreamConfig(channels, patch=2)
    streams = {"rgb": image, "ray": StreamConfig(RAY_CHANNELS, patch=2, heads=2), "depth": image}
    transformer = TransformerConfig(
        width, heads, ffn_width, layers, streams, time_features=time_features, text_width=text_width
    )
    return ModelConfig("release", transformer, CodecConfig("wan", PAPER_SIZE, 50, vae, WAN), _INFERENCE)


def read_checkpoint(path: Path) -> tuple[ModelConfig, Weights]:
    """Read a checkpoint of any size in the authors' layout. A sibling directory named `*vae` is used as its VAE."""
    files = TensorFiles(path)
    try:
        width, channels, *_ = files.shapes["model.patch_embedding.weight"]
        ffn_width = files.shapes["model.blocks.0.ffn.0.0.weight"][0]
        text_width = files.shapes["model.text_embedding.0.weight"][-1]
        time_features = files.shapes["model.time_embedding.0.weight"][-1]
    except KeyError as error:
        raise UserError(f"{path} is not a UGG checkpoint: it has no tensor {error}") from error
    # Count a block if any of its tensors exists, so that an incomplete last block is an error, not a warning.
    layers = 1 + max(int(match[1]) for name in files.shapes if (match := _BLOCK_PATTERN.match(name)))
    vae = next((str(file.parent.resolve()) for file in sorted(path.parent.glob("*vae/config.json"))), WAN)
    heads = _read_head_count(path, width)
    config = create_release_config(width, heads, ffn_width, layers, channels, text_width, time_features, vae)
    return config, _read_weights(files, config.transformer)


def convert_weights(read: TensorReader, config: TransformerConfig) -> Weights:
    """Yield ugg4d's tensors one at a time, converted from the authors' layout."""
    for target, source in _LINEARS.items():
        yield from _convert_linear(read, target, source)
    for stream in STREAMS:
        yield from _convert_stream(read, stream, config.streams[stream])
    for layer in range(config.layers):
        yield from _convert_block(read, f"blocks.{layer}")


def _read_head_count(path: Path, width: int) -> int:
    """Read the head count, the only dimension that the tensor shapes do not determine."""
    for file in sorted(path.parent.glob("*_config.json")):
        try:
            sizes = json.loads(file.read_bytes())
            if sizes["dim"] == width and width % (2 * sizes["num_heads"]) == 0:
                return sizes["num_heads"]
        except (ValueError, KeyError, TypeError, ZeroDivisionError):
            continue
    if width % _HEAD_WIDTH:
        raise UserError(f"{path} needs a {path.stem}_config.json beside it that gives `dim` and `num_heads`")
    return width // _HEAD_WIDTH


def _read_weights(files: TensorFiles, config: TransformerConfig) -> Weights:
    """Raise on a missing or misshapen tensor. Only warn on an extra one, as the authors' code ignores those."""
    unread = {name for name in files.shapes if not _IGNORED.fullmatch(name)}

    def read(name: str) -> Tensor:
        unread.discard(f"model.{name}")
        return files.read(f"model.{name}")

    try:
        yield from convert_weights(read, config)
    except (RuntimeError, IndexError) as error:
        raise UserError(f"the checkpoint's tensor shapes do not match: {get_first_line(error)}") from error
    if unread:
        pattern_counts = Counter(_BLOCK_PATTERN.sub("model.blocks.*.", name) for name in sorted(unread))
        listing = ", ".join(f"{name} ({count})" if "*" in name else name for name, count in pattern_counts.items())
        warnings.warn(f"skipped unused tensors in the checkpoint: {listing}", stacklevel=1)


def _convert_linear(read: TensorReader, target: str, source: str) -> Weights:
    return ((f"{target}.{kind}", read(f"{source}.{kind}")) for kind in ("weight", "bias"))


def _convert_stream(read: TensorReader, name: str, stream: StreamConfig) -> Weights:
    yield f"streams.{name}.embed.weight", read(f"{_EMBEDDINGS[name]}.weight").flatten(1)
    yield f"streams.{name}.embed.bias", read(f"{_EMBEDDINGS[name]}.bias")
    for index, source in enumerate(_HEADS[name]):
        head = f"streams.{name}.heads.{index}"
        yield f"{head}.modulation", read(f"{source}.modulation")[0]
        for target, rows in _convert_linear(read, f"{head}.linear", f"{source}.head"):
            # The authors' rows are pixel-major, and their ray heads have far more channels than are used.
            by_channel = rearrange(rows, "(pixel c) ... -> c pixel ...", pixel=stream.patch**2)
            yield target, by_channel[: stream.channels // stream.heads].flatten(0, 1)


def _convert_block(read: TensorReader, block: str) -> Weights:
    yield f"{block}.modulation", read(f"{block}.modulation")[0]
    for index, stream in enumerate(STREAMS):
        expert, attention = f"{block}.experts.{stream}", f"{block}.self_attn"
        for kind in ("weight", "bias"):
            yield f"{expert}.qkv.{kind}", torch.cat([read(f"{attention}.{x}.{index}.{kind}") for x in "qkv"])
        for norm in ("norm_q", "norm_k"):
            yield f"{expert}.{norm}.weight", read(f"{attention}.{norm}.{index}.weight")
        yield from _convert_linear(read, f"{expert}.out", f"{attention}.o.{index}")
        yield from _convert_linear(read, f"{expert}.up", f"{block}.ffn.{index}.0")
        yield from _convert_linear(read, f"{expert}.down", f"{block}.ffn.{index}.2")
    cross = f"{block}.cross_attention"
    yield from _convert_linear(read, f"{cross}.norm", f"{block}.norm3")
    for target, source in {"q": "q", "k": "k", "v": "v", "out": "o"}.items():
        yield from _convert_linear(read, f"{cross}.{target}", f"{block}.cross_attn.{source}.0")
    for norm in ("norm_q", "norm_k"):
        yield f"{cross}.{norm}.weight", read(f"{block}.cross_attn.{norm}.0.weight")
