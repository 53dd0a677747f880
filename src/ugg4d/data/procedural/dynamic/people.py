"""People who walk, run, or stand and gesture."""

import math

import numpy as np

from ugg4d.data.procedural import materials
from ugg4d.data.procedural.dynamic.body import (
    ANKLE_HEIGHT,
    ARM_LENGTHS,
    LEG_LENGTHS,
    SHOULDER_HEIGHT,
    Body,
    sample_garment,
)
from ugg4d.data.procedural.dynamic.gait import compute_foot_trajectory, sample_oscillation
from ugg4d.data.procedural.dynamic.rig import Bone
from ugg4d.data.procedural.furniture import BALL, BOX
from ugg4d.data.procedural.stills.primitives import add_sphere
from ugg4d.runtime.array_types import Series

RUNNING_SPEED = 2.1
"""In metres per second."""


def add_person(root: Bone, times: Series, speed: float) -> None:
    """Add a person whose gait matches `speed`. At speed 0, the person gestures."""
    rng, body, running = root.node.rng, Body.sample(root.node.rng), speed > RUNNING_SPEED
    stride, duty_factor = 1.1 * math.sqrt(speed), 0.36 if running else 0.58
    phase = rng.random() + (speed / stride if speed else 0) * times
    reach = math.sqrt(sum(LEG_LENGTHS) ** 2 - (0.42 * stride * duty_factor) ** 2)
    bounce = (1 + np.cos(4 * np.pi * (phase - duty_factor / 2))) / 2
    hip_height = ANKLE_HEIGHT + reach + (sum(LEG_LENGTHS) - reach) * (0.8 - bounce if running else 0.8 * bounce)
    idle = float(speed == 0)
    pelvis = root.attach_bone((sample_oscillation(rng, times, 0.015 + 0.02 * idle), hip_height - 0.003, 0))
    for side in (-1, 1):
        lift, forward = compute_foot_trajectory(phase + (side > 0) / 2, stride, duty_factor)
        lift *= 0.3 if running else 0.1 * min(speed, 1)
        hip = (0.09 * side * body.girth, 0, 0)
        target_y, target_z = ANKLE_HEIGHT + lift - hip_height, forward + idle * rng.symmetric(0.08)
        thigh, shin, ankle = pelvis.attach_limb(hip, target_y, target_z, LEG_LENGTHS)
        body.add_leg(thigh.node, shin.node, ankle.attach_bone(pitch=3.5 * lift, yaw=0.15 * side).node)

    swing = np.cos(2 * np.pi * phase) * min(speed, 1.6)
    lean = rng.uniform(0, 0.08) + 0.15 * running + idle * (rng.random() ** 4 + sample_oscillation(rng, times, 0.1))
    twist = 0.08 * swing + idle * sample_oscillation(rng, times, 0.4)
    torso = pelvis.attach_bone(pitch=lean, yaw=twist, roll=sample_oscillation(rng, times, 0.02 + 0.06 * idle))
    add_upper_body(torso, body, times)
    if rng.bernoulli(0.14):
        _add_carrying_arms(torso, body, times)
    else:
        for side in (-1, 1):
            _add_free_arm(torso, body, times, side, swing, running, rng.bernoulli(0.1 + 0.6 * idle))


def add_upper_body(torso: Bone, body: Body, times: Series) -> None:
    """Add the torso, and a head that turns."""
    rng = torso.node.rng
    body.add_torso(torso.node)
    head = torso.attach_bone((0, 0.675, 0.02), rng.symmetric(0.2), sample_oscillation(rng, times, 0.5, 0.3))
    body.add_head(head.node)


def _add_free_arm(
    torso: Bone, body: Body, times: Series, side: int, swing: Series, running: bool, gesturing: bool
) -> None:
    rng = torso.node.rng
    pitch = -side * swing * rng.uniform(0.2, 0.4)
    abduction, flexion = np.full_like(times, 0.1), 0.3 + 1.2 * running - 0.4 * pitch
    if gesturing:
        pitch = sample_oscillation(rng, times, 0.5) - rng.log_uniform(0.2, 1.8)
        abduction = rng.uniform(0.3, 0.7) + sample_oscillation(rng, times, 0.25)
        flexion = 1.1 + sample_oscillation(rng, times, 0.7, 0.8)
    upper_arm = torso.attach_bone((0.195 * side * body.girth, SHOULDER_HEIGHT - 0.02, 0), pitch, 0, side * abduction)
    forearm = upper_arm.attach_bone((0, -ARM_LENGTHS[0], 0), -flexion)
    body.add_arm(upper_arm.node, forearm.node)
    if rng.bernoulli(0.07):
        forearm.node.add(rng.choice([BOX, BALL]), (0, -0.48, 0), (0.06, 0.15, 0.17), sample_garment(rng))


def _add_carrying_arms(torso: Bone, body: Body, times: Series) -> None:
    """Add a box, a ball or a balloon in front of the torso, and arms that reach for it."""
    rng = torso.node.rng
    height = rng.uniform(0.15, 0.35) + sample_oscillation(rng, times, 0.05)
    load, selector = torso.attach_bone((0, height, 0.38)), rng.randrange(3)
    glossy = materials.sample_plain(rng, materials.sample_colour(rng, materials.ANY_HUE, (0.3, 0.9), (0.5, 1)))
    if selector == 0:
        load.node.add(BOX, (0, 0, 0), (0.18 * body.girth, rng.uniform(0.1, 0.25), 0.18), materials.sample_any(rng, 0.4))
    elif selector == 1:
        add_sphere(load.node, (0, 0, 0), 0.17 * body.girth, rng.choice([glossy, materials.sample_any(rng, 0.3)]))
    else:
        string_length = rng.uniform(0.1, 0.6)
        balloon = load.attach_bone((0.19, 0, 0), 0.2, 0, sample_oscillation(rng, times, 0.3))
        balloon.node.add_rod((0, 0, 0), (0, string_length, 0), 0.003, glossy)
        balloon.node.add(BALL, (0, string_length + 0.17, 0), (0.15, 0.18, 0.15), glossy._replace(gloss=1))
    for side in (-1, 1):
        shoulder = (0.195 * side * body.girth, SHOULDER_HEIGHT - 0.02, 0)
        upper_arm, forearm, _ = torso.attach_limb(shoulder, height, 0.32, ARM_LENGTHS, -1)
        body.add_arm(upper_arm.node, forearm.node)
