"""Outdoor environments for stills: roads and landscapes."""

import math
from dataclasses import replace
from functools import partial

from ugg4d.data.procedural import materials, outdoors
from ugg4d.data.procedural.furniture import BOX, ObjectBuilder
from ugg4d.data.procedural.materials import sample_asphalt, sample_lawn, sample_masonry, sample_plain, sample_rock
from ugg4d.data.procedural.outdoor_objects import (
    add_building,
    add_bush,
    add_conifer,
    add_fence,
    add_post,
    add_tree,
    add_vehicle,
)
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.stills.backgrounds import merge_node
from ugg4d.data.procedural.stills.creatures import add_animal, add_human
from ugg4d.data.procedural.stills.objects import add_bicycle, add_cartons, add_slatted_frame
from ugg4d.data.procedural.stills.textures import sample_printed_material
from ugg4d.data.procedural.world import Environment, Material

_STREET_OBJECTS: list[ObjectBuilder] = [add_human, add_human, add_bicycle, add_slatted_frame, add_post, add_cartons]
_TRAFFIC_OBJECTS: tuple[ObjectBuilder, ...] = (*_STREET_OBJECTS, add_vehicle)


def build_road(rng: Rng, focal: float) -> Environment:
    """Build a street, viewed along or across it, from a car or on foot."""
    environment, node = outdoors.build_street(rng, False), SceneNode(rng)
    paint = sample_plain(rng, rng.choice([(0.8, 0.8, 0.8), (0.8, 0.8, 0.8), (0.8, 0.6, 0.1)]))
    for _ in range(rng.choice([0, 2, 6])):
        mark = node.create_child(rng.symmetric(3), 0, rng.uniform(0, 25), rng.choice([0, 0, 0, 1.57, rng.angle()]))
        for stripe in range(rng.choice([1, 1, 6])):
            mark.add_upright(BOX, (rng.choice([0.06, 0.2]), 0.003, rng.log_uniform(1, 12)), paint, (stripe - 2, 0, 0))
    for _ in range(rng.randint(0, 8)):
        child = node.create_child(rng.sign() * rng.uniform(2, 9), 0, rng.log_uniform(4, 40) - 6, rng.angle())
        fence: ObjectBuilder = partial(add_fence, length=6)
        rng.choice([*_TRAFFIC_OBJECTS, fence])(child)
    foliage = materials.sample_foliage(rng)
    for _ in range(rng.choice([0, 5, 20])):
        child = node.create_child(rng.sign() * rng.uniform(6, 30), 0, rng.uniform(-20, 90))
        add_tree(child, rng.log_uniform(6, 18), foliage, 7)

    def sample_car_viewpoint() -> tuple[Vector, Vector]:
        eye, bearing = ((rng.symmetric(2), rng.uniform(1.3, 2), rng.symmetric(8)), rng.gauss(0, rng.choice([0.05, 1])))
        return eye, (eye[0] + 15 * math.sin(bearing), eye[1] + rng.symmetric(1), eye[2] + 15 * math.cos(bearing))

    sampler = rng.choice([sample_car_viewpoint, sample_car_viewpoint, environment.sample_viewpoint])
    return replace(merge_node(environment, node), sample_viewpoint=sampler)


def build_vista(rng: Rng, focal: float) -> Environment:
    environment, node = outdoors.build_landscape(rng, False), SceneNode(rng)
    for _ in range(rng.randint(0, 4)):
        z = rng.log_uniform(4, 20)
        x = rng.symmetric(0.6 * z)
        add_object = rng.choice([*_STREET_OBJECTS, add_animal])
        add_object(node.create_child(x, environment.get_ground_height(x, z), z, rng.angle()))
    return merge_node(environment, node)


def build_flat_ground(rng: Rng, focal: float) -> Environment:
    """Build level strips of asphalt, grass, gravel and rails, whose borders are not depth edges."""
    node, foliage, position = SceneNode(rng), materials.sample_foliage(rng), rng.uniform(-16, -8)
    ground_samplers = [sample_asphalt, sample_asphalt, sample_lawn, sample_rock, sample_masonry]
    node.add(BOX, (0, -1.02, 0), (3000, 1, 3000), rng.choice(ground_samplers)(rng))
    while position < 14:
        half_width, ground_material = rng.log_uniform(0.3, 5), rng.choice(ground_samplers)(rng)
        strip = node.create_child(position + half_width, 0, 0)
        strip.add(BOX, (0, rng.choice([0, 0, 0.08]) - 1, 0), (half_width, 1, 400), ground_material)
        if half_width > 1 and rng.bernoulli(0.15):
            sleeper = materials.sample_wood(rng)
            for x in (-0.7, 0.7):
                strip.add_upright(BOX, (0.035, 0.09, 400), materials.RUBBER, (x, 0, 0))
            for index in range(50):
                strip.add_upright(BOX, (1.1, 0.05, 0.12), sleeper, (0, 0, 0.65 * index))
        elif rng.bernoulli(0.4):
            strip.add_upright(BOX, (0.07, 0.045, 400), sample_plain(rng, (0.8, 0.8, 0.8)), (half_width, -0.085, 0))
        position += 2 * half_width
    for side in (-1, 1):
        offset, height, step = side * rng.log_uniform(4, 25), rng.log_uniform(5, 20), rng.log_uniform(3, 12)
        species = rng.choice([add_tree, add_conifer])
        for index in range(rng.choice([0, 8, 16])):
            child = node.create_child(offset + rng.symmetric(1), 0, step * index + rng.symmetric(2))
            species(child, height * rng.log_uniform(0.8, 1.2), foliage, 8 if index < 5 else 3)
        for index in range(rng.choice([0, 2, 7])):
            child = node.create_child(1.5 * offset + 3 * side, 0, 16 * index - 10, -side * math.pi / 2)
            add_building(child, 7, rng.log_uniform(4, 18), 5, index < 3)
        kerb = side * rng.uniform(2.5, 7)
        for index in range(rng.choice([0, 2, 9])):
            add_vehicle(node.create_child(kerb, 0, 3 + 5.5 * index + rng.symmetric(0.4), rng.symmetric(0.05)))
    for _ in range(rng.randint(0, 10)):
        child = node.rotate(rng.gauss(0, 0.8)).create_child(0, 0, rng.log_uniform(6, 70), rng.angle())
        bush: ObjectBuilder = partial(add_bush, size=1.2, foliage=foliage)
        rng.choice([*_TRAFFIC_OBJECTS, bush])(child)

    def sample_viewpoint() -> tuple[Vector, Vector]:
        eye, bearing = (rng.symmetric(1.5), rng.uniform(1.3, 2), 0), rng.gauss(0, rng.choice([0.05, 0.7]))
        return eye, (eye[0] + 15 * math.sin(bearing), rng.uniform(-1, 2.5), 15 * math.cos(bearing))

    return Environment(node.build_solids(), outdoors.sample_daylight(rng, 35), sample_viewpoint)


