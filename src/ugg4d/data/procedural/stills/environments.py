"""Environments for stills, after common photo subjects: rooms, table tops, objects and people."""

from collections.abc import Callable
from dataclasses import replace

from ugg4d.data.procedural import furniture, materials
from ugg4d.data.procedural.furniture import BOX
from ugg4d.data.procedural.materials import sample_any, sample_cloth, sample_masonry, sample_plain, sample_wood_or_plain
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.stills import objects
from ugg4d.data.procedural.stills.backgrounds import (
    FURNITURE,
    build_interior,
    frame_subject,
    merge_node,
    sample_background,
)
from ugg4d.data.procedural.stills.creatures import add_animal, add_human
from ugg4d.data.procedural.stills.outdoor_environments import build_flat_ground, build_road, build_roadside, build_vista
from ugg4d.data.procedural.stills.textures import sample_printed_material
from ugg4d.data.procedural.stills.urban_environments import build_avenue, build_hall
from ugg4d.data.procedural.world import Environment


def build_room(rng: Rng, focal: float) -> Environment:
    width, length = rng.log_uniform(1.5, 3.5), rng.log_uniform(2, 5)
    if rng.bernoulli(0.15):
        width, length = rng.log_uniform(1.1, 7), rng.log_uniform(5, 14)
    node, environment = build_interior(rng, width, length)
    for _ in range(rng.randint(0, 5)):
        child = node.create_child(rng.symmetric(0.7 * width), 0, rng.symmetric(0.7 * length), rng.angle())
        rng.choice([*FURNITURE, objects.add_desk, add_human, objects.add_bicycle])(child)
    objects.add_clutter(node, 0.9 * width, 0.9 * length, rng.choice([0, 3, 10]), 0.35)
    return merge_node(environment, node)


def build_table_top(rng: Rng, focal: float) -> Environment:
    """Build objects on a table, a counter or the floor, viewed at any elevation from level to overhead."""
    distance = min(focal * rng.log_uniform(0.6, 2), 3)
    node, environment = sample_background(rng, distance, 0.08)
    top, width, depth = (rng.choice([0, 0.45, 0.75, 0.75, 0.9]), rng.uniform(0.5, 1.3), rng.uniform(0.3, 0.7))
    if top:
        surface = rng.choice([sample_wood_or_plain, sample_wood_or_plain, sample_cloth, sample_any])(rng)
        thickness = rng.choice([0.02, 0.02, top / 2])
        node.add(BOX, (0, top - thickness, 0), (width, thickness, depth), surface)
        for x, z in furniture.CORNERS:
            node.add_upright(BOX, (0.025, top / 2 - 0.01, 0.025), surface, (0.9 * x * width, 0, 0.85 * z * depth))
    if rng.bernoulli(0.35):
        wall = rng.choice(
            [sample_plain(rng), sample_masonry(rng), sample_printed_material(rng, rng.log_uniform(0.6, 2))]
        )
        node.add_upright(BOX, (2.5, 1.2, 0.02), wall, (0, 0, -depth - 0.02))
    count = rng.choice([2, 5, 10, 20])
    objects.add_clutter(node.create_child(0, top, 0), 0.7 * width, 0.75 * depth, count, rng.log_uniform(0.1, 0.3))
    elevations = (0.9, 1.5) if rng.bernoulli(0.2) and distance < 1.5 else (0.1, 0.85)
    return frame_subject(environment, node, top + 0.08, distance, elevations)


def build_single_object(rng: Rng, focal: float) -> Environment:
    """Build one object that fills much of the frame, with a few others around it."""
    distance = focal * rng.log_uniform(1.3, 3)
    node, environment = sample_background(rng, distance, 0.2)
    builders = [*FURNITURE, objects.add_bicycle, objects.add_plant, objects.add_slatted_frame]
    builders += [objects.add_rack, objects.add_wires]
    builders += [furniture.add_couch, furniture.add_chair, objects.add_appliance, objects.add_vessel]
    rng.choice(builders)(node.rotate(rng.gauss(0, 0.6)).with_scale(rng.log_uniform(0.8, 1.2)))
    for _ in range(rng.randint(0, 4)):
        rng.choice(builders)(node.create_child(rng.symmetric(1.6), 0, rng.uniform(-1.5, 0.2), rng.gauss(0, 0.8)))
    objects.add_clutter(node, 1.5, 1, rng.choice([0, 3, 8]), 0.3)
    return frame_subject(environment, node, rng.uniform(0.4, 0.75), distance, (0, min(0.6, 1.4 / distance)))


