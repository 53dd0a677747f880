"""The interface that converts between a clip and the transformer's latents."""

from abc import ABC, abstractmethod

import numpy as np

from ugg4d.geometry.viewport import Viewport
from ugg4d.model.config import CodecConfig
from ugg4d.model.latents import Latent
from ugg4d.runtime.array_types import Float, Image, Intrinsics, Map, Poses, Size
from ugg4d.runtime.arrays import Array, Device, as_array


class Codec(ABC):
    """Lengths are in the clip's length unit, poses are relative to its first camera, and pixels are the viewport's."""

    def __init__(self, config: CodecConfig, device: Device) -> None:
        self.config, self.device = config, device

    @abstractmethod
    def get_viewport(self, image_size: Size, whole_frame: bool = False) -> Viewport:
        """Return the crop and resolution at which the model processes frames of `image_size`."""

    @abstractmethod
    def round_frame_count(self, min_count: int) -> int:
        """Round `min_count` up to a clip length that can be encoded."""

    @abstractmethod
    def get_slots(self, frame_count: int) -> list[range]:
        """Return the frame indices of each latent slot."""

    @abstractmethod
    def get_latent_shapes(self, frame_count: int, size: Size) -> dict[str, tuple[int, int, int, int]]:
        """Return each stream's (channels, slots, height, width)."""

    @abstractmethod
    def prepare_image(self, image: Image, view: Viewport) -> Float[Array, "3 H W"]:
        """Crop and resize `image` to `view`, and scale it to [-1, 1]."""

    @abstractmethod
    def prepare_depth(self, depth: Map, view: Viewport) -> Float[Array, "H W"]:
        """Crop and resize `depth` to `view`."""

    @abstractmethod
    def compute_length_unit(
        self,
        depth: Float[Array, "T H W"] | None,
        cameras: tuple[Float[Array, "T 4 4"], Float[Array, "T 3 3"]] | None,
        size: Size,
        scene_depth: float | None = None,
    ) -> float:
        """Return the length, in the caller's units, by which depth and translations are divided before encoding.

        `cameras` is (c2w, intrinsics). `scene_depth` estimates the first frame's median depth.
        """

    @abstractmethod
    def encode_rgb(self, rgb: Float[Array, "B T 3 H W"]) -> Latent: ...

    @abstractmethod
    def decode_rgb(self, latent: Latent) -> Float[Array, "B T 3 H W"]: ...

    @abstractmethod
    def encode_depth(self, depth: Float[Array, "B T H W"]) -> Latent: ...

    @abstractmethod
    def decode_depth(self, latent: Latent, far_percentile: float | None = None) -> Float[Array, "B T H W"]: ...

    @abstractmethod
    def encode_cameras(
        self, c2w: Float[Array, "B T 4 4"], intrinsics: Float[Array, "B T 3 3"], size: Size
    ) -> Latent: ...

    @abstractmethod
    def decode_rays(self, latent: Latent) -> Float[Array, "B T 6 h w"]:
        """Return each frame's Plücker rays: directions, then moments."""

    @abstractmethod
    def decode_cameras(
        self, latent: Float[Array, "C S h w"], view: Viewport, *, shared: bool = True, averaged: bool = False
    ) -> tuple[Poses, Intrinsics]:
        """Return one clip's poses, and its intrinsics in the pixels of the frame, not the viewport."""

    def to_device(self, array: np.ndarray) -> Array:
        return as_array(array, self.device)
