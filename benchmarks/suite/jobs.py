"""Whole jobs of the release architecture, with random weights. A GPU runs the full size, and a CPU a tiny one."""

import json
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from ugg4d import Observation
from ugg4d.model.memory_plan import GB, MemoryPlan
from ugg4d.model.model import Model
from ugg4d.model.presets import apply_load_options
from ugg4d.model.wan_codec import WanCodec
from ugg4d.options import LoadOptions, ReconstructOptions
from ugg4d.progress import Progress
from ugg4d.reconstruction.job import reconstruct

from . import denoiser
from .common import Metrics
from .stubs import TINY_RELEASE, PoolingCodec

_FULL_VAE_SIZES = {"base_dim": 160, "decoder_base_dim": 256, "num_res_blocks": 2}


def write_random_vae(directory: Path, tiny: bool) -> None:
    """Write Wan2.2's VAE with random weights."""
    from diffusers import AutoencoderKLWan

    config = json.loads((TINY_RELEASE.parent / "tiny_vae/config.json").read_bytes())
    AutoencoderKLWan.from_config(config if tiny else config | _FULL_VAE_SIZES).bfloat16().save_pretrained(directory)


def build_random_release(device: torch.device, options: LoadOptions, scratch_directory: Path) -> Model:
    """Without diffusers, average pooling replaces the VAE. DIS replaces RAFT, which needs a download."""
    tiny, vae_directory = device.type != "cuda", scratch_directory / "vae"
    options = replace(options, vae=str(vae_directory), flow="dis")
    if tiny:
        options = replace(options, frame_size=(96, 64), window=6, preset="fastest")
    config = apply_load_options(denoiser.make_workload(device)[0], options)
    plan, codec_type = MemoryPlan.from_config(config, device, options), PoolingCodec
    if find_spec("diffusers"):
        codec_type = WanCodec
        if not vae_directory.exists():
            with device:
                write_random_vae(vae_directory, tiny)
    transformer = plan.build_transformer(config.transformer, denoiser.make_random_weights(config.transformer, device))
    model = Model(config, transformer, codec_type(config.codec, device, plan.dtype), None, "random", options=options)
    return replace(model, streamed_blocks=plan.streamed_blocks, batches_guidance=plan.batches_guidance)


def time_jobs(model: Model, observation: Observation) -> Metrics:
    """Time `reconstruct` without refinement twice. The first job includes any compilation."""
    device, metrics = torch.device(model.device), dict[str, object]()
    for name in ("First job (s)", "Later job (s)"):
        job = partial(reconstruct, lambda: model, observation, ReconstructOptions(refine=False), Progress())
        scene, metrics[name] = denoiser.time_on_device(job, device)
    metrics["Of which sampling (s)"] = scene.provenance.seconds["sampling"]
    metrics["VAE"] = "pooling" if isinstance(model.codec, PoolingCodec) else "Wan2.2"
    return metrics | ({denoiser.PEAK: torch.cuda.max_memory_allocated(device) / GB} if device.type == "cuda" else {})
