"""ONNX versions of nano's three networks (see `tools/export_graphs.py`), for any weights of the same shapes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ugg4d.model.config import STREAMS, DetailConfig, ModelConfig
from ugg4d.model.detail import DetailInput, DetailOutput
from ugg4d.model.latents import Guide, Latents, NoiseLevels
from ugg4d.model.model_directory import DETAIL_FILE, dequantise_weights, read_detail_weights
from ugg4d.model.onnx_session import IncompatibleWeightsError, OnnxGraph
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.arrays import HOST, Device
from ugg4d.runtime.threads import threaded_map

DINO_CONFIG = {
    "hidden_size": 384,
    "num_attention_heads": 6,
    "num_hidden_layers": 12,
    "mlp_ratio": 4,
    "patch_size": 14,
    "image_size": 518,
    "layer_norm_eps": 1e-6,
}
_UNUSED_IN_DINO = ("embeddings.mask_token", "layernorm.")
DINO_LAYERS = DetailConfig().dino_layers


class OnnxDino:
    patch, width = int(DINO_CONFIG["patch_size"]), int(DINO_CONFIG["hidden_size"])
    device: Device = HOST

    def __init__(self, weights_path: Path) -> None:
        def read() -> dict[str, np.ndarray]:
            return {name: x for name, x in _read_tensors(weights_path).items() if not name.startswith(_UNUSED_IN_DINO)}

        self._graph = OnnxGraph("dino", weights_path, read)

    def __call__(self, rgb: Float[np.ndarray, "B 3 H W"], layers: tuple[int, ...]) -> Float[np.ndarray, "B N layers*D"]:
        # One image per call, because dynamic quantisation shares one activation scale across the batch.
        outputs = threaded_map(lambda image: self._graph([f"layer{layer}" for layer in layers], rgb=image[None]), rgb)
        return np.concatenate([np.concatenate(layer_outputs, -1) for layer_outputs in outputs])


class OnnxTransformer:
    def __init__(self, weights_path: Path) -> None:
        self._graph = OnnxGraph("transformer", weights_path, partial(_read_tensors, weights_path))

    def prepare(
        self, latents: Latents, text: None = None, guide: Guide | None = None, call_count: float = 1
    ) -> Callable[[Latents, NoiseLevels, tuple[str, ...]], Latents]:
        assert guide is not None

        def forward(latents: Latents, levels: NoiseLevels, outputs: tuple[str, ...]) -> Latents:
            inputs = latents | {f"{name}_levels": levels[name] for name in STREAMS}
            names = [f"new_{name}" for name in outputs]
            rows = [
                self._graph(names, **{name: x[[row]] for name, x in inputs.items()}, **vars(guide))
                for row in range(len(latents["rgb"]))
            ]
            return dict(zip(outputs, map(np.concatenate, zip(*rows, strict=True)), strict=True))

        return forward


class OnnxDetailNetwork:
    def __init__(self, config: ModelConfig, weights_path: Path) -> None:
        def read() -> dict[str, np.ndarray]:
            return dequantise_weights(read_detail_weights(config, weights_path))

        self._graph = OnnxGraph("detail", weights_path.with_name(DETAIL_FILE), read, lazy=True)

    def __call__(self, inputs: DetailInput, decisiveness: float) -> DetailOutput:
        outputs = [f"new_{name}" for name in DetailOutput._fields]
        return DetailOutput(*self._graph(outputs, **inputs._asdict(), decisiveness=decisiveness))


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return load_file(path)
    except (SafetensorError, OSError, TypeError) as error:
        raise IncompatibleWeightsError(str(error)) from error
