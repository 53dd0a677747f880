"""The accuracy and time of `ugg4d reconstruct` against COLMAP."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from ugg4d import Scene
from ugg4d.data import Clip, open_dataset
from ugg4d.evaluation.metrics import apply_fit, compute_trajectory_errors, fit_depth
from ugg4d.evaluation.report_rendering import format_table

from .common import make_temporary_path, time_ugg4d

COLMAP_SCRIPT = """
import sys, pathlib, time, numpy
from ugg4d.evaluation.baselines import run_colmap
start = time.perf_counter()
c2w, intrinsics = run_colmap(pathlib.Path(sys.argv[1]))
numpy.savez(sys.argv[2], c2w=c2w, intrinsics=intrinsics, seconds=time.perf_counter() - start)
"""
COLUMNS = ("ATE %", "rotation °", "focal %", "seconds")
MAX_ATE, MAX_ROTATION = 15, 1
"""The limits, in percent and degrees, within which a clip counts as solved."""


def compute_camera_errors(file: Path, clip: Clip) -> list[float]:
    """Return the ATE, rotation error and focal error. They are infinite if any frame has no camera."""
    cameras, (ate, rotation, focal) = np.load(file), [np.inf] * 3
    if np.isfinite(cameras["c2w"]).all():
        errors = compute_trajectory_errors(cameras["c2w"], clip.c2w)
        ate, rotation = errors["ate_percent"], errors["rpe_r"]
        focal = 100 * abs(np.median(cameras["intrinsics"][:, 0, 0] / clip.intrinsics[:, 0, 0]) - 1)
    return [np.nan if clip.translates is False else ate, rotation, focal]


def compute_depth_errors(scene: Scene, clip: Clip) -> list[float]:
    """AbsRel of all pixels, and of the most confident 80%."""
    if clip.depth is None:
        return [np.nan, np.nan]
    resized = scene.maps.depth.map(lambda depth: cv2.resize(depth, clip.depth.image_size))
    truth, predicted, confidence = map(np.asarray, (clip.depth, resized, scene.confidence))
    valid = (truth > 0) & (truth < 70)
    truth, predicted, confidence = truth[valid], predicted[valid], confidence[valid]
    error = np.abs(apply_fit(predicted, *fit_depth(predicted, truth)) / truth - 1)
    return [error.mean(), error[confidence >= np.quantile(confidence, 0.2)].mean()]


def build_table(names: list[str], scores: np.ndarray, depth: np.ndarray) -> list[list[str]]:
    """`scores` is [2,N,4]: each method's `COLUMNS` for each clip. `depth` is ugg4d's [N,2] depth errors."""

    def build_row(name: str, pairs: np.ndarray, errors: Sequence[float] = (np.nan, np.nan), spec: str = ".2f") -> list:
        cells = [f"{a:{spec}} / {b:{spec}}" for a, b in pairs.T] + [f"{e:.3f}" for e in errors]
        return [name, *("" if "nan" in cell else cell.replace("inf", "failed") for cell in cells)]

    solved = (scores[..., 1] < MAX_ROTATION) & ~(scores[..., 0] >= MAX_ATE)
    both_solved = scores[:, solved.all(0)]
    wins = (both_solved.round(2) < both_solved[::-1].round(2)).sum(1)
    return [
        ["ugg4d / COLMAP", *COLUMNS, "AbsRel", "of the most confident 80%"],
        *(build_row(name, scores[:, clip], depth[clip]) for clip, name in enumerate(names)),
        build_row(f"median of the {both_solved.shape[1]} both solve", np.nanmedian(both_solved, 1)),
        build_row("better on this many of them", wins, spec="d"),
        build_row("unsolved clips: {} / {}".format(*(~solved).sum(1)), np.full((2, 4), np.nan)),
        build_row("mean of the clips with depth", np.full((2, 4), np.nan), np.nanmean(depth, 0)),
    ]


def compare_with_colmap(clips: Path, /, flags: str = "") -> None:
    """Compare reconstruct with COLMAP on the clips that both solve, and count failures separately.

    CLIPS has directories with clip.json, rgb/ and optionally depth/ (see docs/data.md). --flags="..." is passed to
    ugg4d. Its time is the whole process's, and COLMAP's excludes Python's start-up.
    """
    names, ugg4d_scores, colmap_scores, depth_errors = [], [], [], []
    for clip in open_dataset(clips):
        frames, result, colmap_file = clips / clip.name / "rgb", make_temporary_path(), make_temporary_path(".npz")
        seconds = time_ugg4d("reconstruct", frames, "-o", result, *shlex.split(flags))
        ugg4d_scores.append([*compute_camera_errors(result / "cameras.npz", clip), seconds])
        subprocess.run(
            [sys.executable, "-c", COLMAP_SCRIPT, frames, colmap_file], check=True, stdout=subprocess.DEVNULL
        )
        colmap_scores.append([*compute_camera_errors(colmap_file, clip), float(np.load(colmap_file)["seconds"])])
        scene = Scene.load(result)
        depth_errors.append(compute_depth_errors(scene, clip))
        names.append(f"{clip.name} ({len(clip)})")
        print(names[-1], {stage: round(s, 2) for stage, s in scene.provenance.seconds.items()}, flush=True)
    print(format_table(build_table(names, np.array([ugg4d_scores, colmap_scores]), np.array(depth_errors))))
