"""Export nano's networks and the motion network, without weights, to src/ugg4d/model/graphs.

Run this after changing any of them.
Requires `pip install onnxscript` and takes minutes. Pass dino, transformer, detail or motion to export only those.
The graphs quantise their large matrices to int8, which ONNX Runtime constant-folds when it binds the weights.
"""

import gzip
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from unittest.mock import patch

import onnx_ir as ir
import onnxscript.optimizer
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.func import functional_call
from torch.nn.functional import interpolate, linear
from torch.onnx.ops import symbolic

from ugg4d.model.config import STREAMS
from ugg4d.model.detail import DetailInput, DetailOutput
from ugg4d.model.latents import Guide
from ugg4d.model.motion import INPUT_CHANNELS
from ugg4d.model.motion_network import MotionNetwork
from ugg4d.model.onnx_model import DINO_LAYERS
from ugg4d.model.onnx_session import GRAPH_DIRECTORY, LEVELS_INITIALIZER
from ugg4d.model.positional_encoding import Rope
from ugg4d.model.torch_loading import load_torch_model
from ugg4d.options import LoadOptions

Tensors = dict[str, Tensor]
Run = Callable[[Tensors, Tensors], Sequence[Tensor]]

_ATTENTION_MODULES = ("block", "dino", "detail_network")


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    flat, heads = [x.flatten(2) for x in (query, key, value)], {"num_heads": query.shape[2]}
    return symbolic("com.microsoft::MultiHeadAttention", flat, heads, dtype=query.dtype, shape=flat[0].shape, version=1)


def apply_int8_linear(x: Tensor, weight: Tensor, bias: Tensor, levels: Tensor) -> Tensor:
    scale = weight.abs().amax(1).clamp(min=1e-12) / levels
    quantised = (weight / scale[:, None]).round().to(torch.int8).T
    inputs, shape = [x, quantised, scale, None, bias], (*x.shape[:-1], len(weight))
    return symbolic("com.microsoft::DynamicQuantizeMatMul", inputs, dtype=x.dtype, shape=shape, version=1)


def apply_rope(x: Tensor, rope: Rope) -> Tensor:
    cos, sin = (table.flatten(0, 2)[None] for table in rope)
    flat, settings = x.flatten(3).flatten(1, 2), {"interleaved": 1, "num_heads": x.shape[3]}
    rotated = symbolic("RotaryEmbedding", [flat, cos, sin], settings, dtype=x.dtype, shape=flat.shape, version=23)
    return rotated.view_as(x)


def resize_separably(grid: Tensor, size: Sequence[int], mode: str, **_: object) -> Tensor:
    """Resize with two matrix products, which is much faster than ONNX's Resize for hundreds of channels."""
    identity = torch.eye(grid.shape[-1])[None, None]
    vertical, horizontal = (interpolate(identity, (side, grid.shape[-1]), mode=mode)[0, 0] for side in size)
    rows = (vertical @ grid[0].permute(1, 2, 0).flatten(1)).unflatten(1, (grid.shape[-1], -1))
    return (horizontal @ rows).permute(2, 0, 1)[None]


class TracedNetwork(nn.Module):
    def __init__(self, run: Run, quantised_prefix: str) -> None:
        super().__init__()
        self._run, self._quantised_prefix = run, quantised_prefix

    def forward(self, inputs: Tensors, weights: Tensors) -> Sequence[Tensor]:
        weights = dict(weights)
        levels = weights.pop(LEVELS_INITIALIZER)
        quantised_ids = {id(tensor) for name, tensor in weights.items() if name.startswith(self._quantised_prefix)}

        def apply_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            is_quantised = id(weight) in quantised_ids
            return apply_int8_linear(x, weight, bias, levels) if is_quantised else linear(x, weight, bias)

        with ExitStack() as patches:
            patches.enter_context(patch("torch.nn.functional.linear", apply_linear))
            for module in _ATTENTION_MODULES:
                patches.enter_context(patch(f"ugg4d.model.{module}.attend", attend))
            return self._run(inputs, weights)


