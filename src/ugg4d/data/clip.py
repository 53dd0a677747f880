"""A dataset clip: frames with optional depth, cameras, timestamps and caption."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
import PIL.Image
from numpy.typing import ArrayLike

from ugg4d.geometry.viewport import Viewport
from ugg4d.runtime.array_types import Image, Intrinsics, Map, Poses, Series, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack


@dataclass(frozen=True)
class Clip:
    """Frames and depth are read lazily. Each array field that is not None has one entry per frame."""

    name: str
    frames: Stack
    """[T,H,W,3] uint8 RGB, undistorted if the dataset gives distortion coefficients."""
    depth: Stack | None = None
    """[T,H,W] float32, at the frames' size and in the poses' unit; 0 where unknown."""
    c2w: Poses | None = None
    intrinsics: Intrinsics | None = None
    timestamps: Series | None = None
    """Seconds."""
    caption: str | None = None
    metric: bool = False
    translates: bool | None = None
    """Whether the camera translates enough for its path to be scored; None if unspecified."""

    def __post_init__(self) -> None:
        for field in ("depth", "c2w", "intrinsics", "timestamps"):
            if (value := getattr(self, field)) is not None and len(value) != len(self):
                raise UserError(f"the clip has {len(self)} frames, but `{field}` has {len(value)} entries")

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def image_size(self) -> Size:
        return self.frames.image_size

    def compute_stride(self, fps: float | None) -> float:
        """Return the frame stride that gives `fps`: at least 1, and 1 without timestamps."""
        if fps is None or self.timestamps is None or len(self) < 2:
            return 1
        interval = float(np.median(np.diff(self.timestamps)))
        return max(1 / (fps * interval), 1) if interval > 0 else 1

    def take(self, indices: ArrayLike) -> "Clip":
        """Return the clip of the frames at `indices`, which may repeat."""
        frame_indices = np.asarray(indices, int)
        return replace(
            self,
            frames=self.frames.take(frame_indices),
            depth=None if self.depth is None else self.depth.take(frame_indices),
            c2w=None if self.c2w is None else self.c2w[frame_indices],
            intrinsics=None if self.intrinsics is None else self.intrinsics[frame_indices],
            timestamps=None if self.timestamps is None else self.timestamps[frame_indices],
        )

    def resize(self, size: Size, crop: bool = True) -> "Clip":
        """Return the clip resized to `size`. With `crop`, it is first centre-cropped to that aspect ratio."""
        viewport = (Viewport.from_centre_crop if crop else Viewport.from_full_frame)(self.image_size, size)

        def resize_frame(frame: Image) -> Image:
            return np.array(PIL.Image.fromarray(viewport.crop(frame)).resize(size, PIL.Image.Resampling.BILINEAR))

        def resize_depth(depth: Map) -> Map:
            return cv2.resize(viewport.crop(depth), size, interpolation=cv2.INTER_NEAREST_EXACT)

        depth = None if self.depth is None else self.depth.map(resize_depth)
        intrinsics = None if self.intrinsics is None else viewport.from_frame @ self.intrinsics
        return replace(self, frames=self.frames.map(resize_frame), depth=depth, intrinsics=intrinsics)

    def load_into_memory(self) -> "Clip":
        """Return a copy whose frames and depth are in memory."""
        depth = None if self.depth is None else Stack.wrap(np.asarray(self.depth))
        return replace(self, frames=Stack.wrap(np.asarray(self.frames)), depth=depth)
