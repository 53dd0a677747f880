"""Rendering a solved scene again, against closed-form views of the wall scene."""

from dataclasses import replace

import numpy as np
import pytest

from tests.wall_scene import make_wall_scene, render_wall_view
from ugg4d import Scene, UserError
from ugg4d.geometry.path_smoothing import smooth_series
from ugg4d.geometry.poses import make_poses, to_rotation_matrix
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import Maps

SIZE, LENGTH = (128, 96), 8
TIMES = np.linspace(0, 1, LENGTH)


@pytest.fixture(scope="module")
def scene():
    return make_wall_scene(LENGTH, translation=0.4, units="metric")


def render_truth(views, times):
    cameras = zip(views.c2w, views.intrinsics, times, strict=True)
    return [np.stack(x) for x in zip(*(render_wall_view(*camera, SIZE, t) for *camera, t in cameras), strict=True)]


def count_red_pixels(frames):
    return (np.asarray(frames)[..., 0].astype(int) - np.asarray(frames)[..., 1:].max(-1) > 200).sum((1, 2))


def test_source_cameras_reproduce_the_source(nano, scene, psnr):
    views = nano.generate(scene)
    assert psnr(np.asarray(views.frames), np.asarray(scene.frames) + 1e-3) > 38
    np.testing.assert_array_equal(views.timestamps, scene.timestamps)
    assert (views.units, views.provenance.generated) == ("metric", True)


@pytest.mark.parametrize(("freeze", "times"), [(None, TIMES), (2, [TIMES[2]] * LENGTH)])
def test_new_cameras_show_each_instant_or_the_frozen_one(nano, scene, psnr, tmp_path, freeze, times):
    c2w = scene.c2w[::-1] @ make_poses(np.eye(3), np.array([0, -0.03, 0.1]))
    views = nano.generate(scene.save(tmp_path / "result"), cameras=c2w, freeze=freeze)
    images, depth, motion = render_truth(views, times)
    assert psnr(np.asarray(views.frames), images) > 25
    assert np.median(np.abs(np.asarray(views.depth) / depth - 1)) < 0.005
    assert (np.asarray(views.motion) & motion).sum() / (np.asarray(views.motion) | motion).sum() > 0.8


def test_clean_plate_comes_from_other_frames_at_this_frames_exposure(nano, scene, psnr):
    gains = np.linspace(1, 0.7, LENGTH)[:, None, None, None]
    darkened = replace(scene, frames=Stack.wrap((np.asarray(scene.frames) * gains).round().astype(np.uint8)))
    views, motion = nano.generate(darkened, remove_moving=True), np.asarray(scene.motion)
    assert psnr(np.asarray(views.frames)[motion], (render_truth(views, [9] * LENGTH)[0] * gains)[motion]) > 28
    assert (np.asarray(views.confidence)[motion] == 1).all() and not np.asarray(views.motion).any()


def test_object_that_one_mask_misses_stays_out_of_other_frames(nano, scene):
    motion = np.asarray(scene.maps.motion) & (np.arange(LENGTH) != 3)[:, None, None]
    views = nano.generate(replace(scene, maps=replace(scene.maps, motion=Stack.wrap(motion))), remove_moving=True)
    assert not np.delete(count_red_pixels(views.frames), 3).any()


def test_smooth_path_removes_shake_and_fills_the_borders_from_other_frames(nano, scene, psnr):
    shake = [make_poses(to_rotation_matrix([0.02 * (-1) ** i, 0, 0]), np.zeros(3)) for i in range(LENGTH)]
    shaky = replace(scene, c2w=scene.c2w @ shake)
    images, depth, motion = map(Stack.wrap, render_truth(shaky, TIMES))
    shaky = replace(shaky, frames=images, maps=Maps(depth, scene.maps.confidence, motion))
    views = nano.generate(shaky, path="smooth")
    assert np.abs(views.c2w - scene.c2w).max() < 0.01
    borders = np.s_[:, [0, 1, -2, -1], 20:-20]
    assert psnr(np.asarray(views.frames)[borders], render_truth(views, TIMES)[0][borders]) > 28


