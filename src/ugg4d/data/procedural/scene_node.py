"""A scene graph node, which adds solids to a world in local coordinates."""

import math
from dataclasses import dataclass, field

import numpy as np

from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.trajectories import compute_euler_rotations
from ugg4d.data.procedural.world import Material, Shape, Solids

ZERO = (0.0, 0.0, 0.0)


@dataclass(frozen=True)
class SceneNode:
    """A local coordinate frame. Nodes derived from one another append to the same `rows` of solids."""

    rng: Rng
    origin: Vector = ZERO
    yaw: float = 0.0
    displacement: Vector = ZERO
    rows: list[tuple[float, ...]] = field(default_factory=list)
    scale: float = 1.0
    """Metres per local unit."""

    def create_child(self, x: float, y: float, z: float, yaw: float = 0.0) -> "SceneNode":
        return SceneNode(self.rng, self.to_world((x, y, z)), self.yaw + yaw, self.displacement, self.rows, self.scale)

    def rotate(self, yaw: float) -> "SceneNode":
        return self.create_child(0, 0, 0, yaw)

    def with_motion(self, displacement: Vector) -> "SceneNode":
        return SceneNode(self.rng, self.origin, self.yaw, self._rotate_to_world(displacement), self.rows, self.scale)

    def with_scale(self, factor: float) -> "SceneNode":
        return SceneNode(self.rng, self.origin, self.yaw, self.displacement, self.rows, self.scale * factor)

    def to_world(self, offset: Vector) -> Vector:
        (x, y, z), scale = self._rotate_to_world(offset), self.scale
        return self.origin[0] + scale * x, self.origin[1] + scale * y, self.origin[2] + scale * z

    def add(self, shape: Shape, centre: Vector, half_size: Vector, material: Material, tilt: Vector = ZERO) -> None:
        """Add a solid. `tilt` holds its Euler angles (x, y, z) in radians, applied about z, then x, then y."""
        angles = (tilt[0], tilt[1] + self.yaw, tilt[2])
        half_size = (self.scale * half_size[0], self.scale * half_size[1], self.scale * half_size[2])
        self.rows.append((shape, *self.to_world(centre), *half_size, *angles, *self.displacement, *material.to_row()))

    def add_upright(self, shape: Shape, half_size: Vector, material: Material, base: Vector = ZERO) -> None:
        """Add an unrotated solid whose bottom centre is at `base`."""
        self.add(shape, (base[0], base[1] + half_size[1], base[2]), half_size, material)

    def add_rod(
        self,
        start: Vector,
        end: Vector,
        radius: float,
        material: Material,
        shape: Shape = Shape.TUBE,
        flatness: float = 1.0,
    ) -> None:
        """Add a solid from `start` to `end`, whose cross-section has the aspect ratio `flatness`."""
        x, y, z = end[0] - start[0], end[1] - start[1], end[2] - start[2]
        middle = (start[0] + x / 2, start[1] + y / 2, start[2] + z / 2)
        tilt = (math.atan2(math.hypot(x, z), y), math.atan2(x, z), 0.0)
        half_size = (radius, math.hypot(x, y, z) / 2 + radius / 2, radius / flatness)
        self.add(shape, middle, half_size, material, tilt)

    def build_solids(self) -> Solids:
        shape, centre, half_size, angles, displacement, material = np.split(np.array(self.rows), [1, 4, 7, 10, 13], 1)
        rotation = compute_euler_rotations(angles)
        normal_matrix = np.eye(3) / half_size[:, None]
        axes = rotation * half_size[:, None]
        return Solids(shape[:, 0].astype(int), centre, axes, rotation, normal_matrix, displacement, material)

    def _rotate_to_world(self, vector: Vector) -> Vector:
        x, y, z = vector
        cosine, sine = math.cos(self.yaw), math.sin(self.yaw)
        return x * cosine + z * sine, y, z * cosine - x * sine
