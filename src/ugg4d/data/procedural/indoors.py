"""Indoor environments: rooms, corridors, halls and close-ups of a table."""

import math

from ugg4d.data.procedural import furniture, materials
from ugg4d.data.procedural.furniture import BOX, TUBE
from ugg4d.data.procedural.materials import sample_any, sample_cloth, sample_masonry, sample_wood
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.world import Environment, Light, Material


def build_room(rng: Rng, dynamic: bool) -> Environment:
    """`dynamic` adds walking people."""
    node = SceneNode(rng)
    width, length, height = rng.log_uniform(1.6, 4), rng.log_uniform(2, 6), rng.uniform(2.4, 3.5)
    if rng.bernoulli(0.2):
        width, length, height = rng.log_uniform(1.1, 10), rng.log_uniform(6, 20), rng.log_uniform(2.6, 8)
    add_furnished_room(node, width, length, height, dynamic)
    solids = node.build_solids()

    def sample_viewpoint() -> tuple[Vector, Vector]:
        eye = (rng.symmetric(0.85 * width), _sample_eye_height(rng), rng.symmetric(0.85 * length))
        if rng.bernoulli(0.3):
            return eye, (rng.symmetric(width), rng.uniform(0.6, 1.6), -math.copysign(length / 2, eye[2]))
        x, y, z = solids.centre[rng.randrange(6, len(solids.centre))]
        return eye, (x, min(y, 1.6), z)

    return Environment(solids, sample_lamp_light(rng, width, length, height), sample_viewpoint)


def build_close_up(rng: Rng, dynamic: bool) -> Environment:
    node, top = SceneNode(rng), rng.uniform(0.4, 0.9)
    width, length, height = rng.uniform(2, 3.5), rng.uniform(2, 4), rng.uniform(2.4, 3.2)
    add_furnished_room(node, width, length, height, dynamic)
    furniture.add_table(node.rotate(rng.angle()), top, object_count=rng.randint(6, 22))

    def sample_viewpoint() -> tuple[Vector, Vector]:
        bearing, radius = rng.angle(), rng.log_uniform(0.4, 1.6)
        eye = (radius * math.sin(bearing), top + 0.15 + radius * rng.log_uniform(0.1, 1.1), radius * math.cos(bearing))
        return eye, (rng.symmetric(0.3), top + 0.08, rng.symmetric(0.3))

    light = sample_lamp_light(rng, width, length, height)._replace(shadow_radius=3)
    return Environment(node.build_solids(), light, sample_viewpoint)


def _sample_eye_height(rng: Rng) -> float:
    return rng.uniform(1.1, 1.8) if rng.bernoulli(0.85) else rng.uniform(0.3, 2.2)


def add_furnished_room(node: SceneNode, width: float, length: float, height: float, dynamic: bool) -> None:
    """`width` and `length` are half extents. The first six solids are the floor, the ceiling and the walls."""
    rng, paint = node.rng, _sample_wall_material(node.rng)
    flooring = rng.choice([sample_wood, sample_wood, sample_cloth, sample_masonry, sample_any])
    node.add(BOX, (0, -1, 0), (width + 2, 1, length + 2), flooring(rng))
    node.add(BOX, (0, height + 1, 0), (width + 2, 1, length + 2), _sample_wall_material(rng)._replace(emission=0.15))
    spans = [(width, length), (length, width)] * 2
    walls = [
        (node.rotate(k * math.pi / 2).create_child(0, 0, -z), half_width) for k, (half_width, z) in enumerate(spans)
    ]
    for wall, half_width in walls:
        material = paint if rng.bernoulli(0.8) else _sample_wall_material(rng)
        wall.add_upright(BOX, (half_width + 2, height / 2, 1), material, (0, 0, -1))
    for wall, half_width in walls:
        _add_wall_objects(wall, half_width, height, paint)

    def sample_node() -> SceneNode:
        yaw = rng.angle() if rng.bernoulli(0.4) else rng.randrange(4) * math.pi / 2
        return node.create_child(rng.symmetric(0.75 * width), 0, rng.symmetric(0.8 * length), yaw)

    for _ in range(min(round(width * length * rng.uniform(0.1, 0.7)), 14)):
        rng.choice(furniture.FREE_STANDING_OBJECTS)(sample_node())
    for _ in range(rng.randint(1, 3) if dynamic else rng.bernoulli(0.15)):
        furniture.add_person(sample_node().with_motion((0, 0, dynamic * rng.log_uniform(0.1, 1.5))))
    if rng.bernoulli(0.4):
        sample_node().add_upright(BOX, (rng.uniform(0.6, 1.5), 0.006, rng.uniform(0.5, 1.1)), sample_any(rng))
    if rng.bernoulli(0.12):
        furniture.add_stairs(sample_node())
    _add_structural_elements(node, width, length, height, paint)


