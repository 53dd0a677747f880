"""Tileable textures. Channel 0 blends a material's two colours; channels 1 and 2 shift its hue."""

from enum import IntEnum

import cv2
import numpy as np

from ugg4d.runtime.array_types import Float

TEXTURE_SIDE = 256
type Texture = Float[np.ndarray, "SIDE SIDE 3"]


class Pattern(IntEnum):
    NOISE = 0
    COLLAGE = 1
    BRICKS = 2
    TILES = 3
    PLANKS = 4
    WEAVE = 5
    FACADE = 6
    PRINT = 7
    FOLIAGE = 8
    GRASS = 9
    STONES = 10
    VEINS = 11


TEXTURE_COUNT = 4 * len(Pattern)


def generate_texture(texture_index: int) -> Texture:
    """Return a variant of the pattern `texture_index % len(Pattern)`, with values from 0 to 1."""
    variant, pattern = divmod(texture_index, len(Pattern))
    texture = _GENERATORS[Pattern(pattern)](np.random.default_rng([pattern, variant]))
    return texture.clip(0, 1).astype(np.float32)


def generate_noise_field(rng: np.random.Generator, slope: float, stretch: float = 1) -> Float[np.ndarray, "SIDE SIDE"]:
    """Return noise of unit variance whose amplitude spectrum is `frequency ** -slope`."""
    frequency = np.hypot(np.fft.fftfreq(TEXTURE_SIDE)[:, None], np.fft.rfftfreq(TEXTURE_SIDE) * stretch)
    frequency[0, 0] = np.inf
    phase = rng.standard_normal((*frequency.shape, 2), np.float32).view(np.complex64)[..., 0]
    field = np.fft.irfft2(phase * (frequency + 2 / TEXTURE_SIDE) ** -slope)
    return field / field.std()


def _generate_noise(rng: np.random.Generator) -> Texture:
    return 0.5 + 0.2 * np.stack([generate_noise_field(rng, slope) for slope in (1.1, 1.6, 1.6)], -1)


def _draw_polygons(rng: np.random.Generator, radii: np.ndarray, angles: np.ndarray, corner_count: int) -> Texture:
    """Draw polygons inscribed in the ellipses of `radii` [N,2] and `angles` [N], in random positions and colours."""
    phases = (np.arange(corner_count) + 0.5) * 2 * np.pi / corner_count
    points = (radii[:, :1] * np.cos(phases) + 1j * radii[:, 1:] * np.sin(phases)) * np.exp(1j * angles[:, None])
    outlines = np.stack([points.real, points.imag], -1)
    canvas = np.full((TEXTURE_SIDE, TEXTURE_SIDE, 3), 128, np.uint8)
    polygons = (outlines + rng.uniform(0, TEXTURE_SIDE, (len(outlines), 1, 2))).astype(np.int32)
    shades = rng.integers(0, 256, (len(outlines), 3)).tolist()
    wraps = (polygons.min(1) < 0).astype(int) - (polygons.max(1) >= TEXTURE_SIDE)
    for outline, shade, (wrap_x, wrap_y) in zip(polygons, shades, wraps.tolist(), strict=True):
        for x in {0, wrap_x * TEXTURE_SIDE}:
            for y in {0, wrap_y * TEXTURE_SIDE}:
                cv2.fillPoly(canvas, [outline], shade, offset=(x, y))
    return canvas / 255


def _generate_collage(rng: np.random.Generator) -> Texture:
    """Use the dead leaves model, which has the statistics of natural images."""
    radii = 70 / np.sqrt(np.arange(1, 501))[:, None] * rng.uniform(0.6, 1.6, (500, 2))
    return _draw_polygons(rng, radii, rng.uniform(0, np.pi, 500), int(rng.integers(3, 8)))


def _generate_foliage(rng: np.random.Generator) -> Texture:
    radii = rng.uniform(3, 7, (1800, 1)) * (1, rng.uniform(0.4, 0.8))
    leaves = _draw_polygons(rng, radii, rng.uniform(0, np.pi, 1800), 6)
    return leaves ** (1.6, 1, 1) * (0.4 + 1.2 * _generate_noise(rng))


def _generate_grass(rng: np.random.Generator) -> Texture:
    radii = rng.uniform(3, 9, (3000, 1)) * (1, 0.1)
    return 0.6 * _draw_polygons(rng, radii, rng.normal(0, 0.7, 3000), 4) + 0.4 * _generate_noise(rng)


def _generate_print(rng: np.random.Generator) -> Texture:
    """Draw axis-aligned rectangles, as on posters, packaging, shelves and machines."""
    radii = 60 / np.sqrt(np.arange(1, 161))[:, None] * np.exp(rng.normal(0, 0.7, (160, 2)))
    return _draw_polygons(rng, radii.clip(1, 100), np.zeros(160), 4)


