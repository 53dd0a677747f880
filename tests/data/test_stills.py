import numpy as np
import pytest

from ugg4d.data.procedural.casual_shots import sample_casual_shot
from ugg4d.data.procedural.stills.environments import STILL_ENVIRONMENTS
from ugg4d.data.procedural.stills.still import decode_jpeg, render_random_still
from ugg4d.geometry.projection import compute_depth_normals, make_intrinsics


@pytest.mark.parametrize("environment", STILL_ENVIRONMENTS)
def test_still_is_deterministic_and_has_valid_depth(environment):
    first, repeated, other = (render_random_still(environment, seed, 64 * 48, 16) for seed in (0, 0, 1))
    assert first.jpeg.tobytes() == repeated.jpeg.tobytes() != other.jpeg.tobytes()
    assert decode_jpeg(first.jpeg).shape == (*first.depth.shape, 3)
    assert first.depth.shape[0] % 16 == first.depth.shape[1] % 16 == 0
    assert np.isfinite(first.depth).all() and np.ptp(first.depth) > 0


def test_road_normal_matches_up_direction():
    for seed in range(3):
        still = render_random_still("road", seed, 160 * 120)
        size = still.depth.shape[::-1]
        normals = compute_depth_normals(still.depth.clip(1e-3), make_intrinsics(still.focal * max(size), size))
        ground_normals = normals[normals @ still.up > 0.95]
        assert (
            np.degrees(
                np.arccos(np.median(ground_normals, 0) @ still.up / np.linalg.norm(np.median(ground_normals, 0)))
            )
            < 1.5
        )


@pytest.mark.parametrize("portrait", [False, True])
def test_casual_shot_roll_rotates_only_about_optical_axis(portrait, monkeypatch):
    monkeypatch.setattr("ugg4d.data.procedural.casual_shots._UNORDERED_FRACTION", 0)
    poses = []
    for fraction in (0, 1):
        monkeypatch.setattr("ugg4d.data.procedural.casual_shots._ROLLED_FRACTION", fraction)
        shots = [sample_casual_shot(seed, 3, portrait=portrait) for seed in range(12)]
        assert all((shot.aspect < 1) == portrait for shot in shots)
        poses.append(np.stack([shot.c2w for shot in shots]))
    relative = np.linalg.inv(poses[0]) @ poses[1]
    assert abs(relative[..., 2:] - np.eye(4)[:, 2:]).max() < 1e-9
    assert np.allclose(np.linalg.det(relative), 1) and relative[..., 0, 0].min() < 0.5
