from dataclasses import replace

import cv2
import numpy as np
import OpenEXR
import pytest

from tests.wall_scene import make_wall_scene
from ugg4d.geometry.distortion import Distortion
from ugg4d.io.depth import read_depth
from ugg4d.io.inputs import read_observation
from ugg4d.io.undistort import undistort_observation


def read_channels(path):
    channels = OpenEXR.File(str(path), separate_channels=True).channels()
    return {name: channel.pixels for name, channel in channels.items()}


def read_st_map(path):
    """Return the ST-map as source pixel coordinates in OpenCV's convention."""
    channels = read_channels(path)
    assert (channels["B"] == 1).all()  # Blender's Map UV node multiplies its output by it
    height, width = channels["R"].shape
    return np.dstack([channels["R"] * width, (1 - channels["G"]) * height]) - 0.5


def test_layers_have_full_resolution_and_depth_round_trips(tmp_path):
    scene = make_wall_scene(3, trusted=[True, False, True])
    assert str(scene.export("exr", tmp_path / "é")) == "2 frames"
    assert sorted(path.name for path in (tmp_path / "é").glob("[!.]*")) == ["000000.exr", "000002.exr"]
    channels = read_channels(tmp_path / "é/000002.exr")
    np.testing.assert_array_equal(channels["depth.Z"], scene.depth[2])
    np.testing.assert_allclose(channels["moving.A"], scene.matte[2], atol=1e-3)
    np.testing.assert_array_equal(channels["moving.A"] > 0.5, scene.motion[2])
    np.testing.assert_allclose(channels["confidence.A"], scene.confidence[2], atol=1e-3)
    np.testing.assert_allclose(np.dstack([channels[c] for c in "RGB"]), (scene.frames[2] / 255) ** 2.2, atol=0.01)
    np.testing.assert_array_equal(read_depth(tmp_path / "é", None).maps[1], scene.depth[2])


@pytest.mark.parametrize("was_undistorted", [False, True])
def test_exported_depth_is_undistorted_only_once(tmp_path, was_undistorted):
    distortions = (Distortion("RADIAL", (-0.2, 0.0)),) * 2
    scene = replace(make_wall_scene(2), distortion=distortions if was_undistorted else None)
    scene.export("exr", tmp_path / "a")
    observation = read_observation(list(scene.frames), depth=tmp_path / "a")
    depth = undistort_observation(observation, distortions, scene.intrinsics).depth[1]
    assert np.array_equal(depth, scene.depth[1]) == was_undistorted


def test_header_matrices_project_world_points_to_their_pixels(tmp_path):
    (scene := make_wall_scene(2, (32, 24))).export("exr", tmp_path / "a")
    header = OpenEXR.File(str(tmp_path / "a/000001.exr")).header()
    point = np.append(scene.camera(1).unproject(np.array([24.0, 6.0]), np.array(3.0)), 1)
    x, y, _, w = point @ header["worldToNDC"]
    np.testing.assert_allclose([x / w, y / w], [0.75, 0.25], atol=1e-5)
    np.testing.assert_allclose(point @ header["worldToCamera"], [3 * 8 / 32, 3 * 6 / 32.64, 3, 1], atol=1e-5)
    np.testing.assert_array_equal(header["ugg4d/c2w"], scene.c2w[1])
    np.testing.assert_array_equal(header["ugg4d/intrinsics"], scene.intrinsics[1])


@pytest.mark.parametrize(
    "distortion", [Distortion("RADIAL", (-0.1, 0.02)), Distortion("OPENCV_FISHEYE", (0.1, 0, 0, 0))]
)
def test_st_maps_match_distortion_and_are_mutual_inverses(tmp_path, distortion):
    scene = replace(make_wall_scene(2), distortion=(distortion, distortion))
    scene.intrinsics[:, :2, 2] += [5, -8]
    scene.export("exr", tmp_path / "a")
    undistort_map, redistort_map = (
        read_st_map(tmp_path / f"a/{direction}/all.exr") for direction in ("undistort", "redistort")
    )
    np.testing.assert_allclose(
        undistort_map, np.dstack(distortion.compute_undistortion_map(scene.intrinsics[0], (128, 96))), atol=1e-3
    )
    round_trip = cv2.remap(redistort_map, undistort_map, None, cv2.INTER_LINEAR)
    np.testing.assert_allclose(round_trip, np.mgrid[:128, :96].T, atol=0.05)


def test_frames_with_different_distortion_get_separate_st_maps(tmp_path):
    replace(make_wall_scene(2), distortion=(Distortion("SIMPLE_RADIAL", (0.1,)), None)).export("exr", tmp_path / "a")
    displacements = [
        abs(read_st_map(tmp_path / f"a/redistort/00000{i}.exr") - np.mgrid[:128, :96].T).max() for i in (0, 1)
    ]
    assert displacements[0] > 1 and displacements[1] < 1e-3
