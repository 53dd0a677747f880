"""A fixed evaluation set of procedural clips, which needs no download."""

from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.dataset import Dataset
from ugg4d.data.layout import PATTERNS, PROCEDURAL
from ugg4d.data.procedural.batch import render_shots
from ugg4d.data.procedural.shots import ENVIRONMENTS, random_shot
from ugg4d.geometry.alignment import compute_path_radius

_FRAME_COUNT, _SIZE = 12, (320, 240)
_CLIPS_PER_ENVIRONMENT = 2
_MIN_PATH_RADIUS = 0.005
"""The minimum radius of a camera path that is scored, relative to the median depth."""


def procedural_dataset() -> Dataset:
    """Return the evaluation set. Training samples its seeds from 2^62 values, so it does not overlap with it."""
    environments = list(ENVIRONMENTS) * _CLIPS_PER_ENVIRONMENT
    openers = {f"{name}-{seed}": partial(_render_clip, name, seed) for seed, name in enumerate(environments)}
    names = tuple(sorted(openers))
    return Dataset(Path(PROCEDURAL), PROCEDURAL, names, PATTERNS, None, False, [openers[name] for name in names])


@lru_cache(maxsize=1)
def _render_clip(environment: str, seed: int) -> Clip:
    shot = random_shot(seed, _FRAME_COUNT, aspect=_SIZE[0] / _SIZE[1], place=environment)
    rendered = render_shots([shot], _SIZE).clip(0)
    translates = compute_path_radius(rendered.c2w) > _MIN_PATH_RADIUS * np.median(rendered.depth[rendered.depth > 0])
    return replace(rendered.as_clip(""), translates=bool(translates))
