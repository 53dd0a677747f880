"""Conversion of a camera file's intrinsics to the pixel coordinates of the input frames."""

import numpy as np

from ugg4d.geometry.projection import resize_intrinsics
from ugg4d.geometry.viewport import PAPER_SIZE, Viewport
from ugg4d.io.cameras.records import CameraRecords
from ugg4d.options import GeometryOptions
from ugg4d.runtime.array_types import Intrinsics, Size
from ugg4d.runtime.errors import UserError

_ASPECT_TOLERANCE = 0.02
"""Maximum relative difference of aspect ratios, which allows for rounding in downsampled images."""
_MAX_PRINCIPAL_POINT_OFFSET = 0.07
"""Maximum distance from the image centre, as a fraction of the side, at which the image size is inferred."""


def scale_intrinsics_to_frames(
    records: CameraRecords, size: Size, options: GeometryOptions = GeometryOptions(), *, same_images: bool = False
) -> Intrinsics | None:
    """Return `records.intrinsics` in the pixels of frames of `size`, or None if there are none.

    If the aspect ratios differ, the cameras are a path from another scene, and the frames are treated as a
    centre crop of its images. With `same_images` the mapping is ambiguous, and needs `options.camera_pixels`.
    """
    intrinsics, mode = records.intrinsics, options.camera_pixels
    if intrinsics is None:
        return None
    if records.image_sizes is None:
        if mode == "authors":
            return Viewport.from_centre_crop(size, PAPER_SIZE).to_frame @ intrinsics
        if mode != "frames" and not records.in_memory:
            _check_centred(intrinsics, size, records.source)
        return intrinsics
    scaled = []
    for matrix, (width, height) in zip(intrinsics, records.image_sizes, strict=True):
        if (width, height) == (1, 1):
            # Normalised intrinsics: assume square pixels to recover the aspect ratio.
            width, height = size if records.square_pixels else (matrix[1, 1] / matrix[0, 0] * size[1], size[1])
            matrix = resize_intrinsics(matrix, (1, 1), (width, height))
            matrix[1, 1] = matrix[0, 0]
        same_aspect = abs(width / height * size[1] / size[0] - 1) <= _ASPECT_TOLERANCE + 1 / min(size)
        if same_aspect or mode == "stretched":
            scaled.append(resize_intrinsics(matrix, (width, height), size))
        elif mode == "cropped" or not same_images:
            scaled.append(_apply_centre_crop(matrix, (width, height), size))
        else:
            raise UserError(_describe_aspect_mismatch((width, height), size, records.source))
    return np.stack(scaled)


def _apply_centre_crop(intrinsics: Intrinsics, size: Size, new_size: Size) -> Intrinsics:
    scale = max(new_size[0] / size[0], new_size[1] / size[1])
    left, top = (np.multiply(size, scale) - new_size) / 2
    return np.array([[scale, 0, -left], [0, scale, -top], [0, 0, 1]]) @ intrinsics


def _check_centred(intrinsics: Intrinsics, size: Size, source: str) -> None:
    for centre in intrinsics[:, :2, 2]:
        frame_offset, paper_offset = (np.abs(centre / side - 0.5).max() for side in (size, PAPER_SIZE))
        if frame_offset > min(_MAX_PRINCIPAL_POINT_OFFSET, paper_offset):
            raise UserError(
                f"{source} does not state the image size of its intrinsics, and their principal point "
                f"({centre[0]:.1f}, {centre[1]:.1f}) is not the centre of the {size[0]}x{size[1]} frames: "
                "use --camera-pixels authors for the authors' 384x288 crop, or --camera-pixels frames"
            )


def _describe_aspect_mismatch(camera_size: Size, size: Size, source: str) -> str:
    width, height = camera_size
    sizes = f"{source} is for images of {width:.0f}x{height:.0f}, but the frames are {size[0]}x{size[1]}"
    if abs(width / height * size[0] / size[1] - 1) <= _ASPECT_TOLERANCE:
        return f"{sizes} when upright: compute the cameras from upright copies, or remove the rotation tags"
    return f"{sizes}: use --camera-pixels cropped or stretched, according to how the frames were resized"
