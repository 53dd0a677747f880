"""Curves, tapered limbs and fur, approximated by the renderer's solids."""

import math
from itertools import pairwise

from ugg4d.data.procedural.furniture import BALL
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.world import Material


def shift_point(point: Vector, step: Vector, factor: float = 1.0) -> Vector:
    return point[0] + factor * step[0], point[1] + factor * step[1], point[2] + factor * step[2]


def interpolate_point(start: Vector, end: Vector, fraction: float) -> Vector:
    return shift_point(start, shift_point(end, start, -1), fraction)


def sample_direction(rng: Rng, bias: Vector = (0, 0, 0), sigma: float = 1.0) -> Vector:
    """Return a unit vector. Without `bias`, it is uniform on the sphere."""
    x, y, z = (mean + rng.gauss(0, sigma) for mean in bias)
    return shift_point((0, 0, 0), (x, y, z), 1 / (math.hypot(x, y, z) + 1e-9))


def add_sphere(node: SceneNode, centre: Vector, radius: float, material: Material) -> None:
    node.add(BALL, centre, (radius, radius, radius), material)


def add_limb(
    node: SceneNode, start: Vector, end: Vector, start_radius: float, end_radius: float, material: Material
) -> None:
    node.add_rod(interpolate_point(start, end, -0.2), interpolate_point(start, end, 0.85), start_radius, material, BALL)
    node.add_rod(start, end, end_radius, material)
    add_sphere(node, end, 1.05 * end_radius, material)


def add_curve(
    node: SceneNode,
    start: Vector,
    control: Vector,
    end: Vector,
    radius: float,
    material: Material,
    segment_count: int = 6,
) -> None:
    """Add a quadratic Bezier curve."""
    fractions = [segment / segment_count for segment in range(segment_count + 1)]
    points = [
        interpolate_point(interpolate_point(start, control, t), interpolate_point(control, end, t), t)
        for t in fractions
    ]
    for first, second in pairwise(points):
        node.add_rod(first, second, radius, material)


def add_ring(
    node: SceneNode, centre: Vector, x_axis: Vector, y_axis: Vector, thickness: float, material: Material
) -> list[Vector]:
    """Add an ellipse with the semi-axes `x_axis` and `y_axis`, and return its vertices."""
    angles = [math.tau * segment / 16 for segment in range(17)]
    points = [shift_point(shift_point(centre, x_axis, math.cos(angle)), y_axis, math.sin(angle)) for angle in angles]
    for first, second in pairwise(points):
        node.add_rod(first, second, thickness, material)
    return points[:-1]


def add_fur(
    node: SceneNode,
    centre: Vector,
    half_size: Vector,
    length: float,
    count: int,
    material: Material,
    comb_direction: Vector,
) -> None:
    """Add `count` tufts to an ellipsoid, oriented along `comb_direction`."""
    rng = node.rng
    for _ in range(count):
        normal = sample_direction(rng)
        root = shift_point(centre, (normal[0] * half_size[0], normal[1] * half_size[1], normal[2] * half_size[2]), 0.95)
        direction = sample_direction(rng, shift_point(comb_direction, normal, 0.45), 0.15)
        half_length = length * rng.log_uniform(0.6, 1.4)
        start, end = shift_point(root, direction, -half_length), shift_point(root, direction, half_length)
        node.add_rod(start, end, half_length / rng.uniform(4, 9), material, BALL)
