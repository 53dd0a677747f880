"""The interface through which the renderer reads its source frames."""

from collections.abc import Sequence
from typing import Protocol

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.posed_image import PosedImage
from ugg4d.render.layer import Layer
from ugg4d.render.surface import Surface


class Sources(Protocol):
    """Each method takes the index of an output frame, and must be thread-safe."""

    def get_surfaces(self, frame: int) -> tuple[Sequence[tuple[Surface, float]], Surface | None]:
        """Return the static surfaces to draw directly, each with its weight, and the moving surface, if any."""

    def get_plate_layers(self, frame: int, camera: Camera) -> Sequence[Layer]:
        """Return the layers that together show the static scene best from `camera`."""

    def get_prediction(self, frame: int) -> PosedImage | None:
        """Return the model's version of the frame, if there is one."""
