"""People and animals for close-ups. Each has its base at the origin of `node` and faces +z."""

from ugg4d.data.procedural import materials
from ugg4d.data.procedural.furniture import BALL, BOX, CONE, TUBE
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.stills.primitives import (
    add_curve,
    add_fur,
    add_limb,
    add_ring,
    add_sphere,
    interpolate_point,
    sample_direction,
    shift_point,
)
from ugg4d.data.procedural.stills.textures import DetailTexture, sample_detail_material
from ugg4d.data.procedural.world import Material

_EYE = Material((0.01, 0.008, 0.005), (0.03, 0.02, 0.01), gloss=1)
_WHITE = Material((0.6, 0.55, 0.5), (0.7, 0.7, 0.65))


def _sample_fur_material(rng: Rng, period: float) -> Material:
    base = materials.sample_colour(rng, (0.04, 0.11), (0, 0.7), (0.12, 0.95))
    contrast = rng.uniform(0.3, 0.97)
    return sample_detail_material(rng, DetailTexture.FUR, base, contrast, period * rng.log_uniform(0.6, 2))


def _sample_garment_material(rng: Rng) -> Material:
    if rng.bernoulli(0.3):
        return materials.sample_cloth(rng)
    texture = rng.choice([DetailTexture.FOLDS] * 4 + [DetailTexture.STRIPES, DetailTexture.SIGN])
    base = materials.sample_muted_colour(rng)
    return sample_detail_material(rng, texture, base, rng.uniform(0.3, 0.9), rng.log_uniform(0.5, 1.3))


def add_human(node: SceneNode, detailed: bool = False) -> None:
    """Add a person about 1.7 m tall. `detailed` adds fingers, facial features and strands of hair."""
    rng = node.rng
    skin = materials.sample_plain(rng, materials.sample_colour(rng, (0.03, 0.08), (0.25, 0.55), (0.35, 0.95)))
    shirt, trousers, girth = _sample_garment_material(rng), _sample_garment_material(rng), rng.uniform(0.9, 1.3)
    hips = (0.0, rng.choice([0.92, 0.92, 0.92, 0.5]), 0.0)
    neck = shift_point(hips, sample_direction(rng, (0, 1, 0.05), 0.1), 0.56)
    for fraction, width, depth in ((0.05, 0.175, 0.125), (0.4, 0.165, 0.12), (0.68, 0.185, 0.125)):
        half_size = (width * girth, 0.2, depth * girth)
        node.add(BALL, interpolate_point(hips, neck, fraction), half_size, shirt if fraction > 0.1 else trousers)
    if rng.bernoulli(0.25):
        node.add(CONE, shift_point(hips, (0, 0.05, 0)), (0.3, 0.5, 0.25), shirt)
    if rng.bernoulli(0.2):
        backpack = shift_point(neck, (0, -0.3, -0.17))
        node.add(rng.choice([BOX, BALL]), backpack, (0.16, 0.22, 0.11), _sample_garment_material(rng))
    sleeve, shoe, stride = rng.choice([shirt, skin]), materials.sample_plain(rng), rng.symmetric(0.35)
    for side in (-1, 1):
        crouch = 0.95 - hips[1]
        knee = (side * rng.uniform(0.09, 0.17), 0.49, 0.04 + crouch + 0.6 * side * stride)
        ankle = (side * rng.uniform(0.08, 0.22), 0.08, 0.8 * crouch + side * stride)
        add_limb(node, shift_point(hips, (0.085 * side, 0, 0)), knee, 0.09 * girth, 0.06, trousers)
        add_limb(node, knee, ankle, 0.065, 0.045, trousers)
        node.add(BALL, shift_point(ankle, (0, -0.04, 0.06)), (0.055, 0.05, 0.14), shoe)
        shoulder = shift_point(neck, (0.18 * side * girth, -0.09, 0))
        elbow = shift_point(shoulder, sample_direction(rng, (0.4 * side, -1, 0.15), rng.choice([0.15, 0.6])), 0.29)
        forearm_direction = sample_direction(rng, (0, -0.5, 0.6), 0.5)
        wrist = shift_point(elbow, forearm_direction, 0.26)
        add_limb(node, shift_point(neck, (0, -0.06, 0)), shoulder, 0.07, 0.058, shirt)
        add_limb(node, shoulder, elbow, 0.058 * girth, 0.044, shirt)
        add_limb(node, elbow, wrist, 0.045, 0.028, sleeve)
        node.add_rod(wrist, shift_point(wrist, forearm_direction, 0.09), 0.042, skin, BALL, 2)
        for _ in range(5 * detailed):
            knuckle = shift_point(shift_point(wrist, forearm_direction, 0.07), rng.symmetric3(0.025, 0.025, 0.025))
            fingertip = shift_point(knuckle, sample_direction(rng, forearm_direction, 0.3), 0.075)
            node.add_rod(knuckle, fingertip, 0.009, skin)
    node.add_rod(shift_point(neck, (0, -0.05, 0)), shift_point(neck, (0, 0.08, 0.01)), 0.05, skin)
    _add_head(node.create_child(*shift_point(neck, (0, 0.14, 0.02)), rng.gauss(0, 0.5)), skin, detailed)


