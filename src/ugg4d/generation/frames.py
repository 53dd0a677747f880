"""Store a generated clip's frames and maps without exhausting memory or the temporary directory."""

import shutil
import tempfile
from collections import deque
from collections.abc import Callable

import numpy as np

from ugg4d.geometry.projection import resize_depth
from ugg4d.geometry.viewport import limit_size
from ugg4d.progress import Progress
from ugg4d.render.renderer import SYNTHESISED_CONFIDENCE, RenderedFrame
from ugg4d.runtime.array_types import Map, Size
from ugg4d.runtime.stack import DiskBackedStack, SparseStack, Stack
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene_data import Maps

type RenderFrame = Callable[[int, Size], RenderedFrame]
"""Renders a frame, given its index and the size of its colour image."""

_ALWAYS_STORED_BYTES, _MAX_STORED_PIXELS = 800_000_000, 3840 * 2160
_MIN_RENDER_PIXELS = 1_000_000
"""Rendering a large image at fewer pixels would alias."""


class LazyFrames(Stack):
    """Frames that are rendered on every read."""

    def __init__(self, length: int, render: RenderFrame, size: Size) -> None:
        super().__init__(length, lambda frame: render(frame, size).image, lambda _: size)
        self._render = render

    def get_reduced(self, min_size: Size) -> Stack:
        alias_free_size = limit_size(self.image_size, _MIN_RENDER_PIXELS)
        return LazyFrames(len(self), self._render, min(max(min_size, alias_free_size), self.image_size))


def collect_frames(
    length: int, size: Size, render: RenderFrame, progress: Progress, given_depth: SparseStack | None = None
) -> tuple[Stack, Maps, Stack]:
    """Return the clip's images, maps and `fixed_depth` masks. `given_depth` is kept exactly, with its holes filled."""
    given_depth, should_store = given_depth or SparseStack.create_empty(), _should_store_frames(size, length)
    render_size = size if should_store else limit_size(size, _MIN_RENDER_PIXELS)
    images, depths, confidences = DiskBackedStack(np.uint8), DiskBackedStack(np.float32), DiskBackedStack(np.float16)
    mattes, fixed_depth = DiskBackedStack(np.uint8), DiskBackedStack(bool)

    def store_frame(frame: int) -> None:
        rendered = render(frame, render_size)
        is_fixed = rendered.confidence > SYNTHESISED_CONFIDENCE  # the pixels that an input image shows
        if frame in given_depth:
            is_fixed |= resize_depth(given_depth[frame], rendered.depth.shape[::-1]) > 0
        depths[frame], fixed_depth[frame] = rendered.depth, is_fixed
        confidences[frame] = np.where(is_fixed, 1, rendered.confidence)
        mattes[frame] = np.zeros_like(is_fixed) if rendered.matte is None else 255 * rendered.matte + 0.5
        if should_store:
            images[frame] = rendered.image

    deque(progress.track("rendering", threaded_map(store_frame, range(length)), length), maxlen=0)

    def merge_given_depth(frame: int) -> Map:
        depth = resize_depth(depths[frame], given_depth.stack.image_size)
        given = resize_depth(given_depth.get(frame, depth), depth.shape[::-1])
        return np.where(given > 0, given, depth)

    depth = Stack(length, merge_given_depth) if given_depth else depths
    maps = Maps(depth, confidences, mattes.map(lambda matte: matte > 127), mattes)
    return images if should_store else LazyFrames(length, render, size), maps, fixed_depth


def _should_store_frames(size: Size, length: int) -> bool:
    """Whether storing beats re-rendering: saving reads each frame three times, but above 4K only once in full."""
    pixels, disk_budget = size[0] * size[1], shutil.disk_usage(tempfile.gettempdir()).free / 4
    return 3 * pixels * length <= max(_ALWAYS_STORED_BYTES, disk_budget * (pixels <= _MAX_STORED_PIXELS))
