"""Quadrupeds that trot, stand or sit."""

import math

import numpy as np

from ugg4d.data.procedural.dynamic.body import EYE, sample_fur
from ugg4d.data.procedural.dynamic.gait import compute_foot_trajectory, sample_oscillation
from ugg4d.data.procedural.dynamic.rig import Bone
from ugg4d.data.procedural.furniture import BALL, CONE
from ugg4d.data.procedural.scene_node import ZERO, SceneNode
from ugg4d.data.procedural.stills.primitives import add_curve, add_fur, add_limb, add_sphere
from ugg4d.data.procedural.world import Material
from ugg4d.runtime.array_types import Series


def add_quadruped(root: Bone, times: Series, speed: float) -> None:
    """Add an animal about 1 m long whose gait matches `speed`. At speed 0, its trunk, head and tail move."""
    rng = root.node.rng
    coat = sample_fur(rng, 0.8)
    second_coat = rng.choice([coat, coat, sample_fur(rng, 0.8)])
    girth, length, leg = rng.uniform(0.11, 0.18), rng.uniform(0.42, 0.6), rng.uniform(0.3, 0.55)
    sitting, stride = speed == 0 and rng.bernoulli(0.65), min(1.6 * leg * math.sqrt(speed), 2.2 * leg)
    phase = rng.random() + (speed / stride if speed else 0) * times
    chest_height = 0.03 + leg * (0.88 + 0.03 * np.cos(4 * np.pi * phase) if speed else np.full_like(times, 0.98))
    incline = math.asin(min((leg - girth) / length + 0.15, 0.9)) if sitting else 0
    chest = root.attach_bone((sample_oscillation(rng, times, 0.015), chest_height, length / 2))
    trunk = chest.attach_bone((0, 0.3 * girth, 0), -incline, 0, sample_oscillation(rng, times, 0.12))
    trunk.node.add_rod((0, 0, 0.25 * length), (0, 0, -1.25 * length), girth, coat, BALL)
    tuft_count = rng.choice([0, 25])
    for z, radius in ((0, girth), (-length / 2, 0.97 * girth), (-length, 0.92 * girth)):
        add_sphere(trunk.node, (0, 0, z), radius, coat)
        add_fur(trunk.node, (0, 0, z), (radius, radius, radius), 0.05, tuft_count, coat, (0, -0.6, -0.7))
    for hind in (False, True):
        y, z = -hind * length * math.sin(incline), -hind * length * math.cos(incline)
        for side in (-1, 1):
            lift, forward = compute_foot_trajectory(phase + ((side > 0) != hind) / 2, stride, 0.5)
            target_y = 0.03 + 0.2 * leg * min(speed, 1) * lift - chest_height
            target_z, lengths = z + forward + 0.3 * leg * (sitting and hind), (leg / 2, leg / 2)
            upper, lower, paw = chest.attach_limb((0.6 * girth * side, y, z), target_y, target_z, lengths, 2 * hind - 1)
            add_limb(upper.node, ZERO, (0, -leg / 2, 0), (0.45 + 0.15 * hind) * girth, 0.25 * girth, coat)
            add_limb(lower.node, ZERO, (0, -leg / 2, 0), 0.26 * girth, 0.19 * girth, second_coat)
            paw.node.add(BALL, (0, 0, 0.02), (0.26 * girth, 0.03, 0.36 * girth), second_coat)

    head_radius = rng.uniform(0.08, 0.125)
    neck_length = girth + head_radius * rng.uniform(0.6, 1.8)
    neck_pitch = rng.uniform(0.4, 0.7 if sitting else 1.4) + sample_oscillation(rng, times, 0.2)
    neck = chest.attach_bone((0, 0.3 * girth, 0), neck_pitch, sample_oscillation(rng, times, 0.2 if speed else 0.5))
    add_limb(neck.node, ZERO, (0, neck_length, 0), 0.8 * girth, 0.75 * head_radius, second_coat)
    skull = neck.attach_bone((0, neck_length, 0), 0.2 - neck_pitch).attach_bone(yaw=sample_oscillation(rng, times, 0.5))
    _add_head(skull.node.with_scale(head_radius), coat, second_coat)
    tail = trunk.attach_bone((0, 0.4 * girth, -length - 0.6 * girth), incline, sample_oscillation(rng, times, 0.6, 1.5))
    tip = (0, rng.uniform(-0.2 * (not sitting), 0.3), -rng.uniform(0.15, 0.4))
    add_curve(tail.node, ZERO, (0, 0, -0.2), tip, rng.log_uniform(0.015, 0.04), coat, 4)


def _add_head(node: SceneNode, coat: Material, second_coat: Material) -> None:
    """Coordinates are relative to a skull of radius 1."""
    rng = node.rng
    snout, ear, upright_ears = rng.uniform(0.45, 1.2), rng.uniform(0.4, 0.8), rng.bernoulli(0.6)
    add_sphere(node, ZERO, 1, coat)
    node.add(BALL, (0, -0.3, 0.65), (0.5, 0.42, snout), second_coat)
    add_sphere(node, (0, -0.2, 0.57 + snout), 0.15, EYE)
    for side in (-1, 1):
        add_sphere(node, (0.38 * side, 0.22, 0.8), 0.14, EYE)
        if upright_ears:
            node.add(CONE, (0.65 * side, 0.6 + 0.7 * ear, 0), (0.4, ear, 0.18), second_coat, (0, 0, -0.35 * side))
        else:
            node.add(BALL, (side, 0.6 - ear, 0), (0.2, 1.2 * ear, 0.42), second_coat, (0, 0, 0.3 * side))
