"""Indoor and outdoor backgrounds for a subject, and viewpoints that frame it."""

import math
from dataclasses import replace

from ugg4d.data.procedural import indoors, outdoors
from ugg4d.data.procedural.furniture import BOX, ObjectBuilder
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.stills.objects import (
    add_desk,
    add_machine,
    add_plant,
    add_rack,
    add_slatted_frame,
    add_stand,
)
from ugg4d.data.procedural.stills.textures import sample_printed_material
from ugg4d.data.procedural.world import Environment, Solids

FURNITURE: list[ObjectBuilder] = [add_slatted_frame, add_stand, add_desk, add_plant, add_machine]


def build_interior(rng: Rng, width: float, length: float) -> tuple[SceneNode, Environment]:
    """Return a node at the centre of a furnished room with shelves and posters, and the room."""
    room, height = SceneNode(rng), rng.uniform(2.4, 3.3)
    indoors.add_furnished_room(room, width, length, height, dynamic=False)
    for wall_index, (half_width, distance) in enumerate([(width, length), (length, width)] * 2):
        wall = room.rotate(wall_index * math.pi / 2).create_child(0, 0, -distance)
        for _ in range(rng.randint(0, 2)):
            rng.choice([add_rack, add_rack, *FURNITURE])(wall.create_child(rng.symmetric(half_width - 0.4), 0, 0.35))
        for layer in range(rng.choice([0, 1, 4])):
            centre, size = (rng.symmetric(half_width), rng.uniform(1, 2), 0), rng.log_uniform(0.12, 0.7)
            sheet = (size, size * rng.log_uniform(0.6, 1.5), 0.004 + 0.001 * layer)
            wall.add(BOX, centre, sheet, sample_printed_material(rng, size * rng.log_uniform(2, 4)))
    solids = room.build_solids()

    def sample_viewpoint() -> tuple[Vector, Vector]:
        eye = (rng.symmetric(0.85 * width), rng.uniform(1, 1.75), rng.symmetric(0.85 * length))
        x, y, z = solids.centre[rng.randrange(6, len(solids.centre))]
        return eye, (x, min(y, 1.4), z)

    return SceneNode(rng), Environment(solids, indoors.sample_lamp_light(rng, width, length, height), sample_viewpoint)


def merge_node(environment: Environment, node: SceneNode) -> Environment:
    if not node.rows:
        return environment
    return replace(environment, solids=Solids.concatenate([environment.solids, node.build_solids()]))


def frame_subject(
    environment: Environment, node: SceneNode, subject_height: float, distance: float, elevations: tuple[float, float]
) -> Environment:
    """Add the solids of `node` to `environment`, viewed from about their front, within the range `elevations`."""
    rng = node.rng

    def sample_viewpoint() -> tuple[Vector, Vector]:
        elevation, radius = rng.uniform(*elevations), distance * rng.log_uniform(0.85, 1.15)
        front = node.create_child(0, subject_height, 0, rng.gauss(0, 0.6))
        eye = front.to_world((0, radius * math.sin(elevation), radius * math.cos(elevation)))
        return eye, front.to_world(rng.symmetric3(0.15 * distance, 0.08 * distance, 0))

    light = environment.light._replace(shadow_radius=min(max(3 * distance, 3), environment.light.shadow_radius))
    return replace(merge_node(environment, node), sample_viewpoint=sample_viewpoint, light=light)


def sample_background(rng: Rng, distance: float, outdoor_probability: float) -> tuple[SceneNode, Environment]:
    """Return a node with `distance` metres of free space in front of it, and its environment."""
    if rng.bernoulli(outdoor_probability):
        environment = rng.choice([outdoors.build_street, outdoors.build_landscape])(rng, False)
        x, z = rng.symmetric(2), rng.uniform(0, 6)
        y = environment.get_ground_height(x, z)
        return SceneNode(rng).create_child(x, y, z, math.pi + rng.gauss(0, 1)), environment
    wall_distance = rng.log_uniform(0.7, 4)
    length = max((wall_distance + 1.2 * distance + 0.5) / 2, 1.6)
    node, environment = build_interior(rng, rng.uniform(1.6, 3) + 0.2 * distance, length)
    return node.create_child(rng.symmetric(0.8), 0, wall_distance - length), environment
