"""Time, memory and drift along procedural camera paths."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ugg4d import Observation, Pipeline, Scene
from ugg4d.data import Clip, open_dataset, write_clip
from ugg4d.evaluation.metrics import compute_trajectory_errors
from ugg4d.geometry.alignment import compute_depth_ratio
from ugg4d.geometry.poses import compute_se3_exp
from ugg4d.runtime.stack import DiskBackedStack

from .common import format_header, make_temporary_path, print_row, profile_ugg4d

AMPLITUDES = np.array([1.0, 0.3, 0.6, 0.08, 0.35, 0.05])  # metres, then radians
PERIODS = np.array([230, 170, 310, 190, 290, 130])  # frames
MAX_PHOTO_OFFSET, MAX_PHOTO_ROTATION = np.array([1.5, 0.4, 1.2]), np.array([0.2, 1.0, 0.15])


def render_room(directory: Path, length: int, photos: bool) -> None:
    from ugg4d.data.procedural import procedural_clip  # imports torch

    c2w = compute_se3_exp(AMPLITUDES * np.sin(2 * np.pi * np.arange(length)[:, None] / PERIODS))
    if photos:
        rng = np.random.default_rng(0)
        c2w = compute_se3_exp(
            np.pad(rng.uniform(-MAX_PHOTO_ROTATION, MAX_PHOTO_ROTATION, (length, 3)), ((0, 0), (3, 0)))
        )
        c2w[:, :3, 3] = rng.uniform(-MAX_PHOTO_OFFSET, MAX_PHOTO_OFFSET, (length, 3))
    rgb, depth = DiskBackedStack(np.uint8), DiskBackedStack(np.float32)
    for start in range(0, length, 20):
        chunk = procedural_clip(1, size=(480, 360), moving=0, c2w=c2w[start : start + 20])
        rgb.extend(chunk.rgb)
        depth.extend(chunk.depth)
    write_clip(directory, Clip(directory.name, rgb, depth, c2w, np.tile(chunk.intrinsics[0], (length, 1, 1))))


def time_clip_lengths(cache: Path, lengths: tuple[int, ...] = (200, 2000), /, photos: bool = False) -> None:
    """Measure time, peak memory and drift against the frame count. CACHE keeps the rendered clips.

    The camera follows a smooth path through a room or, with --photos, has random poses in it.
    """
    for length in lengths:
        directory, result = cache / f"{length}{'-photos' * photos}", make_temporary_path()
        if not directory.exists():
            render_room(directory, length, photos)
        usage = profile_ugg4d("reconstruct", directory / "rgb", "-o", result)
        scene, truth = Scene.load(result), open_dataset(directory)[0]
        log_scales = np.log([compute_depth_ratio(*maps) for maps in zip(scene.depth, truth.depth, strict=True)])
        ate = compute_trajectory_errors(scene.c2w, truth.c2w)["ate_percent"]
        print(
            f"{length} frames: {usage}, ATE {ate:.2f}%, depth scale "
            f"within {np.ptp(log_scales):.2%} overall and {np.abs(np.diff(log_scales)).max():.2%} between frames,",
            scene.verdict,
            {stage: round(seconds) for stage, seconds in scene.provenance.seconds.items()},
        )


def measure_scale_drift(streets: int = 6, /) -> None:
    """Measure the drift of estimated over true step length, on drives at varying speed down procedural streets."""
    from ugg4d.data.procedural import random_shot, render_shots
    from ugg4d.data.procedural.shots import build_normalised_intrinsics
    from ugg4d.data.procedural.trajectories import look_at

    pipeline, size, times = Pipeline.load(), (512, 192), np.arange(26)
    centres = np.column_stack([0.2 * np.sin(times / 6), np.full(len(times), 2.6), 0.8 * times + np.sin(times / 4)])
    c2w = np.stack([look_at(centres[t], centres[t] + np.array([np.sin(t / 5), -0.5, 20])) for t in times])
    print(format_header("Street", "Drift (%)", "Largest jump (%)", "Verdict", "Findings"))
    for seed in range(streets):
        shot = random_shot(seed, len(times), aspect=size[0] / size[1], place="street")
        clip = render_shots(
            [replace(shot, c2w=c2w, intrinsics=build_normalised_intrinsics(0.6, shot.aspect))], size
        ).clip(0)
        scene = pipeline.complete(Observation(clip.rgb, is_video=True))
        estimated, truth = (np.linalg.norm(np.diff(poses[:, :3, 3], axis=0), axis=1) for poses in (scene.c2w, c2w))
        scales = 100 * np.log(estimated / truth)
        drift, jump = abs(scales[-5:].mean() - scales[:5].mean()), np.abs(np.diff(scales)).max()
        print_row(seed, drift, jump, scene.verdict, " ".join(finding.code for finding in scene.findings))
