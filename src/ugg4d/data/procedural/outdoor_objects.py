"""Outdoor objects. Each has its base at the origin of `node` and faces +z."""

import math

from ugg4d.data.procedural import materials
from ugg4d.data.procedural.furniture import BALL, BOX, CONE, CORNERS, TUBE
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.world import Material, Shape


def add_tree(node: SceneNode, height: float, foliage: Material, branch_count: int = 8) -> None:
    rng, bark = node.rng, materials.sample_rock(node.rng, 1)
    radius, crown_radius = height * rng.uniform(0.012, 0.03), height * rng.uniform(0.18, 0.36)
    fork = (rng.symmetric(0.05 * height), height * rng.uniform(0.25, 0.5), rng.symmetric(0.05 * height))
    node.add_rod((0, -0.5, 0), fork, radius, bark)
    bare, min_y = rng.bernoulli(0.08), fork[1] + 0.1 * height
    for _ in range(branch_count):
        tip = (rng.symmetric(crown_radius), rng.uniform(min_y, 0.9 * height), rng.symmetric(crown_radius))
        node.add_rod(fork, tip, radius * rng.uniform(0.25, 0.55), bark)
        if bare:
            x, y, z = rng.symmetric3(crown_radius, crown_radius, crown_radius)
            node.add_rod(tip, (tip[0] + x, tip[1] + abs(y), tip[2] + z), radius / 5, bark)
        else:
            size = crown_radius * 1.5 / branch_count**0.33
            node.add(Shape.LEAVES, tip, rng.log_uniform3(0.7 * size, 1.2 * size), foliage, rng.symmetric3(3, 3, 3))
    if not bare:
        centre = (fork[0], 0.55 * height + 0.3 * fork[1], fork[2])
        node.add(BALL, centre, rng.log_uniform3(0.5 * crown_radius, 0.8 * crown_radius), foliage)


def add_conifer(node: SceneNode, height: float, foliage: Material, branch_count: int = 8) -> None:
    rng = node.rng
    start, crown_radius = height * rng.uniform(0.15, 0.5), height * rng.uniform(0.13, 0.24)
    node.add_rod((0, -0.5, 0), (0, 0.8 * height, 0), 0.015 * height, materials.sample_rock(rng, 1))
    for tier in range(branch_count):
        radius = crown_radius * (1 - tier / (branch_count + 1))
        level = start + (height - start) * (tier + 0.5) / (branch_count + 1)
        half_size = (radius, 1.3 * (height - start) / branch_count, radius)
        node.add(CONE, (0, level, 0), half_size, foliage, rng.symmetric3(0.1, 3, 0.1))
        if branch_count > 4:
            fringe = (0, level - (height - start) / branch_count, 0)
            half_size = (1.15 * radius, 0.3 * radius, 1.15 * radius)
            node.add(Shape.LEAVES, fringe, half_size, foliage, rng.symmetric3(0.2, 3, 0.2))


def add_bush(node: SceneNode, size: float, foliage: Material) -> None:
    rng = node.rng
    node.add(BALL, (0, 0.3 * size, 0), rng.log_uniform3(0.5 * size, 0.8 * size), foliage)
    for _ in range(3):
        centre = (rng.symmetric(0.5 * size), 0.5 * size, rng.symmetric(0.5 * size))
        node.add(Shape.LEAVES, centre, rng.log_uniform3(0.5 * size, 0.9 * size), foliage, rng.symmetric3(3, 3, 3))


def add_grass_tuft(node: SceneNode, size: float, foliage: Material) -> None:
    for _ in range(7):
        half_size = (size * node.rng.log_uniform(0.015, 0.06), size * node.rng.uniform(0.6, 1.2), size * 0.01)
        centre = node.rng.symmetric3(0.2 * size, 0, 0.2 * size)
        node.add(BALL, centre, half_size, foliage, node.rng.symmetric3(0.6, 3, 0.3))


def add_boulder(node: SceneNode, size: float, stone: Material) -> None:
    rng = node.rng
    shape = rng.choice([BOX, BALL])
    for _ in range(4):
        centre = rng.symmetric3(0.4 * size, 0.3 * size, 0.4 * size)
        node.add(shape, centre, rng.log_uniform3(0.3 * size, 0.8 * size), stone, rng.symmetric3(3, 3, 3))


def add_vehicle(node: SceneNode) -> None:
    rng = node.rng
    paint = materials.sample_plain(rng)._replace(gloss=0.7)
    length = rng.uniform(1.9, 2.4)
    if rng.bernoulli(0.2):
        length *= rng.uniform(1.1, 2.2)
        node.add_upright(BOX, (0.95, rng.uniform(0.9, 1.3), length), paint, (0, 0.35, 0))
        node.add(BOX, (0, 1.6, 0.2), (0.96, 0.3, length - 0.18), materials.GLASS)
    else:
        node.add(BOX, (0, 0.53, 0), (0.85, 0.27, length), paint)
        node.add(TUBE, (0, 0.8, 0), (0.17, 0.84, length), paint, (0, 0, math.pi / 2))
        node.add(TUBE, (0, 0.85, -0.2), (0.58, 0.76, 0.65 * length), materials.GLASS, (0, 0, math.pi / 2))
        node.add(BALL, (0, 1.33, -0.2), (0.9, 0.14, 0.42 * length), paint)
    for x, z in CORNERS:
        axle = 0.62 * z * length
        node.add_rod((0.72 * x, 0.33, axle), (0.74 * x, 0.33, axle), 0.33, materials.RUBBER)
        lamp_colour = (0.8, 0.8, 0.7) if z > 0 else (0.4, 0.01, 0.01)
        lamp = Material(lamp_colour, lamp_colour, emission=0.3)
        node.add(BOX, (0.62 * x, 0.68, z * length), (0.17, 0.06, 0.02), lamp)


