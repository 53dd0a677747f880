"""Disk-backed frames, resized for matching. Their sizes may differ."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import cv2
import numpy as np

from ugg4d.geometry.viewport import compute_size_for_area, resize_image
from ugg4d.imaging.masks import inpaint_masked, resize_mask
from ugg4d.imaging.morphology import compute_distance_to, dilate_mask
from ugg4d.matching.matches import Matches
from ugg4d.matching.patch_tracking import CELL_SIZE, PatchImage, match_points, sample_half_size_map
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Flags, Float, Flow, Grey, Image, Indices, Mask, Pixels, Size, Sizes
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import DiskBackedStack, SparseStack, Stack
from ugg4d.runtime.threads import threaded_map

MOSTLY_MASKED_FRACTION = 0.6
"""The masked fraction from which a frame has too few usable pixels."""

_AREA_RANGE = (90_000, 200_000)
_MIN_SIDE = 96
_THUMBNAIL_SIZE = (16, 12)
_PATCH_CACHE_SIZE = 24
_PATCH_RADIUS = 6.0  # pixels at working size


@dataclass(frozen=True)
class ResizedFrames:
    """Frames at working size and at map size (half of it). Masked regions are inpainted to remove their texture."""

    grey: Stack
    """[T,H,W] at working size, for point matching."""
    colour: Stack
    """[T,H/2,W/2,3] at map size, the resolution of flow and depth."""
    sizes: Sizes
    """The working sizes."""
    thumbnails: Float[np.ndarray, "T D"]
    """Zero-mean unit vectors: a dot product is the correlation of two frames."""
    masks: SparseStack = field(default_factory=SparseStack.create_empty)
    """At map size, for the frames that have a mask: true on excluded pixels, dilated to cover blurred borders."""

    def __len__(self) -> int:
        return len(self.sizes)

    def get_size(self, frame: int) -> Size:
        return int(self.sizes[frame, 0]), int(self.sizes[frame, 1])

    def get_map_size(self, frame: int) -> Size:
        return int(self.sizes[frame, 0]) // 2, int(self.sizes[frame, 1]) // 2

    def get_map_grey(self, frame: int) -> Grey:
        return cv2.cvtColor(self.colour[frame], cv2.COLOR_RGB2GRAY)

    def get_mask(self, frame: int) -> Mask:
        """Return the excluded pixels of `frame`, at map size."""
        return self.masks[frame] if frame in self.masks else np.zeros(self.get_map_size(frame)[::-1], bool)

    def is_unmasked(self, frame: int, points: Pixels, radius: float | np.ndarray = _PATCH_RADIUS) -> Flags:
        """Flag the `points` that have no masked pixel within `radius` pixels."""
        if frame not in self.masks or not len(points):
            return np.ones(len(points), bool)
        return 2 * sample_half_size_map(compute_distance_to(self.masks[frame]), points.astype(np.float32)) > radius

    def match_points(
        self, source: int, target: int, points: Pixels, initial_flow: Flow, search: bool = False
    ) -> Matches:
        """Run `match_points`, and invalidate the patches that overlap a mask in either frame."""
        if not len(points):
            return Matches.from_points(points, points)
        patches = self._patch_image(source), self._patch_image(target)
        matches = match_points(*patches, points, initial_flow, search=search)
        if source not in self.masks and target not in self.masks:
            return matches
        return matches.mask_valid(self.is_unmasked(source, points) & self.is_unmasked(target, matches.target))

    @cached_property
    def _patch_image(self) -> Callable[[int], PatchImage]:
        grey = self.grey
        return lru_cache(_PATCH_CACHE_SIZE)(lambda frame: PatchImage(grey[frame]))

    def mask_pixels(self, new_masks: Mapping[int, Mask]) -> "ResizedFrames":
        """Return a copy in which the true pixels of `new_masks` are also masked and inpainted."""
        thumbnails = self.thumbnails.copy()
        stacks = DiskBackedStack(np.uint8), DiskBackedStack(np.uint8), DiskBackedStack(bool)

        def inpaint(frame: int) -> tuple[Grey, Image, Mask] | None:
            if not (mask := new_masks[frame]).any():
                return None
            excluded = self.get_mask(frame) | dilate_mask(resize_mask(mask, self.get_map_size(frame)), 1)
            colour = inpaint_masked(self.colour[frame], excluded)
            thumbnails[frame] = _compute_thumbnail(colour, excluded)
            filled = cv2.resize(cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY), self.get_size(frame))
            return np.where(resize_mask(excluded, self.get_size(frame)), filled, self.grey[frame]), colour, excluded

        stack_indices: dict[int, int] = {}
        for frame, images in zip(new_masks, threaded_map(inpaint, new_masks), strict=True):
            for stack, image in zip(stacks, images, strict=True) if images else ():
                stack_indices[frame] = stack.append(image)

        def merge_stacks(new: Stack, old: Callable[[int], np.ndarray]) -> Stack:
            return Stack(len(self), lambda frame: new[stack_indices[frame]] if frame in stack_indices else old(frame))

        old_readers = self.grey.__getitem__, self.colour.__getitem__, self.get_mask
        grey, colour, excluded = map(merge_stacks, stacks, old_readers)
        masked = sorted({*stack_indices, *self.masks})
        return ResizedFrames(grey, colour, self.sizes, thumbnails, SparseStack(masked, excluded.take(masked)))

    def take(self, frames: Indices) -> "ResizedFrames":
        images = (self.grey.take(frames), self.colour.take(frames))
        return ResizedFrames(*images, self.sizes[frames], self.thumbnails[frames], self.masks.take(frames))


def resize_frames(frames: Stack, progress: Progress, masks: SparseStack | None = None) -> ResizedFrames:
    """Resize `frames` for matching. As in `Observation`, `masks` are false on excluded pixels."""
    sizes = np.array([compute_working_size(size) for size in frames.image_sizes.tolist()])
    reduced = frames.get_reduced(tuple(sizes.max(0)))
    grey, colour = DiskBackedStack(np.uint8), DiskBackedStack(np.uint8)
    thumbnails = np.empty((len(frames), 3 * np.prod(_THUMBNAIL_SIZE)), np.float16)

    def resize_frame(frame: int) -> None:
        image = resize_image(reduced[frame], sizes[frame])
        grey[frame] = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        colour[frame] = small = resize_image(image, sizes[frame] // 2)
        thumbnails[frame] = _compute_thumbnail(small)

    list(progress.track("reading frames", threaded_map(resize_frame, range(len(frames))), len(frames)))
    views = ResizedFrames(grey, colour, sizes, thumbnails)
    if not masks:
        return views
    with progress.stage("masking"):
        views = views.mask_pixels(SparseStack(masks, masks.stack.map(np.logical_not)))
    if len(views.masks) == len(views) and all(excluded.all() for excluded in views.masks.values()):
        raise UserError("the masks leave out every pixel: black or transparent is left out, white is kept")
    return views


def inpaint_frames(frames: Stack, views: ResizedFrames) -> Stack:
    """Return `frames` at their original size, with the masked regions of `views` inpainted."""
    if not views.masks:
        return frames
    return Stack(len(frames), lambda frame: inpaint_masked(frames[frame], views.get_mask(frame)), frames.get_size)


def compute_working_size(image_size: Size) -> Size:
    area = float(np.clip(np.prod(image_size), *_AREA_RANGE))
    width, height = compute_size_for_area(image_size, area, CELL_SIZE)
    return max(width, _MIN_SIDE), max(height, _MIN_SIDE)


def _compute_thumbnail(image: Image, excluded: Mask | None = None) -> Float[np.ndarray, " D"]:
    thumbnail = resize_image(image, _THUMBNAIL_SIZE).ravel().astype(np.float32)
    weight = np.ones_like(thumbnail)
    if excluded is not None:
        weight = resize_image((~excluded).astype(np.float32), _THUMBNAIL_SIZE).repeat(3)
    thumbnail = (thumbnail - thumbnail @ weight / (weight.sum() + 1e-6)) * weight
    return thumbnail / (np.linalg.norm(thumbnail) + 1e-6)
