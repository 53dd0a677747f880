"""The speed and memory of training."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from ugg4d.data import Mixture
from ugg4d.model.config import STREAMS, TransformerConfig
from ugg4d.model.release import create_release_config
from ugg4d.training.config import TrainConfig
from ugg4d.training.config_loading import load_recipe
from ugg4d.training.distributed import ProcessGroup, init_process_group
from ugg4d.training.network import build_network
from ugg4d.training.objective import Batch, Loss
from ugg4d.training.run import TransformerRun
from ugg4d.training.run_directory import RunDirectory
from ugg4d.training.trainer import Trainer

from .denoiser import describe_device, make_random_weights, reset_device, time_on_device


def time_steady_state(call: Callable[[], object], device: torch.device, warmup: int, repeats: int) -> float:
    time_on_device(call, device, warmup)
    return time_on_device(call, device, repeats)[1]


def time_nano(group: ProcessGroup, full_size: bool) -> str:
    """Time whole steps of the preset, including rendering."""
    config, (warmup, repeats) = load_recipe("nano" if full_size else "tiny"), (60, 200) if full_size else (1, 3)
    with tempfile.TemporaryDirectory() as directory:
        run = TransformerRun(config, Mixture(config.data), RunDirectory(Path(directory), config, group), group)
        steps, frames = run.loader.load_steps(range(warmup + repeats)), []

        def step() -> None:
            step_data = next(steps)
            run.trainer.step(step_data.batches, 1e-6)
            frames.append(step_data.frame_count)

        seconds = time_steady_state(step, group.device, warmup, repeats) * repeats
    return f"{sum(frames[warmup:]) / seconds:.0f} frames per second"


def build_release_trainer(
    group: ProcessGroup, full_size: bool, config: TrainConfig, layers: int
) -> tuple[TransformerConfig, Trainer, Batch]:
    """Build the release architecture with random weights, and a batch of one encoded, captioned clip."""
    model = create_release_config() if full_size else create_release_config(64, heads=2, ffn_width=128, text_width=32)
    sizes, device = replace(model.transformer, layers=layers), group.device
    grid = (14, 18, 24) if full_size else (3, 4, 6)
    network = build_network(sizes, make_random_weights(sizes, device), config, group)
    clean = {name: torch.randn(1, sizes.streams[name].channels, *grid, device=device) for name in STREAMS}
    levels = dict.fromkeys(STREAMS, torch.full((1, grid[0]), 0.5, device=device))
    present = dict.fromkeys(STREAMS, torch.tensor([True], device=device))
    batch = Batch(clean, clean, levels, present, captions=(torch.randn(30, sizes.text_width),))
    loss = Loss(config.objective, sizes, codec=None)  # only the reprojection term decodes
    return sizes, Trainer(network, loss, config.optimizer, group), batch


def time_blocks(group: ProcessGroup, full_size: bool) -> str:
    """Measure FLOP utilisation of forward and backward through four blocks, not counting recomputation."""
    side, dtype = (8192, torch.bfloat16) if full_size else (256, torch.float32)
    matrix = torch.randn(side, side, device=group.device, dtype=dtype)
    matmul_flops = 2 * side**3 / time_steady_state(lambda: matrix @ matrix, group.device, 10, 50)
    utilisations = []
    for recompute in (False, True):
        config = TrainConfig(runtime=replace(TrainConfig().runtime, recompute=recompute))
        utilisations.append(
            measure_flops(*build_release_trainer(group, full_size, config, 4), group.device) / matmul_flops
        )
    return f"{utilisations[0]:.0%} of {matmul_flops / 1e12:.3g} TFLOP/s, or {utilisations[1]:.0%} with recomputation"


def measure_flops(sizes: TransformerConfig, trainer: Trainer, batch: Batch, device: torch.device) -> float:
    def forward_and_backward() -> None:
        outputs = trainer.network(batch.noised, batch.levels, batch.pad_captions(sizes.text_width))
        sum(output.square().mean() for output in outputs.values()).backward()
        trainer.network.zero_grad()

    tokens, width, text = len(STREAMS) * batch.clean["rgb"][0, 0].numel() // 4, sizes.width, sizes.text_length
    products = tokens * (sizes.expert_weight_count + 2 * width**2) + text * 2 * width**2
    attention = 2 * tokens * (tokens + text) * width
    # Two operations per product, and twice as many products backward as forward.
    return 6 * sizes.layers * (products + attention) / time_steady_state(forward_and_backward, device, 3, 10)


def time_lora(group: ProcessGroup, full_size: bool) -> str:
    """Time whole steps at rank 16, without the VAE."""
    _, trainer, batch = build_release_trainer(group, full_size, TrainConfig(lora=16), 30 if full_size else 2)
    return f"{time_steady_state(lambda: trainer.step([batch], 1e-6), group.device, 2, 3):.2f} s per clip"


def time_training(
    parts: tuple[Literal["nano", "block", "lora"], ...] = ("nano", "block", "lora"), device: str | None = None
) -> None:
    """Measure training's speed and memory. A CPU runs tiny sizes, which shows only that the benchmark works."""
    with init_process_group(device) as group:
        print(describe_device(group.device))
        on_gpu = group.device.type == "cuda"
        for part in parts:
            reset_device(group.device)
            result = {"nano": time_nano, "block": time_blocks, "lora": time_lora}[part](group, on_gpu)
            peak = f"; peak {torch.cuda.max_memory_allocated(group.device) / 1e9:.1f} GB" if on_gpu else ""
            print(f"{part}: {result}{peak}", flush=True)
