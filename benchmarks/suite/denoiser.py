"""One denoiser call of the release architecture in each variant, and of diffusers' Wan at the same token count.

The weights are random: neither speed nor memory depends on their values. A GPU runs the full size, and a CPU a tiny
one, which shows only that every variant works and its error against float32.
"""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from ugg4d.model.config import STREAMS, ModelConfig, TransformerConfig
from ugg4d.model.devices import select_device
from ugg4d.model.latents import Latents
from ugg4d.model.memory_plan import GB, MemoryPlan
from ugg4d.model.release import create_release_config
from ugg4d.model.runner import Runner
from ugg4d.model.transformer import Transformer
from ugg4d.model.weights import Weights
from ugg4d.options import LoadOptions
from ugg4d.runtime.errors import UserError, explain_out_of_memory
from ugg4d.runtime.torch_compile import set_inductor_cache_directory

from .common import Metrics, format_header, print_row

PLAIN = LoadOptions(precision="bfloat16", compile="never")
COMPILED = replace(PLAIN, compile="always")
GRAPHED = replace(COMPILED, cudnn_attention=True, cuda_graphs=True)

FIRST, MEDIAN, PEAK, ERROR = "First call (s)", "One call (ms)", "Peak (GB)", "L2 error against float32 (%)"
WAN = "diffusers' Wan, bfloat16"


@dataclass(frozen=True)
class Variant:
    name: str
    options: LoadOptions
    prompt: bool = False


VARIANTS = (
    Variant("float32", replace(PLAIN, precision="float32")),
    Variant("bfloat16, plain", PLAIN),
    Variant("compiled", COMPILED),
    Variant("compiled, cuDNN attention", replace(COMPILED, cudnn_attention=True)),
    Variant("compiled, cuDNN attention, CUDA graph", GRAPHED),
    Variant("FP8, compiled, cuDNN attention, CUDA graph", replace(GRAPHED, precision="fp8")),
    Variant("float32, prompt", replace(PLAIN, precision="float32"), prompt=True),
    Variant("compiled, prompt, 24 GB", replace(COMPILED, gpu_memory=24), prompt=True),
    Variant("compiled, prompt, 16 GB", replace(COMPILED, gpu_memory=16), prompt=True),
    Variant("FP8, compiled, prompt, 24 GB", replace(COMPILED, precision="fp8", gpu_memory=24), prompt=True),
)


def make_random_tensors(shapes: Mapping[str, Sequence[int]], device: torch.device) -> Weights:
    """Yield deterministic tensors that are exact in bfloat16, as the release's are."""
    generator = torch.Generator(device).manual_seed(0)
    for name, shape in shapes.items():
        values = torch.randn(shape, device=device, generator=generator) * shape[-1] ** -0.5
        yield name, (values + ("norm" in name and name.endswith("weight"))).bfloat16()


def make_random_weights(config: TransformerConfig, device: torch.device) -> Weights:
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in Transformer(config).named_parameters()}
    return make_random_tensors(shapes, device)


def make_workload(device: torch.device) -> tuple[ModelConfig, Latents, torch.Tensor]:
    """Return the model config, with deterministic latents and prompt embedding."""
    if device.type == "cuda":
        config, grid = create_release_config(), (14, 18, 24)
    else:
        config, grid = create_release_config(128, heads=2, ffn_width=256, layers=4, text_width=64), (4, 6, 8)
    sizes = config.transformer
    torch.manual_seed(0)
    latents = {name: torch.randn(1, sizes.streams[name].channels, *grid, device=device) for name in STREAMS}
    return config, latents, torch.randn(1, 30, sizes.text_width, device=device)


def prepare_ugg_call(variant: Variant, device: torch.device) -> Callable[[], Latents]:
    config, latents, text = make_workload(device)
    plan = MemoryPlan.from_config(config, device, variant.options)
    if device.type == "cpu" and variant.options.gpu_memory:
        plan = replace(plan, streamed_blocks=frozenset(range(1, config.transformer.layers)))
    transformer = plan.build_transformer(config.transformer, make_random_weights(config.transformer, device))
    runner = Runner(transformer, device, variant.options, plan.streamed_blocks)
    levels = {name: torch.full((1, latents[name].shape[2]), 0.5, device=device) for name in STREAMS}
    # As for video: every frame is known, so only rays and depth are read out.
    return partial(runner.prepare(latents, text if variant.prompt else None), latents, levels, ("ray", "depth"))


