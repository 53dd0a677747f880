"""Textures whose edges are not depth edges: print, photos, folds, fur and stains."""

import string
from enum import IntEnum
from functools import cache

import cv2
import numpy as np
import torch

from ugg4d.data.procedural import materials
from ugg4d.data.procedural.atlas import Atlas, build_atlas
from ugg4d.data.procedural.batch import render_shots
from ugg4d.data.procedural.patterns import (
    TEXTURE_COUNT,
    TEXTURE_SIDE,
    Pattern,
    Texture,
    generate_noise_field,
    generate_texture,
)
from ugg4d.data.procedural.rng import Rng, Vector
from ugg4d.data.procedural.shots import random_shot
from ugg4d.data.procedural.world import TEXTURE_COLUMN, Material, Solids

_VARIANT_COUNT = 12
_PHOTO_HUE_VARIATION = 3.0


class DetailTexture(IntEnum):
    TEXT = 0
    SIGN = 1
    PHOTO = 2
    GRAIN = 3
    STRIPES = 4
    GRID = 5
    FOLDS = 6
    FUR = 7
    STAINS = 8


_REPLACEMENTS = {
    Pattern.NOISE: (DetailTexture.STAINS,),
    Pattern.COLLAGE: (DetailTexture.PHOTO, DetailTexture.SIGN, DetailTexture.FOLDS),
    Pattern.PRINT: (DetailTexture.PHOTO, DetailTexture.SIGN, DetailTexture.TEXT),
    Pattern.PLANKS: (DetailTexture.GRAIN,),
    Pattern.WEAVE: (DetailTexture.STRIPES, DetailTexture.FOLDS, DetailTexture.FOLDS, DetailTexture.GRID),
    Pattern.VEINS: (DetailTexture.STAINS, DetailTexture.FOLDS),
}


def _sample_texture_index(rng: Rng, detail: DetailTexture) -> int:
    return TEXTURE_COUNT + detail * _VARIANT_COUNT + rng.randrange(_VARIANT_COUNT)


def sample_detail_material(rng: Rng, detail: DetailTexture, base: Vector, contrast: float, period: float) -> Material:
    noise_contrast = rng.log_uniform(0.05, 0.5)
    material = materials.sample_patterned(rng, Pattern.NOISE, base, contrast, period, noise_contrast=noise_contrast)
    return material._replace(texture=_sample_texture_index(rng, detail))


def sample_printed_material(rng: Rng, period: float) -> Material:
    """Return the material of a page, a label or a photo."""
    detail = rng.choice([DetailTexture.TEXT, DetailTexture.SIGN, DetailTexture.SIGN, DetailTexture.PHOTO])
    base = materials.sample_muted_colour(rng) if detail == DetailTexture.SIGN else (0.8, 0.8, 0.8)
    hue_variation = _PHOTO_HUE_VARIATION if detail == DetailTexture.PHOTO else rng.uniform(0, 4)
    material = sample_detail_material(rng, detail, base, 0.97, period)._replace(hue_variation=hue_variation)
    if detail == DetailTexture.SIGN and rng.bernoulli(0.4):
        return material._replace(colour=materials.sample_muted_colour(rng), accent=materials.sample_muted_colour(rng))
    return material


def replace_basic_textures(rng: Rng, solids: Solids) -> Solids:
    """Replace each texture listed in `_REPLACEMENTS` by a `DetailTexture`, with probability 0.6."""
    unique_rows, inverse = np.unique(solids.material, axis=0, return_inverse=True)
    for row in unique_rows:
        texture = int(row[TEXTURE_COLUMN])
        if texture < TEXTURE_COUNT and (choices := _REPLACEMENTS.get(Pattern(texture % len(Pattern)))):
            row[TEXTURE_COLUMN] = _sample_texture_index(rng, rng.choice(choices)) if rng.bernoulli(0.6) else texture
    return solids._replace(material=unique_rows[inverse.ravel()])


@cache
def load_detail_atlas(device: torch.device) -> Atlas:
    """Return the atlas of the basic textures followed by the detail textures."""
    detail_textures = (
        _GENERATORS[detail](np.random.default_rng([99, detail, variant])).clip(0, 1).astype(np.float32)
        for detail in DetailTexture
        for variant in range(_VARIANT_COUNT)
    )
    return build_atlas([*map(generate_texture, range(TEXTURE_COUNT)), *detail_textures], device)


def _to_grey_texture(values: np.ndarray) -> Texture:
    return np.dstack([values, np.full((TEXTURE_SIDE, TEXTURE_SIDE, 2), 0.5)])


def _sample_ink(rng: np.random.Generator) -> list[int]:
    return [int(rng.choice([0, 30, 120, 255])), *rng.integers(0, 256, 2).tolist()]


def _draw_random_text(
    rng: np.random.Generator, canvas: np.ndarray, x: int, y: int, size: float, ink: list[int]
) -> None:
    letters = list(str(rng.choice([string.ascii_lowercase + "    ", string.ascii_uppercase + "0123  "])))
    words = "".join(rng.choice(letters, int(rng.uniform(5, 14) / size)))
    cv2.putText(canvas, words, (x, y), int(rng.integers(0, 5)), size, ink, 1 + int(2 * size), cv2.LINE_AA)


