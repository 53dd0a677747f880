"""Indoor objects. Each has its base at the origin of `node` and faces +z."""

from collections.abc import Callable

from ugg4d.data.procedural import materials
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.world import Material, Shape

BOX, BALL, TUBE, CONE = Shape.BOX, Shape.BALL, Shape.TUBE, Shape.CONE
CORNERS = ((-1, -1), (-1, 1), (1, -1), (1, 1))


def add_small_object(node: SceneNode, size: float) -> None:
    """Add a bottle, a stack, a screen, a wire or a single solid of about `size` metres."""
    rng, material = node.rng, materials.sample_any(node.rng, 2 * size)
    selector = rng.random()
    if selector < 0.2:
        radius, height = size * rng.uniform(0.2, 0.5), size * rng.uniform(0.4, 1.1)
        node.add_upright(TUBE, (radius, height, radius), material)
        node.add(rng.choice([BALL, CONE]), (0, 2 * height, 0), (radius, radius, radius), material)
        node.add_rod((0, height, 0), (0, rng.uniform(2, 3) * height, 0), radius / 3, materials.sample_plain(rng))
    elif selector < 0.4:
        for layer in range(rng.randint(1, 4)):
            child = node.create_child(0, layer * size / 4, 0, rng.symmetric(0.5))
            child.add_upright(BOX, (size, size / 8, size * rng.uniform(0.6, 0.8)), materials.sample_any(rng, size))
    elif selector < 0.5:
        node.add_upright(BOX, (size / 4, size / 2, size / 12), material)
        screen = materials.sample_poster(rng, size) if rng.bernoulli(0.6) else materials.GLASS
        node.add(BOX, (0, 1.8 * size, size / 8), (2 * size, 1.3 * size, size / 15), screen, (-0.1, 0, 0))
    elif selector < 0.6:
        start = (0.0, 0.0, 0.0)
        for _ in range(rng.randint(2, 5)):
            end = (rng.symmetric(1.5 * size), rng.uniform(0, 3 * size), rng.symmetric(1.5 * size))
            node.add_rod(start, end, size / 15, material)
            start = end
    else:
        half_size = rng.log_uniform3(0.25 * size, 1.2 * size)
        tilt = rng.symmetric3(0.7, 0, 0.7) if rng.bernoulli(0.25) else (0, 0, 0)
        node.add(rng.choice([BOX, BOX, BALL, TUBE]), (0, half_size[1], 0), half_size, material, tilt)


def add_small_objects(node: SceneNode, width: float, depth: float, count: int, size: float = 0.1) -> None:
    """Scatter `count` small objects over the rectangle with half extents `width` and `depth`."""
    rng = node.rng
    for _ in range(count):
        child = node.create_child(rng.symmetric(width), 0, rng.symmetric(depth), rng.symmetric(1))
        add_small_object(child, size * rng.log_uniform(0.5, 1.4))


def _add_legs(node: SceneNode, width: float, height: float, depth: float, material: Material) -> None:
    radius, splay = node.rng.log_uniform(0.01, 0.04), node.rng.choice([1, 1, 1.2])
    for x, z in CORNERS:
        node.add_rod((splay * x * width, 0, splay * z * depth), (x * width, height - 0.03, z * depth), radius, material)


def add_table(node: SceneNode, height: float | None = None, object_count: int | None = None) -> None:
    rng, material = node.rng, materials.sample_wood_or_plain(node.rng)
    width, depth, height = rng.uniform(0.45, 1.1), rng.uniform(0.35, 0.6), height or rng.uniform(0.4, 0.9)
    node.add(TUBE if rng.bernoulli(0.2) else BOX, (0, height - 0.02, 0), (width, 0.02, depth), material)
    _add_legs(node, 0.7 * width, height, 0.7 * depth, material)
    add_small_objects(node.create_child(0, height, 0), 0.75 * width, 0.75 * depth, object_count or rng.randint(0, 7))
    for _ in range(rng.randint(0, 3)):
        side = node.rotate(rng.choice([0, 3.14]))
        add_chair(side.create_child(rng.symmetric(width), 0, -depth - 0.15, rng.symmetric(0.6)))