def prepare_wan_call(device: torch.device) -> Callable[[], Any]:
    """Prepare a single Wan model with as many tokens as the three streams have together."""
    from diffusers import WanTransformer3DModel

    model, latents, _ = make_workload(device)
    config = model.transformer
    with torch.device(device):
        wan = WanTransformer3DModel(
            num_attention_heads=config.heads,
            attention_head_dim=config.width // config.heads,
            ffn_dim=config.ffn_width,
            num_layers=config.layers,
            text_dim=config.text_width,
            in_channels=48,
            out_channels=48,
        ).bfloat16()
    video = latents["rgb"].repeat(1, 1, len(STREAMS), 1, 1).bfloat16()
    timesteps = torch.full((1, video[0, 0].numel() // 4), 500.0, device=device)
    return partial(wan, video, timesteps, video.new_zeros(1, config.text_length, config.text_width))


def reset_device(device: torch.device, max_gigabytes: float | None = None) -> None:
    """Clear torch's caches and peak statistics, and limit its allocations to `max_gigabytes`."""
    gc.collect()
    torch.compiler.reset()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        total = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, max_gigabytes * GB / total) if max_gigabytes else 1.0, device
        )


def time_on_device(call: Callable[[], Any], device: torch.device, repeats: int = 1) -> tuple[Any, float]:
    """Return the last result of `repeats` calls, and their mean duration in seconds."""
    synchronise = torch.get_device_module(device).synchronize
    synchronise(device)
    start = time.perf_counter()
    for _ in range(repeats):
        result = call()
    synchronise(device)
    return result, (time.perf_counter() - start) / repeats


@torch.no_grad()
def measure_call(call: Callable[[], Any], device: torch.device, repeats: int) -> tuple[Any, Metrics]:
    """Return the call's result, with its first time, median time and peak memory."""
    seconds = []
    for _ in range(1 + repeats):
        result, duration = time_on_device(call, device)
        seconds.append(duration)
    metrics = {FIRST: seconds[0], MEDIAN: 1000 * statistics.median(seconds[1:])}
    return result, metrics | ({PEAK: torch.cuda.max_memory_allocated(device) / GB} if device.type == "cuda" else {})


@torch.no_grad()
def measure_variant(
    variant: Variant, device: torch.device, repeats: int, compile: bool, reference: torch.Tensor | None
) -> tuple[torch.Tensor, Metrics]:
    """Return the outputs, in host memory, and the metrics. `reference` is the float32 outputs, if known."""
    reset_device(device, variant.options.gpu_memory)
    if not compile:
        variant = replace(variant, options=replace(variant.options, compile="never"))
    outputs, metrics = measure_call(prepare_ugg_call(variant, device), device, repeats)
    values = torch.cat(list(outputs.values()), 1).cpu()
    if reference is not None:
        metrics[ERROR] = 100 * float((values - reference).norm() / reference.norm())
    return values, metrics


def measure_wan(device: torch.device, repeats: int) -> Metrics:
    reset_device(device)
    return measure_call(prepare_wan_call(device), device, repeats)[1]


def describe_device(device: torch.device) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU, tiny size"
    return f"{name}, torch {torch.__version__}"


def time_variants(device: str | None = None, repeats: int = 10, compile: bool = True) -> None:
    """Time one denoiser call in each variant. With --no-compile, the compiled variants run eagerly."""
    set_inductor_cache_directory()
    target, columns = select_device(device), (FIRST, MEDIAN, PEAK, ERROR)
    print(describe_device(target), format_header("Variant", *columns), sep="\n\n")
    if find_spec("diffusers"):
        print_row(WAN, *map(measure_wan(target, repeats).get, columns))
    reference: dict[bool, torch.Tensor] = {}
    for variant in VARIANTS:
        try:
            with explain_out_of_memory():
                values, metrics = measure_variant(variant, target, repeats, compile, reference.get(variant.prompt))
        except UserError as error:
            print_row(variant.name, str(error), None, None, None)
            continue
        if variant.options.precision == "float32":
            reference[variant.prompt] = values
        print_row(variant.name, *map(metrics.get, columns))
