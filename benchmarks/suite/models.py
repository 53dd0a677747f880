"""Raw samples of a model, without refinement: held-out errors and the deviation of each preset."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ugg4d import Observation
from ugg4d.data import Clip, open_dataset
from ugg4d.data.procedural import procedural_clip, random_shot, render_shots
from ugg4d.data.procedural.simple_shots import sample_simple_shot
from ugg4d.geometry.poses import compute_rotation_angle, invert_poses, make_identity_poses
from ugg4d.geometry.projection import resize_depth
from ugg4d.model.loading import load_model
from ugg4d.model.presets import PRESETS
from ugg4d.options import LoadOptions, SamplingOptions
from ugg4d.runtime.stack import Stack
from ugg4d.sampling.window import Window

from .common import format_header, print_row


def render_clips(count: int, frames: int, simple: bool) -> Iterator[Clip]:
    """Training draws its seeds from a range of 2^62, so these seeds are held out."""
    for seed in range(count):
        shot = (sample_simple_shot if simple else random_shot)(seed, frames, aspect=4 / 3)
        clip = render_shots([shot], (224, 168)).clip(0)
        yield Clip(str(seed), Stack.wrap(clip.rgb), Stack.wrap(clip.depth), clip.c2w, clip.intrinsics)


def load_clips(directory: Path, frames: int) -> Iterator[Clip]:
    for clip in open_dataset(directory):
        if clip.depth is not None and clip.c2w is not None:
            yield clip.take(np.linspace(0, min(len(clip) - 1, 5 * frames), frames).round()).load_into_memory()


def compute_errors(clip: Clip, depth: np.ndarray, c2w: np.ndarray) -> tuple[float, float]:
    """Return AbsRel at the median scale, and the mean error of rotations from the first frame in degrees."""
    truth = np.asarray(clip.depth)
    valid = (truth > 0) & (truth < 80)
    predicted = np.stack([resize_depth(frame, clip.image_size) for frame in depth])[valid]
    absrel = np.abs(predicted * np.median(truth[valid] / predicted) / truth[valid] - 1).mean()
    estimated, reference = (invert_poses(poses[0]) @ poses[1:] for poses in (c2w, clip.c2w))
    return absrel, compute_rotation_angle((invert_poses(reference) @ estimated)[:, :3, :3]).mean()


def score_held_out(
    models: tuple[str, ...], clips: Path | None = None, scenes: int = 40, frames: int = 3, simple: bool = False
) -> None:
    """Score one sample per clip, on procedural --scenes or on those --clips that have depth and cameras.

    The constant baseline predicts flat depth and a static camera.
    """
    dataset = list(render_clips(scenes, frames, simple) if clips is None else load_clips(clips, frames))
    print(format_header(f"Mean of {len(dataset)} clips", "AbsRel", "Rotation error (°)"))
    constant = np.ones((frames, 1, 1)), make_identity_poses(frames)
    print_row("constant", *np.mean([compute_errors(clip, *constant) for clip in dataset], 0))
    for name in models:
        model, errors = load_model(name), []
        for clip in dataset:
            sample = next(Window(model, Observation(clip.frames), SamplingOptions()).draw_samples())
            errors.append(compute_errors(clip, sample.depth, sample.c2w))
        print_row(name, *np.mean(errors, 0))


def sample_latents(name: str, options: LoadOptions, seeds: int) -> tuple[int, torch.Tensor]:
    """Return the denoiser call count for a clip, and each seed's depth and ray latents."""
    model = load_model(name, options)
    codec = model.config.codec
    window = Window(model, Observation(procedural_clip(0, frames=codec.window, size=codec.size).rgb), SamplingOptions())
    latents = [
        torch.cat([x.latents["depth"], x.latents["ray"]], 1).flatten() for x in window.draw_samples(range(seeds))
    ]
    return window.settings.steps * window.settings.calls_per_step, torch.stack(latents).cpu()


def compare_presets(model: str = "release", options: LoadOptions = LoadOptions(), seeds: int = 3) -> None:
    """Measure each preset's deviation from `exact`, with equal seeds. FP8 presets are forced to use FP8."""
    results = {
        name: sample_latents(
            model, replace(options, preset=name, precision="fp8" if preset.fp8 else options.precision), seeds
        )
        for name, preset in PRESETS.items()
    }
    call_count, exact = results["exact"]
    results["exact, another seed"] = (call_count, exact.roll(1, 0))
    print(format_header("Preset", "Denoiser calls", "L2 deviation of the latents (%)"))
    for name, (call_count, latents) in results.items():
        print_row(name, call_count, 100 * float(((latents - exact).norm(dim=1) / exact.norm(dim=1)).mean()))