def add_chair(node: SceneNode) -> None:
    rng, material = node.rng, materials.sample_wood_or_plain(node.rng)
    width, top = rng.uniform(0.19, 0.27), rng.uniform(0.8, 1.1)
    node.add(rng.choice([BOX, TUBE]), (0, 0.45, 0), (width, 0.03, width), materials.sample_cloth(rng))
    _add_legs(node, 0.85 * width, 0.45, 0.85 * width, material)
    slat_count = rng.randint(1, 4)
    for slat in range(slat_count + 1):
        x = 0.85 * width * (2 * slat / slat_count - 1)
        node.add_rod((x, 0.45, -width), (x, top, -width - 0.06), 0.013, material)
    backrest = (width, rng.log_uniform(0.04, 0.25), 0.025)
    node.add(BOX, (0, top - backrest[1] / 2, -width - 0.05), backrest, material, (-0.1, 0, 0))


def add_couch(node: SceneNode) -> None:
    """Add a sofa or a bed."""
    rng, material = node.rng, materials.sample_cloth(node.rng)
    width, depth = rng.uniform(0.45, 1.1), rng.choice([0.45, 0.45, 1.0])
    node.add_upright(BOX, (width, 0.2, depth), material, (0, 0.05, depth - 0.4))
    node.add(BALL, (0, 0.44, depth - 0.4), (width, 0.1, depth), material)
    node.add_upright(BOX, (width, rng.uniform(0.4, 0.55), 0.1), material, (0, 0, -0.35))
    for side in (-1, 1):
        node.add_rod((side * width, 0.5, -0.3), (side * width, 0.5, 0.4), 0.11, material)
        cushion = (rng.symmetric(0.8 * width), 0.68, -0.12)
        node.add(BALL, cushion, (0.26, 0.22, 0.1), materials.sample_cloth(rng), rng.symmetric3(0.6, 0.4, 0.5))


def add_cabinet(node: SceneNode) -> None:
    rng, material = node.rng, materials.sample_wood_or_plain(node.rng)
    door_count, height = rng.randint(1, 5), rng.choice([0.3, 0.45, 0.45, 1.0])
    width, handle = 0.27 * door_count, materials.sample_plain(rng)
    node.add_upright(BOX, (width, height, 0.3), material)
    node.add_upright(BOX, (width + 0.02, 0.02, 0.33), materials.sample_any(rng), (0, 2 * height, 0))
    for door in range(door_count):
        x = 0.54 * door + 0.27 - width
        node.add_upright(BOX, (0.25, height - 0.06, 0.015), material, (x, 0.08, 0.31))
        node.add_rod((x + 0.18, height, 0.35), (x + 0.18, height + 0.15, 0.35), 0.01, handle)
    add_small_objects(node.create_child(0, 2 * height + 0.04, 0), 0.9 * width, 0.2, rng.randint(0, 2 * door_count))
    if height < 0.5 and rng.bernoulli(0.4):
        node.add_upright(BOX, (width, 0.35, 0.17), material, (0, 1.5, -0.2))


def add_shelves(node: SceneNode) -> None:
    rng, material = node.rng, materials.sample_wood_or_plain(node.rng)
    width, gap, shelf_count = rng.uniform(0.35, 1), rng.uniform(0.32, 0.5), rng.randint(3, 5)
    for side in (-1, 1):
        node.add_upright(BOX, (0.015, gap * shelf_count / 2, 0.18), material, (side * width, 0, -0.15))
    for level in range(1, shelf_count + 1):
        shelf = node.create_child(0, level * gap, -0.15)
        shelf.add(BOX, (0, -0.015, 0), (width, 0.015, 0.18), material)
        add_small_objects(shelf, 0.85 * width, 0.05, rng.randint(0, 3), 0.09)
        start = rng.uniform(-width, width - 0.5)
        for book in range(rng.choice([0, 4, 8])):
            half_size = (0.024, rng.uniform(0.09, 0.14), rng.uniform(0.08, 0.12))
            shelf.add_upright(BOX, half_size, materials.sample_plain(rng), (start + 0.05 * book, 0, 0))


def add_lamp(node: SceneNode) -> None:
    rng, metal = node.rng, materials.sample_plain(node.rng)
    height, radius = rng.uniform(1, 1.8), rng.uniform(0.12, 0.28)
    node.add_upright(TUBE, (0.15, 0.015, 0.15), metal)
    node.add_rod((0, 0, 0), (0, height, 0), 0.013, metal)
    shade = materials.sample_cloth(rng)._replace(emission=rng.choice([0, 2]))
    node.add(rng.choice([CONE, TUBE, BALL]), (0, height, 0), (radius, 0.16, radius), shade)


