"""A scene's frames as numbered image files."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from threading import Semaphore

import cv2
import numpy as np

from ugg4d.io.media.images import JpegFrames, encode_jpeg
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene_data import SceneData

_MAX_CONCURRENT_PNG_PIXELS = 25_000_000  # rendering and encoding use about 10 bytes per pixel


def format_frame_name(frame_index: int, lossless: bool) -> str:
    return f"{frame_index:06d}.{'png' if lossless else 'jpg'}"


def write_frames(directory: Path, scene: SceneData, frame_indices: Iterable[int]) -> str:
    """Write input frames as JPEG (copied if already JPEG) and generated frames as PNG. Return their hash."""
    lossless = scene.provenance.generated
    semaphore = Semaphore(max(1, _MAX_CONCURRENT_PNG_PIXELS // int(np.prod(scene.image_size))))

    def encode(frame_index: int) -> bytes:
        with semaphore if lossless else nullcontext():
            return encode_frame(scene, frame_index)

    return write_frame_files(directory, frame_indices, lambda index: format_frame_name(index, lossless), encode)


def encode_frame(scene: SceneData, frame_index: int) -> bytes:
    if scene.provenance.generated:
        return encode_png(cv2.cvtColor(scene.frames[frame_index], cv2.COLOR_RGB2BGR))
    if isinstance(scene.frames, JpegFrames):
        return scene.frames.read_jpeg(frame_index)
    return encode_jpeg(scene.frames[frame_index])


def write_frame_files(
    directory: Path, frame_indices: Iterable[int], format_name: Callable[[int], str], encode: Callable[[int], bytes]
) -> str:
    """Write one file per frame, in parallel. Return a hash of all the files."""
    directory.mkdir()

    def write(frame_index: int) -> bytes:
        data = encode(frame_index)
        (directory / format_name(frame_index)).write_bytes(data)
        return hashlib.sha256(data).digest()

    return hashlib.sha256(b"".join(threaded_map(write, frame_indices))).hexdigest()


def encode_png(image: np.ndarray) -> bytes:
    """Encode an 8-bit or 16-bit greyscale image, or a BGR image."""
    # OpenCV's default, run-length coding, is fastest for photos but not for smooth 16-bit depth.
    settings = [cv2.IMWRITE_PNG_COMPRESSION, 1, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_SUB]
    return cv2.imencode(".png", image, settings if image.dtype == np.uint16 else [])[1].tobytes()
