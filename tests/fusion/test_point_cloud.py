from dataclasses import replace

import cv2
import numpy as np
import pytest

from tests.wall_scene import (
    BOARD_Z,
    MOVER_COLOUR,
    ROOM_TO_WORLD,
    WALL_Z,
    make_wall_scene,
    project_points,
    to_room_frame,
)
from ugg4d.fusion.point_cloud import fuse_static_cloud
from ugg4d.runtime.stack import Stack


def fuse_cloud(scene, max_points=500_000, **maps):
    changed = replace(scene.maps, **{name: Stack.wrap(value) for name, value in maps.items()})
    return fuse_static_cloud(replace(scene, maps=changed), scene.shot(), max_points)


def compute_surface_distances(cloud):
    return np.abs(to_room_frame(cloud.points)[:, 2:] - [WALL_Z, BOARD_Z]).min(1)


def test_points_lie_on_static_surfaces_and_have_their_colour():
    scene = make_wall_scene(zoom=0.3)
    cloud = fuse_cloud(scene)
    assert compute_surface_distances(cloud).max() < 1e-4
    assert not (cloud.colours == MOVER_COLOUR).all(1).any()
    last = cloud.take(cloud.frames == 5)
    x, y = project_points(scene, 5, last.points).astype(int).T
    assert len(last) and (scene.frames[5][y, x] == last.colours).all()


@pytest.mark.parametrize("stored", [(32, 24), (128, 96), (384, 288)])
def test_blurred_depth_edge_gives_no_flying_points(stored):
    scene = make_wall_scene(mover=False)
    depth = [cv2.blur(cv2.resize(d, stored, interpolation=cv2.INTER_AREA), (2, 2)) for d in scene.depth]
    z = to_room_frame(fuse_cloud(scene, depth=depth).points)[:, 2]
    assert (z < BOARD_Z + 0.1).any()
    assert not ((z > 1.1 * BOARD_Z) & (z < WALL_Z / 1.1)).any()


@pytest.mark.parametrize(("translation", "max_ratio"), [(0, 1.0), (1, 1.3)])
def test_overlapping_views_do_not_duplicate_points(translation, max_ratio):
    cloud = fuse_cloud(make_wall_scene(30, (64, 48), translation=translation))
    assert 0.85 < len(cloud) / (64 * 48) <= max_ratio


def test_background_behind_moving_object_is_filled_from_other_frames():
    cloud = fuse_cloud(make_wall_scene(translation=0))
    initially_occluded = np.array([-0.2, -0.3]) * WALL_Z / 1.5
    assert np.linalg.norm(to_room_frame(cloud.points)[:, :2] - initially_occluded, axis=1).min() < 0.05


def test_unknown_low_confidence_and_sky_pixels_are_excluded():
    scene = make_wall_scene(1, mover=False)
    depth, confidence = scene.depth[:], scene.maps.confidence[:]
    depth[:, :, :20], depth[:, :50, 20:], confidence[:, :, 50:] = 0, 1000, 0.1
    x, y, z = to_room_frame(fuse_cloud(scene, depth=depth, confidence=confidence).points).T
    assert z.min() > BOARD_Z - 1e-3 and z.max() < WALL_Z + 1e-3 and y.min() > 0
    assert (x / z).max() * 128 + 64 < 101


def test_point_count_is_bounded_and_subsampling_is_deterministic():
    scene = make_wall_scene(translation=3)
    assert 300 < len(fuse_cloud(scene, 2000)) <= 2000
    subsampled = [fuse_cloud(scene).subsample(1000).points for _ in range(2)]
    assert len(subsampled[0]) == 1000 and np.array_equal(*subsampled)


def test_small_depth_differences_between_views_are_averaged():
    scene = make_wall_scene(translation=0.3, mover=False)
    depth = scene.depth[:] * np.float32([1.03, 0.97, 1.02, 0.98, 1.01, 0.99])[:, None, None]
    assert np.median(compute_surface_distances(fuse_cloud(scene, depth=depth))) < 0.01  # 0.12 for the first view alone


def test_normals_face_the_camera():
    cloud = fuse_cloud(make_wall_scene(zoom=0.3))
    assert np.abs(cloud.normals @ ROOM_TO_WORLD[:3, :3] - [0, 0, -1]).max() < 1e-2


def test_no_depth_gives_no_points():
    assert len(fuse_cloud(make_wall_scene(2), depth=np.zeros((2, 8, 8), np.float32))) == 0
