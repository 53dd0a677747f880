"""Prepare the transformer for training: freezing, LoRA, FSDP sharding and weight loading."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from ugg4d.model.block import Block
from ugg4d.model.config import STREAMS, TransformerConfig
from ugg4d.model.devices import get_free_gpu_bytes
from ugg4d.model.latents import Guide, Latents, NoiseLevels
from ugg4d.model.transformer import Transformer
from ugg4d.model.weights import Weights, validate_weights
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.torch_compile import compile_if_possible
from ugg4d.training import lora
from ugg4d.training.config import TrainConfig
from ugg4d.training.distributed import ProcessGroup, gather_tensor, shard_like


class Network(nn.Module):
    """The FSDP root module. Every computation that uses a weight must therefore run inside `forward`."""

    def __init__(self, transformer: Transformer) -> None:
        super().__init__()
        self.transformer = transformer

    def forward(
        self,
        latents: Latents,
        levels: NoiseLevels,
        text: Float[Tensor, "B L text_width"] | None = None,
        guide: Guide | None = None,
    ) -> Latents:
        conditioning = self.transformer.prepare_conditioning(latents, text, guide, cache_text=False)
        outputs = self.transformer(latents, levels, conditioning)
        return {name: output.clone() for name, output in outputs.items()}  # FSDP warns if outputs are views

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.transformer.named_parameters() if p.requires_grad}

    def set_gradient_sync(self, enabled: bool) -> None:
        """Switch the slow all-reduce across nodes, which only a step's last micro-batch needs."""
        if isinstance(self, FSDPModule):
            self.set_requires_all_reduce(enabled)

    def merge_weights(self) -> Weights:
        """Yield full tensors with any adapters merged. Every rank must consume the whole iterator."""
        parameters = dict(self.transformer.named_parameters())
        return lora.merge_adapters(parameters, lambda name: gather_tensor(parameters[name].detach()))


def build_network(model: TransformerConfig, weights: Weights, config: TrainConfig, ranks: ProcessGroup) -> Network:
    """Load `weights` one at a time, so that a rank holds at most its shard and one full tensor."""
    dtype = config.runtime.get_dtype(ranks.device)
    with torch.device("meta"):
        transformer = Transformer(model)
    if config.lora:
        for block in transformer.blocks:
            block.to(dtype)
        lora.add_adapters(transformer, config.lora, [name for name in STREAMS if name not in config.freeze])
    for name, parameter in transformer.named_parameters():
        if any(part in config.freeze for part in name.split(".")):
            parameter.requires_grad_(False)

    eager = partial(_run_block, dtype, config.runtime.recompute)
    compiled = compile_if_possible(eager) if config.runtime.should_compile(ranks.device) else eager
    for block in transformer.blocks:
        block.forward = partial(_dispatch_block, eager, compiled, block)  # type: ignore[method-assign]
    network = Network(transformer)
    if ranks.mesh is not None:
        _shard_network(network, ranks, dtype)
    _check_memory(network, ranks)
    network.to_empty(device=ranks.device)

    parameters = {lora.get_base_name(name): parameter for name, parameter in transformer.named_parameters()}
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    with torch.no_grad():
        for name, tensor in validate_weights(chain(weights, lora.initialise_adapters(shapes, config.seed)), shapes):
            parameters[name].copy_(shard_like(tensor.to(parameters[name].dtype), parameters[name]))
    return network


def _check_memory(network: Network, ranks: ProcessGroup) -> None:
    """A trainable parameter needs 4 times its size: weight, gradient and two Adam moments."""
    required_bytes = sum(p.numel() * p.element_size() * (4 if p.requires_grad else 1) for p in network.parameters())
    required_bytes //= 1 if ranks.mesh is None else ranks.mesh.shape[-1]
    free_bytes = get_free_gpu_bytes(ranks.device) or psutil.virtual_memory().available
    if required_bytes > free_bytes:
        raise UserError(
            f"this run's weights and optimiser need {required_bytes / 1e9:.1f} GB on {ranks.device}, but "
            f"{free_bytes / 1e9:.1f} GB is free: shard it over more GPUs with torchrun, or use --lora"
        )


def _shard_network(network: Network, ranks: ProcessGroup, dtype: torch.dtype) -> None:
    # Do not cast inputs: the residual stream and the rotary angles need full precision.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in network.transformer.blocks:
        fully_shard(block, mesh=ranks.mesh, mp_policy=policy)
    fully_shard(network, mesh=ranks.mesh, reshard_after_forward=True)


def _dispatch_block(eager: Callable[..., Any], compiled: Callable[..., Any], block: Block, *inputs: Any) -> Any:
    """Run previews (gradients disabled) eagerly: they are too rare to justify compilation."""
    return (compiled if torch.is_grad_enabled() else eager)(block, *inputs)


def _run_block(dtype: torch.dtype, recompute: bool, block: Block, tokens: Latents, *inputs: Any) -> Latents:
    with torch.autocast(tokens["rgb"].device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        if recompute:
            return checkpoint(Block.forward, block, tokens, *inputs, use_reentrant=False)
        return Block.forward(block, tokens, *inputs)