def build_portrait(rng: Rng, focal: float) -> Environment:
    """Build a person or an animal, framed from the full figure to the face alone."""
    is_human = rng.bernoulli(0.55)
    size = rng.uniform(0.9, 1.08) if is_human else rng.log_uniform(0.45, 1.3)
    view_width = size * (rng.log_uniform(0.55, 4) if is_human else rng.log_uniform(0.8, 3))
    node, environment = sample_background(rng, focal * view_width, 0.5)
    (add_human if is_human else add_animal)(node.rotate(rng.gauss(0, 0.8)).with_scale(size), detailed=True)
    max_height = max(row[2] for row in node.rows) - node.origin[1]
    for _ in range(rng.choice([0, 0, 1, 4])):
        add_figure = rng.choice([add_human, add_human, add_animal])
        add_figure(node.create_child(rng.symmetric(2), 0, -rng.log_uniform(0.3, 4), rng.angle()))
    elevations = (-0.12, 0.25) if is_human else (0, 0.7)
    subject_height = max(max_height - 0.25 * view_width, max_height / 2)
    return frame_subject(environment, node, subject_height, focal * view_width, elevations)


def build_flat_lay(rng: Rng, focal: float) -> Environment:
    """Build objects that lie on a surface, viewed from above."""
    distance = min(focal * rng.log_uniform(0.6, 2.5), 2)
    node, environment = sample_background(rng, distance, 0.25)
    top, view_width = rng.choice([0.02, 0.3]), distance / focal
    for layer in range(rng.randint(1, 3)):
        half_size = (view_width * rng.uniform(0.3, 1.2) / (1 + layer), top / 2, view_width * rng.uniform(0.3, 1))
        mat = node.create_child(rng.symmetric(0.2 * view_width), 0.003 * layer, 0, rng.symmetric(0.3))
        mat.add_upright(BOX, half_size, rng.choice([sample_plain, materials.sample_wood, sample_any])(rng))
    for _ in range(rng.randint(2, 14)):
        x, z = rng.symmetric(0.3 * view_width), rng.symmetric(0.25 * view_width)
        size = view_width * rng.log_uniform(0.07, 0.25)
        child = node.create_child(x, top, z, rng.angle()).with_scale(size)
        rng.choice([objects.add_lying_object] * 2 + [objects.add_paper, rng.choice(objects.SMALL_OBJECTS)])(child)
    return frame_subject(environment, node, top, distance, (0.7, 1.5))


def build_workplace(rng: Rng, focal: float) -> Environment:
    """Build large, closely spaced devices with little colour contrast to their background."""
    distance = min(focal * rng.log_uniform(0.8, 2), 4)
    node, environment = sample_background(rng, distance, 0)
    top, surface, depth = rng.uniform(0.4, 0.9), sample_wood_or_plain(rng), rng.uniform(0.4, 0.8)
    node.add(BOX, (0, top - 0.03, 0), (1.6, 0.03, depth), surface)
    node.add_upright(BOX, (1.5, top / 2 - 0.03, 0.7 * depth), surface)
    wall_material = sample_plain(rng)
    node.add_upright(BOX, (2, 1.2, 0.02), wall_material, (0, 0, -depth))
    for layer in range(rng.randint(0, 4)):
        centre, size = (rng.symmetric(1), top + rng.uniform(0.3, 1), -depth), rng.log_uniform(0.1, 0.5)
        node.add(BOX, centre, (size, 1.3 * size, 0.022 + layer / 1000), sample_printed_material(rng, 2.5 * size))
    for _ in range(rng.randint(2, 7)):
        case = node.create_child(rng.symmetric(0.9), top, rng.symmetric(0.6 * depth), rng.symmetric(0.7))
        case_material = wall_material._replace(gloss=rng.random()) if rng.bernoulli(0.6) else sample_plain(rng)
        objects.add_screen(case.with_scale(rng.log_uniform(0.25, 0.55)), case_material)
    objects.add_clutter(node.create_child(0, top, 0), 1, 0.8 * depth, rng.randint(2, 12), 0.2)
    return frame_subject(environment, node, top + 0.25, distance, (-0.05, 0.45))


