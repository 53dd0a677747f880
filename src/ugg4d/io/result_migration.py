"""Inference of the scene fields that result formats 1 and 2 did not store."""

from dataclasses import replace
from functools import cache

import numpy as np

from ugg4d.scene_data import SceneData

_MIN_FIXED_FRACTION = 1e-3  # estimated depth also reaches confidence 1, but only at isolated pixels


def migrate_scene(scene: SceneData) -> SceneData:
    """Infer `scale_borrowed` from the findings, and `fixed_depth` from the maps, which are read only on demand."""
    maps = scene.maps

    @cache
    def has_fixed_depth() -> bool:
        sizes_differ = maps.depth.image_size != maps.confidence.image_size  # given depth keeps its own size
        return sizes_differ or any((confidence == 1).mean() > _MIN_FIXED_FRACTION for confidence in maps.confidence)

    borrowed = [frame for finding in scene.findings if finding.code == "scale-borrowed" for frame in finding.frames]
    return replace(
        scene,
        fixed_depth=maps.confidence.map(lambda confidence: (confidence == 1) & has_fixed_depth()),
        scale_borrowed=np.isin(np.arange(len(scene)), borrowed),
    )