def test_fixed_path_holds_one_camera_per_shot(nano, scene):
    views = nano.generate(replace(scene, frame_shots=[0] * 5 + [1] * 3), path="fixed")
    np.testing.assert_array_equal(views.c2w, scene.c2w[[2] * 5 + [6] * 3])
    assert views.shots == (0, 5)


def test_invented_pixels_do_not_flicker(nano):
    scene = make_wall_scene(12, translation=0, timestamps=np.arange(12) / 4)
    views = nano.generate(scene, cameras=scene.c2w[:1] @ make_poses(to_rotation_matrix([0, 0.15, 0]), np.zeros(3)))
    assert (np.asarray(views.confidence)[:, :, -12:] == 0.25).all()
    invented = np.asarray(views.frames)[:, :, -12:].astype(int)
    assert np.abs(np.diff(invented, axis=0)).mean() < 0.5 and invented[0].std((0, 1)).min() > 10


def test_named_move_is_added_to_the_source_camera_or_the_frozen_one(nano, scene):
    running, frozen = (nano.generate(scene, path="truck", frames=3, freeze=freeze) for freeze in (None, 4))
    for views, start, end in ((running, 0, -1), (frozen, 4, 4)):
        np.testing.assert_allclose(views.c2w[0], scene.c2w[start], atol=1e-12)
        offset = np.linalg.inv(scene.c2w[end]) @ views.c2w[-1]
        np.testing.assert_allclose(offset[:3, :3], np.eye(3), atol=1e-9)
        assert offset[0, 3] > 0.05 and np.abs(offset[1:3, 3]).max() < 1e-9
    np.testing.assert_allclose(running.timestamps, [0, 0.1, 0.2])


def test_shuffled_photos_are_flown_through_in_order_without_moving_objects(nano, psnr):
    ordered, order = make_wall_scene(LENGTH), [3, 7, 0, 5, 1, 6, 2, 4]
    maps = Maps(*(stack.take(order) for stack in (ordered.maps.depth, ordered.maps.confidence, ordered.maps.motion)))
    photos = replace(ordered, frames=ordered.frames.take(order), c2w=ordered.c2w[order], maps=maps)
    views = nano.generate(photos, frames=6)
    steps = np.diff(views.c2w[:, :3, 3], axis=0)
    assert np.abs(steps - steps[0]).max() < 1e-3 and np.linalg.norm(steps.sum(0)) > 0.8
    assert psnr(np.asarray(views.frames), render_truth(views, [9] * 6)[0]) > 23
    assert not count_red_pixels(views.frames).any()


def test_constant_mask_stays_on_screen_and_size_crops(nano, scene):
    frames, masks = np.asarray(scene.frames), np.ones((LENGTH, 96, 128), bool)
    frames[:, :8], masks[:, :8] = 0, False
    barred = replace(scene, frames=Stack.wrap(frames), masks=Stack.wrap(masks))
    views = nano.generate(barred, path="crane", frames=2, size=(48, 48))
    assert views.frames.shape == (2, 48, 48, 3)
    assert not views.frames[:, :3].any() and views.frames[:, 5:].max(-1).min() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"freeze": LENGTH}, "from 0 to 7, not 8"),
        ({"freeze": -1}, "0 or more"),
        ({"frames": 0}, "at least 1 frame"),
        ({"prompt": "a dog"}, "--prompt applies to"),
        ({"scene_depth": 2}, "--scene-depth applies to"),
        ({"start": 1}, "select part of a video"),
    ],
)
def test_invalid_arguments_are_rejected(nano, scene, arguments, message):
    with pytest.raises(UserError, match=message):
        nano.generate(scene, **arguments)


def test_rendered_result_can_be_saved_and_loaded(nano, scene, tmp_path):
    views = nano.generate(scene, path="dolly", frames=2)
    loaded = Scene.load(views.save(tmp_path / "views"))
    np.testing.assert_array_equal(loaded.frames, views.frames)
    np.testing.assert_array_equal(loaded.motion, views.motion)


def test_smoothing_preserves_constant_velocity_at_uneven_times():
    times = np.sort(np.random.default_rng(0).uniform(0, 5, 40))
    line = np.outer(times, [1, -2]) + 3
    np.testing.assert_allclose(smooth_series(line, times, 0.4, np.ones(40)), line, atol=1e-6)
