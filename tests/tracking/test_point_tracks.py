"""Point tracks in scenes with closed-form motion."""

import cv2
import numpy as np
import pytest

from tests.wall_scene import WALL_Z, make_wall_scene, project_points, to_room_frame
from ugg4d import Scene, UserError
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import Maps, Provenance

STEP, FRAME_COUNT, POST = 5, 16, np.s_[:, 74:90]


@pytest.fixture(scope="module")
def sliding_scene():
    """A textured square at depth 2 that slides right, behind a post, in front of a fixed camera."""
    rng = np.random.default_rng(0)
    wall, square = (cv2.resize(rng.integers(0, 255, (n // 4, n // 4, 3), np.uint8), (n, n)) for n in (160, 40))
    frames, depth = np.tile(wall[:96], (FRAME_COUNT, 1, 1, 1)), np.full((FRAME_COUNT, 96, 160), 5, np.float32)
    for frame in range(FRAME_COUNT):
        box = np.s_[30:70, 20 + STEP * frame : 60 + STEP * frame]
        frames[frame][box], depth[frame][box] = square, 2
        frames[frame][POST], depth[frame][POST] = 20, 1
    maps = Maps(Stack.wrap(depth), Stack.wrap(np.ones_like(depth)), Stack.wrap(depth == 2))
    c2w, intrinsics = (
        np.tile(np.eye(4), (FRAME_COUNT, 1, 1)),
        np.tile(make_intrinsics(100, (160, 96)), (FRAME_COUNT, 1, 1)),
    )
    return Scene(Stack.wrap(frames), c2w, intrinsics, maps, np.arange(FRAME_COUNT) / 10, Provenance("nano", "", 0))


@pytest.mark.parametrize("query_frame", [1, FRAME_COUNT - 1])
def test_moving_point_is_followed_through_an_occlusion_in_both_directions(sliding_scene, query_frame):
    x = 45.5 + STEP * np.arange(FRAME_COUNT)
    tracks = sliding_scene.track_points([[query_frame, x[query_frame], 50.5]])
    assert tracks.moving.all()
    np.testing.assert_allclose(tracks.xy[:, 0], np.column_stack([x, 0 * x + 50.5]), atol=1.5)
    np.testing.assert_allclose(tracks.xyz[:, 0], np.column_stack([(x - 80) / 50, 0 * x + 0.05, 0 * x + 2]), atol=0.04)
    distance = np.abs(x - 82)
    assert not tracks.visible[distance < 5].any() and tracks.visible[distance > 13].all()


def test_static_point_stays_put_and_is_hidden_by_the_moving_object(sliding_scene):
    tracks = sliding_scene.track_points([[0, 107.5, 50.5]])
    np.testing.assert_allclose(tracks.xyz[:, 0], [[27.5 / 20, 2.5 / 20, 5]] * FRAME_COUNT)
    np.testing.assert_array_equal(tracks.visible[:, 0], np.arange(FRAME_COUNT) < 10)


def test_static_points_are_projected_within_their_shot_only():
    scene = make_wall_scene(5, mover=False, frame_shots=[0, 0, 0, 0, 1])
    tracks = scene.track_points([[1, 100.5, 10.5], [0, 1.5, 10.5]])
    np.testing.assert_allclose(to_room_frame(tracks.xyz[:4])[..., 2], WALL_Z, atol=1e-4)
    np.testing.assert_allclose(tracks.xy[3], project_points(scene, 3, tracks.xyz[0]))
    assert tracks.visible[:4, 0].all() and not tracks.visible[3, 1]
    assert np.isnan(tracks.xyz[4]).all() and not tracks.visible[4].any()


def test_export_writes_a_grid_on_the_moving_object(sliding_scene, tmp_path):
    summary = sliding_scene.export("tracks", tmp_path / "tracks.npz")
    with np.load(tmp_path / "tracks.npz") as arrays:
        assert arrays["xyz"].shape == (FRAME_COUNT, summary.points, 3) and summary.points > 50
        np.testing.assert_allclose(
            np.median(arrays["xy"][-1] - arrays["xy"][0], 0), [STEP * (FRAME_COUNT - 1), 0], atol=1
        )
    with pytest.raises(UserError, match="nothing moves"):
        make_wall_scene(2, mover=False).export("tracks", tmp_path / "none.npz")
    assert not (tmp_path / "none.npz").exists()


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ([1, 2, 3], r"shape \[N,3\]"),
        ([["a", 1, 2]], "must be numbers"),
        ([[0, 1, 1], [16, 1, 1]], "query 1 has frame 16"),
        ([[0.5, 1, 1]], "has frame 0.5"),
        ([[0, 161, 1]], "outside its frame of 160x96"),
        ([[0, np.nan, 1]], "outside"),
    ],
)
def test_invalid_queries_are_rejected(sliding_scene, queries, message):
    with pytest.raises(UserError, match=message):
        sliding_scene.track_points(queries)
