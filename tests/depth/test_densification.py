import cv2
import numpy as np
import pytest

from ugg4d.depth.blending import blend_coarse_shape
from ugg4d.depth.densification import Measurements, densify_depth, transfer_measurements
from ugg4d.depth.propagation import reproject_depth
from ugg4d.depth.uncertainty import PRIOR_SIGMA, compute_confidence, compute_spread
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import make_intrinsics

SIZE = (160, 120)
BOX = np.zeros(SIZE[::-1], bool)
BOX[40:80, 30:70] = True
DEPTH = np.where(BOX, 2, np.linspace(6, 3, SIZE[1])[:, None]).astype(np.float32)
COLOUR, NO_MOTION = np.full((*BOX.shape, 3), 128, np.uint8), np.zeros_like(BOX)
TILT = np.linspace(0.85, 1.2, SIZE[0], dtype=np.float32)
PRIOR = DEPTH * np.where(BOX, np.float32(1.15), TILT)


def measure_depth(depth, sigma=0.01, selected=~NO_MOTION):
    rows, columns = np.mgrid[2 : SIZE[1] : 4, 2 : SIZE[0] : 4].reshape(2, -1)[:, selected[2::4, 2::4].ravel()]
    log_depth = np.log(depth[rows, columns]) + np.random.default_rng(0).normal(0, sigma, len(rows))
    positions = np.column_stack([columns, rows]) + 0.5
    return Measurements(positions, log_depth, np.full(len(rows), sigma**2), np.ones(len(rows)))


def fuse_points(points, moving=NO_MOTION):
    return densify_depth(PRIOR, PRIOR_SIGMA, COLOUR, moving, [points], 1.0)


def make_camera(x, z=0.0):
    c2w = np.eye(4)
    c2w[:3, 3] = x, 0, z
    return Camera(c2w, make_intrinsics(150.0, SIZE), SIZE)


def test_points_correct_each_surface_and_keep_its_outline():
    depth, sigma = fuse_points(measure_depth(DEPTH, sigma=0.02))
    np.testing.assert_allclose(depth, DEPTH, rtol=0.05)
    assert np.abs(depth / DEPTH - 1).mean() < 0.02 / 3
    assert np.median(sigma) == pytest.approx(0.02 * np.sqrt(2 / np.pi), rel=0.2)


def test_cluster_of_outliers_on_a_smooth_surface_is_rejected_and_raises_sigma():
    reflected = DEPTH.copy()
    reflected[50:66, 110:126] *= 1.6
    depth, sigma = fuse_points(measure_depth(reflected))
    np.testing.assert_allclose(depth, DEPTH, rtol=0.04)
    assert sigma[58, 118] > 4 * np.median(sigma)


def test_depth_without_points_has_at_most_half_confidence():
    depth, sigma = fuse_points(measure_depth(DEPTH, selected=NO_MOTION))
    np.testing.assert_array_equal(depth, PRIOR)
    assert compute_confidence(depth, sigma).max() <= 0.5
    confidence = compute_confidence(*fuse_points(measure_depth(DEPTH), moving=BOX))
    assert confidence[BOX].max() <= 0.5 < np.median(confidence[~BOX])


def test_transferred_points_keep_their_world_position():
    source, target, points = make_camera(0), make_camera(0.1, -1), measure_depth(DEPTH)
    moved = transfer_measurements(points, source, target)
    expected = source.unproject(points.positions, np.exp(points.log_depth))
    np.testing.assert_allclose(target.unproject(moved.positions, np.exp(moved.log_depth)), expected, atol=1e-5)
    assert not len(transfer_measurements(points, source, make_camera(0, 10)).weight)


def test_disagreement_between_reprojected_views_raises_sigma():
    camera, depths = make_camera(0), np.stack([DEPTH, np.where(BOX, 1.2 * DEPTH, DEPTH)])
    depth, sigma = reproject_depth(camera, [camera] * 2, depths, np.full_like(depths, 0.01), [0.5, 0.5])
    assert depth[60, 50] == pytest.approx(2 * 1.2**0.5, rel=1e-4)
    assert sigma[60, [50, 120]] == pytest.approx([0.01 + np.log(1.2) / 4, 0.01], rel=1e-3)


def test_blend_has_the_coarse_shape_and_the_sharp_outline():
    blended = blend_coarse_shape(7 * PRIOR, cv2.GaussianBlur(DEPTH, (0, 0), 1.5), COLOUR, 1.0)
    assert np.abs(blended / DEPTH - 1).mean() < 0.02
    assert blended[60, 70] / blended[60, 69] == pytest.approx(DEPTH[60, 70] / 2, rel=0.15)


def test_spread_ignores_scale_and_size_and_locates_disagreement():
    other = cv2.resize(3 * np.where(BOX, 1.3 * DEPTH, DEPTH), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    spread = compute_spread(DEPTH, [other])
    assert spread[60, 50] == pytest.approx(np.log(1.3), rel=0.05)
    assert spread[:, 100:].max() < 1e-4
