"""Objects with thin parts: handles, spokes, slats, leaves, cables. Each is about 1 unit tall and faces +z."""

import math

from ugg4d.data.procedural import furniture, materials
from ugg4d.data.procedural.furniture import BALL, BOX, CONE, CORNERS, TUBE, ObjectBuilder
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.stills.creatures import add_animal
from ugg4d.data.procedural.stills.primitives import (
    add_curve,
    add_ring,
    add_sphere,
    interpolate_point,
    sample_direction,
    shift_point,
)
from ugg4d.data.procedural.stills.textures import DetailTexture, sample_detail_material, sample_printed_material
from ugg4d.data.procedural.world import Material


def _sample_surface_material(node: SceneNode) -> Material:
    """Return paint or a printed label."""
    rng = node.rng
    if rng.bernoulli(0.6):
        return materials.sample_plain(rng)
    return sample_printed_material(rng, node.scale * rng.log_uniform(0.8, 2.5))


def _sample_metal(rng: Rng) -> Material:
    grey = rng.log_uniform(0.02, 0.7)
    return materials.sample_plain(rng, (grey, grey, grey))._replace(gloss=1)


def add_vessel(node: SceneNode) -> None:
    """Add a bottle, a vase, a mug or a kettle."""
    rng, material = node.rng, _sample_surface_material(node)
    radius, height = rng.uniform(0.15, 0.45), rng.uniform(0.25, 0.42)
    node.add_upright(rng.choice([TUBE, TUBE, BALL]), (radius, height, radius), material)
    node.add_upright(TUBE, (0.6 * radius, 0.03, 0.6 * radius), material)
    if rng.bernoulli(0.5):
        node.add(BALL, (0, 1.9 * height, 0), (0.97 * radius, 0.7 * radius, 0.97 * radius), material)
        neck, top = radius * rng.uniform(0.2, 0.5), 2 * height + rng.uniform(0.15, 0.45)
        node.add_rod((0, height, 0), (0, top, 0), neck, material)
        node.add(TUBE, (0, top, 0), (1.25 * neck, 0.05, 1.25 * neck), materials.sample_plain(rng))
    else:
        add_ring(node, (0, 2 * height, 0), (0.9 * radius, 0, 0), (0, 0, 0.9 * radius), 0.025, material)
    if rng.bernoulli(0.5):
        start, end = (0.8 * radius, 0.5 * height, 0), (0.8 * radius, 1.7 * height, 0)
        add_curve(node, start, (radius + 0.55, 1.4 * height, 0), end, 0.035, material)
    if rng.bernoulli(0.25):
        tip = (-radius - 0.35, 2 * height, 0)
        add_curve(node, (0, 0.7 * height, 0), (-radius - 0.2, 0.6 * height, 0), tip, 0.05, material)


def add_appliance(node: SceneNode) -> None:
    """Add a case with panels, keys and a cable."""
    rng, case = node.rng, materials.sample_plain(node.rng)
    width, height, depth = rng.uniform(0.3, 0.8), rng.log_uniform(0.08, 0.5), rng.log_uniform(0.1, 0.55)
    lift = rng.choice([0, 0, 0.25])
    node.add_upright(BOX, (0.12, lift / 2 + 0.01, 0.06), case)
    node.add_upright(BOX, (width, height, depth), case, (0, lift, 0))
    for layer in range(rng.randint(1, 5)):
        surface = _sample_surface_material(node)
        grid = sample_detail_material(rng, DetailTexture.GRID, case.accent, 0.9, node.scale)
        face = rng.choice([materials.GLASS, surface, grid])
        x, y = rng.uniform(0.2, 0.92), rng.uniform(0.2, 0.92)
        centre = (rng.symmetric(1 - x) * width, lift + height * (1 + rng.symmetric(1 - y)), 0)
        node.add(BOX, centre, (x * width, y * height, depth + 0.004 * (layer + 1)), face)
    keys = sample_detail_material(rng, DetailTexture.GRID, materials.sample_muted_colour(rng), 0.9, node.scale * 1.5)
    node.add_upright(BOX, (0.9 * width, 0.01, 0.8 * depth), rng.choice([case, keys]), (0, lift + 2 * height, 0))
    if rng.bernoulli(0.5):
        end = (rng.symmetric(2), 0, rng.symmetric(1.5))
        add_curve(node, (0, height, -depth), (rng.symmetric(1), 0, -depth - 0.8), end, 0.015, materials.RUBBER, 8)


