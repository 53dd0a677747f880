"""The data types of a procedural scene. Worlds are in metres, with y up."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ugg4d.data.procedural.patterns import Pattern
from ugg4d.data.procedural.rng import Vector
from ugg4d.runtime.array_types import Float, Int


class Shape(IntEnum):
    """A unit shape, which spans the cube from -1 to 1 and has its axis along y."""

    BOX = 0
    BALL = 1
    TUBE = 2
    CONE = 3
    LEAVES = 4
    """A spherical shell with holes."""
    FACET = 5
    """The triangle x + y < 0 of the plane z = 0."""


TEXTURE_COLUMN, PERIOD_COLUMNS = 6, slice(7, 9)
"""Indices into `Material.to_row`."""


class Material(NamedTuple):
    colour: Vector
    """Linear albedo where the pattern is dark."""
    accent: Vector
    """Linear albedo where the pattern is light."""
    texture: int = Pattern.NOISE
    period: tuple[float, float] = (1.0, 1.0)
    """The horizontal and vertical period of the texture, in metres."""
    hue_variation: float = 0.0
    """The gain of the texture's hue channels."""
    noise_contrast: float = 0.0
    """The contrast of the fine and the coarse noise that modulate the pattern."""
    gloss: float = 0.0
    emission: float = 0.0

    def to_row(self) -> tuple[float, ...]:
        return (*self.colour, *self.accent, self.texture, *self.period, *self[4:])


class Solids(NamedTuple):
    shape: Int[np.ndarray, " P"]
    centre: Float[np.ndarray, "P 3"]
    """At time 0, the middle of the clip."""
    axes: Float[np.ndarray, "P 3 3"]
    """Maps the unit shape to the world; the columns are the semi-axes."""
    texture_rotation: Float[np.ndarray, "P 3 3"]
    """The rotation from the texture's frame to the world."""
    normal_matrix: Float[np.ndarray, "P 3 3"]
    """Maps the unit shape's normal, or a facet's (x, y, 1), to a normal in the texture's frame."""
    displacement: Float[np.ndarray, "P 3"]
    """The translation from the first frame to the last."""
    material: Float[np.ndarray, "P 13"]

    @staticmethod
    def concatenate(parts: "list[Solids]") -> "Solids":
        return Solids(*(np.concatenate(column) for column in zip(*parts, strict=True)))


class Light(NamedTuple):
    source: Vector = (300.0, 800.0, -500.0)
    """The position of the sun or the lamp."""
    direct: Vector = (0.45, 0.45, 0.45)
    ambient: Vector = (0.75, 0.75, 0.75)
    zenith: Vector = (0.2, 0.4, 0.9)
    horizon: Vector = (0.75, 0.82, 0.9)
    falloff: float = 0.0
    """Direct light is divided by 1 + falloff * distance ** 2."""
    haze: float = 0.0
    """The fraction of light scattered per metre."""
    clouds: float = 0.0
    shadow_radius: float = 0.0
    """The extent of shadows around the subject, in metres; 0 disables them."""
    ceiling: float = 1e4
    """Solids centred above this height cast no shadow."""


@dataclass(frozen=True)
class World:
    solids: Solids
    eye: Float[np.ndarray, "3"]
    """A suitable camera position."""
    subject: Float[np.ndarray, "3"]
    """The look-at point for `eye`."""
    light: Light = field(default_factory=Light)


@dataclass(frozen=True)
class Environment:
    """A world without a chosen viewpoint."""

    solids: Solids
    light: Light
    sample_viewpoint: Callable[[], tuple[Vector, Vector]]
    """Returns an eye and a subject position. The eye may be inside a solid."""
    get_ground_height: Callable[[float, float], float] = lambda x, z: 0.0
    """The height at (x, z) that a camera must stay above."""
