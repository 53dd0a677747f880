"""H.264 video output that is compatible with browsers and phones."""

from collections.abc import Iterable
from contextlib import ExitStack
from fractions import Fraction
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ugg4d.runtime.array_types import Image, Series

_BT601 = 6
"""FFmpeg's id of the colour matrix that OpenCV uses. Players assume BT.709 for untagged HD video."""
_TIME_BASE = Fraction(1, 90_000)


def write_mp4(
    path: Path,
    images: Iterable[Image],
    rate: float,
    *,
    crf: int,
    preset: str,
    timestamps: Series | None = None,
    audio: bytes | None = None,
) -> None:
    """`timestamps`, in seconds, override `rate` if they ascend. `audio` is an M4A file that starts with `images`."""
    import av  # slow, and not needed to read a result

    frames = (av.VideoFrame.from_ndarray(_to_yuv(image), "yuv420p") for image in images)
    first = next(frames)
    with ExitStack() as stack:
        container = stack.enter_context(av.open(path.absolute(), "w", format="mp4", options={"movflags": "+faststart"}))
        options = {"crf": str(crf), "preset": preset}
        stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), options)
        codec = stream.codec_context
        codec.width, codec.height, codec.time_base = first.width, first.height, _TIME_BASE
        codec.pix_fmt, codec.colorspace = "yuv420p", _BT601
        if audio is not None:
            sound: Any = stack.enter_context(av.open(BytesIO(audio), format="mp4"))
            copy = container.add_stream_from_template(sound.streams.audio[0])
            for packet in sound.demux(audio=0):
                packet.stream = copy
                container.mux([packet] if packet.size else [])
        is_timed = timestamps is not None and (np.diff(timestamps) > 2 * _TIME_BASE).all()
        for index, frame in enumerate(chain([first], frames)):
            seconds = timestamps[index] - timestamps[0] if timestamps is not None and is_timed else index / rate
            frame.pts, frame.time_base = round(seconds / _TIME_BASE), _TIME_BASE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def compute_frame_rate(timestamps: Series) -> float:
    """Return the mean frame rate, clamped to the range that players accept."""
    duration = timestamps[-1] - timestamps[0]
    return float(np.clip((len(timestamps) - 1) / duration, 1, 120)) if duration > 0 else 1.0


def _to_yuv(image: Image) -> np.ndarray:
    height, width = image.shape[:2]
    if height % 2 or width % 2:
        image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    return cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420)
