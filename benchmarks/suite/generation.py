"""The accuracy, time and memory of `generate`, with the default model."""

import os
import time
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import cv2
import numpy as np

from ugg4d import Pipeline, Scene
from ugg4d.data import open_dataset
from ugg4d.geometry.alignment import align_points, compute_path_radius
from ugg4d.geometry.viewport import resize_image
from ugg4d.io.media.frame_source import read_frame_source

from .common import (
    format_header,
    get_peak_megabytes,
    make_temporary_path,
    print_row,
    start_ugg4d,
    time_ugg4d,
    wait_for_success,
)


def score_interpolation(clips: Path, pattern: str = "*", /) -> None:
    """Score by PSNR the frames generated between each clip's first and last, given its true cameras."""
    pipeline, rows = Pipeline.load(), []
    print(format_header("Clip", "Generated (dB)", "Nearer input frame (dB)"))
    for clip in open_dataset(clips):
        if not fnmatch(clip.name, pattern) or len(clip) < 3:
            continue
        truth, last = np.asarray(clip.frames), len(clip) - 1
        scene = pipeline.generate(truth[0], truth[last], cameras={"c2w": clip.c2w, "intrinsics": clip.intrinsics})
        scores = [
            (cv2.PSNR(scene.frames[i], truth[i]), cv2.PSNR(truth[0 if 2 * i < last else last], truth[i]))
            for i in range(1, last)
        ]
        rows.append(np.mean(scores, 0))
        print_row(clip.name, *rows[-1])
    print_row("mean", *np.mean(rows, 0))


def score_orbit(photos: tuple[Path, ...], /) -> None:
    """Time a 720p orbit of each photo, or video's first frame, and score the path that reconstruct recovers."""
    pipeline = Pipeline.load()
    print(format_header("Photo", "Size", "Seconds", "ATE (%)"))
    for source in photos:
        photo, result, image = make_temporary_path(".jpg"), make_temporary_path(), read_frame_source(source).frames[0]
        width, height = (round(side * 720 / min(image.shape[:2])) for side in image.shape[1::-1])
        cv2.imwrite(photo, resize_image(image, (width, height))[..., ::-1])
        seconds = time_ugg4d("generate", photo, "--path", "orbit", "-o", result)
        requested, centres = Scene.load(result).c2w, pipeline.reconstruct(result / "video.mp4").c2w[:, :3, 3]
        residuals = align_points(centres, requested[:, :3, 3]).transform_points(centres) - requested[:, :3, 3]
        ate = np.sqrt(np.square(residuals).sum(1).mean()) / compute_path_radius(requested)
        print_row(source.name, f"{width}x{height}", seconds, 100 * ate)


def measure_large_photo(photo: Path, /, frames: int = 50) -> None:
    """Measure the peak memory and temporary disk space of an orbit at 48 megapixels. Linux only."""
    upsampled, temporary_directory = make_temporary_path(".jpg"), make_temporary_path()
    # With noise, the upsampled photo compresses no better than a real one.
    noise = np.random.default_rng(0).integers(0, 12, (6000, 8000, 3), np.uint8)
    cv2.imwrite(upsampled, cv2.add(cv2.resize(cv2.imread(photo), (8000, 6000)), noise))
    temporary_directory.mkdir()
    command = ("generate", upsampled, "--path", "orbit", "--frames", frames, "-o", make_temporary_path())
    process, peak_bytes = start_ugg4d(*command, env=os.environ | {"TMPDIR": str(temporary_directory)}), 0
    while process.poll() is None:
        with suppress(OSError):  # a file may close while it is listed
            files = Path(f"/proc/{process.pid}/fd").iterdir()
            sizes = (file.stat().st_size for file in files if temporary_directory in file.readlink().parents)
            peak_bytes = max(peak_bytes, sum(sizes))
        time.sleep(0.1)
    wait_for_success(process)
    print(f"memory {get_peak_megabytes(children=True):.0f} MB, temporary files {peak_bytes / 1e9:.2f} GB")
