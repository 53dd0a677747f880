"""The crop of a frame that a model receives, and its resolution."""

from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.runtime.array_types import Intrinsics, Map, Size

PAPER_SIZE = (384, 288)
"""The size to which the paper's code resizes its centre crop."""


@dataclass(frozen=True)
class Viewport:
    image_size: Size
    box: tuple[int, int, int, int]
    """Left, top, width and height, in the frame's pixels."""
    size: Size

    @staticmethod
    def from_full_frame(image_size: Size, size: Size) -> "Viewport":
        return Viewport(image_size, (0, 0, *image_size), size)

    @staticmethod
    def from_centre_crop(image_size: Size, size: Size) -> "Viewport":
        """Select the largest centred box with the aspect ratio of `size`."""
        width, height = image_size
        crop_width = max(1, min(width, round(height * size[0] / size[1])))
        crop_height = max(1, min(height, round(width * size[1] / size[0])))
        box = ((width - crop_width) // 2, (height - crop_height) // 2, crop_width, crop_height)
        return Viewport(image_size, box, size)

    @property
    def coverage(self) -> float:
        """The fraction of the frame inside `box`."""
        return self.box[2] * self.box[3] / (self.image_size[0] * self.image_size[1])

    @property
    def extent(self) -> tuple[float, float]:
        """The width and height of `box`, as fractions of its long side."""
        return self.box[2] / max(self.box[2:]), self.box[3] / max(self.box[2:])

    @property
    def from_frame(self) -> Intrinsics:
        """The matrix that maps frame pixels, or intrinsics, to viewport pixels."""
        left, top, width, height = self.box
        x, y = self.size[0] / width, self.size[1] / height
        return np.array([[x, 0, -left * x], [0, y, -top * y], [0, 0, 1]])

    @property
    def to_frame(self) -> Intrinsics:
        return np.linalg.inv(self.from_frame)

    def crop(self, array: np.ndarray) -> np.ndarray:
        """Crop `box` from an [h,w,...] `array` that covers the whole frame at any resolution."""
        left, top, width, height = self.box
        x, y = array.shape[1] / self.image_size[0], array.shape[0] / self.image_size[1]
        return array[round(top * y) : round((top + height) * y), round(left * x) : round((left + width) * x)]

    def pad_to_frame(self, values: Map) -> Map:
        """Extend a map of the viewport to the whole frame at the same pixel density, with 0 outside `box`."""
        if self.coverage == 1:
            return values
        canvas_size = np.round(np.multiply(self.image_size, np.diag(self.from_frame)[:2])).astype(int)
        canvas = np.zeros(canvas_size[::-1], values.dtype)
        box = self.crop(canvas)
        box[:] = cv2.resize(values, box.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        return canvas


def compute_size_for_area(image_size: Size, area: float, multiple: int) -> Size:
    """Scale `image_size` to about `area` pixels, rounding each side to `multiple`."""
    scale = (area / (image_size[0] * image_size[1])) ** 0.5 / multiple
    return max(1, round(image_size[0] * scale)) * multiple, max(1, round(image_size[1] * scale)) * multiple


def limit_size(size: Size, max_pixels: int) -> Size:
    """Scale `size` down to at most `max_pixels`."""
    scale = min(1.0, np.sqrt(max_pixels / (size[0] * size[1])))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize with area averaging when downsampling, and bicubically otherwise."""
    is_downsampling = size[0] < image.shape[1] or size[1] < image.shape[0]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if is_downsampling else cv2.INTER_CUBIC)


def downsample_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Downsample by repeated halving, for display and tracking: less exact than `resize_image`, and much faster."""
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return cv2.resize(image, size)