def export_graph(
    name: str,
    run: Run,
    inputs: Mapping[str, tuple[int | range, ...]],
    weights: Tensors,
    outputs: Sequence[str],
    quantised_prefix: str,
) -> None:
    """A dimension given as a range in `inputs` is dynamic. Weights named `quantised_prefix`* become int8."""
    if sys.argv[1:] and name not in sys.argv:
        return
    weights = weights | {LEVELS_INITIALIZER: torch.ones(1)}
    examples = {
        key: torch.ones([len(side) if isinstance(side, range) else side for side in shape])
        for key, shape in inputs.items()
    }
    dynamic_axes = {
        key: {axis: Dim.DYNAMIC for axis, side in enumerate(shape) if isinstance(side, range)}
        for key, shape in inputs.items()
    }
    model = torch.onnx.export(
        TracedNetwork(run, quantised_prefix).eval(),
        kwargs={"inputs": examples, "weights": weights},
        input_names=[*inputs, *weights],
        output_names=outputs,
        dynamic_shapes={"inputs": dynamic_axes, "weights": dict.fromkeys(weights)},
        opset_version=23,
        optimize=False,
        verbose=False,
    ).model
    onnxscript.optimizer.optimize(model)
    graph = model.graph
    for value in [value for value in graph.inputs if value.name in weights]:
        graph.inputs.remove(value)
        value.const_value = ir.ExternalTensor("weights", 0, None, value.dtype, shape=value.shape, name=value.name)
        graph.register_initializer(value)
    ir.passes.common.ClearMetadataAndDocStringPass()(model)
    proto = ir.to_proto(model)
    del proto.graph.value_info[:]
    for value_info in (*proto.graph.input, *proto.graph.output):
        del value_info.metadata_props[:]
    (GRAPH_DIRECTORY / f"{name}.onnx.gz").write_bytes(gzip.compress(proto.SerializeToString(), mtime=0))
    print(f"{name}: {len(graph)} nodes")


class ConditionedTransformer(nn.Module):
    def __init__(self, transformer: nn.Module) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(self, inputs: Tensors) -> list[Tensor]:
        latents, levels = ({name: inputs[name + suffix] for name in STREAMS} for suffix in ("", "_levels"))
        guide = Guide(inputs["features"], inputs["extent"])
        conditioning = self.transformer.prepare_conditioning(latents, guide=guide)
        return list(self.transformer(latents, levels, conditioning).values())


def main() -> None:
    model = load_torch_model("nano", LoadOptions(device="cpu", precision="float32"))
    dino, network, conditioned = model.dino, model.detail.network, ConditionedTransformer(model.transformer)

    def encode(inputs: Tensors, weights: Tensors) -> Sequence[Tensor]:
        with patch.object(dino, "_weights", weights), patch("torch.nn.functional.interpolate", resize_separably):
            return dino(inputs["rgb"], DINO_LAYERS).split(dino.width, -1)

    def denoise(inputs: Tensors, weights: Tensors) -> Sequence[Tensor]:
        with patch("ugg4d.model.block.apply_rope", apply_rope):
            return functional_call(conditioned, {f"transformer.{name}": x for name, x in weights.items()}, inputs)

    def decode(inputs: Tensors, weights: Tensors) -> Sequence[Tensor]:
        detail_input = DetailInput(*(inputs[name] for name in DetailInput._fields))
        return tuple(functional_call(network, weights, (detail_input, inputs["decisiveness"])))

    weights = {name: tensor for name, tensor in dino._weights.items() if "mask_token" not in name}
    layers = [f"layer{layer}" for layer in DINO_LAYERS]
    export_graph("dino", encode, {"rgb": (1, 3, range(168), range(224))}, weights, layers, "encoder.")

    slots, shapes = range(5), model.codec.get_latent_shapes(5, (224, 168))
    inputs = {name: (1, shape[0], *map(range, shape[1:])) for name, shape in shapes.items()}
    inputs |= {f"{name}_levels": (1, slots) for name in STREAMS}
    inputs |= {"features": (1, slots, range(192), model.config.transformer.guide_features), "extent": (1, 2)}
    outputs = [f"new_{name}" for name in STREAMS]
    export_graph("transformer", denoise, inputs, dict(model.transformer.state_dict()), outputs, "blocks.")

    inputs = {"rgb": (1, 3, range(336), range(464)), "features": (1, range(609), len(network.feature_mean))}
    inputs |= {"code": (1, 1, range(168), range(224)), "focal": (), "decisiveness": ()}
    weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    export_graph("detail", decode, inputs, weights, [f"new_{name}" for name in DetailOutput._fields], "context.")

    motion = MotionNetwork(INPUT_CHANNELS)

    def segment(inputs: Tensors, weights: Tensors) -> Sequence[Tensor]:
        return [functional_call(motion, weights, inputs["inputs"])]

    inputs = {"inputs": (1, INPUT_CHANNELS, range(176), range(224))}
    export_graph("motion", segment, inputs, dict(motion.state_dict()), ["logits"], "none")


if __name__ == "__main__":
    main()
