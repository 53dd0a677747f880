"""The solids of a person: torso, head and limbs, each in the coordinates of its bone."""

from dataclasses import dataclass

from ugg4d.data.procedural import materials
from ugg4d.data.procedural.furniture import BALL, BOX, CONE, TUBE
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.scene_node import ZERO, SceneNode
from ugg4d.data.procedural.stills.primitives import add_limb, add_sphere
from ugg4d.data.procedural.stills.textures import DetailTexture, sample_detail_material
from ugg4d.data.procedural.world import Material

LEG_LENGTHS, ARM_LENGTHS = (0.44, 0.42), (0.29, 0.26)
ANKLE_HEIGHT, SHOULDER_HEIGHT = 0.08, 0.46
"""In metres, above the ground and above the hips."""
EYE = Material((0.01, 0.008, 0.005), (0.03, 0.02, 0.01), gloss=1)


def sample_garment(rng: Rng) -> Material:
    """Return a dark, plain, creased or patterned cloth."""
    dark = materials.sample_colour(rng, rng.choice([materials.ANY_HUE, (0.58, 0.66)]), (0, 0.5), (0.06, 0.35))
    base = dark if rng.bernoulli(0.35) else materials.sample_muted_colour(rng)
    if rng.bernoulli(0.2):
        return materials.sample_plain(rng, base)._replace(gloss=0)
    if rng.bernoulli(0.15):
        return rng.choice([materials.sample_cloth, materials.sample_any])(rng)
    texture = rng.choice([DetailTexture.FOLDS] * 6 + [DetailTexture.STRIPES, DetailTexture.SIGN, DetailTexture.GRID])
    return sample_detail_material(rng, texture, base, rng.uniform(0.3, 0.9), rng.log_uniform(0.5, 1.3))


def sample_fur(rng: Rng, period: float, max_value: float = 0.95) -> Material:
    base = materials.sample_colour(rng, (0.04, 0.11), (0, 0.7), (0.1, max_value))
    return sample_detail_material(rng, DetailTexture.FUR, base, rng.uniform(0.3, 0.9), period * rng.log_uniform(0.6, 2))


@dataclass(frozen=True)
class Body:
    """The appearance of a person who is 1.72 m tall."""

    skin: Material
    shirt: Material
    trousers: Material
    sleeve: Material
    calf: Material
    shoe: Material
    girth: float

    @staticmethod
    def sample(rng: Rng) -> "Body":
        tone = materials.sample_colour(rng, (0.03, 0.08), (0.25, 0.55), (0.35, 0.95))
        skin = materials.sample_plain(rng, tone)._replace(gloss=0.1)
        shirt, trousers = sample_garment(rng), sample_garment(rng)
        sleeve, calf = shirt if rng.bernoulli(0.6) else skin, trousers if rng.bernoulli(0.8) else skin
        return Body(skin, shirt, trousers, sleeve, calf, materials.sample_plain(rng), rng.uniform(0.9, 1.3))

    def add_torso(self, node: SceneNode) -> None:
        rng, girth = node.rng, self.girth
        node.add(BALL, (0, 0, -0.01), (0.175 * girth, 0.16, 0.125 * girth), self.trousers)
        node.add(TUBE, (0, 0.21, 0), (0.172 * girth, 0.18, 0.122 * girth), self.shirt)
        node.add(BALL, (0, 0.37, 0), (0.185 * girth, 0.17, 0.126 * girth), self.shirt)
        node.add(BALL, (0, SHOULDER_HEIGHT, -0.01), (0.21 * girth, 0.075, 0.085 * girth), self.shirt)
        node.add_rod((0, 0.5, 0), (0, 0.61, 0.01), 0.05, self.skin)
        if rng.bernoulli(0.2):
            node.add(CONE, (0, 0.1, 0), (0.27 * girth, rng.uniform(0.35, 0.5), 0.26 * girth), self.shirt)
        elif rng.bernoulli(0.3):
            node.add(BALL, (0, 0.22, 0.09 * girth), (0.08, 0.27, 0.045), sample_garment(rng))
        if rng.bernoulli(0.15):
            node.add(rng.choice([BOX, BALL]), (0, 0.28, -0.18), (0.15, 0.21, 0.1), sample_garment(rng))

    def add_head(self, node: SceneNode) -> None:
        rng, skin = node.rng, self.skin
        hair = sample_fur(rng, 0.3, rng.choice([0.3, 0.4, 0.9]))
        node.add(BALL, (0, 0.015, 0), (0.078, 0.095, 0.095), skin)
        node.add(BALL, (0, -0.035, 0.025), (0.063, 0.08, 0.068), skin)
        node.add(BALL, (0, 0.04, -0.02), (0.087, 0.085, 0.1), hair if rng.bernoulli(0.93) else skin)
        if rng.bernoulli(0.35):
            node.add(BALL, (0, -0.05, -0.05), (0.105, rng.uniform(0.12, 0.2), 0.08), hair)
        if rng.bernoulli(0.15):
            hat = sample_garment(rng)
            node.add(BALL, (0, 0.07, -0.005), (0.092, 0.07, 0.105), hat)
            node.add(TUBE, (0, 0.06, 0.03), (rng.uniform(0.08, 0.17), 0.006, 0.15), hat)
        lips = skin._replace(accent=(0.7 * skin.accent[0], 0.35 * skin.accent[1], 0.4 * skin.accent[2]))
        node.add(BALL, (0, -0.012, 0.09), (0.014, 0.028, 0.02), skin, (-0.35, 0, 0))
        node.add(BALL, (0, -0.058, 0.083), (0.025, 0.008, 0.01), lips)
        for side in (-1, 1):
            node.add(BALL, (0.031 * side, 0.012, 0.083), (0.012, 0.006, 0.008), EYE)
            node.add(BALL, (0.033 * side, 0.031, 0.084), (0.018, 0.004, 0.006), hair)
            node.add(BALL, (0.079 * side, -0.005, 0), (0.008, 0.028, 0.016), skin)

    def add_leg(self, thigh: SceneNode, shin: SceneNode, foot: SceneNode) -> None:
        add_limb(thigh, ZERO, (0, -LEG_LENGTHS[0], 0), 0.092 * self.girth, 0.064 * self.girth, self.trousers)
        width = 0.85 if self.calf is self.skin else 1.1
        add_limb(shin, ZERO, (0, -LEG_LENGTHS[1], 0), 0.066 * width, 0.047 * width, self.calf)
        foot.add(BALL, (0, 0.045 - ANKLE_HEIGHT, 0.055), (0.052, 0.048, 0.14), self.shoe)

    def add_arm(self, upper_arm: SceneNode, forearm: SceneNode) -> None:
        add_sphere(upper_arm, ZERO, 0.058 * self.girth, self.shirt)
        add_limb(upper_arm, ZERO, (0, -ARM_LENGTHS[0], 0), 0.058 * self.girth, 0.046, self.shirt)
        add_limb(forearm, ZERO, (0, -ARM_LENGTHS[1], 0), 0.047, 0.03, self.sleeve)
        forearm.add(BALL, (0, -0.33, 0), (0.022, 0.085, 0.043), self.skin)
        forearm.add_rod((0, -0.29, 0.02), (0, -0.35, 0.06), 0.011, self.skin)
