"""Inference with the motion segmentation network, which works with the depth of any model."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ugg4d.model.onnx_session import IncompatibleWeightsError, OnnxGraph
from ugg4d.runtime.array_types import Float32, Map
from ugg4d.runtime.errors import UserError

if TYPE_CHECKING:
    import torch

MOTION_FILE = "motion.safetensors"
"""A model directory with this file overrides the weights in the package."""
DEFAULT_MOTION_PATH = Path(__file__).with_name(MOTION_FILE)
INPUT_CHANNELS, STRIDE = 32, 16


class MotionPredictor:
    """Runs in torch on `device`, or in ONNX Runtime if that is None."""

    def __init__(self, weights_path: Path, device: "torch.device | None") -> None:
        try:
            self._network = _load_torch_network(weights_path, device) if device else _load_onnx_network(weights_path)
        except (SafetensorError, OSError, IncompatibleWeightsError) as error:
            raise UserError(f"{weights_path} is not a valid motion network ({error})") from error

    def __call__(self, inputs: Float32[np.ndarray, "INPUT_CHANNELS h w"]) -> Map:
        """Return the probability that each pixel belongs to a moving object."""
        height, width = inputs.shape[1:]
        padded = np.pad(inputs, ((0, 0), (0, -height % STRIDE), (0, -width % STRIDE)))
        return (1 + np.tanh(self._network(padded[None])[0, 0, :height, :width] / 2)) / 2


def _load_onnx_network(weights_path: Path) -> Callable[[np.ndarray], np.ndarray]:
    graph = OnnxGraph("motion", weights_path, lambda: load_file(weights_path), is_quantised=False)
    return lambda inputs: graph(["logits"], inputs=inputs)[0]


def _load_torch_network(weights_path: Path, device: "torch.device") -> Callable[[np.ndarray], np.ndarray]:
    import torch

    network = load_motion_network(weights_path, device)
    return lambda inputs: network(torch.from_numpy(inputs).to(device)).cpu().numpy()


def load_motion_network(weights_path: Path, device: "torch.device") -> "torch.nn.Module":
    import torch

    from ugg4d.model.motion_network import MotionNetwork
    from ugg4d.model.weights import read_weights, validate_weights

    with torch.device("meta"):
        network = MotionNetwork(INPUT_CHANNELS)
    weights = validate_weights(read_weights(weights_path), {name: x.shape for name, x in network.state_dict().items()})
    network.load_state_dict({name: x.to(device, torch.float32) for name, x in weights}, assign=True)
    return network.requires_grad_(False)
