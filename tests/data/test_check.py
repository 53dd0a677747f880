import re
from dataclasses import replace

import numpy as np
import pytest

from tests.data.layout_writers import OPENGL, WORLD
from ugg4d.data import check_dataset, open_dataset, write_clip
from ugg4d.data.check import check_clip
from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.poses import invert_poses, scale_translation
from ugg4d.geometry.projection import make_intrinsics, unproject_depth
from ugg4d.geometry.viewport import resize_image
from ugg4d.runtime.stack import Stack


@pytest.fixture(scope="module")
def clip():
    intrinsics = make_intrinsics(140, (256, 192))
    rendered = procedural_clip(
        6, frames=2, size=(256, 192), camera="walk", moving=1, amount=0.35, intrinsics=intrinsics
    ).as_clip("a")
    return replace(rendered, c2w=WORLD @ rendered.c2w)


@pytest.mark.parametrize("with_depth", [True, False])
def test_ground_truth_geometry_passes(clip, with_depth):
    result = check_clip(clip if with_depth else replace(clip, depth=None))
    assert result.problem is None
    assert result.error < 0.5


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (invert_poses, "world-to-camera, not camera-to-world$"),
        (lambda c2w: c2w @ OPENGL, "^the camera axes .*OpenGL"),
        (lambda c2w: invert_poses(c2w @ OPENGL), "world-to-camera.*OpenGL"),
        (lambda c2w: c2w[..., [2, 0, 1, 3]], "NED"),
        (lambda c2w: scale_translation(c2w, -1), "wrong sign"),
    ],
)
def test_pose_convention_error_is_diagnosed_without_depth(clip, corrupt, cause):
    assert re.search(cause, check_clip(replace(clip, c2w=corrupt(clip.c2w), depth=None)).problem)


def test_depth_encoding_error_is_diagnosed(clip):
    def diagnose_depth(corrupt, **changes):
        return check_clip(replace(clip, depth=clip.depth.map(corrupt), **changes)).problem

    assert float(diagnose_depth(lambda depth: 5 * depth).split()[3]) == pytest.approx(5, rel=0.03)
    assert "inverse depth" in diagnose_depth(np.reciprocal)
    assert "along each ray" in diagnose_depth(
        lambda depth: np.linalg.norm(unproject_depth(depth, clip.intrinsics[0]), axis=-1)
    )
    assert "check its unit" in diagnose_depth(lambda depth: 1000 * depth, c2w=None)


def test_clip_without_matches_is_not_checked(clip):
    noise = np.random.default_rng(0).integers(0, 256, (2, 64, 85, 3), np.uint8)
    result = check_clip(replace(clip, frames=Stack.wrap([resize_image(image, (256, 192)) for image in noise])))
    assert (result.error, result.problem) == (None, None)


def test_intrinsics_size_mismatch_is_diagnosed(clip):
    assert "about 512x384" in check_clip(replace(clip, intrinsics=clip.intrinsics * [[2], [2], [1]])).problem


def test_dataset_fails_when_most_checked_clips_fail(clip, tmp_path):
    inverted = replace(clip, c2w=invert_poses(clip.c2w))
    for name, written in {"a": inverted, "b": clip, "still": inverted.take([0, 0])}.items():
        write_clip(tmp_path / name, written)
    report = check_dataset(open_dataset(tmp_path))
    assert report.problem is None
    assert str(report).endswith("still: not checked")
    (write_clip(tmp_path / "c", clip) / "clip.json").write_text("{")
    assert "world-to-camera" in check_dataset(open_dataset(tmp_path)).problem
