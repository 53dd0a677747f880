"""Shots that resemble casual captures: clutter and people, wide baselines, camera roll and shuffled frames."""

from dataclasses import replace

import numpy as np

from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.sensor_model import SensorModel
from ugg4d.data.procedural.shots import Shot, build_normalised_intrinsics, random_shot
from ugg4d.data.procedural.stills.environments import STILL_ENVIRONMENTS
from ugg4d.data.procedural.stills.still import sample_focal_and_aspect, sample_unoccluded_path
from ugg4d.data.procedural.trajectories import compute_euler_rotations

_ENVIRONMENT_WEIGHTS = {
    "room": 18,
    "passage": 7,
    "table": 8,
    "flat_lay": 3,
    "workplace": 10,
    "thing": 10,
    "portrait": 5,
    "sofa": 3,
    "gathering": 6,
    "road": 10,
    "roadside": 10,
    "plain": 7,
    "view": 3,
}
_BASIC_FRACTION, _ROLLED_FRACTION, _UNORDERED_FRACTION = 0.3, 0.04, 0.08
WIDE_BASELINE_FRACTION = 0.25


def sample_casual_shot(
    seed: int,
    frame_count: int,
    *,
    aspect: float | None = None,
    portrait: bool = False,
    wide_baseline_fraction: float = WIDE_BASELINE_FRACTION,
) -> Shot:
    """Like `random_shot`, but mostly in `STILL_ENVIRONMENTS`. Render the shot with `load_detail_atlas`."""
    rng = Rng(f"everyday {seed}")
    if rng.bernoulli(_BASIC_FRACTION):
        shot = random_shot(seed, frame_count, aspect=aspect, portrait=portrait)
    else:
        name = rng.choices(list(_ENVIRONMENT_WEIGHTS), list(_ENVIRONMENT_WEIGHTS.values()))[0]
        focal, default_aspect = sample_focal_and_aspect(rng, name)
        aspect = aspect or max(default_aspect, 1 / default_aspect) ** (-1 if portrait else 1)
        speed_factor = rng.log_uniform(1, 2.5) if rng.bernoulli(wide_baseline_fraction) else 1
        world, c2w = sample_unoccluded_path(rng, STILL_ENVIRONMENTS[name](rng, focal), focal, frame_count, speed_factor)
        shot = Shot(seed, world, c2w, build_normalised_intrinsics(focal, aspect), aspect, SensorModel.sample(rng))
    c2w = shot.c2w.copy()
    if rng.bernoulli(_ROLLED_FRACTION):
        quarter_turns = rng.choice([0, 0, 1, 2, 3])
        rolls = quarter_turns * np.pi / 2 + np.linspace(rng.symmetric(0.7), rng.symmetric(0.7), frame_count)
        c2w[:, :3, :3] @= compute_euler_rotations(np.outer(rolls, (0, 0, 1)))
    if rng.bernoulli(_UNORDERED_FRACTION):
        c2w = c2w[rng.sample(range(frame_count), frame_count)]
    return replace(shot, c2w=c2w)
