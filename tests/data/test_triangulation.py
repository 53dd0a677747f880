from dataclasses import replace

import numpy as np
import pytest

from ugg4d.data.procedural import procedural_clip
from ugg4d.data.triangulation import triangulate_median_depth
from ugg4d.geometry.poses import scale_translation


@pytest.mark.parametrize(("camera", "unit"), [("walk", 1), ("orbit", 100), ("truck", 0.01)])
def test_median_depth_is_in_pose_units(camera, unit):
    clip = procedural_clip(2, frames=4, size=(160, 120), camera=camera, moving=0).as_clip("a")
    posed = replace(clip, depth=None, c2w=scale_translation(clip.c2w, unit))
    assert triangulate_median_depth(posed) == pytest.approx(unit * np.median(clip.depth[0]), rel=0.1)


@pytest.mark.parametrize(("camera", "amount"), [("still", 0), ("pan", 0.1), ("truck", 1.5)])
def test_median_depth_is_none_without_parallax_or_overlap(camera, amount):
    clip = procedural_clip(2, frames=2, size=(160, 120), camera=camera, amount=amount, moving=0)
    assert triangulate_median_depth(clip.as_clip("a")) is None
