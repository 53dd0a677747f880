"""Loading of any model in torch."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from ugg4d.model import release
from ugg4d.model.codec import Codec
from ugg4d.model.config import ModelConfig
from ugg4d.model.detail import DetailDecoder
from ugg4d.model.detail_weights import load_detail_network
from ugg4d.model.devices import select_device
from ugg4d.model.dino import Dino
from ugg4d.model.hub import fetch_files
from ugg4d.model.memory_plan import MemoryPlan
from ugg4d.model.model import Model
from ugg4d.model.model_directory import (
    DETAIL_FILE,
    WEIGHTS_FILE,
    compute_fingerprint,
    read_config,
    read_detail_weights,
    resolve_model_path,
)
from ugg4d.model.patch_codec import PatchCodec
from ugg4d.model.presets import apply_load_options
from ugg4d.model.text_encoder import TextEncoder
from ugg4d.model.wan_codec import WanCodec, list_vae_files
from ugg4d.model.weights import Weights, read_weights
from ugg4d.options import LoadOptions
from ugg4d.runtime.errors import UserError, explain_out_of_memory
from ugg4d.runtime.torch_compile import set_inductor_cache_directory


@explain_out_of_memory()
def load_torch_model(name: str | Path, options: LoadOptions = LoadOptions()) -> Model:
    device = select_device(options.device)
    if device.type == "cuda" or options.compile == "always":
        set_inductor_cache_directory()
    if _get_hub_repository(name):
        # Check the available memory before the download.
        MemoryPlan.from_config(apply_load_options(release.create_release_config(), options), device, options)
    config, weights, path = open_model(name, options)
    plan = MemoryPlan.from_config(config, device, options)
    codec = load_codec(config, device, plan.dtype)
    transformer = plan.build_transformer(config.transformer, weights)
    guide_encoder = config.codec.guide_encoder
    dino = Dino(guide_encoder, device, plan.dtype) if guide_encoder else None
    text_encoder = load_text_encoder(config)
    files, detail = [path], None
    if dino and config.codec.detail:
        network = load_detail_network(config.codec.detail, read_detail_weights(config, path), dino.width)
        network = network.to_channels_last(device, plan.dtype).requires_grad_(False)
        detail = DetailDecoder(config.codec.detail, network, dino)
        files.append(path.with_name(DETAIL_FILE))
    fingerprint = compute_fingerprint(*files)
    model = Model(config, transformer, codec, dino, fingerprint, text_encoder, options, plan.streamed_blocks, detail)
    return replace(model, batches_guidance=plan.batches_guidance)


def open_model(name: str | Path, options: LoadOptions = LoadOptions()) -> tuple[ModelConfig, Weights, Path]:
    """Return the model's config, a lazy iterator over its tensors, and the path of its weights file."""
    path = resolve_model_path(name)
    if repository := _get_hub_repository(name):
        path = fetch_files([(repository, release.CHECKPOINT), *list_vae_files(str(options.vae or release.WAN))])[0]
    if (path / release.CHECKPOINT).is_file():
        path = path / release.CHECKPOINT
    if path.is_file():
        config, weights = release.read_checkpoint(path)
    elif path.is_dir():
        config, path = read_config(path), path / WEIGHTS_FILE
        weights = read_weights(path)
    else:
        raise UserError(f"there is no model {name}: give nano, release or the path of a model")
    return apply_load_options(config, options), weights, path


def load_codec(config: ModelConfig, device: torch.device, dtype: torch.dtype = torch.float32) -> Codec:
    if config.codec.kind == "patch":
        return PatchCodec(config.codec, device)
    codec = WanCodec(config.codec, device, dtype)
    if codec.channels != (channels := config.transformer.streams["rgb"].channels):
        raise UserError(f"the VAE {config.codec.vae} has {codec.channels} channels, but the model needs {channels}")
    return codec


def load_text_encoder(config: ModelConfig) -> TextEncoder | None:
    source, transformer = config.codec.text_encoder, config.transformer
    if not (source and transformer.text_width):
        return None
    return TextEncoder(source, transformer.text_length, transformer.text_width)


def _get_hub_repository(name: str | Path) -> str | None:
    """Return the hub repository for `name`: the release's, or `owner/name` unless it looks like a local path."""
    if name == "release":
        return release.REPOSITORY
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        return None
    return None if Path(name).parent.exists() or name.endswith(".safetensors") else name