def _add_head(node: SceneNode, skin: Material, detailed: bool) -> None:
    rng, hair = node.rng, _sample_fur_material(node.rng, 0.3)
    node.add(BALL, (0, 0.015, 0), (0.078, 0.095, 0.095), skin)
    node.add(BALL, (0, -0.035, 0.025), (0.063, 0.08, 0.068), skin)
    scalp, half_size = (0, 0.04, -0.02), (0.087, 0.085, 0.1)
    node.add(BALL, scalp, half_size, hair)
    if long_hair := rng.bernoulli(0.35):
        node.add(BALL, (0, -0.05, -0.045), (0.105, 0.17, 0.08), hair)
    if rng.bernoulli(0.15):
        node.add(TUBE, (0, 0.07, 0.02), (rng.uniform(0.09, 0.17), 0.006, 0.15), _sample_garment_material(rng))
    if not detailed:
        return
    lips = skin._replace(accent=(0.7 * skin.accent[0], 0.35 * skin.accent[1], 0.4 * skin.accent[2]))
    node.add(BALL, (0, -0.012, 0.09), (0.014, 0.028, 0.02), skin, (-0.35, 0, 0))
    node.add(BALL, (0, -0.058, 0.083), (0.025, 0.008, 0.01), lips)
    glasses = rng.bernoulli(0.2)
    for side in (-1, 1):
        node.add(BALL, (0.031 * side, 0.012, 0.082), (0.014, 0.007, 0.008), _WHITE)
        add_sphere(node, (0.031 * side, 0.012, 0.086), 0.006, _EYE)
        node.add(BALL, (0.033 * side, 0.031, 0.084), (0.018, 0.004, 0.006), hair)
        node.add(BALL, (0.079 * side, -0.005, 0), (0.008, 0.028, 0.016), skin)
        if glasses:
            add_ring(node, (0.032 * side, 0.012, 0.103), (0.026, 0, 0), (0, 0.018, 0), 0.0025, _EYE)
    hair_length = 0.07 if long_hair else 0.025
    add_fur(node, shift_point(scalp, (0, 0.01, -0.02)), half_size, hair_length, 90, hair, (0, -0.6, -0.8))


