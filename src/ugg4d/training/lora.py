"""LoRA adapters on the experts' linear layers, using peft."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from ugg4d.model.weights import Weights

_BASE, _DOWN, _UP = ".base_layer.", ".lora_A.default.", ".lora_B.default."


def add_adapters(transformer: nn.Module, rank: int, streams: Sequence[str]) -> None:
    """Add float32 adapters to the experts of `streams`, whatever their dtype, and freeze all other parameters."""
    from peft import LoraConfig, inject_adapter_in_model

    targets = rf"blocks\.\d+\.experts\.({'|'.join(streams)})\.(qkv|out|up|down)"
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), transformer)
    for parameter in transformer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def initialise_adapters(shapes: Mapping[str, torch.Size], seed: int) -> Weights:
    """Yield adapter weights whose product is 0. They depend only on `seed`, so all ranks get the same values."""
    generator = torch.Generator().manual_seed(seed)
    for name, shape in shapes.items():
        if _DOWN in name:
            bound = shape[1] ** -0.5
            yield name, torch.empty(shape).uniform_(-bound, bound, generator=generator)
        elif _UP in name:
            yield name, torch.zeros(shape)


def get_base_name(name: str) -> str:
    """Return a parameter's name from before adapter injection."""
    return name.replace(_BASE, ".")


def merge_adapters(names: Collection[str], get_weight: Callable[[str], Tensor]) -> Weights:
    """Yield the weights of an equivalent transformer without adapters."""
    for name in names:
        if name.endswith(f"{_BASE}weight"):
            delta = get_weight(name.replace(_BASE, _UP)) @ get_weight(name.replace(_BASE, _DOWN))
            yield get_base_name(name), get_weight(name) + delta
        elif _DOWN not in name and _UP not in name:
            yield get_base_name(name), get_weight(name)
