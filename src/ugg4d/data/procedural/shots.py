"""Sample the description of a training clip: environment, camera path, intrinsics and sensor model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ugg4d.data.procedural.indoors import build_close_up, build_room
from ugg4d.data.procedural.outdoors import build_floating_shapes, build_landscape, build_street
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.sensor_model import SensorModel
from ugg4d.data.procedural.trajectories import compute_clip_times, sample_handheld_trajectory
from ugg4d.data.procedural.world import Environment, Shape, Solids, World
from ugg4d.runtime.array_types import Intrinsics, Points, Poses

ENVIRONMENTS: dict[str, tuple[Callable[[Rng, bool], Environment], float]] = {
    "room": (build_room, 0.3),
    "close-up": (build_close_up, 0.12),
    "street": (build_street, 0.25),
    "landscape": (build_landscape, 0.28),
    "jumble": (build_floating_shapes, 0.05),
}
"""The builder and the sampling probability of each environment."""

COLLISION_TIMES = compute_clip_times(7)
MAX_ATTEMPTS = 30


@dataclass(frozen=True)
class Shot:
    seed: int
    world: World
    c2w: Poses
    intrinsics: Intrinsics
    """One matrix, in fractions of the image's width and height."""
    aspect: float
    """Width / height of the field of view. Rendering at another aspect ratio stretches the image."""
    sensor: SensorModel


def random_shot(
    seed: int, frames: int, *, aspect: float | None = None, portrait: bool = False, place: str | None = None
) -> Shot:
    """Sample a shot without tensors, so that data loader workers can run this while a GPU renders.

    Args:
        aspect: by default, a common camera aspect ratio; below 1 if `portrait`.
        place: a key of `ENVIRONMENTS`; sampled by default.
    """
    rng = Rng(seed)
    builders, weights = zip(*ENVIRONMENTS.values(), strict=True)
    build = ENVIRONMENTS[place][0] if place else rng.choices(builders, weights)[0]
    environment = build(rng, rng.bernoulli(0.35))
    world, c2w = sample_collision_free_path(rng, environment, frames)
    if aspect is None:
        aspect = rng.choice([4 / 3, 4 / 3, 16 / 9, 16 / 9, 3 / 2, rng.log_uniform(1, 3.4)]) ** (-1 if portrait else 1)
    return Shot(seed, world, c2w, _sample_intrinsics(rng, aspect), aspect, SensorModel.sample(rng))


def _sample_intrinsics(rng: Rng, aspect: float) -> Intrinsics:
    """The field of view along the longer side is 23 to 110 degrees, and mostly 50 to 95."""
    focal = rng.log_uniform(0.46, 1.05) if rng.bernoulli(0.75) else rng.log_uniform(0.35, 2.5)
    x, y, _ = rng.symmetric3(0.04, 0.04, 0) if rng.bernoulli(0.2) else (0, 0, 0)
    return build_normalised_intrinsics(focal, aspect, x, y)


def build_normalised_intrinsics(focal: float, aspect: float, x: float = 0, y: float = 0) -> Intrinsics:
    """Return `Shot.intrinsics`. `focal` is relative to the longer side; (x, y) offsets the principal point."""
    return np.array([[focal / min(aspect, 1), 0, 0.5 + x], [0, focal * max(aspect, 1), 0.5 + y], [0, 0, 1]])


def sample_collision_free_path(
    rng: Rng, environment: Environment, frame_count: int, speed_factor: float = 1
) -> tuple[World, Poses]:
    """Return the first collision-free path of `MAX_ATTEMPTS`, or else the one with the most clearance."""
    times = np.concatenate([compute_clip_times(frame_count), COLLISION_TIMES])
    speed = speed_factor * min(0.45 + 0.07 * frame_count, 1.3)
    measure_clearance = _build_clearance_function(environment.solids)
    attempts = []
    for _ in range(MAX_ATTEMPTS):
        eye, subject = (np.array(point, float) for point in environment.sample_viewpoint())
        c2w = sample_handheld_trajectory(rng, eye, subject, times, speed)
        floor = np.array([environment.get_ground_height(x, z) for x, _, z in c2w[:, :3, 3].tolist()])
        c2w[:, 1, 3] += max((floor + 0.3 - c2w[:, 1, 3]).max(), 0)
        min_clearance = 0.08 * float(np.linalg.norm(subject - eye)) ** 0.8 + 0.08
        centres, forward = c2w[frame_count:, :3, 3], c2w[frame_count:, :3, 2]
        probes = np.concatenate([centres, centres + 2 * min_clearance * forward])
        clearance_ratio = measure_clearance(probes, np.tile(COLLISION_TIMES, 2)) / min_clearance
        world = World(environment.solids, eye, subject, environment.light)
        attempts.append((clearance_ratio, world, c2w[:frame_count]))
        if clearance_ratio >= 1:
            break
    return max(attempts, key=lambda attempt: attempt[0])[1:]


def _build_clearance_function(solids: Solids) -> Callable[[Points, np.ndarray], float]:
    """Return a function for the minimum signed distance of `points`, at `times`, to the solids' bounding boxes."""
    not_facet = solids.shape != Shape.FACET
    to_local = solids.texture_rotation[not_facet].swapaxes(1, 2)
    half_size = np.linalg.norm(solids.axes[not_facet], axis=1)[..., None]
    centre, displacement = (to_local @ column[not_facet, :, None] for column in (solids.centre, solids.displacement))

    def measure_clearance(points: Points, times: np.ndarray) -> float:
        local = (to_local.reshape(-1, 3) @ points.T).reshape(len(to_local), 3, -1) - centre - displacement * times
        return float((np.abs(local) - half_size).max(1).min())

    return measure_clearance
