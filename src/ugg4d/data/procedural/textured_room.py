"""The test scene: a closed, evenly lit, richly textured room with free space for the camera."""

import math

import numpy as np

from ugg4d.data.procedural.patterns import Pattern
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.world import Material, Shape, World

EYE_HEIGHT = 1.5


def sample_high_contrast_material(rng: Rng, period: float) -> Material:
    """Return a material that gives accurate optical flow."""
    dark = (rng.uniform(0.02, 0.1), rng.uniform(0.02, 0.1), rng.uniform(0.02, 0.1))
    light = (rng.uniform(0.3, 0.8), rng.uniform(0.4, 0.7), rng.uniform(0.3, 0.8))
    return Material(dark, light, Pattern.COLLAGE, (period, period), hue_variation=0.7, noise_contrast=1.3)


def build_textured_room(rng: Rng, moving_count: int) -> World:
    node = SceneNode(rng)
    width, length, height = rng.uniform(4.5, 6), rng.uniform(6.5, 8), rng.uniform(3.4, 4.2)
    for y in (-0.5, height + 0.5):
        node.add(Shape.BOX, (0, y, 0), (width, 0.5, length), sample_high_contrast_material(rng, 5))
    for side in (-1, 1):
        node.add(Shape.BOX, (side * (width + 0.5), 2, 0), (0.5, 3, length), sample_high_contrast_material(rng, 6))
        node.add(Shape.BOX, (0, 2, side * (length + 0.5)), (width, 3, 0.5), sample_high_contrast_material(rng, 7))
    for bearing in (*np.linspace(-0.8, 0.8, 7), *np.linspace(1.2, 2 * math.pi - 1.2, 8)):
        distance = rng.uniform(3.8, 6)
        child = node.create_child(distance * math.sin(bearing), 0, distance * math.cos(bearing), rng.angle())
        half_size = (rng.uniform(0.3, 0.6), rng.uniform(0.3, 1.1), rng.uniform(0.3, 0.6))
        shape = rng.choice([Shape.BOX, Shape.BOX, Shape.TUBE, Shape.BALL])
        child.add_upright(shape, half_size, sample_high_contrast_material(rng, 3.5))
    for _ in range(moving_count):
        child = node.create_child(rng.symmetric(0.8), rng.uniform(1, 1.6), rng.uniform(2.7, 3.2))
        child = child.with_motion((rng.symmetric(0.8), rng.sign() * rng.uniform(0.5, 0.9), rng.symmetric(0.3)))
        half_size, material = rng.log_uniform3(0.25, 0.4), sample_high_contrast_material(rng, 2.5)
        child.add(Shape.BOX, (0, 0, 0), half_size, material, rng.symmetric3(0.5, 1, 0.5))
    return World(node.build_solids(), np.array([0, EYE_HEIGHT, 0]), np.array([0, 1.1, 4.5]))