def build_roadside(rng: Rng, focal: float) -> Environment:
    """Build a view across a road, with large vehicles, trees and buildings, by day or at dusk."""
    node, foliage, kerb = SceneNode(rng), materials.sample_foliage(rng), rng.log_uniform(2.5, 12)
    node.add(BOX, (0, -1, 0), (3000, 1, 3000), sample_asphalt(rng))
    paint = sample_plain(rng, rng.choice([(0.8, 0.8, 0.8), (0.8, 0.6, 0.1)]))
    for _ in range(rng.randint(0, 3)):
        node.add_upright(BOX, (rng.choice([2, 400]), 0.003, 0.07), paint, (0, 0, rng.uniform(0, kerb)))
    verge = node.create_child(0, 0.12, kerb, math.pi)
    for _ in range(rng.randint(1, 4)):
        half_width = rng.log_uniform(0.6, 9)
        ground_material = rng.choice([sample_lawn, sample_lawn, sample_masonry, sample_asphalt])(rng)
        verge.add(BOX, (0, -0.5, -half_width), (400, 0.5, half_width), ground_material)
        _add_object_row(verge.create_child(0, 0, -rng.uniform(0.2, 2 * half_width)), foliage)
        verge = verge.create_child(0, 0, -2 * half_width)
    position, height = -60.0, rng.log_uniform(4, 25)
    while position < 60:
        half_width, setback = rng.log_uniform(4, 18), rng.log_uniform(0.5, 30)
        child = verge.create_child(position + half_width, 0, -setback, rng.choice([0, 0, rng.symmetric(0.8)]))
        if rng.bernoulli(0.6):
            add_building(child, half_width, height * rng.log_uniform(0.6, 1.6), 6, abs(position) < 25)
        else:
            add_tree(child, rng.log_uniform(8, 22), foliage, 6)
        position += 2 * half_width
    for _ in range(rng.choice([0, 1, 3, 6])):
        child = node.create_child(rng.symmetric(22), 0, rng.uniform(2.5, kerb + 1), math.pi / 2 + rng.symmetric(0.2))
        add_vehicle(child.with_scale(rng.choice([1, 1, 1.15, 1.4])))

    def sample_viewpoint() -> tuple[Vector, Vector]:
        eye, bearing = (0, rng.uniform(1.3, 2), 0), rng.symmetric(1.35)
        return eye, (15 * math.sin(bearing), eye[1] + rng.symmetric(1.2), 15 * math.cos(bearing))

    light = outdoors.sample_daylight(rng, 35)
    if rng.bernoulli(0.15):
        light = light._replace(zenith=(0.01, 0.015, 0.04), horizon=(0.06, 0.05, 0.06), clouds=0)
    return Environment(node.build_solids(), light, sample_viewpoint)


def _add_object_row(node: SceneNode, foliage: Material) -> None:
    """Add a row along x: trees, a hedge, a wall, a fence or street furniture."""
    rng, selector = node.rng, node.rng.randrange(6)
    step, size = rng.log_uniform(3, 12), rng.log_uniform(0.6, 1.6)
    wall = rng.choice([sample_masonry(rng), sample_plain(rng), sample_printed_material(rng, 4)])
    for index in range(-3, 4):
        child = node.create_child(step * (index + rng.symmetric(0.2)), 0, 0)
        if rng.bernoulli(0.2):
            continue
        if selector < 2:
            add_tree(child, 8 * size * rng.log_uniform(0.8, 1.2), foliage, 7)
        elif selector == 2:
            add_bush(child, size * rng.log_uniform(0.7, 1.4), foliage)
        elif selector == 3:
            child.add_upright(BOX, (step / 2, 0.7 * size, 0.12), wall)
        elif selector == 4 and abs(index) < 2:
            add_fence(child, step)
        else:
            rng.choice([add_post, *_STREET_OBJECTS])(child.rotate(rng.angle()))
