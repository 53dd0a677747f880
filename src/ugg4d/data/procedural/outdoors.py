"""Outdoor environments: streets, landscapes and floating shapes."""

import math
from functools import partial

from ugg4d.data.procedural import furniture, materials
from ugg4d.data.procedural.furniture import BALL, BOX, CONE, TUBE, ObjectBuilder
from ugg4d.data.procedural.materials import sample_asphalt, sample_lawn, sample_masonry, sample_rock
from ugg4d.data.procedural.outdoor_objects import (
    add_arcade,
    add_boulder,
    add_building,
    add_bush,
    add_conifer,
    add_fence,
    add_grass_tuft,
    add_post,
    add_tree,
    add_vehicle,
)
from ugg4d.data.procedural.patterns import Pattern
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.terrain import Terrain
from ugg4d.data.procedural.world import Environment, Light, Material, Shape, Solids


def build_street(rng: Rng, dynamic: bool) -> Environment:
    """Build a street along z. `dynamic` makes vehicles and people move."""
    node = SceneNode(rng)
    road, pavement, length = rng.log_uniform(2.2, 9), rng.log_uniform(1.2, 5), rng.log_uniform(40, 160)
    node.add(BOX, (0, -1.05, 0), (3000, 1, 3000), rng.choice([sample_lawn, sample_asphalt, sample_rock])(rng))
    node.add(BOX, (0, -1, 0), (road, 1, 1000), sample_asphalt(rng) if rng.bernoulli(0.75) else sample_masonry(rng))
    line = materials.sample_plain(rng, rng.choice([(0.8, 0.8, 0.8), (0.8, 0.6, 0.1)]))
    for dash in range(rng.choice([0, 20, 20])):
        node.add_upright(BOX, (0.07, 0.004, 1.5), line, (0, 0, 7 * dash - 20))
    building_height, density, foliage = rng.log_uniform(4, 30), rng.uniform(0.15, 1.3), _sample_seasonal_foliage(rng)
    for side in (-1, 1):
        # Each kerb faces the road, so that its x axis runs along the street.
        kerb = node.create_child(side * road, 0.12, 0, -side * math.pi / 2)
        kerb.add(BOX, (0, -0.5, -pavement / 2), (400, 0.5, pavement / 2), sample_masonry(rng))
        _add_frontage(kerb.create_child(0, 0, -pavement), side, length, building_height, density, foliage)
        _add_kerbside_objects(kerb, side, pavement, foliage, dynamic)
    for _ in range(rng.randint(0, 12)):
        lane = rng.sign()
        parked = rng.bernoulli(0.6)
        x = lane * (road - 1 if parked else road / 2.5)
        child = node.create_child(x, 0, rng.uniform(-10, 60), (lane < 0) * math.pi)
        add_vehicle(child.with_motion((0, 0, rng.log_uniform(0.5, 8) if dynamic and not parked else 0)))
    if rng.bernoulli(0.4):
        add_building(node.create_child(0, 0, length, math.pi), 25, building_height, 8, detailed=False)
    _add_skyline(node, foliage)

    def sample_viewpoint() -> tuple[Vector, Vector]:
        height = rng.uniform(1.2, 2) if rng.bernoulli(0.85) else rng.log_uniform(0.5, 30)
        eye = (rng.symmetric(road + 0.7 * pavement), height, rng.symmetric(8))
        if rng.bernoulli(0.6):
            look_distance = rng.log_uniform(10, 25) + height
            return eye, (eye[0] * rng.random(), rng.uniform(0.5, 2.5), eye[2] + look_distance)
        return eye, (-math.copysign(road + pavement, eye[0]), rng.log_uniform(1, 5), eye[2] + rng.uniform(-4, 14))

    return Environment(node.build_solids(), sample_daylight(rng, 35), sample_viewpoint)


def _add_frontage(
    node: SceneNode, direction: int, length: float, building_height: float, density: float, foliage: Material
) -> None:
    rng, position, setback = node.rng, -25.0, node.rng.choice([0, 0, 5])
    while position < length:
        width = rng.uniform(3, 9) * (1 + max(position, 0) / 80)
        plot = node.create_child(direction * (position + width), 0, 0)
        if rng.bernoulli(density):
            child = plot.create_child(0, 0, -rng.uniform(0, 1 + setback) - setback)
            height = building_height * rng.log_uniform(0.7, 1.5)
            add_building(child, width, height, rng.uniform(3, 7), -15 < position < 30)
        else:
            for _ in range(3):
                child = plot.create_child(rng.symmetric(width), 0, -rng.uniform(1, 12))
                rng.choice([add_tree, add_conifer])(child, rng.log_uniform(4, 14), foliage, 6 if position < 30 else 2)
        if setback and position < 30:
            if rng.bernoulli(0.4):
                add_fence(plot, 2 * width)
            else:
                half_size = (0.8 * width, rng.uniform(0.3, 0.8), 0.3)
                plot.add_upright(BOX, half_size, rng.choice([foliage, sample_masonry(rng)]))
            add_bush(plot.create_child(rng.symmetric(width), 0, -2), rng.log_uniform(0.6, 2), foliage)
        position += 2 * width + rng.choice([0, 0, 3])


