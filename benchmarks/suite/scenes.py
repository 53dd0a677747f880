"""Gravity, masks and rendering speed on procedural scenes."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ugg4d import Pipeline
from ugg4d.data.procedural import procedural_clip, random_shot, render_shots
from ugg4d.data.procedural.dynamic import render_dynamic_clip
from ugg4d.geometry.alignment import align_poses, compute_depth_ratio
from ugg4d.geometry.gravity_alignment import estimate_up_from_poses
from ugg4d.geometry.poses import compute_angle_between
from ugg4d.matching.resized_frames import resize_frames
from ugg4d.progress import Progress
from ugg4d.runtime.stack import Stack
from ugg4d.segmentation.overlays import find_overlays
from ugg4d.segmentation.sky import segment_sky

from .common import format_header, print_row, time_call

_FIRST_HELD_OUT_SEED = 900_000  # the motion network's recipe draws seeds from 0 upwards


def score_gravity_and_height(shots: int = 12, first_seed: int = 100) -> None:
    """Score the up direction, in degrees, and the scale from the camera height, on random shots of each scene type."""
    pipeline = Pipeline.load()
    columns = ("Within 3°", "Unknown", "Median", "Worst", "Uncertain", "Worst of the rest", "From poses only")
    columns += ("Not metric", "Scale error (%)", "Over 15%")
    print(format_header("Scene", *columns, "Seconds"))
    for scene_type in ("room", "close-up", "street", "landscape"):
        rows = []
        for seed in range(first_seed, first_seed + shots):
            truth = render_shots([random_shot(seed, 5, aspect=4 / 3, place=scene_type)], (320, 240)).clip(0)
            scene = pipeline.reconstruct(list(truth.rgb), camera_height=float(np.median(truth.c2w[:, 1, 3])))
            shot = scene.shot()
            c2w, shot_index = scene.c2w[shot], scene.frame_shots[shot[0]]
            up, is_uncertain = scene.up[shot_index], any(finding.code == "up-uncertain" for finding in scene.findings)
            true_up = align_poses(truth.c2w[shot], c2w, 1).rotation[:, 1]
            error = np.nan if up is None else compute_angle_between(up, true_up)
            scale = compute_depth_ratio(scene.depth[shot[0]], truth.depth[shot[0]])
            scale_error = 100 * abs(1 / scale - 1) if scene.units == "metric" else np.nan
            pose_error = compute_angle_between(estimate_up_from_poses(c2w), true_up)
            rows.append((error, is_uncertain, pose_error, scale_error, scene.provenance.seconds["levelling"]))
        errors, uncertain, pose_errors, scale_errors, seconds = np.array(rows).T
        up_cells = (errors < 3).sum(), np.isnan(errors).sum(), np.nanmedian(errors), np.nanmax(errors)
        finding_cells = int(uncertain.sum()), np.nanmax(errors[uncertain == 0])
        scale_cells = np.isnan(scale_errors).sum(), np.nanmedian(scale_errors), (scale_errors > 15).sum()
        if scene_type == "landscape":  # its ground is not at y = 0, so the true height is unknown
            scale_cells = scale_cells[0], None, None
        print_row(scene_type, *up_cells, *finding_cells, np.median(pose_errors), *scale_cells, np.median(seconds))


def score_moving_objects(count: int = 12) -> None:
    """Score the masks and depth of moving objects, on COUNT procedural clips with articulated subjects."""
    pipeline, rows = Pipeline.load("nano", device="cpu"), []
    print(format_header("Seed", "Moving (%)", "IoU (%)", "False positives (%)", "Depth error (%)", "Seconds"))
    for seed in range(_FIRST_HELD_OUT_SEED, _FIRST_HELD_OUT_SEED + count):
        clip = render_dynamic_clip(seed, 12, 160_000)
        scene, seconds = time_call(partial(pipeline.reconstruct, clip.rgb))
        motion, ratio = np.asarray(scene.motion), np.asarray(scene.depth) / np.where(clip.depth, clip.depth, np.nan)
        iou = error = np.nan
        if clip.motion.any():
            iou = (motion & clip.motion).sum() / (motion | clip.motion).sum()
            error = np.abs(ratio[clip.motion] / np.nanmedian(ratio[~clip.motion]) - 1).mean()
        rows.append([*(100 * x for x in (clip.motion.mean(), iou, motion[~clip.motion].mean(), error)), seconds])
        print_row(str(seed), *rows[-1])
    print_row("mean", *np.nanmean(rows, 0))


def time_masks(frames: int = 48) -> None:
    """Time overlay detection, inpainting and sky segmentation."""

    def run_step(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        result, seconds = time_call(partial(function, *arguments), time.process_time)
        print_row(name, 1000 * seconds)
        return result

    print(format_header("Step", f"CPU ms for {frames} frames"))
    clip = procedural_clip(4, frames=frames, size=(544, 368), camera="walk", moving=0)
    with_overlay = np.where((np.arange(368) > 276)[:, None, None], clip.rgb[0, ::-1], clip.rgb)
    for name, images in {"no overlay": clip.rgb, "an overlay": with_overlay}.items():
        views = resize_frames(Stack.wrap(images), Progress())
        overlay = run_step(name, find_overlays, views)
    run_step("inpainting it", views.mask_pixels, overlay)
    depth, colours = clip.depth[:, ::2, ::2].copy(), np.asarray(views.colour)
    run_step("no sky", list, map(segment_sky, views.colour, depth))
    depth[:, :60], colours[:, :60] = 1000, 200
    run_step("a sky", list, map(segment_sky, colours, depth))


def time_rendering(device: str = "cpu", batch: int = 1, batches: int = 20, compiled: bool = False) -> None:
    """Time building and rendering scenes at 224 x 168: CPU time on one core, or wall time on another device."""
    torch.set_num_threads(1)
    frames, clock = 9, time.process_time if device == "cpu" else time.perf_counter
    shots = [[random_shot(index * batch + k, frames) for k in range(batch)] for index in range(batches)]

    def time_batches(function: Callable[[int], object]) -> float:
        function(0)
        return 1000 * sum(time_call(partial(function, index), clock)[1] for index in range(batches)) / batches

    def render(index: int) -> float:
        return render_shots(shots[index], (224, 168), device, compiled=compiled).rgb.mean().item()

    if compiled:
        time_batches(render)
    print(f"procedural_clip  {time_batches(procedural_clip) / frames:7.2f} ms per frame")
    print(f"random_shot      {time_batches(lambda seed: random_shot(seed, frames)):7.2f} ms per shot")
    print(f"render_shots     {time_batches(render) / (batch * frames):7.2f} ms per frame")
