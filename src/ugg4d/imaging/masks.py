"""Boolean masks: conversion from images, resizing, intersection and inpainting."""

from functools import reduce

import cv2
import numpy as np

from ugg4d.imaging.morphology import expand_to_channels, interpolate_push_pull
from ugg4d.runtime.array_types import Mask, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import SparseStack, Stack

_MAX_LABEL = 64


def resize_mask(mask: Mask, size: Size) -> Mask:
    """Resize conservatively: a pixel is true if any true pixel overlaps it, so thin structures survive."""
    if mask.shape == (size[1], size[0]):
        return mask
    return cv2.resize(mask * np.uint8(255), size, interpolation=cv2.INTER_AREA) > 0


def intersect_masks(first: SparseStack, second: SparseStack) -> SparseStack:
    """Intersect per-frame masks of kept pixels. A frame without a mask keeps every pixel."""
    if not (first and second):
        return first or second
    frames = sorted({*first, *second})

    def read(index: int) -> Mask:
        parts = [masks[frames[index]] for masks in (first, second) if frames[index] in masks]
        size = max(parts, key=np.size).shape[::-1]
        return ~np.any([resize_mask(~part, size) for part in parts], axis=0)

    return SparseStack(frames, Stack(len(frames), read))


def inpaint_masked(values: np.ndarray, mask: Mask) -> np.ndarray:
    """Inpaint an image or flow field smoothly where `mask`, which may have a lower resolution, is true."""
    if not mask.any():
        return values
    size = values.shape[1::-1]
    small = cv2.resize(values, mask.shape[::-1], interpolation=cv2.INTER_AREA)
    filled = cv2.resize(interpolate_push_pull(small, ~mask).astype(values.dtype), size)
    return np.where(expand_to_channels(resize_mask(mask, size), values), filled, values)


def as_mask(values: np.ndarray) -> Mask:
    """Convert a grey or colour mask image, with or without alpha, to a boolean mask of kept pixels."""
    if values.ndim == 3 and values.shape[0] == 1:
        values = values[0]
    if values.ndim == 2:
        values = values[..., None]
    if values.ndim != 3 or not values.size or values.shape[2] > 4 or values.dtype.kind not in "buif":
        raise UserError(f"a mask must be [H,W] numbers or booleans, not {list(values.shape)} {values.dtype}")
    has_alpha = values.shape[2] in (2, 4)
    brightness = reduce(np.maximum, values.transpose(2, 0, 1)[: values.shape[2] - has_alpha])
    if not has_alpha or (opaque := _to_binary(values[..., -1])).all():
        return _to_binary(brightness)
    bright = _to_binary(brightness * opaque)
    if not bright.any():
        return ~opaque if opaque.any() else opaque  # black strokes on a transparent layer
    # In a cut-out of the photo, only alpha counts: black is an ordinary colour.
    is_binary = np.isin(brightness[opaque], (0, brightness[opaque].max())).mean() > 0.9
    return bright if is_binary else opaque


def _to_binary(values: np.ndarray) -> Mask:
    """Threshold `values`. Small integers are labels; in an image, dark values are noise or antialiasing."""
    values = np.nan_to_num(values)
    if values.dtype.kind == "f" and values.max() <= 1:
        return values > 0.5
    return values > (values.max() / 4 if values.max() > _MAX_LABEL else 0)