def add_animal(node: SceneNode, detailed: bool = False) -> None:
    """Add a quadruped about 1 m long. `detailed` adds fur and whiskers."""
    rng = node.rng
    coat = _sample_fur_material(rng, 0.8)
    second_coat = rng.choice([coat, _sample_fur_material(rng, 0.8)])
    girth, length, leg = rng.uniform(0.11, 0.2), rng.uniform(0.2, 0.34), rng.uniform(0.15, 0.5)
    posture = rng.choice(["stands", "stands", "sits", "lies"])
    chest = (0.0, girth + leg * (posture != "lies"), length * (0.4 if posture == "sits" else 1))
    rump = (rng.symmetric(0.08), girth + leg * (posture == "stands"), -length * (0.5 if posture == "sits" else 1))
    head_radius = rng.uniform(0.08, 0.15)
    head = shift_point(chest, sample_direction(rng, (0, 0.9, 0.7), 0.25), girth + head_radius * rng.uniform(0.5, 1.8))
    node.add_rod(interpolate_point(rump, chest, -0.25), interpolate_point(rump, chest, 1.25), girth, coat, BALL)
    add_limb(node, chest, head, 0.8 * girth, 0.75 * head_radius, second_coat)
    fur_length = rng.choice([0, 0.02, 0.035, 0.07]) * detailed
    for centre, radius in (
        (chest, girth),
        (rump, 0.95 * girth),
        (interpolate_point(chest, rump, 0.5), girth),
        (head, head_radius),
    ):
        add_sphere(node, centre, radius, coat)
        tuft_length = fur_length * (0.5 if centre is head else 1)
        add_fur(node, centre, (radius, radius, radius), tuft_length, 70 * bool(fur_length), coat, (0, -0.6, -0.7))
    for joint in (chest, rump):
        for side in (-1, 1):
            top = shift_point(joint, (0.6 * girth * side, -0.2 * girth, 0))
            paw = (top[0], 0.03, top[2] + (rng.symmetric(0.5 * leg) if joint[1] > girth else girth + 0.1))
            knee = shift_point(interpolate_point(top, paw, 0.55), (0, 0, rng.symmetric(0.06)))
            add_limb(node, top, knee, 0.5 * girth, 0.24 * girth, coat)
            add_limb(node, knee, paw, 0.26 * girth, 0.2 * girth, second_coat)
            node.add(BALL, shift_point(paw, (0, 0, 0.02)), (0.28 * girth, 0.03, 0.36 * girth), second_coat)
    tip = shift_point(rump, sample_direction(rng, (0, 0.3, -1), 0.5), rng.uniform(0.25, 0.55))
    add_curve(node, rump, shift_point(rump, (0, rng.symmetric(0.15), -0.3)), tip, rng.log_uniform(0.012, 0.045), coat)
    _add_animal_face(node.create_child(*head, rng.gauss(0, 0.6)).with_scale(head_radius), coat, second_coat, detailed)


def _add_animal_face(node: SceneNode, coat: Material, second_coat: Material, detailed: bool) -> None:
    """Coordinates are relative to a skull of radius 1."""
    rng = node.rng
    snout, ear, upright_ears = rng.uniform(0.45, 1.1), rng.uniform(0.4, 0.8), rng.bernoulli(0.6)
    node.add(BALL, (0, -0.3, 0.65), (0.5, 0.42, snout), second_coat)
    add_sphere(node, (0, -0.2, 0.57 + snout), 0.15, _EYE)
    for side in (-1, 1):
        add_sphere(node, (0.38 * side, 0.22, 0.8), 0.15, _EYE)
        if upright_ears:
            node.add(CONE, (0.65 * side, 0.6 + 0.7 * ear, 0), (0.4, ear, 0.18), second_coat, (0, 0, -0.35 * side))
        else:
            node.add(BALL, (side, 0.6 - ear, 0), (0.2, 1.2 * ear, 0.42), second_coat, (0, 0, 0.3 * side))
        for _ in range(4 * detailed):
            root: Vector = (0.35 * side, -0.3, 0.4 + 0.8 * snout)
            node.add_rod(root, shift_point(root, sample_direction(rng, (side, -0.1, 0), 0.2), 1.1), 0.008, _WHITE)
