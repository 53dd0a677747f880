"""Photos of a wall whose texture repeats, above a ground whose texture does not."""

import cv2
import numpy as np

from tests.accuracy import compute_ate_percent
from tests.reconstruction.findings import get_finding_codes
from ugg4d.geometry.poses import compute_se3_exp
from ugg4d.geometry.projection import compute_pixel_rays, make_intrinsics, make_pixel_centres

SIZE, WALL_DISTANCE, CAMERA_HEIGHT, WALL_PERIOD = (352, 264), 5.0, 1.2, 6.0


def sample_texture(seed, u, v, period):
    """Sample noise that has 40 texels in a unit, and repeats after `period` units."""
    rng, side = np.random.default_rng(seed), round(40 * period)
    octaves = [cv2.resize(rng.normal(size=(side // k, side // k, 3)), (side, side), interpolation=2) for k in (4, 12)]
    coordinates = (np.float32(40 * values % side) for values in (u, v))
    return cv2.remap(128 + 40 * sum(octaves), *coordinates, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)


def render_photos(positions):
    """Return a photo and a pose for each of `positions` along the wall."""
    c2w = compute_se3_exp(np.random.default_rng(0).normal(0, [0, 0.03, 0.15, 0.02, 0.04, 0.02], (len(positions), 6)))
    c2w[:, 0, 3], photos = positions, []
    for pose in c2w:
        rays = compute_pixel_rays(make_pixel_centres(SIZE), make_intrinsics(300, SIZE)) @ pose[:3, :3].T
        to_wall = (WALL_DISTANCE - pose[2, 3]) / rays[..., 2]
        to_ground = (CAMERA_HEIGHT - pose[1, 3]) / rays[..., 1].clip(1e-6)
        x, y, z = np.moveaxis(pose[:3, 3] + rays * np.minimum(to_wall, to_ground)[..., None], -1, 0)
        image = np.where(
            (to_wall < to_ground)[..., None], sample_texture(0, x, y, WALL_PERIOD), sample_texture(1, x, z, 18)
        )
        photos.append(image.clip(0, 255).astype(np.uint8))
    return photos, c2w


def test_views_of_two_copies_make_two_shots(nano):
    photos, c2w = render_photos([0, 0.5, 1, 12.2, 12.7, 13.2])
    scene = nano.reconstruct(photos)
    assert scene.frame_shots.tolist() == [0, 0, 0, 1, 1, 1] and scene.trusted.all()
    assert get_finding_codes(scene) == ["repeated-structure", "several-shots"]
    assert compute_ate_percent(scene.c2w[3:], c2w[3:]) < 1


def test_views_of_one_copy_make_one_shot(nano):
    scene = nano.reconstruct(render_photos([0, 0.5, 1, 0.2, 0.7, 1.2])[0])
    assert scene.shots == (0,) and scene.verdict == "good"


def test_shuffled_path_along_repeating_wall_is_not_folded(nano):
    photos, c2w = render_photos(np.random.default_rng(0).permutation(12) * 0.65)
    scene = nano.reconstruct(photos)
    assert scene.verdict == "good" and scene.trusted.all()
    assert compute_ate_percent(scene.c2w, c2w) < 1
