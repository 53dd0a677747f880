"""The time of each feature, as a whole command and as a call in a running Python process."""

import io
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ugg4d import Pipeline, Scene
from ugg4d.evaluation import evaluate

from .common import (
    format_header,
    make_temporary_path,
    print_row,
    profile_ugg4d,
    start_ugg4d,
    time_call,
    time_ugg4d,
    wait_for_success,
)

EXPORT_SUFFIXES = {"colmap": "", "nerfstudio": "", "blender": "", "exr": "", "tum": ".txt"}
EXPORT_SUFFIXES |= {"ply": ".ply", "glb": ".glb", "mesh": ".glb", "splat": ".ply"}
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--enable-unsafe-swiftshader"]
MIN_RENDERED_COLOURS = 500


def time_command(*arguments: object, **popen_options: object) -> float:
    """Time a command whose output is discarded."""
    return time_ugg4d(*arguments, "-o", make_temporary_path(), **popen_options)


def print_times(name: str, command_seconds: float, call: Callable[[], object] | None = None) -> None:
    in_python = f", and {time_call(call)[1]:.1f} s in Python" if call else ""
    print(f"{name:16}{command_seconds:7.1f} s{in_python}", flush=True)


def time_first_render(result: Path) -> float:
    """Return the seconds from starting the viewer until an open browser has drawn the scene."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)
        page, start = browser.new_page(viewport={"width": 900, "height": 480}), time.perf_counter()
        with start_ugg4d("view", result, "--no-browser", stdout=subprocess.PIPE, text=True) as viewer:
            try:
                page.goto(re.search(r"http://\S+", viewer.stdout.readline())[0])
                colour_count = 0
                while colour_count < MIN_RENDERED_COLOURS and viewer.poll() is None:
                    png = page.screenshot(clip={"x": 50, "y": 150, "width": 450, "height": 330}, timeout=0)
                    colour_count = len(np.unique(np.array(Image.open(io.BytesIO(png))).reshape(-1, 3), axis=0))
                return time.perf_counter() - start
            finally:
                viewer.kill()


def time_features(video: Path, /, dense: bool = True, calls: bool = True) -> None:
    """Time reconstruct, --dense, each export and the viewer."""
    pipeline, result = Pipeline.load(), make_temporary_path()

    def reconstruct(**options: bool) -> None:
        pipeline.reconstruct(video, **options).save(make_temporary_path())

    print_times("reconstruct", time_ugg4d("reconstruct", video, "-o", result), reconstruct if calls else None)
    scene = Scene.load(result)
    print(f"{len(scene)} frames of {scene.image_size}, {scene.verdict}")
    if dense:
        seconds = time_command("reconstruct", video, "--dense")
        print_times("--dense", seconds, partial(reconstruct, dense=True) if calls else None)
    for name, suffix in EXPORT_SUFFIXES.items():
        seconds = time_ugg4d("export", result, "--to", name, "-o", make_temporary_path(suffix))
        print_times(name, seconds, partial(scene.export, name, make_temporary_path(suffix)) if calls else None)
    if shutil.which("chromium"):
        print_times("view", time_first_render(result))


def time_generate(photo: Path, frames: int, /) -> None:
    """Time a photo's depth, and a 720p orbit around it."""
    pipeline = Pipeline.load()
    seconds = time_command("reconstruct", photo)
    print_times("depth", seconds, lambda: pipeline.reconstruct([photo]).save(make_temporary_path()))
    seconds = time_command("generate", photo, "--path", "orbit", "--size", 1280, 720, "--frames", frames)
    generate = partial(pipeline.generate, photo, path="orbit", size=(1280, 720), frames=frames)
    print_times("orbit", seconds, lambda: generate().save(make_temporary_path()))


def time_evaluate(clips: Path, /) -> None:
    """Time the scoring of poses on a dataset."""
    seconds = time_command("evaluate", clips, "--task", "pose")
    print_times("evaluate", seconds, lambda: evaluate(clips, make_temporary_path(), task="pose"))


def time_first_run(video: Path, /) -> None:
    """Time reconstruct without and with cached graphs. Downloads are not repeated."""
    from huggingface_hub.constants import HF_HUB_CACHE

    environment = os.environ | {"XDG_CACHE_HOME": str(make_temporary_path()), "HF_HUB_CACHE": HF_HUB_CACHE}
    for name in ("first", "second"):
        print_times(name, time_command("reconstruct", video, env=environment))


def time_concurrent_jobs(video: Path, jobs: int, /) -> None:
    """Time several reconstruct commands, run sequentially and concurrently."""
    print_times("sequential", sum(time_command("reconstruct", video) for _ in range(jobs)))
    processes = (start_ugg4d("reconstruct", video, "-o", make_temporary_path()) for _ in range(jobs))
    print_times("concurrent", time_call(lambda: wait_for_success(*processes))[1])


def time_core_scaling(video: Path, /) -> None:
    """Time each stage of reconstruct on one core and on all. Linux only."""
    all_cores, columns = sorted(os.sched_getaffinity(0)), []
    for cores in (all_cores[:1], all_cores):
        result = make_temporary_path()
        total = time_ugg4d("reconstruct", video, "-o", result, preexec_fn=partial(os.sched_setaffinity, 0, cores))
        stages = Scene.load(result).provenance.seconds
        columns.append(stages | {"starting and saving": total - sum(stages.values()), "all": total})
    print(format_header("Stage", "1 core (s)", f"{len(all_cores)} cores (s)"))
    for stage in columns[0]:
        print_row(stage, *(column.get(stage) for column in columns))


def time_scan(photos: Path, /) -> None:
    """Time the commands that convert photos to a textured mesh. The first run also compiles kernels."""
    result = make_temporary_path()
    print("reconstruct:", profile_ugg4d("reconstruct", photos, "-o", result))
    print("export:", profile_ugg4d("export", result, "--to", "mesh"))
