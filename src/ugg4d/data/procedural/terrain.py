"""A height field that extends to the horizon and is finest at the origin."""

from bisect import bisect
from dataclasses import dataclass

import numpy as np

from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.world import PERIOD_COLUMNS, Material, Shape, Solids
from ugg4d.runtime.array_types import Float

GRID_COORDINATES = np.sinh(np.linspace(-7, 7, 33)) * 4
"""Along both x and z, in metres: 2 m apart at the centre, and extending to 2 km."""


@dataclass(frozen=True)
class Terrain:
    heights: Float[np.ndarray, "X Z"]

    @staticmethod
    def sample(rng: Rng, roughness: float, mountain_slope: float) -> "Terrain":
        """`roughness` is the typical local slope, and `mountain_slope` that of the distant mountains."""
        x, z = np.meshgrid(GRID_COORDINATES, GRID_COORDINATES, indexing="ij")
        distance = np.hypot(x, z)
        heights = np.zeros_like(x)
        for wavelength in np.geomspace(6, 900, 14):
            bearing = rng.angle()
            wave = np.sin((x * np.cos(bearing) + z * np.sin(bearing)) * 2 * np.pi / wavelength + rng.angle())
            heights += roughness * wavelength / 16 * wave
        peaks = np.random.default_rng(rng.getrandbits(32)).uniform(0.4, 1, x.shape)
        heights += mountain_slope * peaks * np.maximum(distance - rng.log_uniform(15, 300), 0)
        return Terrain(heights - heights[len(GRID_COORDINATES) // 2, len(GRID_COORDINATES) // 2])

    def interpolate_height(self, x: float, z: float) -> float:
        i, j = (min(max(bisect(GRID_COORDINATES, value) - 1, 0), len(GRID_COORDINATES) - 2) for value in (x, z))
        u = (x - GRID_COORDINATES[i]) / (GRID_COORDINATES[i + 1] - GRID_COORDINATES[i])
        v = (z - GRID_COORDINATES[j]) / (GRID_COORDINATES[j + 1] - GRID_COORDINATES[j])
        (h00, h01), (h10, h11) = self.heights[i : i + 2, j : j + 2].tolist()
        if u + v < 1:
            return h00 + u * (h10 - h00) + v * (h01 - h00)
        return h11 + (1 - u) * (h01 - h11) + (1 - v) * (h10 - h11)

    def build_solids(self, material: Material) -> Solids:
        x, z = np.meshgrid(GRID_COORDINATES, GRID_COORDINATES, indexing="ij")
        slope_x, slope_z = np.gradient(self.heights, GRID_COORDINATES, GRID_COORDINATES)
        centre, first, second = _split_into_facets(np.stack([x, self.heights, z], -1))
        centre_normal, *normal_gradients = _split_into_facets(np.stack([-slope_x, np.ones_like(x), -slope_z], -1))
        face_normals = np.cross(first, second)
        thickness = 1e-3 * face_normals / np.linalg.norm(face_normals, axis=1, keepdims=True)
        facet_count = len(centre)
        rows = np.tile(material.to_row(), (facet_count, 1))
        # Distant facets get a longer texture period, because mipmapping would reduce them to one colour.
        rows[:, PERIOD_COLUMNS] *= 8 ** np.digitize(np.linalg.norm(centre, axis=1), [40, 300])[:, None]
        return Solids(
            shape=np.full(facet_count, Shape.FACET),
            centre=centre,
            axes=np.stack([first, second, thickness], -1),
            texture_rotation=np.tile(np.eye(3), (facet_count, 1, 1)),
            normal_matrix=np.stack([*normal_gradients, centre_normal], -1),
            displacement=np.zeros((facet_count, 3)),
            material=rows,
        )


def _split_into_facets(grid: Float[np.ndarray, "X Z 3"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For both triangles of each cell, return the value at local (0, 0) and its derivatives along local x and y."""
    corner = np.stack([grid[:-1, :-1], grid[1:, 1:]]).reshape(-1, 3)
    first, second = (np.stack([g, g]).reshape(-1, 3) for g in (grid[1:, :-1], grid[:-1, 1:]))
    return (first + second) / 2, (first - corner) / 2, (second - corner) / 2
