from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image

from tests.wall_scene import BOARD_Z, ROOM_TO_WORLD, WALL_Z, make_wall_scene, project_points, to_room_frame
from ugg4d import UserError
from ugg4d.exports import sparse
from ugg4d.runtime.stack import Stack


def read_model(directory, encoding="binary"):
    model = pytest.importorskip("pycolmap").Reconstruction()
    getattr(model, f"read_{encoding}")(directory / "sparse" / "0")
    return model


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    scene, directory = make_wall_scene(12, (160, 120), zoom=0.1), tmp_path_factory.mktemp("colmap")
    return scene, directory, scene.export("colmap", directory)


@pytest.mark.parametrize("encoding", ["binary", "text"])
def test_pycolmap_reads_the_cameras(exported, encoding):
    scene, directory, _ = exported
    model = read_model(directory, encoding)
    assert model.num_reg_images() == 12
    point = (ROOM_TO_WORLD @ [0.9, -0.4, WALL_Z, 1])[:3]
    for image in model.images.values():
        assert image.camera.model.name == "PINHOLE"
        assert (image.camera.width, image.camera.height) == Image.open(directory / "images" / image.name).size
        assert np.abs(image.project_point(point) - project_points(scene, int(image.name[:6]), point)).max() < 0.01
        assert image.num_points3D > 100


@pytest.mark.parametrize("encoding", ["binary", "text"])
def test_reported_reprojection_error_matches_pycolmap(exported, encoding):
    _, directory, summary = exported
    model = read_model(directory, encoding)
    assert model.is_valid() and model.num_points3D() == summary.points
    assert model.compute_mean_reprojection_error() == pytest.approx(summary.reprojection_error, abs=1e-4)
    model.update_point_3d_errors()
    points = list(model.points3D.values())
    assert model.compute_mean_track_length() == pytest.approx(summary.track_length)
    assert summary.track_length > 6 and min(point.track.length() for point in points) > 1
    assert len(points) == summary.matched_points > 300
    assert model.compute_mean_reprojection_error() == pytest.approx(summary.reprojection_error, abs=1e-3)
    assert 0 < summary.reprojection_error < 0.4
    assert np.abs(to_room_frame([point.xyz for point in points])[:, 2:] - [WALL_Z, BOARD_Z]).min(1).max() < 1e-4


def test_model_supports_bundle_adjustment_and_has_3dgs_seed_points(tmp_path):
    make_wall_scene(3, (48, 36), translation=0.3).export("colmap", tmp_path)
    pycolmap = pytest.importorskip("pycolmap")
    model, options = read_model(tmp_path), pycolmap.BundleAdjustmentOptions(print_summary=False)
    initial_error = model.compute_mean_reprojection_error()
    pycolmap.bundle_adjustment(model, options)
    assert model.compute_mean_reprojection_error() < initial_error
    seeds = trimesh.load(tmp_path / "sparse/0/points3D.ply").metadata["_ply_raw"]["vertex"]["data"]
    assert seeds.dtype.names == ("x", "y", "z", "nx", "ny", "nz", "red", "green", "blue")


def test_perturbed_poses_increase_reprojection_error(exported, tmp_path):
    scene, _, summary = exported
    c2w = scene.c2w.copy()
    c2w[1::2, :3, 3] += 0.04 * ROOM_TO_WORLD[:3, 1]
    assert replace(scene, c2w=c2w).export("colmap", tmp_path).reprojection_error > summary.reprojection_error + 0.4


@pytest.mark.parametrize("length", [1, 3])
def test_blank_images_still_have_observations(tmp_path, length):
    scene = replace(make_wall_scene(length, translation=0), frames=Stack.wrap(np.zeros((length, 96, 128, 3), np.uint8)))
    summary = scene.export("colmap", tmp_path)
    model = read_model(tmp_path)
    assert summary.reprojection_error is None and "no point was matched" in str(summary)
    assert model.num_cameras() == 1 and all(image.num_points3D for image in model.images.values())
    lines = (tmp_path / "sparse/0/images.txt").read_text().splitlines()
    assert len([line for line in lines if not line.startswith("#")]) == 2 * length


def test_measured_track_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse, "MAX_MEASURED_TRACKS", 200)
    make_wall_scene().export("colmap", tmp_path)
    assert 100 < read_model(tmp_path).num_points3D() <= 201


def test_scene_without_depth_is_rejected(tmp_path):
    scene = make_wall_scene(2)
    scene = replace(scene, maps=replace(scene.maps, depth=scene.maps.depth.map(np.zeros_like)))
    with pytest.raises(UserError, match="no static surface"):
        scene.export("colmap", tmp_path / "out")
    assert not any(tmp_path.iterdir())
