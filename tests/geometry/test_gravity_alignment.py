import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.wall_scene import ROOM_TO_WORLD
from ugg4d.geometry.gravity_alignment import compute_level_rotation
from ugg4d.geometry.poses import make_poses

SWEEP, ZEROS = np.linspace(-1, 1, 20), np.zeros(20)


@pytest.mark.parametrize(
    ("heading", "pitch", "roll"),
    [(ZEROS, ZEROS, ZEROS), (90 * SWEEP, ZEROS - 30, ZEROS), (ZEROS, ZEROS, 40 * SWEEP), (ZEROS, 30 * SWEEP, ZEROS)],
    ids=["static", "yaw with downward pitch", "roll", "pitch"],
)
def test_gravity_is_estimated_within_two_degrees(heading, pitch, roll):
    rotations = Rotation.from_euler("YXZ", np.stack([heading, pitch, roll], 1), degrees=True).as_matrix()
    level = compute_level_rotation(ROOM_TO_WORLD @ make_poses(rotations, np.zeros(3)))
    assert level[1] @ ROOM_TO_WORLD[:3, 1] > np.cos(np.radians(2))
    assert np.linalg.det(level) == pytest.approx(1)


def test_opposite_cameras_give_a_valid_rotation():
    level = compute_level_rotation(np.stack([np.eye(4), np.diag([-1.0, -1, 1, 1])]))
    assert np.allclose(level @ level.T, np.eye(3))