def _generate_text(rng: np.random.Generator) -> Texture:
    canvas, y, size = np.full((TEXTURE_SIDE, TEXTURE_SIDE, 3), (255, 128, 128), np.uint8), 20, rng.uniform(0.2, 0.45)
    while y < TEXTURE_SIDE - 8:
        _draw_random_text(rng, canvas, 12, y, size, [0, 128, 128])
        y += int(30 * size * rng.choice([1, 1, 1, 2.5]))
    for x, y, width, height in rng.integers((0, 0, 20, 10), (200, 200, 110, 70), (3, 4)).tolist():
        cv2.rectangle(canvas, (x, y), (x + width, y + height), _sample_ink(rng), int(rng.choice([-1, 1])))
    return canvas[::-1] / 255


def _generate_sign(rng: np.random.Generator) -> Texture:
    canvas = np.full((TEXTURE_SIDE, TEXTURE_SIDE, 3), (230, 128, 128), np.uint8)
    for x, y, width, height in rng.integers((0, 0, 12, 8), (TEXTURE_SIDE, TEXTURE_SIDE, 130, 60), (5, 4)).tolist():
        if rng.random() < 0.5:
            cv2.rectangle(canvas, (x - width, y - height), (x + width, y + height), _sample_ink(rng), -1)
        else:
            cv2.ellipse(canvas, (x, y), (width // 2, height), 0, 0, 360, _sample_ink(rng), int(rng.choice([-1, 4])))
    for x, y in rng.integers((0, 25), (120, TEXTURE_SIDE), (6, 2)).tolist():
        _draw_random_text(rng, canvas, x, y, rng.uniform(0.4, 1.6), _sample_ink(rng))
    return canvas[::-1] / 255


def _generate_photo(rng: np.random.Generator) -> Texture:
    shot = random_shot(int(rng.integers(2**40, 2**41)), 1, aspect=1)
    radiance = render_shots([shot], (TEXTURE_SIDE, TEXTURE_SIDE)).rgb[0, 0].permute(1, 2, 0).numpy()[::-1] ** 2 + 0.01
    tint = np.log(radiance / radiance.mean(-1, keepdims=True))[..., ::2] / _PHOTO_HUE_VARIATION
    return np.dstack([radiance.mean(-1), 0.5 + tint])


def _generate_grain(rng: np.random.Generator) -> Texture:
    rings = np.sin(generate_noise_field(rng, 2.2, 7) * rng.uniform(3, 14))
    values = 0.55 + rng.uniform(0.05, 0.3) * rings + 0.13 * generate_noise_field(rng, 0.9, 20)
    return _to_grey_texture(values.T if rng.random() < 0.5 else values)


def _generate_stripes(rng: np.random.Generator) -> Texture:
    y, x = np.indices((TEXTURE_SIDE, TEXTURE_SIDE)) / TEXTURE_SIDE
    x_frequency, y_frequency = rng.permutation([rng.integers(3, 22), rng.choice([0, 0, 6])])
    phase = x_frequency * x + y_frequency * y + rng.choice([0, 0.15]) * generate_noise_field(rng, 2.5)
    return _to_grey_texture(0.5 + rng.choice([0.5, 4]) * (np.sin(2 * np.pi * phase) + rng.uniform(-0.3, 0.8)))


def _generate_grid(rng: np.random.Generator) -> Texture:
    """Imitate keys, vents, dots and perforations."""
    cells = np.abs(np.indices((TEXTURE_SIDE, TEXTURE_SIDE)) / TEXTURE_SIDE * rng.integers(6, 24, (2, 1, 1)) % 1 - 0.5)
    signed_distance = np.linalg.norm(cells, int(rng.choice([2, 8])), axis=0) - rng.uniform(0.2, 0.45)
    return _to_grey_texture(0.5 + rng.choice([-8, 8]) * signed_distance)


def _generate_folds(rng: np.random.Generator) -> Texture:
    height = np.abs(generate_noise_field(rng, 2.6, rng.uniform(1, 4))) + 0.5 * np.abs(generate_noise_field(rng, 2.3))
    slope = np.roll(height, 2, 0) - height
    values = 0.65 + 0.25 * slope / slope.std() + 0.04 * generate_noise_field(rng, 0.3)
    return _to_grey_texture(values.T if rng.random() < 0.5 else values)


def _generate_fur(rng: np.random.Generator) -> Texture:
    markings = np.tanh(generate_noise_field(rng, rng.uniform(1.8, 2.8), int(rng.choice([1, 4]))) * rng.uniform(1, 5))
    return _to_grey_texture((0.6 + rng.uniform(0, 0.4) * markings + 0.16 * generate_noise_field(rng, 0.7, 7)).T)


def _generate_stains(rng: np.random.Generator) -> Texture:
    patches = np.tanh(6 * (generate_noise_field(rng, 1.8) - rng.uniform(0.3, 1.5)))
    cracks = np.exp(-np.square(30 * generate_noise_field(rng, 2.2))) * rng.choice([0, 0.6])
    return _to_grey_texture(0.6 - rng.uniform(0.05, 0.3) * patches - cracks + 0.1 * generate_noise_field(rng, 0.8))


_GENERATORS = {
    DetailTexture.TEXT: _generate_text,
    DetailTexture.SIGN: _generate_sign,
    DetailTexture.PHOTO: _generate_photo,
    DetailTexture.GRAIN: _generate_grain,
    DetailTexture.STRIPES: _generate_stripes,
    DetailTexture.GRID: _generate_grid,
    DetailTexture.FOLDS: _generate_folds,
    DetailTexture.FUR: _generate_fur,
    DetailTexture.STAINS: _generate_stains,
}
