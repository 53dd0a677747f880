"""Reading, validation and saving of a transformer's weights."""

import gzip
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from safetensors.torch import save_file
from torch import Tensor, nn

from ugg4d.model.block import Block
from ugg4d.model.config import ModelConfig, TransformerConfig
from ugg4d.model.model_directory import CONFIG_FILE, DETAIL_FILE, FORMAT_VERSION, WEIGHTS_FILE
from ugg4d.model.transformer import Transformer
from ugg4d.runtime.errors import UserError

Weights = Iterable[tuple[str, Tensor]]
"""Named tensors, yielded one at a time so that a large model is never in memory twice."""


def save_model_directory(
    directory: Path, config: ModelConfig, weights: Mapping[str, Tensor], detail: Mapping[str, np.ndarray] | None = None
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, directory / WEIGHTS_FILE)
    if detail:
        (directory / DETAIL_FILE).write_bytes(gzip.compress(save(dict(detail)), mtime=0))
    config_json = json.dumps({"format_version": FORMAT_VERSION} | asdict(config), indent=2)
    (directory / CONFIG_FILE).write_text(config_json + "\n")


class TensorFiles:
    """Lazy access to the tensors in one or more safetensors files."""

    def __init__(self, *paths: Path) -> None:
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                # mmap needs memory or swap equal to the file size, which the release's checkpoint may exceed.
                file = safe_open(path, "pt", backend="pread")
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is not a readable safetensors file ({error})") from error
            self._files |= dict.fromkeys(file.keys(), file)
        self.shapes = {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}

    def read(self, name: str) -> Tensor:
        if name not in self._files:
            raise UserError(f"the weights lack the tensor {name}")
        return self._files[name].get_tensor(name)


def read_weights(path: Path) -> Weights:
    files = TensorFiles(path)
    return ((name, files.read(name)) for name in files.shapes)


def build_transformer(
    config: TransformerConfig,
    weights: Weights,
    device: torch.device,
    dtype: torch.dtype,
    on_block_loaded: Callable[[int, Block], None] = lambda block_index, block: None,
) -> Transformer:
    """Load `weights` strictly, each tensor directly to `device`, with the blocks in `dtype`.

    `on_block_loaded` is called for each block as soon as all its tensors are loaded.
    """
    with torch.device("meta"):
        transformer = Transformer(config)
    shapes = {name: tensor.shape for name, tensor in transformer.named_parameters()}
    pending_counts = Counter(_get_block_index(name) for name in shapes)
    for name, tensor in validate_weights(weights, shapes):
        block_index = _get_block_index(name)
        owner, _, leaf = name.rpartition(".")
        converted = tensor.to(device, torch.float32 if block_index is None else dtype)
        setattr(transformer.get_submodule(owner), leaf, nn.Parameter(converted, requires_grad=False))
        pending_counts[block_index] -= 1
        if block_index is not None and not pending_counts[block_index]:
            on_block_loaded(block_index, transformer.blocks[block_index])
    return transformer.eval()


def validate_weights(weights: Weights, shapes: Mapping[str, torch.Size]) -> Weights:
    """Yield `weights`, and raise `UserError` unless their names and shapes are exactly `shapes`."""
    missing = dict(shapes)
    for name, tensor in weights:
        if missing.pop(name, None) != tensor.shape:
            raise UserError(f"the weights do not match the model: {name} of shape {list(tensor.shape)}")
        yield name, tensor
    if missing:
        raise UserError(f"the weights lack {len(missing)} of the model's tensors, such as {next(iter(missing))}")


def _get_block_index(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("blocks.") else None