def build_sofa(rng: Rng, focal: float) -> Environment:
    """Build an animal or a person among cushions."""
    distance = min(focal * rng.log_uniform(0.7, 2.5), 4)
    node, environment = sample_background(rng, distance, 0)
    furniture.add_couch(node.with_scale(1.15))
    for _ in range(rng.randint(1, 5)):
        cushion = node.create_child(rng.symmetric(0.9), 0.5, rng.uniform(-0.3, 0.2))
        objects.add_heap(cushion.with_scale(rng.uniform(0.4, 0.8)))
    if rng.bernoulli(0.7):
        seat = node.create_child(rng.symmetric(0.2), 0.55, 0.2, rng.angle())
        add_animal(seat.with_scale(rng.log_uniform(0.4, 0.8)), detailed=True)
    else:
        add_human(node.create_child(rng.symmetric(0.3), -0.25, 0.1, rng.symmetric(0.5)), detailed=True)
    return frame_subject(environment, node, 0.8, distance, (0, 0.6))


def build_corridor(rng: Rng, focal: float) -> Environment:
    """Build a view along a corridor, through successive partitions with doorways."""
    width, length = rng.log_uniform(0.9, 3.5), rng.log_uniform(4, 16)
    node, environment = build_interior(rng, width, length)
    paint, trim, z = sample_plain(rng), sample_wood_or_plain(rng), rng.log_uniform(1, 4) - 0.85 * length
    while z < length - 1:
        middle, half_width = rng.symmetric(0.5 * width), rng.uniform(0.4, max(0.5, 0.6 * width))
        height = rng.choice([1.4, 4, 4, 4])
        doorway = node.create_child(middle, 0, z)
        for side in (-1, 1):
            if rng.bernoulli(0.8):
                doorway.add_upright(BOX, (width, height / 2, 0.07), paint, (side * (half_width + width), 0, 0))
                doorway.add_upright(BOX, (0.04, min(height / 2, 1.05), 0.09), trim, (side * half_width, 0, 0))
        if height > 2 and rng.bernoulli(0.7):
            doorway.add_upright(BOX, (2 * width, 1, 0.069), paint, (0, 2.1, 0))
            door = doorway.create_child(half_width, 0, 0, rng.sign() * rng.uniform(0.9, 2.2))
            door.add_upright(BOX, (0.4, 1.02, 0.02), trim, (-0.4, 0, 0))
        z += rng.log_uniform(2, 9)

    def sample_viewpoint() -> tuple[Vector, Vector]:
        eye = (rng.symmetric(0.5 * width), rng.uniform(1.1, 1.75), -0.85 * length)
        return eye, (rng.gauss(0, 1), rng.uniform(0.5, 1.7), eye[2] + 5)

    return replace(merge_node(environment, node), sample_viewpoint=sample_viewpoint)


def build_crowd(rng: Rng, focal: float) -> Environment:
    """Build several people at different distances, some cropped by the frame."""
    distance = min(focal * rng.log_uniform(2, 7), 9)
    node, environment = sample_background(rng, distance, 0.4)
    for _ in range(rng.randint(2, 6)):
        z = rng.uniform(-0.5, 0.6 * distance)
        add_human(node.create_child(rng.symmetric(0.5 * (distance - z) / focal), 0, z, rng.angle()))
    for _ in range(rng.randint(0, 3)):
        rng.choice(FURNITURE)(node.create_child(rng.symmetric(2), 0, rng.uniform(-0.5, 1), rng.angle()))
    return frame_subject(environment, node, rng.uniform(0.9, 1.3), distance, (0, 0.12))


STILL_ENVIRONMENTS: dict[str, Callable[[Rng, float], Environment]] = {
    "room": build_room,
    "passage": build_corridor,
    "table": build_table_top,
    "flat_lay": build_flat_lay,
    "workplace": build_workplace,
    "thing": build_single_object,
    "portrait": build_portrait,
    "sofa": build_sofa,
    "gathering": build_crowd,
    "road": build_road,
    "roadside": build_roadside,
    "plain": build_flat_ground,
    "view": build_vista,
    "avenue": build_avenue,
    "hall": build_hall,
}
"""Each builder takes the focal length relative to the longer side. The keys seed `render_random_still`."""