def add_screen(node: SceneNode, case: Material) -> None:
    """Add a monitor, a microwave or a printer."""
    rng = node.rng
    width, height, depth = rng.uniform(0.35, 0.7), rng.uniform(0.3, 0.42), rng.log_uniform(0.03, 0.45)
    lift, foot = rng.choice([0, 0.1, 0.25]), rng.choice([0.06, 1.1 * width])
    node.add_upright(BOX, (foot, lift / 2 + 0.01, min(foot, 0.4)), case)
    node.add_upright(BOX, (width, height, depth), case, (0, lift, 0))
    face = rng.choice([materials.GLASS, materials.GLASS, sample_printed_material(rng, 1.5 * node.scale)])
    node.add(BOX, (0, lift + height, 0.01), (width - 0.07, height - 0.07, depth), face)
    if rng.bernoulli(0.5):
        keys = sample_detail_material(rng, DetailTexture.GRID, case.accent, rng.uniform(0.3, 0.9), node.scale)
        node.add(BOX, (0, 0.03, depth + 0.45), (0.55, 0.025, 0.18), keys, (0.12, rng.symmetric(0.2), 0))


def add_lying_object(node: SceneNode) -> None:
    """Add a bottle, a box or a tool on its side."""
    rng, material = node.rng, _sample_surface_material(node)
    radius, length = rng.log_uniform(0.08, 0.3), rng.uniform(0.3, 0.6)
    node.add_rod((0, radius, -length), (0, radius, length), radius, material, rng.choice([TUBE, BOX, BALL]))
    if rng.bernoulli(0.6):
        tip = (rng.choice([0, 0, 0.5]), radius, length + 0.4)
        node.add_rod((0, radius, 0), tip, radius * rng.uniform(0.2, 0.6), materials.sample_plain(rng))


def add_cartons(node: SceneNode) -> None:
    rng, level = node.rng, 0.0
    for _ in range(rng.choice([1, 1, 2, 3])):
        half_size = (rng.uniform(0.3, 0.6), rng.log_uniform(0.04, 0.5), rng.log_uniform(0.12, 0.45))
        child = node.create_child(rng.symmetric(0.1), level, 0, rng.symmetric(0.4))
        palette = [_sample_surface_material(node), sample_printed_material(rng, node.scale * rng.log_uniform(1, 3))]
        child.add_upright(BOX, half_size, rng.choice(palette))
        level += 2 * half_size[1]


def add_paper(node: SceneNode) -> None:
    """Add a flat sheet, which has texture edges but no depth edge."""
    rng = node.rng
    half_size = (rng.uniform(0.5, 1.2), rng.uniform(0.002, 0.01), rng.uniform(0.5, 1.2))
    shape = rng.choice([BOX, BOX, TUBE])
    node.add_upright(shape, half_size, sample_printed_material(rng, node.scale * rng.log_uniform(1.2, 3)))


def add_heap(node: SceneNode) -> None:
    """Add overlapping ellipsoids that resemble cloth, a bag, fruit or a stone."""
    rng = node.rng
    material = sample_detail_material(rng, DetailTexture.FOLDS, materials.sample_muted_colour(rng), 0.7, 2 * node.scale)
    material = rng.choice([material, material, _sample_surface_material(node)])
    for _ in range(rng.randint(1, 8)):
        centre = (rng.symmetric(0.3), rng.uniform(0.1, 0.45), rng.symmetric(0.3))
        node.add(BALL, centre, rng.log_uniform3(0.15, 0.45), material, rng.symmetric3(3, 3, 3))


def add_machine(node: SceneNode, centre: Vector = (0, 0.45, 0), extent: Vector = (0.45, 0.3, 0.15)) -> None:
    """Add one object with many parts in different materials."""
    rng = node.rng
    metals = [_sample_metal(rng), _sample_metal(rng)]
    palette = [*metals, materials.RUBBER, _sample_surface_material(node), materials.sample_plain(rng)]
    node.add(BALL, centre, extent, palette[0])
    for _ in range(rng.randint(8, 30)):
        position = shift_point(centre, rng.symmetric3(*extent), 0.85)
        tilt = rng.choice([(0, 0, 0), (math.pi / 2, 0, 0), (0, 0, rng.angle())])
        half_size = rng.log_uniform3(0.12 * extent[1], 0.5 * extent[1])
        node.add(rng.choice([BOX, TUBE, TUBE, BALL]), position, half_size, rng.choice(palette), tilt)
    for _ in range(rng.randint(1, 5)):
        start, control, end = (shift_point(centre, rng.symmetric3(*extent), factor) for factor in (0.8, 2, 1.4))
        add_curve(node, start, control, end, rng.log_uniform(0.006, 0.025), rng.choice(palette), 5)
    node.add_rod((0, 0, 0), centre, 0.03, palette[1])


