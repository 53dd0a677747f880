"""Shots that are fast to render and easy to learn: indoors, without shadows, with slow camera motion."""

from dataclasses import replace

import numpy as np

from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.sensor_model import SensorModel
from ugg4d.data.procedural.shots import Shot, build_normalised_intrinsics, random_shot
from ugg4d.data.procedural.textured_room import build_textured_room
from ugg4d.data.procedural.trajectories import CameraMotion, compute_clip_times, look_at, sample_named_trajectory

_MOTIONS: tuple[CameraMotion, ...] = ("walk", "orbit", "truck", "pan")


def sample_simple_shot(seed: int, frame_count: int, *, aspect: float | None = None, portrait: bool = False) -> Shot:
    """Return a shot of the textured room, or the first third of a `random_shot` of a room or a close-up."""
    rng = Rng(f"simple {seed}")
    if rng.bernoulli(0.5):
        return _sample_textured_room_shot(seed, frame_count, aspect or (3 / 4 if portrait else 4 / 3))
    environment = rng.choice(["room", "close-up"])
    shot = random_shot(seed, 3 * frame_count, aspect=aspect, portrait=portrait, place=environment)
    world = replace(shot.world, light=shot.world.light._replace(shadow_radius=0.0))
    return replace(shot, world=world, c2w=shot.c2w[:frame_count])


def _sample_textured_room_shot(seed: int, frame_count: int, aspect: float) -> Shot:
    rng = Rng(seed)
    world = build_textured_room(rng, moving_count=0)
    distance = float(np.linalg.norm(world.subject - world.eye))
    amount = min(rng.uniform(0.03, 0.2) * (frame_count - 1), 0.5)
    path = sample_named_trajectory(rng, rng.choice(_MOTIONS), compute_clip_times(frame_count), distance, amount)
    intrinsics = build_normalised_intrinsics(rng.uniform(0.7, 1.0), aspect)
    return Shot(seed, world, look_at(world.eye, world.subject) @ path, intrinsics, aspect, SensorModel.sample(rng))
