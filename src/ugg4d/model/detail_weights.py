"""Loading and quantisation of the detail decoder's weights."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ugg4d.model.config import DetailConfig
from ugg4d.model.detail_network import DetailNetwork
from ugg4d.model.model_directory import SCALE_SUFFIX, dequantise_weights
from ugg4d.model.weights import validate_weights


def load_detail_network(config: DetailConfig, stored: Mapping[str, np.ndarray], dino_width: int) -> DetailNetwork:
    with torch.device("meta"):
        network = DetailNetwork(config, len(config.dino_layers) * dino_width)
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    weights = ((name, torch.tensor(values)) for name, values in dequantise_weights(stored).items())
    network.load_state_dict(dict(validate_weights(weights, shapes)), assign=True)
    return network


def quantise_state_dict(state: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Quantise matrices to 6 bits with one scale per row, which compresses well."""
    stored = {name: tensor.float().cpu().contiguous() for name, tensor in state.items()}
    for name in [name for name, tensor in stored.items() if tensor.ndim > 1]:
        axes = tuple(range(1, stored[name].ndim))
        stored[name], stored[name + SCALE_SUFFIX] = quantise_tensor(stored[name], axes, 31)
    return {name: tensor.numpy() for name, tensor in stored.items()}


def quantise_tensor(values: Tensor, axes: tuple[int, ...], max_level: int = 127) -> tuple[Tensor, Tensor]:
    """Return int8 values in [-`max_level`, `max_level`], and their scales, which are shared along `axes`."""
    scales = values.abs().amax(axes, keepdim=True).clamp(min=1e-12) / max_level
    return (values / scales).round().to(torch.int8), scales