def add_bicycle(node: SceneNode) -> None:
    """Add a bicycle or a motorcycle."""
    rng, paint, metal = node.rng, materials.sample_plain(node.rng), _sample_metal(node.rng)
    motor = rng.bernoulli(0.5)
    hubs, seat, stem = [(-0.55, 0.32, 0), (0.55, 0.32, 0)], (-0.2, 0.82, 0), (0.35, 0.9, 0)
    for hub in hubs:
        wheel_points = add_ring(node, hub, (0.29, 0, 0), (0, 0.29, 0), 0.055 if motor else 0.02, materials.RUBBER)
        node.add(TUBE, hub, (0.04 + 0.08 * motor, 0.04, 0.04 + 0.08 * motor), metal, (math.pi / 2, 0, 0))
        for point in wheel_points[:: rng.choice([1, 2])]:
            node.add_rod(hub, point, 0.01 if motor else 0.003, metal)
    crank = (-0.08, 0.28, 0)
    for start, end in ((hubs[0], seat), (hubs[0], crank), (crank, seat), (crank, stem), (seat, stem), (stem, hubs[1])):
        node.add_rod(start, end, 0.018, paint)
    node.add(BALL, shift_point(seat, (0, 0.03, 0)), (0.13 + 0.2 * motor, 0.04 + 0.04 * motor, 0.11), materials.RUBBER)
    for side in (-1, 1):
        add_curve(node, stem, (0.33, 1.1, 0.1 * side), (0.22, 1.03, 0.33 * side), 0.013, metal, 4)
    if motor:
        node.add(BALL, (0.14, 0.8, 0), (0.26, 0.12, 0.14), paint._replace(gloss=1))
        add_machine(node, (-0.03, 0.47, 0), (0.33, 0.22, 0.13))


def add_plant(node: SceneNode) -> None:
    rng = node.rng
    leaf_material = materials.sample_plain(rng, materials.sample_colour(rng, (0.16, 0.38), (0.35, 0.8), (0.25, 0.7)))
    leaf_material, wood = (
        leaf_material._replace(noise_contrast=1.0),
        rng.choice([leaf_material, materials.sample_rock(rng, 0.5)]),
    )
    petal = rng.choice([leaf_material, leaf_material, leaf_material, materials.sample_plain(rng)])
    pot = rng.uniform(0.09, 0.2)
    node.add_upright(rng.choice([TUBE, TUBE, BOX, BALL]), (pot, 0.13, pot), _sample_surface_material(node))
    length, width = rng.log_uniform(0.06, 0.35), rng.log_uniform(0.012, 0.06)
    for _ in range(rng.randint(3, 9)):
        fork = (0, 0.25, 0)
        tip = shift_point(fork, sample_direction(rng, (0, 1, 0), 0.45), rng.uniform(0.35, 0.8))
        add_curve(node, fork, (0.2 * tip[0], tip[1], 0.2 * tip[2]), tip, rng.log_uniform(0.004, 0.016), wood, 4)
        for leaf in range(round(rng.uniform(0.8, 2) / length**0.9) + 1):
            root = interpolate_point(tip, (0.35 * tip[0], 0.85 * tip[1], 0.35 * tip[2]), rng.random() * bool(leaf))
            end = shift_point(root, sample_direction(rng, (tip[0], 0.3, tip[2]), 0.7), length)
            node.add_rod(root, end, width, petal if leaf < 3 else leaf_material, BALL, 6)


def add_slatted_frame(node: SceneNode) -> None:
    """Add a bench, a garden chair, a crate, a ladder or a railing."""
    rng, material = node.rng, materials.sample_wood_or_plain(node.rng)
    width, depth, seat = rng.uniform(0.22, 0.8), rng.uniform(0.2, 0.35), rng.uniform(0.3, 0.5)
    lean, shape, post = rng.uniform(0, 0.35), rng.choice([BOX, TUBE]), rng.log_uniform(0.012, 0.04)
    slat_count, cover, upright = rng.randint(2, 9), rng.uniform(0.2, 0.9), rng.bernoulli(0.6)
    arms = rng.bernoulli(0.5)
    for x, z in CORNERS:
        node.add_rod((x * width, 0, z * depth), (x * width, seat + 0.2 * arms, z * depth), post, material, shape)
    for side in (-width, width):
        node.add_rod((side, seat, -depth), (side, 1, -depth - lean), post, material, shape)
        node.add(BOX, (side, seat + 0.2 if arms else seat / 2, 0), (1.5 * post, 0.012, 1.15 * depth), material)
    node.add_rod((-width, 1, -depth - lean), (width, 1, -depth - lean), post, material, shape)
    for slat in range(slat_count):
        position = (2 * slat + 1) / slat_count - 1
        node.add(BOX, (0, seat, position * depth), (width, 0.012, (0.5 + cover / 2) * depth / slat_count), material)
        if upright:
            foot, top = (position * width, seat, -depth), (position * width, 1, -depth - lean)
            node.add_rod(foot, top, cover * width / slat_count, material, BOX, 3)
        else:
            centre = interpolate_point((0, seat, -depth), (0, 1, -depth - lean), (position + 1) / 2)
            node.add(BOX, centre, (width, cover * (1 - seat) / 2 / slat_count, 0.01), material, (-lean, 0, 0))