def _add_kerbside_objects(kerb: SceneNode, direction: int, pavement: float, foliage: Material, dynamic: bool) -> None:
    rng = kerb.rng

    def sample_node() -> SceneNode:
        return kerb.create_child(direction * rng.uniform(-8, 40), 0, -pavement * rng.uniform(0.15, 0.85))

    for index in range(rng.choice([0, 3, 7])):
        child = kerb.create_child(direction * (10 * index + rng.uniform(-8, -4)), 0, -0.7)
        add_tree(child, rng.uniform(5, 10), foliage, 9 if index < 4 else 4)
    for _ in range(rng.randint(1, 8)):
        add_object = rng.choice([add_post] * 4 + [furniture.add_boxes, furniture.add_table, furniture.add_house_plant])
        add_object(sample_node())
    for _ in range(rng.randint(0, 4)):
        child = sample_node().rotate(rng.sign() * 1.57)
        furniture.add_person(child.with_motion((0, 0, dynamic * rng.log_uniform(0.2, 2.5))))
    for wire in range(rng.choice([0, 0, 0, 3])):
        kerb.add_rod((-60, 6 + 0.4 * wire, -0.3), (60, 6 + 0.4 * wire, -0.3), 0.02, materials.RUBBER)


def _add_skyline(node: SceneNode, foliage: Material) -> None:
    rng = node.rng
    towers = rng.bernoulli(0.4)
    for _ in range(rng.randint(0, 14)):
        distance = rng.log_uniform(180, 1200)
        child = node.rotate(rng.symmetric(1.6)).create_child(0, 0, distance, rng.angle())
        if towers:
            width, height = rng.log_uniform(8, 25), rng.log_uniform(15, 120)
            add_building(child, width, height, rng.log_uniform(8, 25), detailed=False)
        else:
            half_size = (distance / 3, distance * rng.log_uniform(0.03, 0.15), distance / 3)
            material = foliage._replace(period=(distance / 6, distance / 6))
            child.add(rng.choice([BALL, CONE]), (0, 0, 0), half_size, material)


def build_landscape(rng: Rng, dynamic: bool) -> Environment:
    """Build a forest, park, desert, snowfield or shore. Most objects are at positive z."""
    node = SceneNode(rng)
    terrain = Terrain.sample(rng, rng.log_uniform(0.02, 0.55), rng.choice([0, 0.05, 0.15, 0.4]) * rng.uniform(0.5, 1.3))
    snow = materials.sample_plain(rng, (0.8, 0.82, 0.85))._replace(noise_contrast=0.4, gloss=0)
    soil = rng.choice([sample_lawn(rng)] * 4 + [sample_rock(rng)] * 3 + [sample_masonry(rng), snow])
    water_level = -rng.log_uniform(0.3, 5) if rng.bernoulli(0.2) else float(terrain.heights.min())
    water = materials.sample_patterned(rng, Pattern.VEINS, (0.03, 0.08, 0.1), 0.5, rng.log_uniform(4, 15), gloss=1)
    node.add(BOX, (0, water_level - 1, 0), (2000, 1, 2000), water)

    def get_ground_height(x: float, z: float) -> float:
        return max(terrain.interpolate_height(x, z), water_level)

    def sample_node(near: float, far: float) -> tuple[SceneNode, float]:
        distance, bearing = rng.log_uniform(near, far), rng.gauss(0, 0.8)
        x, z = distance * math.sin(bearing), distance * math.cos(bearing)
        return node.create_child(x, terrain.interpolate_height(x, z), z, rng.angle()), distance

    foliage, stone, tree_height = _sample_seasonal_foliage(rng), sample_rock(rng), rng.log_uniform(4, 18)
    species = rng.choice([[add_tree], [add_conifer], [add_tree, add_conifer]])
    clearing = rng.log_uniform(2.5, 20)
    for _ in range(rng.choice([0, 6, 25, 70])):
        child, distance = sample_node(2 * clearing, 200)
        leaves = foliage if rng.bernoulli(0.7) else _sample_seasonal_foliage(rng)
        rng.choice(species)(child, tree_height * rng.log_uniform(0.6, 1.4), leaves, 9 if distance < 30 else 3)
    for add_object, material, size in ((add_bush, foliage, 0.7), (add_boulder, stone, 0.5)):
        for _ in range(rng.choice([0, 8, 35])):
            child, distance = sample_node(clearing, 150)
            add_object(child, size * rng.log_uniform(0.3, 2) * (1 + distance / 20), material)
    for _ in range(rng.choice([0, 0, 25])):
        add_grass_tuft(sample_node(1.5, 12)[0], rng.log_uniform(0.2, 0.9), foliage)
    for _ in range(rng.choice([0, 0, 2, 8])):
        child, distance = sample_node(18, 200)
        add_building(child, rng.uniform(3, 8), rng.log_uniform(3.2, 12), rng.uniform(3, 5), distance < 40)
    builders: list[ObjectBuilder] = [add_post, add_vehicle]
    builders += [furniture.add_table, furniture.add_stairs, furniture.add_person]
    builders += [partial(add_fence, length=8), partial(add_arcade, size=rng.log_uniform(1.5, 4))] * 2
    for _ in range(rng.choice([0, 2, 6])):
        rng.choice(builders)(sample_node(4, 30)[0])
    for _ in range(dynamic * rng.randint(1, 3)):
        furniture.add_person(sample_node(3, 14)[0].with_motion((0, 0, rng.log_uniform(0.2, 2))))

    def sample_viewpoint() -> tuple[Vector, Vector]:
        height = rng.uniform(1, 2) if rng.bernoulli(0.8) else rng.log_uniform(0.4, 60)
        x, z = rng.symmetric(2), rng.symmetric(2)
        look_distance = rng.log_uniform(4, 20) + height * rng.log_uniform(0.7, 4)
        subject_x = rng.symmetric(0.4 * look_distance)
        subject_y = get_ground_height(subject_x, look_distance) + min(look_distance, 10) * rng.uniform(0, 0.3)
        return (x, get_ground_height(x, z) + height, z), (subject_x, subject_y, look_distance)

    solids = Solids.concatenate([node.build_solids(), terrain.build_solids(soil)])
    return Environment(solids, sample_daylight(rng, 30), sample_viewpoint, get_ground_height)


