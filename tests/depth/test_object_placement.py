import numpy as np
import pytest

from ugg4d.depth.object_placement import place_objects
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import make_intrinsics

SIZE, FOCAL, HEIGHT = (200, 160), 150.0, 1.5
CAMERA = Camera(np.eye(4), make_intrinsics(FOCAL, SIZE), SIZE)
FLOOR = np.tile(np.minimum(HEIGHT * FOCAL / (np.arange(160) + 0.5 - 80).clip(1e-3), 20)[:, None], 200).astype("f4")


def place_box(rows, predicted_depth):
    mask = np.zeros(FLOOR.shape, bool)
    mask[rows, 85:115] = True
    return place_objects(CAMERA, FLOOR, np.where(mask, np.float32(predicted_depth), FLOOR), mask)[mask]


@pytest.mark.parametrize("error", [0.97, 1.0, 1.25, 1.6])
def test_standing_object_gets_the_mean_of_its_predicted_and_its_contact_depth(error):
    contact_depth = HEIGHT * FOCAL / (130 - 80)
    np.testing.assert_allclose(place_box(np.s_[70:130], error * contact_depth), error**0.5 * contact_depth, rtol=0.02)


def test_object_with_hidden_feet_stays_near_its_predicted_depth():
    np.testing.assert_allclose(place_box(np.s_[70:118], 4.5), 4.5, rtol=0.04)


def test_flying_object_keeps_its_predicted_depth():
    np.testing.assert_allclose(place_box(np.s_[70:100], 2.5), 2.5, rtol=0.03)


def test_object_cut_off_by_the_frame_is_only_moved_towards_the_camera():
    np.testing.assert_allclose(place_box(np.s_[70:], 2.0), 2.0, rtol=1e-5)
    np.testing.assert_allclose(place_box(np.s_[70:], 3.4), (3.4 * FLOOR[-1, 0]) ** 0.5, rtol=0.02)


def test_part_that_the_model_blends_with_the_background_stays_near_the_object():
    mask, predicted = np.zeros(FLOOR.shape, bool), FLOOR.copy()
    mask[70:130, 85:115], predicted[80:130, 85:115] = True, 4.5
    assert place_objects(CAMERA, FLOOR, predicted, mask)[mask].max() < 5.6 < predicted[mask].max() / 3