def _sample_wall_material(rng: Rng) -> Material:
    if rng.bernoulli(0.7):
        return materials.sample_plain(rng, materials.sample_colour(rng, materials.ANY_HUE, (0, 0.18), (0.65, 0.95)))
    return rng.choice([sample_masonry, sample_wood, sample_cloth, sample_any])(rng)


def _add_wall_objects(wall: SceneNode, half_width: float, height: float, paint: Material) -> None:
    rng, trim = wall.rng, materials.sample_wood_or_plain(wall.rng)
    wall.add_upright(BOX, (half_width, rng.choice([0.04, 0.06, 0.45]), 0.012), trim)
    for _ in range(rng.randint(0, 1 + min(int(half_width), 4))):
        rng.choice(furniture.WALL_OBJECTS)(wall.create_child(rng.symmetric(half_width - 0.4), 0, 0.38))
    for layer in range(rng.randint(0, 2 + int(half_width))):
        child, selector = wall.create_child(rng.symmetric(half_width - 0.4), 0, 0.003 * layer), rng.random()
        half_x, half_y, level = rng.log_uniform(0.15, 0.9), rng.log_uniform(0.15, 0.65), rng.uniform(1.3, 1.8)
        if selector < 0.6:
            child.add(BOX, (0, level, 0), (half_x + 0.04, half_y + 0.04, 0.02), trim)
            child.add(BOX, (0, level, 0), (half_x, half_y, 0.022), materials.sample_poster(rng, half_x))
        elif selector < 0.8:
            child.add_upright(BOX, (0.5, 1.06, 0.03), trim)
            child.add_upright(BOX, (0.42, 1.02, 0.035), materials.sample_wood_or_plain(rng))
            child.add_rod((0.35, 1, 0.08), (0.22, 1, 0.08), 0.012, materials.RUBBER)
        elif selector < 0.9:
            curtain = sample_cloth(rng)
            for fold in range(rng.randint(4, 12)):
                child.add_upright(TUBE, (0.06, 1.15, rng.uniform(0.04, 0.1)), curtain, (0.1 * fold, 0.05, 0.08))
        else:
            child.add_upright(BOX, (rng.log_uniform(0.08, 0.6), height / 2, rng.log_uniform(0.15, 1.3)), paint)


def _add_structural_elements(node: SceneNode, width: float, length: float, height: float, paint: Material) -> None:
    """Add rows of ceiling lamps, beams and columns."""
    rng = node.rng
    bay_count = max(int(2 * length / rng.uniform(2.5, 5)), 1)
    has_beams, has_columns = rng.bernoulli(0.3), width > 3.5 and rng.bernoulli(0.6)
    shape, radius = rng.choice([BOX, TUBE]), rng.uniform(0.12, 0.4)
    lamp_size, lamp_material = rng.log_uniform3(0.06, 0.5), Material((1, 1, 0.9), (1, 1, 0.9), emission=2)
    for bay in range(bay_count):
        z = length * ((2 * bay + 1) / bay_count - 1)
        node.add(shape, (0, height + 0.01, z + 0.6), (lamp_size[0], 0.05, lamp_size[2]), lamp_material)
        if has_beams:
            node.add(BOX, (0, height + 0.01, z), (width, radius, 0.12), paint)
        for side in (-1, 1) if has_columns else ():
            node.add_upright(shape, (radius, height / 2, radius), paint, (side * width / 2, 0, z))


def sample_lamp_light(rng: Rng, width: float, length: float, height: float) -> Light:
    warmth, ambient, height_offset = rng.symmetric(0.15), rng.uniform(0.35, 0.9), rng.uniform(0.3, 2.5)
    direct = (1.15 - ambient) * rng.uniform(1.5, 4)
    return Light(
        source=(rng.symmetric(0.85 * width), height + height_offset, rng.symmetric(0.85 * length)),
        direct=(direct * (1 + warmth), direct, direct * (1 - warmth)),
        ambient=(ambient, ambient, ambient),
        zenith=(ambient, ambient, ambient),
        horizon=(ambient / 2, ambient / 2, ambient / 2),
        falloff=rng.log_uniform(0.1, 1) / (width * length),
        shadow_radius=min(1.3 * max(width, length), 8),
        ceiling=height,
    )
