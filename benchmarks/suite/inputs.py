"""The time of reading inputs, and its peak memory, which should not grow with their length."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import av
import cv2
import numpy as np

from ugg4d.io.inputs import read_observation
from ugg4d.io.media.mp4 import write_mp4

from .common import format_header, get_peak_megabytes, make_temporary_path, print_row, time_call

SYNTHETIC_VIDEOS = (((640, 360), 200), ((640, 360), 2000), ((1920, 1080), 100), ((3840, 2160), 30))


def write_pan(path: Path, size: tuple[int, int], length: int) -> None:
    texture = cv2.resize(np.random.default_rng(0).integers(0, 256, (90, 160, 3), np.uint8), size)
    write_mp4(path, (np.roll(texture, 2 * frame, 1) for frame in range(length)), 30, crf=23, preset="superfast")


def decode_video(path: Path) -> None:
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        for _ in container.decode(video=0):
            pass


def print_input_row(path: Path) -> None:
    observation, seconds = time_call(partial(read_observation, path))
    megabytes, size = get_peak_megabytes(), "{}x{}".format(*observation.image_size)
    decode_seconds = None if path.is_dir() else time_call(partial(decode_video, path))[1]
    print_row(path.name, size, observation.length, seconds, decode_seconds, megabytes)


def time_inputs(inputs: tuple[Path, ...] = (), /) -> None:
    """Time the reading of videos or image directories, by default of synthetic videos of several lengths."""
    print(format_header("Input", "Size", "Frames", "Reading (s)", "Decoding only (s)", "Peak (MB)"), flush=True)
    paths = list(inputs)
    # A new process for each job, so that each has its own peak memory.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for size, length in () if inputs else SYNTHETIC_VIDEOS:
            paths.append(make_temporary_path(".mp4"))
            pool.submit(write_pan, paths[-1], size, length).result()
        list(pool.map(print_input_row, paths))
