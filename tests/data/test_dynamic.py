"""Procedural clips with articulated moving subjects."""

from dataclasses import astuple, replace

import cv2
import numpy as np
import pytest

from ugg4d.data.procedural.dynamic import render_dynamic_clip
from ugg4d.data.procedural.dynamic.cameras import sample_camera_path
from ugg4d.data.procedural.dynamic.clip import render_layout
from ugg4d.data.procedural.dynamic.gait import compute_foot_trajectory
from ugg4d.data.procedural.dynamic.layout import Layout
from ugg4d.data.procedural.dynamic.stage import Stage
from ugg4d.data.procedural.dynamic.subjects import SUBJECT_TYPES, Subject, SubjectType
from ugg4d.data.procedural.materials import RUBBER
from ugg4d.data.procedural.rng import Rng
from ugg4d.data.procedural.scene_node import SceneNode
from ugg4d.data.procedural.world import Environment, Light, Shape
from ugg4d.geometry.poses import compute_relative_pose, make_identity_poses, make_poses, transform_points
from ugg4d.geometry.projection import make_intrinsics, project_points, unproject_depth

PIXEL_COUNT = 12_000


def test_clip_is_deterministic_in_the_seed() -> None:
    first, other, repeated = (render_dynamic_clip(seed, 3, PIXEL_COUNT) for seed in (1, 2, 1))
    for expected, actual in zip(astuple(first), astuple(repeated), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert not np.array_equal(first.c2w, other.c2w)


@pytest.mark.parametrize("frame_count", [1, 10])
def test_array_shapes_and_types(frame_count: int) -> None:
    clip = render_dynamic_clip(3, frame_count, PIXEL_COUNT)
    _, height, width = clip.depth.shape
    assert height % 16 == width % 16 == 0
    assert height * width == pytest.approx(PIXEL_COUNT, rel=0.2)
    assert (clip.rgb.shape, clip.rgb.dtype) == ((frame_count, height, width, 3), np.uint8)
    assert (clip.motion.shape, clip.motion.dtype) == ((frame_count, height, width), bool)
    assert (clip.c2w.shape, clip.intrinsics.shape) == ((frame_count, 4, 4), (frame_count, 3, 3))
    assert np.isfinite(clip.depth).all()
    assert (clip.depth[clip.motion] > 0).all()


def test_empty_clip_is_rejected() -> None:
    with pytest.raises(ValueError, match="frame_count"):
        render_dynamic_clip(0, 0, PIXEL_COUNT)


@pytest.mark.parametrize("seed", range(4))
def test_static_pixels_reproject(seed: int) -> None:
    clip = render_dynamic_clip(seed, 2, 4 * PIXEL_COUNT)
    points = transform_points(compute_relative_pose(*clip.c2w), unproject_depth(clip.depth[0], clip.intrinsics[0]))
    pixels = (project_points(points, clip.intrinsics[1]) - 0.5).astype(np.float32)
    static_depth = np.where((clip.depth > 0) & ~clip.motion, clip.depth, np.nan).astype(np.float32)
    sampled_depth = cv2.remap(static_depth[1], pixels, None, cv2.INTER_LINEAR, borderValue=np.nan)
    error = np.abs(sampled_depth / points[..., 2] - 1)[np.isfinite(static_depth[0] + sampled_depth)]
    assert len(error) > 0.2 * clip.depth[0].size
    assert np.median(error) < 1e-3


def test_mask_covers_the_whole_moving_subject_and_not_the_motionless_one() -> None:
    size, times, rng = (128, 96), np.array([-0.2, 0, 0.2]), Rng(0)
    intrinsics, node = make_intrinsics(100, size), SceneNode(rng)
    node.add(Shape.BOX, (0, -1, 0), (50, 1, 50), RUBBER)
    stage = Stage(Environment(node.build_solids(), Light(shadow_radius=8), lambda: ((0, 1, 0), (0, 1, 4))), False)
    camera = sample_camera_path(rng, "tripod", np.array([0.0, 1, 0]), 0, 0, 4)
    focus = np.array([0.0, 1, 4])
    layout = Layout(stage, camera, times, camera.compute_poses(times), np.ones((2, 2)), intrinsics, focus)
    # World +x is on the left of the image.
    subjects = [
        (
            Subject(SUBJECT_TYPES[0], 1, 1, x > 0),
            make_poses(np.eye(3), np.outer(times * (x > 0), (0, 0, 1)) + np.array([x, 0, 4])),
        )
        for x in (1, -1)
    ]
    background = render_layout(Rng(0), layout, intrinsics, size)
    clip = render_layout(Rng(0), replace(layout, subjects=subjects), intrinsics, size)
    left, right = np.split(clip.depth != background.depth, 2, axis=2)
    assert min(left.sum((1, 2)).min(), right.sum((1, 2)).min()) > 150
    np.testing.assert_array_equal(clip.motion, np.concatenate([left, np.zeros_like(right)], 2))
    np.testing.assert_array_equal(clip.depth[0, :, 64:], clip.depth[2, :, 64:])


def test_stance_foot_is_stationary_on_the_ground() -> None:
    phase = np.linspace(0, 0.6, 10)
    lift, forward = compute_foot_trajectory(phase, stride=1.3, duty_factor=0.6)
    np.testing.assert_allclose(lift, 0, atol=1e-9)
    assert np.ptp(forward + 1.3 * phase) < 1e-9


@pytest.mark.parametrize("subject_type", [SUBJECT_TYPES[0], SUBJECT_TYPES[2]], ids=["person", "quadruped"])
@pytest.mark.parametrize("speed", [0, 1.2])
def test_subject_touches_the_ground_in_every_frame(subject_type: SubjectType, speed: float) -> None:
    times = np.linspace(0, 1, 9)
    rig = Subject(subject_type, 1, speed, True).build_rig(Rng(0), times, make_identity_poses(len(times)))
    for frame in range(len(times)):
        solids = rig.bake_solids(frame)
        assert abs((solids.centre[:, 1] - np.linalg.norm(solids.axes[:, 1], axis=1)).min()) < 0.04
