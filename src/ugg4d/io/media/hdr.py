"""Tone mapping of high dynamic range video (ITU-R BT.2100) to sRGB."""

from functools import cache

import numpy as np

from ugg4d.runtime.array_types import Image, UInt16
from ugg4d.runtime.kernels import kernel

_WHITE_NITS = 203
"""BT.2408 reference white."""
_HLG_PEAK_NITS = 1000
_KNEE = 0.6
"""The fraction of reference white up to which the curve is linear. Brighter values are compressed."""
_TABLE_STEPS = 16384
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def apply_tone_mapping(signal: UInt16[np.ndarray, "H W 3"], *, hlg: bool, wide_gamut: bool) -> Image:
    """Convert a PQ or HLG `signal` to sRGB. All three channels get the same gain, which preserves hue."""
    primaries = _BT2020_TO_BT709 if wide_gamut else np.eye(3, dtype=np.float32)
    return _apply_tone_mapping(np.ascontiguousarray(signal), *_build_lookup_tables(hlg), primaries)


@cache
def _build_lookup_tables(hlg: bool) -> tuple[np.ndarray, ...]:
    """Return tables of code value to linear light, luminance to gain (white = 1), and linear light to sRGB."""
    signal, level = np.linspace(0, 1, 65536), np.linspace(0, 1, _TABLE_STEPS + 1)
    if hlg:
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, upper)
        gain = _HLG_PEAK_NITS / _WHITE_NITS * level**0.2
    else:
        power = signal ** (1 / 78.84375)
        light = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        gain = np.full_like(level, 10_000 / _WHITE_NITS)
    srgb = np.where(level <= 0.0031308, 12.92 * level, 1.055 * level ** (1 / 2.4) - 0.055)
    return light.astype(np.float32), gain.astype(np.float32), (255 * srgb).round().astype(np.uint8)


@kernel
def _apply_tone_mapping(
    signal: np.ndarray, light: np.ndarray, gain: np.ndarray, srgb: np.ndarray, primaries: np.ndarray
) -> np.ndarray:
    image = np.empty(signal.shape, np.uint8)
    for y in range(signal.shape[0]):
        for x in range(signal.shape[1]):
            r, g, b = light[signal[y, x, 0]], light[signal[y, x, 1]], light[signal[y, x, 2]]
            luminance = _BT2020_LUMINANCE[0] * r + _BT2020_LUMINANCE[1] * g + _BT2020_LUMINANCE[2] * b
            scale = gain[min(int(luminance * _TABLE_STEPS + 0.5), _TABLE_STEPS)]
            colour = (
                primaries[0, 0] * r + primaries[0, 1] * g + primaries[0, 2] * b,
                primaries[1, 0] * r + primaries[1, 1] * g + primaries[1, 2] * b,
                primaries[2, 0] * r + primaries[2, 1] * g + primaries[2, 2] * b,
            )
            peak = scale * max(colour[0], colour[1], colour[2])
            if peak > _KNEE:
                scale *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
            for channel in range(3):
                srgb_index = int(colour[channel] * scale * _TABLE_STEPS + 0.5)
                image[y, x, channel] = srgb[min(max(srgb_index, 0), _TABLE_STEPS)]
    return image
