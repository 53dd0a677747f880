"""Random materials for each type of surface."""

import colorsys

from ugg4d.data.procedural.patterns import TEXTURE_COUNT, Pattern
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.world import Material

ANY_HUE, EARTH_HUE, GREEN_HUE, AUTUMN_HUE = (0.0, 1.0), (0.04, 0.12), (0.17, 0.33), (0.03, 0.16)

RUBBER = Material((0.01, 0.01, 0.01), (0.03, 0.03, 0.03))
GLASS = Material((0.005, 0.01, 0.015), (0.04, 0.05, 0.06), gloss=0.9)


def sample_colour(
    rng: Rng, hue: tuple[float, float], saturation: tuple[float, float], value: tuple[float, float]
) -> Vector:
    """Sample a display colour from the HSV ranges, and return it as linear RGB."""
    red, green, blue = colorsys.hsv_to_rgb(rng.uniform(*hue), rng.uniform(*saturation), rng.uniform(*value))
    return red * red, green * green, blue * blue


def sample_muted_colour(rng: Rng) -> Vector:
    """Return mostly greys and browns, as on manufactured objects."""
    saturation = rng.choice([(0, 0.1), (0, 0.3), (0.2, 0.9)])
    return sample_colour(rng, rng.choice([ANY_HUE, EARTH_HUE]), saturation, (0.12, 0.95))


def sample_patterned(
    rng: Rng, pattern: Pattern, base: Vector, contrast: float, period: float, **properties: float
) -> Material:
    """The albedo is `base` where `pattern` is 1, and `base * (1 - contrast)` where it is 0."""
    dark = (base[0] * (1 - contrast), base[1] * (1 - contrast), base[2] * (1 - contrast))
    texture = rng.randrange(pattern, TEXTURE_COUNT, len(Pattern))
    properties = {"hue_variation": rng.log_uniform(0.03, 0.4), "noise_contrast": rng.log_uniform(0.1, 1.2)} | properties
    return Material(dark, base, texture, (period, period * rng.log_uniform(0.75, 1.3)), **properties)


def sample_plain(rng: Rng, base: Vector | None = None) -> Material:
    """Return a nearly uniform material: paint, plastic or metal."""
    gloss = rng.random() if rng.bernoulli(0.4) else 0
    properties = {"hue_variation": 0.03, "noise_contrast": rng.log_uniform(0.01, 0.3), "gloss": gloss}
    base = base or sample_muted_colour(rng)
    return sample_patterned(rng, Pattern.NOISE, base, rng.log_uniform(0.01, 0.3), rng.log_uniform(1, 5), **properties)


def sample_any(rng: Rng, size: float = 1.0) -> Material:
    """Return a plain or patterned material for an object of about `size` metres."""
    if rng.bernoulli(0.35):
        return sample_plain(rng)
    pattern = rng.choice([*Pattern, Pattern.PRINT, Pattern.PRINT, Pattern.COLLAGE])
    base = sample_muted_colour(rng)
    material = sample_patterned(rng, pattern, base, rng.uniform(0.2, 0.95), size * rng.log_uniform(0.6, 5))
    if rng.bernoulli(0.5):
        material = material._replace(colour=sample_muted_colour(rng), hue_variation=rng.log_uniform(0.1, 2.5))
    return material


def sample_poster(rng: Rng, size: float) -> Material:
    """Return a material for a poster, a screen or a window: image content on a flat surface."""
    pattern = rng.choice([Pattern.PRINT, Pattern.COLLAGE, Pattern.NOISE, Pattern.FACADE, Pattern.FOLIAGE])
    emission = rng.log_uniform(0.3, 4) if rng.bernoulli(0.3) else 0
    base = sample_colour(rng, ANY_HUE, (0, 0.3), (0.6, 1))
    period = size * rng.log_uniform(1.5, 6)
    return sample_patterned(rng, pattern, base, 0.95, period, hue_variation=rng.uniform(0, 2.5), emission=emission)


def sample_wood(rng: Rng) -> Material:
    base = sample_colour(rng, (0.05, 0.11), (0.25, 0.7), (0.3, 0.9))
    contrast, period = rng.uniform(0.3, 0.8), rng.log_uniform(1, 3)
    return sample_patterned(rng, Pattern.PLANKS, base, contrast, period, gloss=rng.random() ** 3)


def sample_cloth(rng: Rng) -> Material:
    pattern = rng.choice([Pattern.WEAVE, Pattern.NOISE, Pattern.VEINS, Pattern.COLLAGE])
    return sample_patterned(rng, pattern, sample_muted_colour(rng), rng.log_uniform(0.1, 0.9), rng.log_uniform(0.3, 2))


def sample_wood_or_plain(rng: Rng) -> Material:
    return sample_wood(rng) if rng.bernoulli(0.5) else sample_plain(rng)


def sample_masonry(rng: Rng) -> Material:
    base = sample_colour(rng, (0.02, 0.14), (0.02, 0.45), (0.45, 0.95))
    pattern = rng.choice([Pattern.BRICKS, Pattern.BRICKS, Pattern.STONES, Pattern.TILES, Pattern.NOISE])
    return sample_patterned(rng, pattern, base, rng.uniform(0.3, 0.85), rng.log_uniform(1.2, 5))


def sample_facade(rng: Rng) -> Material:
    base = sample_colour(rng, rng.choice([EARTH_HUE, EARTH_HUE, ANY_HUE]), (0, 0.45), (0.5, 1))
    period = rng.uniform(11, 15)
    return sample_patterned(rng, Pattern.FACADE, base, 0.96, period, noise_contrast=rng.log_uniform(0.1, 0.7))


def sample_foliage(rng: Rng, hue: tuple[float, float] = GREEN_HUE, period: float = 2.5) -> Material:
    base = sample_colour(rng, hue, (0.35, 0.75), (0.4, 0.8))
    period *= rng.log_uniform(0.6, 1.6)
    return sample_patterned(rng, Pattern.FOLIAGE, base, 0.95, period, hue_variation=0.5, noise_contrast=1.2)


def sample_rock(rng: Rng, period: float = 3.0) -> Material:
    base = sample_colour(rng, EARTH_HUE, (0, 0.45), (0.35, 0.85))
    pattern = rng.choice([Pattern.VEINS, Pattern.NOISE, Pattern.STONES])
    contrast = rng.uniform(0.4, 0.8)
    return sample_patterned(rng, pattern, base, contrast, period * rng.log_uniform(0.5, 2), noise_contrast=1.5)


def sample_lawn(rng: Rng) -> Material:
    base = sample_colour(rng, (0.12, 0.3), (0.35, 0.7), (0.45, 0.75))
    pattern = rng.choice([Pattern.GRASS, Pattern.GRASS, Pattern.FOLIAGE])
    period = rng.log_uniform(1.2, 4)
    return sample_patterned(rng, pattern, base, 0.8, period, hue_variation=0.6, noise_contrast=rng.uniform(0.6, 1.8))


def sample_asphalt(rng: Rng) -> Material:
    base = sample_colour(rng, ANY_HUE, (0, 0.08), (0.3, 0.65))
    contrast, period = rng.uniform(0.15, 0.5), rng.log_uniform(1.5, 6)
    return sample_patterned(rng, Pattern.NOISE, base, contrast, period, hue_variation=0.05)
