"""The model directory format: a config, the transformer's weights and optional detail decoder weights."""

import gzip
import hashlib
import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from ugg4d.model.config import ModelConfig
from ugg4d.runtime.errors import UserError

FORMAT_VERSION = 2
CONFIG_FILE, WEIGHTS_FILE, DETAIL_FILE = "config.json", "weights.safetensors", "detail.safetensors.gz"
NANO_DIRECTORY = Path(__file__).parents[1] / "nano"
SCALE_SUFFIX = ".step"
"""Appended to a quantised tensor's name to give the name of its scales."""


def resolve_model_path(name: str | Path) -> Path:
    path = NANO_DIRECTORY if name == "nano" else Path(name).expanduser()
    return path.parent if path.name == WEIGHTS_FILE else path


def read_config(directory: Path) -> ModelConfig:
    try:
        data = json.loads((directory / CONFIG_FILE).read_bytes())
        version = int(data["format_version"])
        if version <= FORMAT_VERSION:
            return _resolve_component_paths(ModelConfig.from_dict(data), directory)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{directory} is not a ugg4d model: its {CONFIG_FILE} is invalid ({error!r})") from error
    raise UserError(f"{directory} has model format {version}, newer than the supported {FORMAT_VERSION}: upgrade ugg4d")


def _resolve_component_paths(config: ModelConfig, directory: Path) -> ModelConfig:
    """Resolve the frozen components' paths that are relative to the model `directory`."""
    sources = {component: getattr(config.codec, component) for component in ("vae", "text_encoder", "guide_encoder")}
    resolved: dict[str, Any] = {
        component: str((directory / name).resolve())
        for component, name in sources.items()
        if name and (directory / name).is_dir()
    }
    return replace(config, codec=replace(config.codec, **resolved))


def read_detail_weights(config: ModelConfig, weights_path: Path) -> dict[str, np.ndarray]:
    """Read the detail decoder's tensors from the file next to `weights_path`. Empty if there is no decoder."""
    try:
        return load(gzip.decompress(weights_path.with_name(DETAIL_FILE).read_bytes())) if config.codec.detail else {}
    except (SafetensorError, OSError, EOFError, zlib.error) as error:
        raise UserError(f"{weights_path.with_name(DETAIL_FILE)} is missing or corrupt ({error})") from error


def dequantise_weights(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {
        name: x * stored.get(name + SCALE_SUFFIX, 1) for name, x in stored.items() if not name.endswith(SCALE_SUFFIX)
    }


def compute_fingerprint(*paths: Path) -> str:
    """Return the SHA-256 of `paths`. Of a file over 64 MiB, only 64 evenly spaced 1 MiB blocks are hashed."""
    block_size, digest = 2**20, hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(block_size, size // 64)):
                file.seek(start)
                digest.update(file.read(block_size))
    return digest.hexdigest()