def add_house_plant(node: SceneNode) -> None:
    rng, foliage = node.rng, materials.sample_foliage(node.rng, period=1)
    height = rng.uniform(0.6, 1.6)
    node.add_upright(TUBE, (0.16, 0.16, 0.16), materials.sample_plain(rng))
    shape, half_size = rng.choice([(Shape.LEAVES, (0.2, 0.2, 0.2)), (BALL, (0.07, 0.008, 0.2))])
    for _ in range(rng.randint(4, 10)):
        tip = (rng.symmetric(0.35), height * rng.uniform(0.5, 1), rng.symmetric(0.35))
        node.add_rod((0, 0.3, 0), tip, 0.007, foliage)
        node.add(shape, tip, half_size, foliage, rng.symmetric3(1, 3, 0.5))


def add_stairs(node: SceneNode) -> None:
    rng, material = node.rng, materials.sample_any(node.rng, 2)
    width, step_count = rng.uniform(0.5, 1.2), rng.randint(3, 12)
    for step in range(step_count):
        node.add_upright(BOX, (width, 0.09 * (step + 1), 0.14), material, (0, 0, -0.28 * step))
        node.add_rod((width, 0.18 * step, -0.28 * step), (width, 1 + 0.18 * step, -0.28 * step), 0.012, material)
    node.add_rod((width, 1, 0), (width, 0.82 + 0.18 * step_count, 0.28 - 0.28 * step_count), 0.025, material)


def add_boxes(node: SceneNode) -> None:
    add_small_objects(node, 0.5, 0.4, node.rng.randint(1, 4), 0.27)


def add_person(node: SceneNode) -> None:
    rng = node.rng
    skin = materials.sample_plain(rng, materials.sample_colour(rng, (0.04, 0.08), (0.3, 0.55), (0.35, 0.95)))
    shirt, trousers, scale = materials.sample_cloth(rng), materials.sample_cloth(rng), rng.uniform(0.85, 1.08)
    hips, shoulders, stride = 0.9 * scale, 1.42 * scale, rng.symmetric(0.35)
    for side in (-1, 1):
        knee, foot = (0.1 * side, hips / 2, 0.06 + 0.6 * side * stride), (0.11 * side, 0.05, side * stride)
        elbow = (0.27 * side, shoulders - 0.28, rng.symmetric(0.15))
        hand = (side * rng.uniform(0.1, 0.4), elbow[1] + rng.uniform(-0.28, 0.1), rng.uniform(0, 0.3))
        node.add_rod((0.09 * side, hips, 0), knee, 0.08, trousers)
        node.add_rod(knee, foot, 0.06, trousers)
        node.add(BALL, (foot[0], 0.04, foot[2] + 0.05), (0.055, 0.05, 0.14), materials.RUBBER)
        node.add_rod((0.19 * side, shoulders - 0.03, 0), elbow, 0.05, shirt)
        node.add_rod(elbow, hand, 0.037, skin)
    node.add(TUBE, (0, (hips + shoulders) / 2, 0), (0.18, (shoulders - hips) / 2, 0.12), shirt)
    node.add(BALL, (0, shoulders - 0.02, 0), (0.23, 0.09, 0.125), shirt)
    node.add(BALL, (0, shoulders + 0.18, 0.01), (0.085, 0.12, 0.1), skin)
    hair = materials.sample_plain(rng, materials.sample_colour(rng, materials.EARTH_HUE, (0.2, 0.6), (0.08, 0.5)))
    node.add(BALL, (0, shoulders + 0.22, -0.02), (0.095, 0.1, 0.105), hair)


type ObjectBuilder = Callable[[SceneNode], None]
# Repeated entries are sampled more often.
WALL_OBJECTS: list[ObjectBuilder] = [add_cabinet, add_cabinet, add_shelves, add_shelves]
WALL_OBJECTS += [add_couch, add_table, add_lamp, add_house_plant, add_boxes]
FREE_STANDING_OBJECTS: list[ObjectBuilder] = [add_table, add_table, add_table, add_chair, add_chair]
FREE_STANDING_OBJECTS += [add_couch, add_boxes, add_boxes, add_house_plant, add_lamp]