def add_post(node: SceneNode) -> None:
    """Add a street lamp, a sign or a bollard."""
    rng, metal = node.rng, materials.sample_plain(node.rng)
    height = rng.choice([0.9, 2.6, 2.6, 6]) * rng.uniform(0.8, 1.3)
    node.add_rod((0, -0.5, 0), (0, height, 0), rng.uniform(0.035, 0.08), metal)
    if height > 4:
        node.add_rod((0, height, 0), (0, height + 0.4, 1.5), 0.04, metal)
        node.add(BALL, (0, height + 0.35, 1.6), (0.15, 0.09, 0.4), metal)
    elif height > 2:
        half_size = (rng.uniform(0.25, 0.6), 0.02, rng.uniform(0.25, 0.4))
        shape = rng.choice([BOX, TUBE])
        node.add(shape, (0, height, 0.09), half_size, materials.sample_poster(rng, 1), (math.pi / 2, 0, 0))


def add_fence(node: SceneNode, length: float) -> None:
    """Add a fence along x."""
    rng, material = node.rng, materials.sample_wood_or_plain(node.rng)
    height, bar_count = rng.uniform(0.8, 1.8), min(int(length / rng.log_uniform(0.15, 1.5)) + 1, 30)
    thickness = rng.log_uniform(0.012, 0.06)
    for bar in range(bar_count + 1):
        base = (length * (bar / bar_count - 0.5), -0.6, 0)
        node.add_upright(BOX, (thickness, height / 2 + 0.3, 0.015), material, base)
    for level in (0.3 * height, 0.9 * height):
        node.add_rod((-length / 2, level, 0), (length / 2, level, 0), 0.025, material)


def add_building(node: SceneNode, width: float, height: float, depth: float, detailed: bool = True) -> None:
    """Add a building whose facade is at z = 0 and is `2 * width` wide."""
    rng = node.rng
    modelled = detailed and height < 13 and rng.bernoulli(0.6)
    walls = materials.sample_masonry(rng) if modelled else materials.sample_facade(rng)
    trim = materials.sample_plain(rng)
    node.add_upright(BOX, (width, height / 2 + 2, depth), walls, (0, -4, -depth))
    node.add(BOX, (0, height, -depth), (width + 0.25, 0.15, depth + 0.25), trim)
    if height < 13 and rng.bernoulli(0.6):
        tiles, rise = materials.sample_masonry(rng), rng.uniform(0.4, 0.8)
        gable = 0.7 * depth * rise
        node.add(BOX, (0, height, -depth), (width - 0.02, gable, gable), walls, (math.pi / 4, 0, 0))
        for side in (-1, 1):
            slope = (width + 0.3, 0.1, 0.5 * depth * math.hypot(1, rise) + 0.2)
            centre = (0, height + depth * rise / 2 + 0.1, depth * (side / 2 - 1))
            node.add(BOX, centre, slope, tiles, (side * math.atan(rise), 0, 0))
    if modelled:
        _add_windows(node, width, height, trim)
    elif detailed:
        ledge = rng.log_uniform(0.1, 1)
        for storey in range(1, min(int(height / 3.2), 6)):
            node.add(BOX, (0, 3.2 * storey, 0), (width * 0.98, 0.1, ledge), trim)
    if detailed and rng.bernoulli(0.5):
        x, half_size = rng.symmetric(width / 2), width * rng.uniform(0.2, 0.45)
        node.add_upright(BOX, (half_size, 1.3, 0.16), materials.sample_poster(rng, 2), (x, 0, 0))
        node.add(BOX, (x, 2.8, 0.6), (half_size, 0.03, 0.7), materials.sample_cloth(rng), (0.35, 0, 0))


def _add_windows(node: SceneNode, width: float, height: float, trim: Material) -> None:
    rng = node.rng
    column_count = max(int(width / rng.uniform(1.2, 2)), 1)
    half_width, half_height = rng.uniform(0.4, 0.75), rng.uniform(0.6, 0.9)
    for storey in range(int(height / 3)):
        for column in range(column_count):
            x, y = width * ((2 * column + 1) / column_count - 1), 3 * storey + 1.7
            node.add(BOX, (x, y, 0), (half_width + 0.1, half_height + 0.1, 0.05), trim)
            node.add(BOX, (x, y, 0), (half_width, half_height, 0.06), materials.GLASS)
            node.add(BOX, (x, y - half_height, 0), (half_width + 0.15, 0.05, 0.15), trim)


def add_arcade(node: SceneNode, size: float) -> None:
    """Add a row of columns along x, under a lintel or arches."""
    rng, stone = node.rng, materials.sample_masonry(node.rng)
    bay_count, shape, arched = rng.randint(1, 5), rng.choice([BOX, TUBE]), rng.bernoulli(0.5)
    for column in range(bay_count + 1):
        node.add_upright(shape, (size / 10, size, size / 10), stone, (size * (column - bay_count / 2), -size / 2, 0))
    if not arched:
        node.add_upright(BOX, (size * (bay_count / 2 + 0.2), size / 8, size / 6), stone, (0, 1.5 * size, 0))
    for block in range(7 * bay_count * arched):
        angle = math.pi * (block % 7 + 0.5) / 7
        centre = (size * (block // 7 + (1 - bay_count + math.cos(angle)) / 2), size * (1.5 + math.sin(angle) / 2), 0)
        node.add(BOX, centre, (size / 11, size / 7.5, size / 10.5), stone, (0, 0, angle))
