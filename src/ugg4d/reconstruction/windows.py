"""Overlapping windows of a segment, and their alignment to one world frame and scale."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from ugg4d.geometry.alignment import align_poses, compute_depth_ratio
from ugg4d.geometry.poses import blend_poses
from ugg4d.runtime.array_types import Intrinsics, Poses
from ugg4d.runtime.stack import DiskBackedStack
from ugg4d.sampling.window import Window
from ugg4d.search.selection import Selection

type CandidateSelector = Callable[[Window], Selection]


def split_into_windows(count: int, window: int) -> list[range]:
    """Return the fewest windows that cover `count` frames with an overlap, of nearly equal length."""
    overlap = max(1, window // 6)
    window_count = max(1, -(-(count - overlap) // (window - overlap)))
    starts = np.linspace(0, count - overlap, window_count + 1).round().astype(int)
    return [range(a, b + overlap) for a, b in pairwise(starts)] if window_count > 1 else [range(count)]


class WindowStitcher:
    """Aligns each window to those before it. Overlapping frames are blended from the earlier to the later window."""

    def __init__(self) -> None:
        self.c2w: list[np.ndarray] = []
        self.intrinsics: list[np.ndarray] = []
        self.depth = DiskBackedStack(np.float32)

    def add_window(self, start: int, c2w: Poses, intrinsics: Intrinsics, depth: np.ndarray) -> None:
        if overlap := len(self.c2w) - start:
            earlier = self.depth[start:]
            scale = compute_depth_ratio(depth[:overlap], earlier)
            c2w, depth = (
                align_poses(c2w[:overlap], np.stack(self.c2w[start:]), scale).transform_poses(c2w),
                depth * scale,
            )
            for i, weight in enumerate(np.linspace(0, 1, overlap + 2)[1:-1]):
                c2w[i] = blend_poses(self.c2w[start + i], c2w[i], weight)
                depth[i] = earlier[i] ** (1 - weight) * depth[i] ** weight
        self.c2w[start:], self.intrinsics[start:] = c2w, intrinsics
        for i, frame_depth in enumerate(depth):
            self.depth[start + i] = frame_depth
