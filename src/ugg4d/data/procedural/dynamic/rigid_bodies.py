"""Cars, cyclists and arbitrary objects."""

import math

import numpy as np

from ugg4d.data.procedural import furniture, materials
from ugg4d.data.procedural.dynamic.body import ARM_LENGTHS, LEG_LENGTHS, SHOULDER_HEIGHT, Body
from ugg4d.data.procedural.dynamic.people import add_upper_body
from ugg4d.data.procedural.dynamic.rig import Bone
from ugg4d.data.procedural.furniture import BALL, BOX, CONE, TUBE
from ugg4d.data.procedural.outdoor_objects import add_vehicle
from ugg4d.data.procedural.stills import objects
from ugg4d.runtime.array_types import Series


def add_car(root: Bone, times: Series, speed: float) -> None:
    add_vehicle(root.node)


def add_cyclist(root: Bone, times: Series, speed: float) -> None:
    """Add a bicycle or a motorcycle, and a rider who pedals."""
    rng, body = root.node.rng, Body.sample(root.node.rng)
    objects.add_bicycle(root.node.rotate(-math.pi / 2))
    crank_angle = rng.angle() + 1.6 * speed * times
    torso = root.attach_bone((0, 0.95, -0.2), rng.uniform(0.25, 0.55))
    add_upper_body(torso, body, times)
    for side in (-1, 1):
        pedal_y, pedal_z = 0.36 + 0.15 * side * np.cos(crank_angle), -0.1 + 0.15 * side * np.sin(crank_angle)
        body.add_leg(
            *(bone.node for bone in root.attach_limb((0.12 * side, 0.95, -0.2), pedal_y, pedal_z, LEG_LENGTHS))
        )
        shoulder = (0.2 * side * body.girth, SHOULDER_HEIGHT - 0.02, 0)
        upper_arm, forearm, _ = torso.attach_limb(shoulder, 0.27, 0.33, ARM_LENGTHS, -1)
        body.add_arm(upper_arm.node, forearm.node)


def add_object(root: Bone, times: Series, speed: float) -> None:
    """Add an object about 1 m across, which slides, rolls, or tumbles and bounces."""
    rng, selector = root.node.rng, root.node.rng.random()
    if selector < 0.4:
        rng.choice([furniture.add_chair, furniture.add_boxes, objects.add_appliance, objects.add_cartons])(root.node)
    elif selector < 0.6:
        ball = root.attach_bone((0, 0.4, 0), rng.angle() + speed * times / 0.4)
        ball.node.add(BALL, (0, 0, 0), (0.4, 0.4, 0.4), materials.sample_any(rng, 0.6))
    else:
        height = 0.55 + rng.uniform(0, 0.6) * np.abs(np.sin(rng.angle() + 2.5 * times))
        pitch, yaw, roll = (rng.angle() + rng.symmetric(2) * times for _ in range(3))
        node = root.attach_bone((0, height, 0), pitch, yaw, roll).node
        for _ in range(rng.randint(1, 4)):
            shape, centre = rng.choice([BOX, BOX, BALL, TUBE, CONE]), rng.symmetric3(0.15, 0.15, 0.15)
            node.add(
                shape, centre, rng.log_uniform3(0.15, 0.4), materials.sample_any(rng, 0.6), rng.symmetric3(3, 3, 3)
            )
