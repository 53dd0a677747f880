"""Worlds and cameras as batched tensors, and ray casting on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ugg4d.data.procedural.raycast import cast_rays
from ugg4d.data.procedural.world import World
from ugg4d.runtime.array_types import Float, Int, Size


class SolidBatch(NamedTuple):
    """The columns of `Solids` for each world, padded with solids of shape -1."""

    shape: Float[Tensor, "B P"]
    centre: Float[Tensor, "B P 3"]
    axes: Float[Tensor, "B P 3 3"]
    texture_rotation: Float[Tensor, "B P 3 3"]
    normal_matrix: Float[Tensor, "B P 3 3"]
    displacement: Float[Tensor, "B P 3"]
    material: Float[Tensor, "B P 13"]
    inverse_axes: Float[Tensor, "B P 3 3"]

    @staticmethod
    def from_worlds(worlds: Sequence[World], device: torch.device) -> "SolidBatch":
        columns = [_pad_and_stack(column, device) for column in zip(*(w.solids for w in worlds), strict=True)]
        axes = columns[2].mT
        adjugate = torch.linalg.cross(axes.roll(-1, -2), axes.roll(-2, -2))
        return SolidBatch._make([*columns, adjugate / (adjugate * axes).sum(-1, keepdim=True)])


class CameraBatch(NamedTuple):
    eye: Float[Tensor, "B T 3"]
    to_world: Float[Tensor, "B T 3 3"]
    """Maps a pixel (x, y, 1) to its world ray direction, scaled to unit depth."""
    to_pixels: Float[Tensor, "B T 3 3"]

    @staticmethod
    def from_matrices(c2w: Float[np.ndarray, "B T 4 4"], intrinsics: np.ndarray, device: torch.device) -> "CameraBatch":
        to_world = c2w[..., :3, :3] @ np.linalg.inv(intrinsics)
        return CameraBatch._make(to_device(a, device) for a in (c2w[..., :3, 3], to_world, np.linalg.inv(to_world)))


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.array(array, np.float32)).to(device, non_blocking=True)


def _pad_and_stack(columns: Sequence[np.ndarray], device: torch.device) -> Tensor:
    padded = np.full((len(columns), max(map(len, columns)), *columns[0].shape[1:]), -1, np.float32)
    for row, column in zip(padded, columns, strict=True):
        row[: len(column)] = column
    return torch.from_numpy(padded).to(device, non_blocking=True)


def cast_camera_rays(
    batch: SolidBatch, cameras: CameraBatch, times: Float[Tensor, " T"], size: Size, compiled: bool = False
) -> tuple[Float[Tensor, "F H W"], Int[Tensor, "F H W"]]:
    """Run `cast_rays` on the F = B * T frames."""
    offset = batch.centre[:, None] + batch.displacement[:, None] * times[:, None, None] - cameras.eye[:, :, None]
    # Matrix products are computed elementwise, so that neither autocast nor TF32 reduces their precision.
    to_pixels, inverse = cameras.to_pixels[:, :, None], batch.inverse_axes[:, None]
    return cast_rays(
        batch.shape.repeat_interleave(len(times), 0),
        _multiply_matrices(to_pixels, offset[..., None])[..., 0],
        _multiply_matrices(to_pixels, batch.axes[:, None]),
        -_multiply_matrices(inverse, offset[..., None])[..., 0],
        _multiply_matrices(inverse, cameras.to_world[:, :, None]),
        size,
        compiled,
    )


def _multiply_matrices(a: Float[Tensor, "#B #T #P 3 3"], b: Float[Tensor, "#B #T #P 3 K"]) -> Float[Tensor, "F P 3 K"]:
    x, y, z = (a[..., k, None] * b[..., k, None, :] for k in range(3))
    return (x + y + z).flatten(0, 1)
