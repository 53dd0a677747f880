import cv2
import numpy as np
import pytest

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.division_model import distort_pixels, to_colmap_distortion, undistort_pixels
from ugg4d.geometry.projection import make_intrinsics, make_pixel_centres

SIZE = (400, 300)
CAMERA = Camera(np.eye(4), make_intrinsics(300, SIZE), SIZE)
PIXELS = make_pixel_centres(SIZE).astype(float)


@pytest.mark.parametrize("coefficient", [-0.5, -0.05, 0.0, 0.1])
def test_distort_inverts_undistort(coefficient):
    restored = distort_pixels(undistort_pixels(PIXELS, CAMERA, coefficient), CAMERA, coefficient)
    np.testing.assert_allclose(restored, PIXELS, atol=1e-6)


@pytest.mark.parametrize(("coefficient", "model"), [(-0.25, "RADIAL_FISHEYE"), (-0.05, "RADIAL"), (0.05, "RADIAL")])
def test_colmap_distortion_matches_division_model_in_opencv(coefficient, model):
    distortion = to_colmap_distortion(CAMERA, coefficient)
    assert distortion.model == model
    actual = cv2.merge(distortion.compute_undistortion_map(CAMERA.intrinsics, SIZE)) + 0.5
    np.testing.assert_allclose(actual, distort_pixels(PIXELS, CAMERA, coefficient), atol=0.15)
