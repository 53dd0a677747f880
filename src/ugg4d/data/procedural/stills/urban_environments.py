"""Large built environments for stills: city avenues with overhead structures, and halls with rows of furniture."""

import math
from functools import partial

from ugg4d.data.procedural import furniture, indoors, materials, outdoors
from ugg4d.data.procedural.furniture import BALL, BOX, TUBE, ObjectBuilder
from ugg4d.data.procedural.materials import GLASS, RUBBER, sample_asphalt, sample_masonry, sample_plain
from ugg4d.data.procedural.outdoor_objects import (
    add_arcade,
    add_building,
    add_bush,
    add_fence,
    add_post,
    add_tree,
    add_vehicle,
)
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.stills import objects
from ugg4d.data.procedural.stills.creatures import add_human
from ugg4d.data.procedural.stills.textures import DetailTexture, sample_detail_material, sample_printed_material
from ugg4d.data.procedural.world import Environment, Material


def build_avenue(rng: Rng, focal: float) -> Environment:
    """Build a city street, from a narrow lane full of parked cars to a wide junction under an overpass."""
    node, half_width, foliage = SceneNode(rng), rng.log_uniform(3.2, 14), materials.sample_foliage(rng)
    node.add(BOX, (0, -1, 0), (3000, 1, 3000), sample_asphalt(rng)._replace(gloss=rng.choice([0, 0, rng.random()])))
    paint, height = sample_plain(rng, (0.8, 0.8, 0.8)), rng.log_uniform(8, 45)
    for lane in range(-int(half_width / 3.5), int(half_width / 3.5) + 1):
        for dash in range(rng.choice([0, 12])):
            node.add_upright(BOX, (0.06, 0.003, 1), paint, (3.3 * lane, 0, 5 * dash))
    for side in (-1, 1):
        kerb = node.create_child(side * half_width, 0.12, 0, -side * math.pi / 2)
        pavement, verge = rng.log_uniform(1.2, 14), rng.choice([sample_masonry, sample_asphalt, materials.sample_lawn])
        kerb.add(BOX, (0, -0.5, -100), (400, 0.5, 100), verge(rng))
        _add_city_blocks(kerb.create_child(0, 0, -pavement), side, height)
        for _ in range(rng.randint(1, 3)):
            _add_street_row(kerb.create_child(0, 0, -rng.uniform(0.1, 0.9) * pavement), side, foliage)
        for index in range(rng.choice([0, 0, 5, 12])):
            if rng.bernoulli(0.85):
                z = 5.4 * index + rng.symmetric(0.5)
                _add_traffic(node.create_child(side * (half_width - 1), 0, z, (side < 0) * math.pi), 0.05)
    for _ in range(rng.choice([0, 2, 7])):
        yaw = rng.choice([0, 0, math.pi, rng.angle()])
        _add_traffic(node.create_child(rng.symmetric(half_width - 1), 0, rng.log_uniform(7, 80), yaw), 0.3)
    for _ in range(rng.choice([0, 1, 4])):
        add_human(node.create_child(rng.symmetric(half_width + 2), 0, rng.log_uniform(5, 40), rng.angle()))
    for _ in range(rng.choice([0, 0, 1, 2])):
        _add_overpass(node.create_child(rng.symmetric(25), 0, rng.uniform(5, 70), rng.angle()))
    if rng.bernoulli(0.6):
        end = node.create_child(0, 0, rng.log_uniform(40, 200), math.pi + rng.symmetric(0.6))
        _add_city_blocks(end.create_child(-50, 0, 0), 1, height)
        _add_street_row(end.create_child(-20, 0, rng.uniform(2, 12)), 1, foliage)

    def sample_viewpoint() -> tuple[Vector, Vector]:
        eye = (rng.symmetric(half_width - 2.5), rng.uniform(1.3, 2), rng.uniform(-3, 5))
        bearing = rng.gauss(0, rng.choice([0.05, 0.05, 0.4, 1.2]))
        return eye, (eye[0] + 8 * math.sin(bearing), eye[1] + rng.gauss(0, 0.5), eye[2] + 8 * math.cos(bearing))

    return Environment(node.build_solids(), outdoors.sample_daylight(rng, 45), sample_viewpoint)


