"""Input size limits. Each is checked from file headers, before decoding."""

from ugg4d.runtime.array_types import Size
from ugg4d.runtime.errors import UserError

MAX_FRAMES = 100_000
MAX_PIXELS = 160_000_000
MAX_SIDE = 32_000
MAX_CAMERAS = 1_000_000
"""Above MAX_FRAMES, because motion capture runs at several times the frame rate."""
MAX_CAMERA_BYTES = 256_000_000
"""Applies to camera files that are read fully into memory."""

SIZE_LIMIT_MESSAGE = f"the limit is {MAX_PIXELS // 10**6} megapixels, and {MAX_SIDE:,} pixels per side"


def check_size(size: Size, name: object) -> None:
    width, height = size
    if min(size) < 1:
        raise UserError(f"{name} has no pixels")
    if width * height > MAX_PIXELS or max(size) > MAX_SIDE:
        raise UserError(f"{name} is {width}x{height}: {SIZE_LIMIT_MESSAGE}")


def check_length(frame_count: int, name: object, advice: str = "split the input") -> None:
    if frame_count > MAX_FRAMES:
        raise UserError(f"{name} has {frame_count:,} frames and the limit is {MAX_FRAMES:,}: {advice}")
