"""Lookup table from 8-bit sRGB to linear intensity."""

import numpy as np

_LEVELS = np.arange(256) / 255
SRGB_TO_LINEAR = np.where(_LEVELS <= 0.04045, _LEVELS / 12.92, ((_LEVELS + 0.055) / 1.055) ** 2.4)