def _add_city_blocks(node: SceneNode, direction: int, height: float) -> None:
    """Add buildings along `direction` * x, with facades of masonry, glass or an exposed frame."""
    rng, position, gap_probability = node.rng, -20.0, node.rng.choice([0, 0.15, 0.5])
    while position < 160:
        half_width, top = rng.log_uniform(5, 22), height * rng.log_uniform(0.6, 1.7)
        plot = node.create_child(direction * (position + half_width), 0, -gap_probability * rng.uniform(0, 25))
        position += 2 * half_width
        if rng.bernoulli(gap_probability):
            continue
        if rng.bernoulli(0.5):
            add_building(plot, half_width, top, 8, position < 50)
            continue
        texture, base = rng.choice([DetailTexture.GRID, DetailTexture.STRIPES]), materials.sample_muted_colour(rng)
        cladding = sample_detail_material(rng, texture, base, rng.uniform(0.4, 0.95), rng.uniform(20, 45))
        recess, frame, slant = rng.log_uniform(0.2, 5), sample_plain(rng), rng.choice([0, 0, 0.3])
        plot.add_upright(BOX, (half_width, top / 2, 8), cladding._replace(gloss=rng.random()), (0, 0, -8 - recess))
        column_count, radius, shape = rng.randint(2, 7), rng.log_uniform(0.2, 0.8), rng.choice([BOX, TUBE])
        for column in range(column_count * (position < 90)):
            x = half_width * (2 * column / (column_count - 1) - 1)
            plot.add_rod((x, 0, 0), (x + (-1) ** column * slant * min(top, 12), min(top, 12), 0), radius, frame, shape)
        for storey in range(rng.choice([1, 3, 6])):
            plot.add(BOX, (0, min(top, 12) - 3.5 * (storey - 2), -recess / 2), (half_width, 0.4, recess / 2), frame)


def _add_street_row(node: SceneNode, direction: int, foliage: Material) -> None:
    rng, size = node.rng, node.rng.log_uniform(0.7, 1.5)
    barrier = rng.choice([sample_plain(rng), sample_masonry(rng), sample_printed_material(rng, 3)])

    def add_barrier(child: SceneNode) -> None:
        child.add_upright(BOX, (0.95, 0.45 * size, 0.2), barrier)

    tree: ObjectBuilder = partial(add_tree, height=10 * size, foliage=foliage, branch_count=9)
    hedge: ObjectBuilder = partial(add_bush, size=size, foliage=foliage)
    rows: list[tuple[ObjectBuilder, float, int]] = [(tree, 8, 10), (tree, 14, 6), (hedge, 1.3, 18), (add_post, 9, 7)]
    rows += [(add_barrier, 2, 22), (partial(add_fence, length=5), 5, 4)]
    add_object, spacing, count = rng.choice(rows)
    start = rng.uniform(-5, 15)
    for index in range(count):
        add_object(node.create_child(direction * (start + spacing * (index + rng.symmetric(0.1))), 0, 0))


def _add_traffic(node: SceneNode, lorry_probability: float) -> None:
    rng = node.rng
    if rng.bernoulli(lorry_probability):
        _add_lorry(node)
    else:
        cars: list[ObjectBuilder] = [add_vehicle, _add_hatchback, _add_hatchback]
        rng.choice(cars)(node)


def _add_hatchback(node: SceneNode) -> None:
    rng, paint = node.rng, sample_plain(node.rng)._replace(gloss=0.9)
    if rng.bernoulli(0.4):
        paint = sample_plain(rng, (0.02, 0.02, 0.025))._replace(gloss=0.9)
    length, roof, waist = rng.uniform(1.7, 2.3), rng.uniform(1.4, 1.85), rng.uniform(0.85, 1.05)
    node.add(BOX, (0, 0.12 + waist / 2, 0), (0.82, waist / 2 - 0.12, length - 0.15), paint)
    node.add(BOX, (0, (roof + waist) / 2, -0.3 * length), (0.72, (roof - waist) / 2, 0.55 * length), GLASS)
    node.add(BOX, (0, waist + 0.05, 0.28 * length), (0.71, 0.22, 0.48), GLASS, (0.65, 0, 0))
    node.add(BALL, (0, roof, -0.3 * length), (0.85, 0.1, 0.66 * length), paint)
    for side in (-1, 1):
        node.add(BALL, (0, 0.6, side * (length - 0.2)), (0.92, 0.42, 0.3), paint)
        node.add(BALL, (0.75 * side, 0.65, 0), (0.15, 0.42, length), paint)
        node.add(BALL, (0.95 * side, waist + 0.08, 0.35 * length), (0.11, 0.07, 0.05), paint)
        node.add(BOX, (0, 0.55, side * (length + 0.1)), (0.25, 0.06, 0.01), sample_plain(rng, (0.8, 0.8, 0.7)))
        node.add(BALL, (0.68 * side, 0.85, 0.1 - length), (0.15, 0.12, 0.12), sample_plain(rng, (0.4, 0.01, 0.01)))
        for top, base in ((0.2, 0.48), (-0.25, -0.25), (-0.84, -0.92)):
            node.add_rod((0.7 * side, roof, top * length), (0.77 * side, waist, base * length), 0.06, paint)
    _add_wheels(node, 0.8, 0.32, (-0.62 * length, 0.62 * length))


