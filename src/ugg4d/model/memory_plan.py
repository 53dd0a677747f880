"""Selection of the precision and block streaming that fit a model into the available memory."""

from dataclasses import dataclass

import psutil
import torch

from ugg4d.model.block import Block
from ugg4d.model.config import ModelConfig, TransformerConfig
from ugg4d.model.devices import diagnose_device, get_free_gpu_bytes, select_fast_dtype
from ugg4d.model.fp8 import diagnose_fp8, quantise_experts
from ugg4d.model.presets import PRESETS
from ugg4d.model.streaming import BUFFER_COUNT, move_to_host
from ugg4d.model.transformer import Transformer
from ugg4d.model.weights import Weights, build_transformer
from ugg4d.options import LoadOptions
from ugg4d.runtime.errors import UserError

GB = 1e9

# Estimates of the memory needed besides the blocks: small layers and activations, and the Wan VAE.
_WORKING_BYTES = 1 * GB
_VAE_VALUES = 0.7e9
_VAE_VALUES_PER_PIXEL = 1.2e9 / (384 * 288)
_PINNING_OVERHEAD = 1.5  # torch rounds each pinned tensor up to a power of two
_MIN_FP8_WIDTH = 1024


@dataclass(frozen=True)
class MemoryPlan:
    device: torch.device
    dtype: torch.dtype
    fp8: bool = False
    streamed_blocks: frozenset[int] = frozenset()
    """Indices of the blocks that stay in host memory."""

    @property
    def batches_guidance(self) -> bool:
        """Whether two passes are faster as one batch: FP8 products gain, and a streamed block is copied only once."""
        return self.fp8 or bool(self.streamed_blocks)

    @staticmethod
    def from_config(config: ModelConfig, device: torch.device, options: LoadOptions) -> "MemoryPlan":
        """Keep as many blocks on `device` as fit. Raise `UserError` if the others do not fit in host memory."""
        precision = options.precision
        benefits_from_fp8 = device.type == "cuda" and config.transformer.width >= _MIN_FP8_WIDTH
        if precision == "fp8" and (problem := diagnose_fp8(device)):
            raise UserError(
                f"--precision fp8 does not run on {device} ({problem}): "
                "it needs Linux and an NVIDIA GPU of the Ada generation (RTX 40) or later"
            )
        if precision is None and PRESETS[options.preset].fp8 and benefits_from_fp8 and not diagnose_fp8(device):
            precision = "fp8"
        fp8 = precision == "fp8"
        dtypes = {"float32": torch.float32, None: select_fast_dtype(device)}
        dtype = dtypes.get(precision, torch.bfloat16)
        block_bytes = compute_block_bytes(config.transformer, dtype, fp8)
        free_bytes = get_free_gpu_bytes(device)
        if free_bytes is None:
            gpu_problem = options.device is None and diagnose_device("cuda")
            gpu_message = f". No GPU is in use: {gpu_problem}" if gpu_problem else ""
            remedy = f"run it on a GPU, or in a lower --precision{gpu_message}"
            _check_host_memory(config, config.transformer.layers * block_bytes, remedy)
            return MemoryPlan(device, dtype, fp8)
        budget = min(free_bytes, options.gpu_memory * GB) if options.gpu_memory else free_bytes
        return MemoryPlan(device, dtype, fp8, _select_streamed_blocks(config, dtype, block_bytes, budget))

    def build_transformer(self, config: TransformerConfig, weights: Weights) -> Transformer:
        """Quantise or offload each block as soon as it is loaded, so that `device` never holds all of them."""

        def prepare_block(index: int, block: Block) -> None:
            if self.fp8:
                quantise_experts(block)
            for expert in block.experts.values():
                expert.fuses_gelu = self.device.type == "cuda" and not self.fp8
            if index in self.streamed_blocks:
                move_to_host(block)

        return build_transformer(config, weights, self.device, self.dtype, prepare_block)


def compute_block_bytes(config: TransformerConfig, dtype: torch.dtype, fp8: bool = False) -> int:
    cross_attention = 4 * config.width**2 if config.text_width else 0
    experts = len(config.streams) * config.expert_weight_count
    return experts * (1 if fp8 else dtype.itemsize) + cross_attention * dtype.itemsize


def _select_streamed_blocks(config: ModelConfig, dtype: torch.dtype, block_bytes: int, budget: float) -> frozenset[int]:
    layers, working_bytes = config.transformer.layers, _WORKING_BYTES
    if config.codec.kind == "wan":
        width, height = config.codec.size
        working_bytes += (_VAE_VALUES + _VAE_VALUES_PER_PIXEL * width * height) * dtype.itemsize
    resident_count = int((budget - working_bytes) // block_bytes)
    if resident_count >= layers:
        return frozenset()
    if resident_count < BUFFER_COUNT:
        required_bytes = working_bytes + BUFFER_COUNT * block_bytes
        raise UserError(
            f"{config.name} needs at least {required_bytes / GB:.1f} GB of GPU memory, but {budget / GB:.1f} GB "
            "is free or allowed by --gpu-memory: free GPU memory, or use --device cpu"
        )
    streamed_count = layers - (resident_count - BUFFER_COUNT)
    _check_host_memory(config, streamed_count * block_bytes * _PINNING_OVERHEAD, "use --precision fp8, or a larger GPU")
    # Space the blocks evenly, ending with the last, so that copies overlap with the resident blocks' compute.
    return frozenset(layers - 1 - index * layers // streamed_count for index in range(streamed_count))


def _check_host_memory(config: ModelConfig, required_bytes: float, remedy: str) -> None:
    if required_bytes > (free_bytes := psutil.virtual_memory().available):
        required, free = required_bytes / GB, free_bytes / GB
        raise UserError(f"{config.name} needs {required:.1f} GB of host memory, but {free:.1f} GB is free: {remedy}")
