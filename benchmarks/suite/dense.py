"""The accuracy and speed of multi-view stereo, on procedural scenes with exact depth."""

import time
from dataclasses import replace
from functools import partial
from itertools import count

import cv2
import numpy as np

from ugg4d import Pipeline
from ugg4d.data.procedural import procedural_clip, random_shot, render_shots
from ugg4d.depth.mvs.pipeline import compute_dense_maps
from ugg4d.geometry.camera_paths import compute_parallax_angle
from ugg4d.geometry.projection import compute_median_depth, find_depth_edges, resize_depth
from ugg4d.progress import Progress
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import Maps, Provenance, SceneData

from .common import format_header, print_row, time_call

EDGE_WIDTH, THIN_WIDTH = 7, 9


def find_regions(depth: np.ndarray) -> np.ndarray:
    """Return [3,H,W] masks: all but the sky, the pixels near depth edges, and thin foreground objects."""
    filled = np.where(depth > 0, depth, np.float32(1e6))
    edges = cv2.dilate(find_depth_edges(filled).view(np.uint8), np.ones((EDGE_WIDTH - 2,) * 2)) > 0
    thin = cv2.morphologyEx(filled, cv2.MORPH_CLOSE, np.ones((THIN_WIDTH,) * 2)) > 1.1 * filled
    return np.stack([np.ones_like(edges), edges, thin]) & (depth > 0)


def score_stereo(scenes: int = 4) -> None:
    """Measure the fraction of pixels within 3% of true depth, on static scenes with true, translating cameras."""
    pipeline, rows, seeds = Pipeline.load(), [], count()
    print(format_header("Seed", "All", "Edges", "Thin", "All, dense", "Edges, dense", "Thin, dense"))
    while len(rows) < scenes:
        shot = random_shot(seed := next(seeds), 6)
        preview = render_shots([shot], (64, 48)).clip(0)
        if preview.motion.any() or compute_parallax_angle(preview.c2w, compute_median_depth(preview.depth)) < 0.1:
            continue
        clip = render_shots([shot], (512, 384), supersample=2).clip(0)
        scene = pipeline.reconstruct(clip.rgb, cameras={"c2w": clip.c2w, "intrinsics": clip.intrinsics})
        regions = np.stack([find_regions(depth) for depth in clip.depth], 1)
        results = (scene, replace(scene, maps=compute_dense_maps(scene, Progress())))
        inlier_masks = [abs(np.asarray(result.depth) - clip.depth) < 0.03 * clip.depth for result in results]
        rows.append([mask[region].mean() for mask in inlier_masks for region in regions])
        print_row(seed, *rows[-1])
    print_row("mean", *np.nanmean(rows, 0))


def time_stereo(frames: int = 7) -> None:
    """Time one-megapixel reference views, initialised from blurred and downsampled true depth."""
    for size in ((96, 72), (1152, 864)):  # the first compiles the kernels
        clip = procedural_clip(1, frames=frames, size=size, camera="orbit", moving=0)
        depth = np.stack([cv2.blur(resize_depth(frame, (256, 192)), (7, 7)) for frame in clip.depth])
        maps = Maps(*map(Stack.wrap, (depth, np.full(depth.shape, 0.5, np.float16), depth < 0)))
        times, provenance, progress = np.arange(frames, dtype=float), Provenance("none", "", 0), Progress()
        scene = SceneData(Stack.wrap(clip.rgb), clip.c2w, clip.intrinsics, maps, times, provenance)
        _, cpu_seconds = time_call(partial(compute_dense_maps, scene, progress), time.process_time)
    print(format_header("Stage", "Seconds per view"))
    for stage, seconds in (progress.seconds | {"all, CPU time": cpu_seconds}).items():
        print_row(stage, seconds / frames)