def _add_lorry(node: SceneNode) -> None:
    """Add a lorry or a bus."""
    rng, length, height = node.rng, node.rng.uniform(2.5, 6), node.rng.uniform(2.6, 3.8)
    body = rng.choice([sample_plain(rng), sample_printed_material(rng, rng.uniform(2, 6))])
    node.add_upright(BOX, (1.2, height / 2 - 0.35, length), body, (0, 0.7, 0))
    node.add_upright(BOX, (1.05, 0.2, length - 0.2), RUBBER, (0, 0.35, 0))
    if rng.bernoulli(0.35):
        node.add(BOX, (0, 0.65 * height, 0.3), (1.21, 0.5, length - 0.28), GLASS)
    else:
        node.add_upright(BOX, (1.1, 1, 0.8), sample_plain(rng), (0, 0.5, length + 0.9))
        node.add(BOX, (0, 2, length + 1.1), (1.11, 0.35, 0.62), GLASS)
    _add_wheels(node, 1.05, 0.48, (-0.7 * length, 0.8 * length))


def _add_wheels(node: SceneNode, half_track: float, radius: float, axles: tuple[float, float]) -> None:
    hub = sample_plain(node.rng, (0.4, 0.4, 0.4))
    for x, z in ((side * half_track, axle) for side in (-1, 1) for axle in axles):
        node.add(TUBE, (x, radius, z), (radius, 0.12, radius), RUBBER, (0, 0, math.pi / 2))
        node.add(TUBE, (x, radius, z), (0.6 * radius, 0.13, 0.6 * radius), hub, (0, 0, math.pi / 2))


def _add_overpass(node: SceneNode) -> None:
    """Add a road bridge or a footbridge along x."""
    rng, concrete = node.rng, sample_plain(node.rng)
    height, half_width, span = rng.uniform(5.5, 13), rng.log_uniform(1.5, 9), rng.uniform(15, 30)
    node.add(BOX, (0, height, 0), (150, rng.uniform(0.3, 1), half_width), concrete)
    for index in range(-3, 4):
        node.add_upright(TUBE, (0.7, height / 2, 0.5 + half_width / 6), concrete, (span * (index + 0.5), 0, 0))
    for index in range(rng.choice([0, 30])):
        x, rise = 2.5 * index - 38, 3 * (index % 2)
        node.add_rod((x, height + rise, half_width), (x + 2.5, height + 3 - rise, half_width), 0.12, concrete)


def build_hall(rng: Rng, focal: float) -> Environment:
    """Build a dining room, an office or a gallery, with rows of tables, cabinets or columns."""
    node, width, length = SceneNode(rng), rng.log_uniform(2, 7), rng.log_uniform(3, 22)
    height = rng.uniform(2.5, 3 + length / 6)
    indoors.add_furnished_room(node, width, length, height, dynamic=False)
    cabinet, lamp = sample_plain(rng), Material((1, 1, 1), (1, 1, 1), emission=rng.log_uniform(1, 5))

    def add_cabinet(child: SceneNode) -> None:
        child.add_upright(BOX, (0.3, rng.uniform(0.55, 1), rng.uniform(0.3, 0.8)), cabinet)

    for side in (-1, 1):
        row = node.create_child(side * rng.uniform(0.9, width - 0.3), 0, 0)
        if rng.bernoulli(0.25):
            for index in range(-1, 2):
                add_arcade(row.create_child(0, 0, 0.65 * length * index, math.pi / 2), height / 2)
            continue
        builders: list[ObjectBuilder] = [_add_dining_table, _add_dining_table, objects.add_desk, objects.add_rack]
        add_object, spacing = rng.choice([*builders, add_cabinet, furniture.add_couch]), rng.uniform(1.6, 3.5)
        for index in range(min(int(1.7 * length / spacing), 7)):
            add_object(row.create_child(0, 0, spacing * (index + 0.5) - 0.8 * length))
    for index in range(rng.choice([0, int(length / 1.5)])):
        node.add(BOX, (0, height, 3 * index - length), (0.6, 0.03, 0.2), lamp)

    def sample_viewpoint() -> tuple[Vector, Vector]:
        eye, bearing = (rng.symmetric(0.7), rng.uniform(1, 1.75), -rng.uniform(0.5, 0.9) * length), rng.gauss(0, 0.45)
        return eye, (eye[0] + 3 * math.sin(bearing), rng.uniform(0.3, 1.7), eye[2] + 3 * math.cos(bearing))

    return Environment(node.build_solids(), indoors.sample_lamp_light(rng, width, length, height), sample_viewpoint)


def _add_dining_table(node: SceneNode) -> None:
    rng = node.rng
    furniture.add_table(node.rotate(math.pi / 2), 0.75)
    for side, z in ((side, z) for side in (-1, 1) for z in (-0.35, 0.35)):
        furniture.add_chair(node.create_child(0.6 * side, 0, z, -side * math.pi / 2 + rng.symmetric(0.3)))