def build_floating_shapes(rng: Rng, dynamic: bool) -> Environment:
    """Build a scene whose only depth cues are parallax and occlusion."""
    node, far = SceneNode(rng), rng.log_uniform(8, 60)
    node.add(BOX, (0, -1, 0), (300, 1, 300), materials.sample_any(rng, 3))
    for _ in range(rng.randint(30, 150)):
        distance = rng.log_uniform(2, far)
        child = node.rotate(rng.symmetric(1.8)).create_child(0, rng.uniform(0, 2 + distance / 2), distance)
        child = child.with_motion(rng.symmetric3(0.5, 0.5, 0.5) if dynamic and rng.bernoulli(0.1) else (0, 0, 0))
        shape = rng.choice([BOX, BOX, BALL, TUBE, CONE, Shape.LEAVES])
        half_size = rng.log_uniform3(0.008 * distance, 0.3 * distance)
        child.add(shape, (0, 0, 0), half_size, materials.sample_any(rng, distance / 3), rng.symmetric3(3, 3, 3))

    def sample_viewpoint() -> tuple[Vector, Vector]:
        return (rng.symmetric(1), rng.uniform(1, 3), rng.symmetric(1)), (rng.symmetric(2), rng.uniform(1, 3), 5)

    return Environment(node.build_solids(), sample_daylight(rng, 15), sample_viewpoint)


def _sample_seasonal_foliage(rng: Rng) -> Material:
    return materials.sample_foliage(rng, materials.GREEN_HUE if rng.bernoulli(0.85) else materials.AUTUMN_HUE)


def sample_daylight(rng: Rng, shadow_radius: float) -> Light:
    """Sample a light between noon and sunset, under a clear, overcast or hazy sky."""
    bearing, elevation, overcast = rng.angle(), rng.uniform(0.2, 1.3), rng.choice([0, 0, 0.4, 0.95])
    horizontal, warmth = 500 * math.cos(elevation), 0.08 / elevation
    sun, sky, tint = rng.uniform(1, 2.2) * (1 - overcast), rng.uniform(0.4, 0.7), rng.symmetric(0.1)
    grey, sky_brightness = max(overcast, rng.random() ** 2), rng.log_uniform(0.5, 1.3)
    return Light(
        source=(horizontal * math.sin(bearing), 500 * math.sin(elevation), horizontal * math.cos(bearing)),
        direct=(sun * (1 + warmth), sun, sun * (1 - 1.5 * warmth)),
        ambient=(sky * (0.85 + 0.15 * overcast), sky, sky * (1.2 - 0.2 * overcast)),
        zenith=(sky_brightness * (0.08 + 0.6 * grey), sky_brightness * (0.25 + 0.47 * grey), sky_brightness * 0.78),
        horizon=(
            sky_brightness * (0.68 + tint + warmth / 3),
            sky_brightness * 0.76,
            sky_brightness * (0.88 - tint - warmth / 3),
        ),
        haze=rng.log_uniform(0.0001, 0.002) if rng.bernoulli(0.92) else rng.log_uniform(0.004, 0.025),
        clouds=rng.random(),
        shadow_radius=shadow_radius,
    )
