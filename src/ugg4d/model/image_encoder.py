"""The DINOv2 interface shared by the torch and ONNX implementations."""

from pathlib import Path
from typing import Protocol

from ugg4d.model.hub import fetch_files
from ugg4d.runtime.array_types import Float, Image
from ugg4d.runtime.arrays import Array, Device, as_array

DINO_SMALL = "facebook/dinov2-small"


class ImageEncoder(Protocol):
    patch: int
    width: int
    device: Device

    def __call__(self, rgb: Float[Array, "B 3 H W"], layers: tuple[int, ...]) -> Float[Array, "B N layers*D"]:
        """Return normalised patch features after each of `layers` (1-based). `rgb` is in [-1, 1]."""


def fetch_dino_files(source: str) -> list[Path]:
    """Return the paths of the config and the weights."""
    return fetch_files([(source, "config.json"), (source, "model.safetensors")])


def as_rgb(image: Image, device: Device) -> Float[Array, "1 3 H W"]:
    return as_array(image.transpose(2, 0, 1).copy()[None], device) / 127.5 - 1