def _generate_cells(
    rng: np.random.Generator, column_count: int, row_count: int, stagger: float
) -> tuple[Texture, np.ndarray]:
    """Return each texel's random cell colour, and its (x, y) distance from the border of its grid cell."""
    y, x = (np.indices((TEXTURE_SIDE, TEXTURE_SIDE)) + 0.5) / TEXTURE_SIDE
    y = y * row_count
    x = (x * column_count + stagger * np.floor(y)) % column_count
    shades = rng.random((row_count, column_count, 3))[y.astype(int), x.astype(int)]
    return shades, 0.5 - np.abs(np.stack([x, y], -1) % 1 - 0.5)


def _add_joints(faces: Texture, face_mask: np.ndarray, joint_value: float) -> Texture:
    return np.where(face_mask.all(-1, keepdims=True), faces, (joint_value, 0.5, 0.5))


def _generate_bricks(rng: np.random.Generator) -> Texture:
    shades, inset = _generate_cells(rng, 6, 16, 0.5)
    return _add_joints(shades * (0.5, 1, 1), inset > np.array([0.3, 0.8]) * rng.uniform(0.07, 0.14), 1)


def _generate_tiles(rng: np.random.Generator) -> Texture:
    shades, inset = _generate_cells(rng, 6, 6, 0)
    return _add_joints(0.7 + (shades - 0.5) * rng.uniform(0.1, 0.9), inset > rng.uniform(0.015, 0.05), 0)


def _generate_planks(rng: np.random.Generator) -> Texture:
    shades, inset = _generate_cells(rng, 2, 12, 0.37)
    faces = 0.3 + 0.4 * shades + generate_noise_field(rng, 1, stretch=12)[..., None] * (0.13, 0, 0)
    return _add_joints(faces, inset > (0.004, rng.uniform(0, 0.06)), 0)


def _generate_weave(rng: np.random.Generator) -> Texture:
    warp, weft = (rng.random((4, 3)).repeat(rng.multinomial(60, [0.25] * 4) + 1, 0) for _ in range(2))
    weft_weight = rng.choice([0, 0.5])
    tile = (1 - weft_weight) * warp[None] + weft_weight * weft[:, None]
    return np.tile(tile, (TEXTURE_SIDE // 64, TEXTURE_SIDE // 64, 1))


def _generate_facade(rng: np.random.Generator) -> Texture:
    """Draw four storeys of framed windows."""
    shades, inset = _generate_cells(rng, int(rng.integers(4, 8)), 4, 0)
    margin = rng.uniform((0.1, 0.18), 0.3)
    glass = (inset > margin + 0.04) & (inset < (0.48, 1))
    windows = _add_joints(shades ** (3, 1, 1) * (0.3, 1, 1), glass, 1)
    return _add_joints(windows, inset > margin, 0.7)


def _generate_stones(rng: np.random.Generator) -> Texture:
    count = int(rng.integers(30, 120))
    seeds = rng.uniform(0, TEXTURE_SIDE, (2, count)).astype(np.float32)
    offsets = np.arange(TEXTURE_SIDE, dtype=np.float32)[:, None] - seeds[:, None]
    x, y = ((offsets + TEXTURE_SIDE / 2) % TEXTURE_SIDE - TEXTURE_SIDE / 2) ** 2
    distances = x[None] + y[:, None]
    nearest, second = np.sqrt(np.sort(distances)[..., :2]).transpose(2, 0, 1)
    texture = rng.random((count, 3))[distances.argmin(-1)]
    texture[..., 0] = (0.45 + 0.55 * texture[..., 0]) * np.minimum((second - nearest) / 4, 1)
    return texture


def _generate_veins(rng: np.random.Generator) -> Texture:
    """Imitate marble, bark, cracks and strata."""
    texture = _generate_noise(rng)
    texture[..., 0] = np.abs(np.sin(generate_noise_field(rng, 1.9, rng.uniform(1, 4)) * rng.uniform(1, 4))) ** 0.6
    return texture


_GENERATORS = {
    Pattern.NOISE: _generate_noise,
    Pattern.COLLAGE: _generate_collage,
    Pattern.BRICKS: _generate_bricks,
    Pattern.TILES: _generate_tiles,
    Pattern.PLANKS: _generate_planks,
    Pattern.WEAVE: _generate_weave,
    Pattern.FACADE: _generate_facade,
    Pattern.PRINT: _generate_print,
    Pattern.FOLIAGE: _generate_foliage,
    Pattern.GRASS: _generate_grass,
    Pattern.STONES: _generate_stones,
    Pattern.VEINS: _generate_veins,
}
