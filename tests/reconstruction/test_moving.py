import numpy as np
import pytest

from ugg4d.data.procedural import procedural_clip
from ugg4d.depth.dynamic_depth import fuse_static_depth, stabilise_depth


def test_occluded_background_is_filled_from_other_frames():
    moving = np.zeros((40, 40), bool)
    moving[10:30, 10:30] = True
    wall = np.full((40, 40), 4, np.float32)
    others = [wall, wall, wall / 3, 0 * wall]
    np.testing.assert_allclose(fuse_static_depth(np.where(moving, 1, wall), moving, others), 4, rtol=1e-5)


def test_stabilisation_reduces_flicker_and_keeps_detail():
    shape = np.random.default_rng(0).uniform(2, 2.05, (40, 40)).astype(np.float32)
    expected, colour = np.full_like(shape, shape.mean()), np.zeros((40, 40, 3), np.uint8)
    ratio = stabilise_depth(1.2 * shape, expected, np.ones_like(shape), colour) / shape
    assert 1.05 < ratio.min() < ratio.max() < ratio.min() + 0.005 < 1.12


def test_static_shot_computes_no_features(nano, orbit, monkeypatch):
    monkeypatch.setattr(
        "ugg4d.model.detail.DetailDecoder.compute_features", lambda *_: pytest.fail("features were computed")
    )
    assert not np.any(nano.reconstruct(orbit.rgb).motion)


def test_moving_objects_have_masks_and_depth_between_keyframes(nano):
    clip = procedural_clip(3, frames=19, size=(320, 240), camera="walk", amount=0.24, moving=2)
    scene = nano.reconstruct(clip.rgb)
    motion, depth = np.asarray(scene.motion), np.asarray(scene.depth)
    assert ((motion & clip.motion).sum((1, 2)) / (motion | clip.motion).sum((1, 2))).min() > 0.7
    errors = np.log(depth / clip.depth)
    errors -= np.median(errors[~clip.motion])
    offsets = np.array([np.median(error[mask]) for error, mask in zip(errors, clip.motion, strict=True)])
    # The objects have no ground contact, so their distance is the model's prediction.
    assert np.abs(offsets).mean() < 0.35
