"""Gravity, the ground plane and metric scale, on rendered scenes with exact cameras and depth."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.reconstruction.findings import get_finding_codes
from tests.wall_scene import ROOM_TO_WORLD, make_wall_scene
from ugg4d import Observation, Scene, UserError
from ugg4d.data.procedural.batch import render_shots
from ugg4d.data.procedural.shots import random_shot
from ugg4d.data.procedural.trajectories import look_at
from ugg4d.geometry.alignment import Similarity
from ugg4d.geometry.poses import compute_angle_between, make_poses
from ugg4d.geometry.projection import compute_pixel_rays, make_intrinsics, make_pixel_centres
from ugg4d.geometry.tracks import Tracks
from ugg4d.registration.gps import fit_gps
from ugg4d.registration.ground_plane import compute_levelling_transform, estimate_gravity_and_ground
from ugg4d.registration.metric_scale import MeasuredFrames, register_scene, scale_by_length
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import Maps, Provenance

TO_RESULT = Similarity(0.2, ROOM_TO_WORLD[:3, :3], ROOM_TO_WORLD[:3, 3])
UP = TO_RESULT.rotation[:, 1]


@cache
def render_street(centres, direction, rolls=0, size=(200, 150)):
    """Return the scene in an arbitrary world frame, and the true camera centres. The road is at y = 0."""
    c2w = np.stack([look_at(centre, centre + direction) for centre in np.array(centres, float)])
    roll_rotations = Rotation.from_euler("z", np.broadcast_to(rolls, len(c2w))[:, None], degrees=True).as_matrix()
    shot = replace(
        random_shot(1, len(c2w), aspect=4 / 3, place="street"), c2w=c2w @ make_poses(roll_rotations, np.zeros(3))
    )
    clip = render_shots([shot], size).clip(0)
    maps = Maps(*map(Stack.wrap, (clip.depth * 0.2, np.ones_like(clip.depth), clip.motion)))
    cameras = TO_RESULT.transform_poses(clip.c2w), clip.intrinsics
    return Scene(Stack.wrap(clip.rgb), *cameras, maps, np.arange(len(c2w)), Provenance("", "", 0)), c2w[:, :3, 3]


WALK = ((0, 1.6, 0), (0.3, 1.6, 1), (0.5, 1.6, 2), (0.4, 1.6, 3))
FLIGHT = tuple((x, 60, z) for x in (-20, 20) for z in (0, 25, 50))


def register_with(scene, height=None, **given):
    return register_scene(scene, Observation(scene.frames, **given), height)


@pytest.mark.parametrize(
    "view",
    [
        (WALK, (0, 0.15, 1)),
        (WALK, (0, -1, 1)),
        (WALK, (0.2, -0.3, 1), 25),
        (WALK[::-2] + WALK[::2], (0, -0.3, 1), (90, 10, 180, -35)),
        (FLIGHT, (0, -1, 1e-3)),
    ],
    ids=["ahead", "looking down", "rolled", "shuffled and rolled", "straight down"],
)
def test_gravity_and_ground_plane_are_estimated(view):
    scene, centres = render_street(*view)
    estimate = estimate_gravity_and_ground(scene, scene.shot())
    assert compute_angle_between(estimate.up, UP) < 3 and compute_angle_between(estimate.ground[:3], UP) < 3
    assert estimate.camera_height == pytest.approx(0.2 * centres[0, 1], rel=0.05)


def test_levelled_world_has_ground_at_zero():
    scene = register_with(render_street(WALK, (0, -1, 1))[0], 1.6)
    np.testing.assert_allclose((compute_levelling_transform(scene, scene.shot()) @ scene.c2w)[:, 1, 3], -1.6, atol=0.08)


def test_wall_gives_no_ground_and_untrusted_frames_give_no_gravity():
    scene = register_with(make_wall_scene(3), 1.6)
    assert (scene.ground, scene.units, get_finding_codes(scene)) == ((None,), "relative", ["no-ground"])
    assert compute_angle_between(scene.up[0], -UP) < 3
    assert register_with(make_wall_scene(3, trusted=[False] * 3)).up == (None,)


def test_camera_height_scales_all_geometry_to_metres():
    scene, centres = render_street(WALK, (0, -1, 1))
    pixel = np.array([[100.5, 75.5]])
    point = scene.camera(2).unproject(pixel, scene.depth[2][[75], 100])
    tracks = Tracks(point, np.array([1]), np.array([2]), pixel, np.zeros((1, 3)))
    metric = register_with(replace(scene, tracks=tracks), 1.6, c2w={1: scene.c2w[1]})
    assert (metric.units, get_finding_codes(metric)) == ("metric", ["scale-from-height"])
    np.testing.assert_array_equal(metric.c2w[1], scene.c2w[1])
    np.testing.assert_allclose(
        np.diff(metric.c2w[:, :3, 3], axis=0) @ TO_RESULT.rotation, np.diff(centres, axis=0), atol=0.03
    )
    np.testing.assert_allclose(metric.depth[2], 5 * scene.depth[2], rtol=0.03)
    np.testing.assert_allclose(metric.c2w[:, :, 3] @ metric.ground[0], 1.6, atol=0.03)
    expected = metric.camera(2).unproject(pixel, metric.depth[2][[75], 100])
    np.testing.assert_allclose(metric.tracks.points, expected, atol=1e-5)


def make_table_scene(floor_confidence):
    """Look down from 1.5 m at a table that is 0.75 m high, and beside it at a strip of floor."""
    size, c2w = (160, 120), np.stack([look_at(np.array([x, 1.5, 0]), np.array([x, 0.75, 0.8])) for x in (0, 0.05)])
    intrinsics = np.tile(make_intrinsics(150, size), (2, 1, 1))
    rays = compute_pixel_rays(make_pixel_centres(size), intrinsics[0]) @ c2w[0, :3, :3].T
    is_floor = np.broadcast_to(np.arange(160) < 8, (2, 120, 160))
    depth = np.where(is_floor, 1.5, 0.75) / -rays[..., 1]
    maps = depth.astype(np.float32), np.where(is_floor, floor_confidence, 0.6), np.zeros_like(is_floor)
    frames = Stack.wrap(np.zeros((2, 120, 160, 3), np.uint8))
    return Scene(frames, c2w, intrinsics, Maps(*map(Stack.wrap, maps)), np.arange(2), Provenance("", "", 0))


def test_camera_height_is_measured_from_triangulated_floor_below_table():
    metric = register_with(scene := make_table_scene(0.6), 3.0)
    np.testing.assert_allclose(metric.depth[0], 2 * scene.depth[0], rtol=0.03)


def test_table_is_not_used_as_ground_if_floor_depth_is_only_predicted():
    scene = register_with(make_table_scene(0.4), 1.5)
    assert scene.units == "relative" and "no-ground" in get_finding_codes(scene)


def register_photo(scene, **given):
    unmeasured = MeasuredFrames(*np.zeros((2, len(scene)), bool))
    return register_scene(scene, Observation(scene.frames, **given), 1.6, measured=unmeasured)


def test_vanishing_points_correct_scale_of_depth_with_compressed_range():
    scene = render_street(WALK[:1], (0, -0.15, 1), size=(400, 300))[0]
    truth = scene.depth[0]
    offset = 0.3 / np.median(truth[200:])  # as a disparity offset, it raises the ground's horizon
    predicted = np.where(truth > 0, 1 / (1 / truth.clip(1e-6) + offset), 0).astype(np.float32)
    scene = replace(scene, maps=replace(scene.maps, depth=Stack.wrap([predicted])))
    metric = register_photo(scene, intrinsics=scene.intrinsics)
    assert compute_angle_between(metric.up[0], UP) < 1
    assert np.median(metric.depth[0][200:] / truth[200:]) == pytest.approx(5, rel=0.07)


def test_camera_height_needs_focal_length_in_one_point_perspective():
    along_road = render_street(WALK[:1], (0, 0, 1), size=(400, 300))[0]
    refused = register_photo(along_road)
    assert (refused.units, get_finding_codes(refused)) == ("relative", ["not-metric"])
    assert register_photo(along_road, focal_hints=along_road.intrinsics[0, 0, 0]).units == "metric"
    assert register_photo(render_street(WALK[:1], (0.7, -0.3, 1), size=(400, 300))[0]).units == "metric"


def test_gps_needs_focal_length():
    scene, centres = render_street(FLIGHT, (0, -1, 1e-3))
    blank = replace(scene, frames=scene.frames.map(np.zeros_like))
    observation = Observation(blank.frames, gps_offsets=centres[:, [2, 0, 1]])
    measured = MeasuredFrames(np.zeros(len(scene), bool), np.ones(len(scene), bool))
    refused = register_scene(blank, observation, None, measured=measured)
    assert (refused.units, get_finding_codes(refused)) == ("relative", ["not-metric"])
    assert register_scene(blank, observation.replace(focal_hints=150), None, measured=measured).units == "metric"


def test_up_from_bare_slope_is_reported_as_uncertain():
    shot = random_shot(500, 3, aspect=4 / 3, place="landscape")
    clip = render_shots([shot], (200, 150)).clip(0)
    maps = Maps(*map(Stack.wrap, (clip.depth, np.ones_like(clip.depth), clip.motion)))
    scene = Scene(Stack.wrap(clip.rgb), clip.c2w, clip.intrinsics, maps, np.arange(3), Provenance("", "", 0))
    assert get_finding_codes(register_with(scene)) == ["up-uncertain"]


def test_unmeasured_shot_borrows_scale():
    scene = replace(render_street(WALK, (0, -1, 1))[0], frame_shots=[0, 0, 1, 0], trusted=[1, 1, 0, 1])
    metric = register_with(scene, 1.6)
    assert (metric.findings[-1].code, metric.findings[-1].frames) == ("scale-borrowed", (2,))
    assert metric.scale_borrowed.tolist() == [False, False, True, False]


@pytest.mark.parametrize("options", [{"camera_height": 1.6, "depth": np.ones((2, 48, 64))}, {"camera_height": 0}])
def test_invalid_camera_height_is_rejected(nano, options):
    with pytest.raises(UserError, match=r"camera.height"):
        nano.reconstruct(np.zeros((2, 48, 64, 3), np.uint8), **options)


@pytest.mark.parametrize("altitude", [0, np.nan])
def test_gps_sets_metric_scale(altitude):
    scene, centres = render_street(FLIGHT, (0, -1, 1e-3))
    offsets = centres[:, [2, 0, 1]] + np.random.default_rng(0).normal(0, 0.5, centres.shape) + (0, 0, altitude)
    metric = register_with(scene, gps_offsets=offsets)
    assert (metric.units, get_finding_codes(metric)) == ("metric", ["scale-from-gps"])
    assert metric.c2w[0, :, 3] @ metric.ground[0] == pytest.approx(60, rel=0.03)
    assert "gps-disagrees" in get_finding_codes(register_with(scene, 30, gps_offsets=offsets))
    given = register_with(replace(scene, units="metric"), gps_offsets=offsets)
    assert get_finding_codes(given) == ["gps-disagrees"] and (given.c2w == scene.c2w).all()


def test_gps_fit_requires_extent_well_above_noise():
    rng = np.random.default_rng(0)
    positions, noise = rng.uniform(-50, 50, (20, 3)) * (1, 1, 0.02), rng.normal(0, 2, (20, 3))
    centres, fixes = TO_RESULT.transform_points(positions), positions + noise
    fixes[:3] = [5000, 300, 0], [np.nan] * 3, [-80, 90, 0]
    fit = fit_gps(centres, fixes)
    assert fit.scale == pytest.approx(5, rel=0.03) and compute_angle_between(fit.up, TO_RESULT.rotation[:, 2]) < 3
    assert fit_gps(centres, positions * (0.1, 0.1, 0) + noise) is None
    assert fit_gps(centres, 30 * noise) is None and fit_gps(centres, 0 * fixes) is None
    assert fit_gps(TO_RESULT.transform_points(positions * (1, 0, 0)), positions * (1, 0, 0) + noise).up is None


def test_known_length_rescales_only_measured_and_borrowed_shots():
    scene = make_wall_scene(3, (16, 12), units="metric", frame_shots=[0, 1, 2], scale_borrowed=[False, True, False])
    scaled = scale_by_length(scene, 0, 1.0, 3.0)
    np.testing.assert_allclose(np.median(scaled.depth[:] / scene.depth[:], axis=(1, 2)), [3, 3, 1], rtol=0.1)
    assert (scaled.scale_borrowed.tolist(), get_finding_codes(scaled)) == ([False, True, False], ["scale-borrowed"])
    remeasured = scale_by_length(scaled, 1, 1.0, 2.0)
    assert not remeasured.scale_borrowed.any() and not remeasured.findings
