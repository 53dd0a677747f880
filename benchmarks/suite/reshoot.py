"""The accuracy, time and memory of rendering a video again, and of point tracks."""

import json
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ugg4d import Pipeline, Scene
from ugg4d.data import open_dataset
from ugg4d.geometry.viewport import resize_image
from ugg4d.io.media.frame_source import read_frame_source
from ugg4d.io.media.mp4 import write_mp4

from .common import format_header, make_temporary_path, print_row, profile_ugg4d, time_call, time_ugg4d

_VARIANTS = (
    {"path": "smooth"},
    {"path": "orbit"},
    {"path": "orbit", "freeze": 0},
    {"remove_moving": True},
)


def score_reshoot(clips: Path, /) -> None:
    """Score new views, clean plates and tracks, on CLIPS that were rendered with a second camera.

    Each has `rgb/`, `depth/` at half size, `motion/`, `novel/`, `novel_motion/` and `clean/`. `clip.json` has `K`,
    `c2w`, `novel_c2w`, `depth_unit_m` and `translates`, and `tracks.npz` has `queries`, `xyz`, `xy` and `visible`.
    """
    pipeline, rows = Pipeline.load(), []
    print(format_header("Clip", "View (dB)", "Subject (dB)", "Clean plate (dB)", "2D tracks (%)", "3D tracks (%)"))
    for record in sorted(clips.glob("*/clip.json")):
        rows.append(_score_clip(pipeline, record.parent, json.loads(record.read_text())))
        print_row(record.parent.name, *rows[-1])
    print_row("mean", *np.mean(rows, 0))


def _score_clip(pipeline: Pipeline, clip: Path, record: dict) -> list[float]:
    def read_images(name: str, flags: int = cv2.IMREAD_COLOR_RGB) -> np.ndarray:
        return np.stack([cv2.imread(str(path), flags) for path in sorted((clip / name).iterdir())])

    c2w, novel_c2w = np.array(record["c2w"]), np.array(record["novel_c2w"])
    scene = pipeline.reconstruct(clip / "rgb", cameras={"c2w": c2w, "intrinsics": np.array(record["K"])})
    motion, novel_motion = (read_images(name, cv2.IMREAD_GRAYSCALE) > 0 for name in ("motion", "novel_motion"))
    ratios = read_images("depth", cv2.IMREAD_UNCHANGED) * record["depth_unit_m"] / scene.depth[:, 1::2, 1::2]
    scale = 1.0 if record["translates"] else np.median(ratios[(ratios > 0) & ~motion[:, 1::2, 1::2]])
    centres = c2w[:, None, :3, 3]
    novel_c2w[:, :3, 3] = centres[:, 0] + (novel_c2w[:, :3, 3] - centres[:, 0]) / scale

    views, plate = pipeline.generate(scene, cameras=novel_c2w), pipeline.generate(scene, remove_moving=True)
    truth = np.load(clip / "tracks.npz")
    tracks, is_scored = (
        scene.track_points(truth["queries"]),
        truth["visible"] & (np.ptp(truth["xyz"], 0).max(-1) > 1e-3),
    )
    offsets = truth["xyz"] - centres
    errors = np.linalg.norm(scale * (tracks.xyz - centres) - offsets, axis=-1) / np.linalg.norm(offsets, axis=-1)
    return [
        _compute_mean_psnr(views, read_images("novel"), np.ones_like(motion)),
        _compute_mean_psnr(views, read_images("novel"), novel_motion),
        _compute_mean_psnr(plate, read_images("clean"), motion),
        100 * (np.linalg.norm(tracks.xy - truth["xy"], axis=-1) < 4)[is_scored].mean(),
        100 * (errors < 0.05)[is_scored].mean(),
    ]


def _compute_mean_psnr(scene: Scene, expected: np.ndarray, masks: np.ndarray) -> float:
    frames = zip(scene.frames, expected, masks, strict=True)
    return float(np.mean([cv2.PSNR(actual[mask], image[mask]) for actual, image, mask in frames if mask.any()]))


def score_sparse_views(clips: Path, pattern: str = "*", /, stride: int = 5) -> None:
    """Reconstruct every STRIDE-th frame of each clip with its true cameras, and score the other frames by PSNR."""
    pipeline, scores = Pipeline.load(), []
    print(format_header("Clip", "Generated (dB)"))
    for clip in (clip for clip in open_dataset(clips) if fnmatch(clip.name, pattern)):
        truth, cameras = np.asarray(clip.frames), {"c2w": clip.c2w, "intrinsics": clip.intrinsics}
        scene = pipeline.reconstruct(truth[::stride], cameras={name: x[::stride] for name, x in cameras.items()})
        views = pipeline.generate(scene, cameras=cameras).frames
        scores.append(np.mean([cv2.PSNR(views[i], truth[i]) for i in range(len(truth)) if i % stride]))
        print_row(clip.name, scores[-1])
    print_row("mean", np.mean(scores))


def time_reshoot(video: Path, /, height: int = 720) -> None:
    """Scale VIDEO to HEIGHT, reconstruct it, and time rendering it again and tracking a grid."""
    frames, scaled, result = read_frame_source(video).frames, make_temporary_path(".mp4"), make_temporary_path()
    size = 2 * round(frames.image_size[0] * height / frames.image_size[1] / 2), height
    write_mp4(scaled, (resize_image(image, size) for image in frames), 30, crf=16, preset="superfast")
    time_ugg4d("reconstruct", scaled, "-o", result)
    # The commands run first, as a child process inherits its peak memory from this one.
    print("generate --path smooth:", profile_ugg4d("generate", result, "--path", "smooth", "-o", make_temporary_path()))
    if any(mask.any() for mask in Scene.load(result).maps.motion):
        print(
            "export --to tracks:", profile_ugg4d("export", result, "--to", "tracks", "-o", make_temporary_path(".npz"))
        )
    pipeline = Pipeline.load()
    print(format_header(f"{len(frames)} frames of {size[0]}x{size[1]}", "Rendered frames a second"))
    for options in _VARIANTS:
        print_row(str(options), len(frames) / time_call(partial(pipeline.generate, result, **options))[1])