def add_stand(node: SceneNode) -> None:
    """Add an office chair, a stool, a tripod or a lamp."""
    rng, metal, top = node.rng, _sample_metal(node.rng), _sample_surface_material(node)
    leg_count, hub, selector = rng.randint(3, 5), rng.choice([0.08, 0.08, 0.5]), rng.random()
    for leg in range(leg_count):
        angle = math.tau * leg / leg_count
        node.add_rod((0.3 * math.sin(angle), 0.02, 0.3 * math.cos(angle)), (0, hub, 0), 0.016, metal)
    node.add_rod((0, hub, 0), (0, 0.5, 0), 0.022, metal)
    if selector < 0.55:
        node.add(rng.choice([BALL, BOX]), (0, 0.5, 0), (0.26, 0.05, 0.26), top)
        add_curve(node, (0, 0.45, 0), (0, 0.42, -0.35), (0, 0.8, -0.28), 0.02, metal, 4)
        node.add(rng.choice([BALL, BOX]), (0, 0.82, -0.25), (0.23, rng.uniform(0.12, 0.28), 0.04), top)
    else:
        tip = (rng.symmetric(0.4), rng.uniform(0.7, 1.1), rng.symmetric(0.4))
        add_curve(node, (0, 0.5, 0), (0, 1.15, 0), tip, 0.012, metal)
        node.add(rng.choice([CONE, BOX, BALL]), tip, rng.log_uniform3(0.07, 0.16), top, rng.symmetric3(1, 3, 1))


def add_wires(node: SceneNode) -> None:
    """Add curves that resemble tools, cutlery, twigs or a wire sculpture."""
    rng, material = node.rng, materials.sample_plain(node.rng)
    height = rng.choice([0.08, 1.0])
    for _ in range(rng.randint(1, 6)):
        start = (rng.symmetric(0.3), 0.03, rng.symmetric(0.3))
        control, end = ((rng.symmetric(0.7), rng.uniform(0.03, height), rng.symmetric(0.7)) for _ in range(2))
        add_curve(node, start, control, end, rng.log_uniform(0.01, 0.05), material, 5)
        add_sphere(node, end, rng.log_uniform(0.02, 0.12), materials.sample_plain(rng))


SMALL_OBJECTS: list[ObjectBuilder] = [add_vessel, add_cartons] * 3
SMALL_OBJECTS += [add_appliance, add_appliance, add_paper, add_heap, add_heap, add_machine, add_wires]


def add_clutter(node: SceneNode, width: float, depth: float, count: int, size: float) -> None:
    """Scatter `count` objects of about `size` over the rectangle with half extents `width` and `depth`."""
    rng = node.rng
    for _ in range(count):
        child = node.create_child(rng.symmetric(width), 0, rng.symmetric(depth), rng.symmetric(rng.choice([0.3, 3])))
        add_object = rng.choice(SMALL_OBJECTS if rng.bernoulli(0.9) else [add_plant, add_plant, add_stand, add_animal])
        add_object(child.with_scale(size * rng.log_uniform(0.5, 1.6)))


def add_rack(node: SceneNode) -> None:
    """Add full shelves, about 2 units tall."""
    rng, material = node.rng, materials.sample_wood_or_plain(node.rng)
    width, depth, gap = rng.uniform(0.4, 1), rng.uniform(0.15, 0.3), rng.uniform(0.35, 0.55)
    level_count, side = rng.randint(2, 4), rng.choice([0.02, depth])
    for x, z in CORNERS:
        node.add_upright(BOX, (0.015, gap * level_count / 2, side), material, (x * width, 0, z * (depth - side)))
    for level in range(level_count + 1):
        shelf = node.create_child(0, 0.06 + level * gap, 0)
        shelf.add(BOX, (0, -0.02, 0), (width, 0.02, depth), material)
        add_clutter(shelf, 0.85 * width, 0.5 * depth, rng.randint(1, 4), 0.5 * gap)


def add_desk(node: SceneNode) -> None:
    rng, top = node.rng, node.rng.uniform(0.45, 0.85)
    furniture.add_table(node, top, object_count=1)
    add_clutter(node.create_child(0, top, 0), 0.5, 0.3, rng.randint(1, 8), 0.2)
    for _ in range(rng.randint(0, 3)):
        add_seat = rng.choice([add_slatted_frame, add_stand])
        add_seat(node.rotate(rng.angle()).create_child(0, 0, -0.85, rng.symmetric(0.5)))
