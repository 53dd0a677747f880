"""Static environments, with the ground and collision queries needed to position subjects and cameras."""

from dataclasses import replace

import numpy as np
import torch

from ugg4d.data.procedural import indoors, materials, outdoors
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.stills import environments, outdoor_environments
from ugg4d.data.procedural.stills.backgrounds import build_interior
from ugg4d.data.procedural.stills.textures import replace_basic_textures
from ugg4d.data.procedural.world import Environment, Shape, Solids, World
from ugg4d.data.procedural.world_batch import CameraBatch, SolidBatch, cast_camera_rays
from ugg4d.runtime.array_types import Intrinsics, Map, Points, Pose, Size

CPU = torch.device("cpu")
_MAX_STEP_HEIGHT = 0.2
"""In metres. Wide boxes whose top is below this height are ground, such as pavements and rugs."""


class Stage:
    def __init__(self, environment: Environment, is_indoor: bool) -> None:
        self.environment, self.is_indoor = environment, is_indoor
        solids = environment.solids
        self._batch = SolidBatch.from_worlds([World(solids, np.zeros(3), np.zeros(3))], CPU)
        self._half_size = np.linalg.norm(solids.axes, axis=1)
        self._extent = np.abs(solids.axes).sum(2)
        self._top = solids.centre[:, 1] + self._extent[:, 1]
        is_wide_box = (solids.shape == Shape.BOX) & (self._half_size[:, ::2].min(1) > 0.25)
        is_level = solids.texture_rotation[:, 1, 1] > 0.9999
        self._is_ground = is_wide_box & is_level & (self._top < _MAX_STEP_HEIGHT) & (self._top > -0.1)
        self._is_obstacle = solids.shape != Shape.FACET

    def compute_ground_points(self, points: Points) -> Points:
        """Return the points on the ground that are vertically below or above `points`."""
        heights = np.array([self.environment.get_ground_height(x, z) for x, _, z in points.tolist()])
        is_above = (self._compute_face_distances(points, self._is_ground)[..., ::2] < 0).all(-1)
        tops = np.where(is_above, self._top[self._is_ground, None], -np.inf).max(0, initial=-np.inf)
        return np.stack([points[:, 0], np.maximum(heights, tops), points[:, 2]], 1)

    def measure_clearance(self, points: Points) -> float:
        """Return the minimum signed distance of `points` to the solids' oriented bounding boxes, up to 1 m."""
        centre, low, high = self.environment.solids.centre, points.min(0) - 1, points.max(0) + 1
        is_near = self._is_obstacle & ((centre + self._extent > low) & (centre - self._extent < high)).all(1)
        return float(self._compute_face_distances(points, is_near).max(-1).min(initial=1))

    def render_depth(self, c2w: Pose, intrinsics: Intrinsics, size: Size) -> Map:
        """Return the depth in metres, which is `raycast.FAR` for sky."""
        camera = CameraBatch.from_matrices(c2w[None, None], intrinsics[None, None], CPU)
        return cast_camera_rays(self._batch, camera, torch.zeros(1), size)[0][0].numpy()

    def _compute_face_distances(self, points: Points, selection: np.ndarray) -> np.ndarray:
        """Return [solids, points, 3]: the signed distances along each selected solid's axes."""
        solids = self.environment.solids
        local = (points - solids.centre[selection, None]) @ solids.texture_rotation[selection]
        return np.abs(local) - self._half_size[selection, None]


def sample_stage(rng: Rng, is_indoor: bool) -> Stage:
    environment = _sample_interior(rng) if is_indoor else _sample_exterior(rng)
    return Stage(replace(environment, solids=replace_basic_textures(rng, environment.solids)), is_indoor)


def _sample_interior(rng: Rng) -> Environment:
    selector = rng.random()
    if selector < 0.2:
        return indoors.build_room(rng, False)
    if selector < 0.45:
        return environments.build_room(rng, 1)
    if selector < 0.6:
        return environments.build_corridor(rng, 1)
    if selector < 0.85:
        return build_interior(rng, rng.uniform(2.2, 5), rng.uniform(2.5, 7))[1]
    return _build_bare_room(rng)


def _build_bare_room(rng: Rng) -> Environment:
    """Build a room with large textureless walls."""
    node, (width, length, height) = SceneNode(rng), (rng.uniform(2, 5), rng.uniform(2.5, 7), rng.uniform(2.5, 4))
    indoors.add_furnished_room(node, width, length, height, dynamic=False)
    solids = node.build_solids()
    paint = materials.sample_plain(rng, materials.sample_colour(rng, materials.ANY_HUE, (0, 0.15), (0.6, 0.95)))
    solids.material[1:6] = paint._replace(colour=paint.accent, noise_contrast=0.01, gloss=0).to_row()
    side = rng.sign()
    is_kept = (np.arange(len(solids.shape)) < 6) | (side * solids.centre[:, 0] > width - 0.9)
    solids = Solids._make(column[is_kept] for column in solids)

    def sample_viewpoint() -> tuple[tuple[float, float, float], tuple[float, float, float]]:
        eye = (rng.symmetric(0.8 * width), 1.5, rng.symmetric(0.8 * length))
        return eye, (rng.symmetric(width), 1.2, rng.symmetric(length))

    return Environment(solids, indoors.sample_lamp_light(rng, width, length, height), sample_viewpoint)


def _sample_exterior(rng: Rng) -> Environment:
    if rng.bernoulli(0.25):
        return outdoors.build_landscape(rng, False)
    builders = [outdoor_environments.build_road] * 2 + [outdoor_environments.build_roadside]
    return rng.choice([*builders, outdoor_environments.build_flat_ground])(rng, 1)
