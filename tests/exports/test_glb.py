from dataclasses import replace

import numpy as np
import pygltflib
import pytest
import trimesh
from scipy.spatial.transform import Rotation

from tests.wall_scene import ROOM_TO_WORLD, WALL_Z, make_wall_scene, project_points
from ugg4d.geometry.poses import make_poses


def export_glb(scene, directory):
    scene.export("glb", directory / "a.glb")
    return pygltflib.GLTF2.load(directory / "a.glb")


def read_accessor(gltf, index):
    accessor = gltf.accessors[index]
    view = gltf.bufferViews[accessor.bufferView]
    data = gltf.binary_blob()[view.byteOffset : view.byteOffset + view.byteLength]
    return np.frombuffer(data, "<f4").reshape(accessor.count, -1)


def read_channels(gltf):
    [animation] = gltf.animations
    outputs = {c.target.path: read_accessor(gltf, animation.samplers[c.sampler].output) for c in animation.channels}
    return outputs | {"time": read_accessor(gltf, animation.samplers[0].input)[:, 0]}


@pytest.mark.parametrize("zoom", [0, 0.2])
def test_animated_camera_projection_matches_scene(tmp_path, zoom):
    scene = make_wall_scene(zoom=zoom)
    gltf = export_glb(scene, tmp_path)
    keyframes, perspective = read_channels(gltf), gltf.cameras[0].perspective
    points = read_accessor(gltf, gltf.meshes[0].primitives[0].attributes.POSITION)
    assert np.allclose(keyframes["time"], scene.timestamps)
    assert ("pointer" in keyframes) == bool(zoom)
    for frame in range(len(scene)):
        x, y, z = (
            Rotation.from_quat(keyframes["rotation"][frame]).inv().apply(points - keyframes["translation"][frame]).T
        )
        slope = np.tan((keyframes["pointer"][frame] if zoom else perspective.yfov) / 2)
        pixels = (np.stack([x / perspective.aspectRatio, -y], 1) / (-z * slope)[:, None] + 1) * [64, 48]
        assert np.abs(pixels - project_points(scene, frame, points)).max() < 0.01


def test_trimesh_loads_wall_upright_and_in_front_of_camera(tmp_path):
    scene = make_wall_scene()
    export_glb(scene, tmp_path)
    loaded = trimesh.load(tmp_path / "a.glb")
    [cloud] = loaded.dump()
    world_to_gltf = loaded.graph["Scene"][0]
    assert np.allclose((world_to_gltf @ ROOM_TO_WORLD)[:3, :3], np.diag([1, -1, -1]), atol=1e-6)
    camera = world_to_gltf @ scene.c2w[0]
    assert np.median(cloud.vertices[:, 2]) == pytest.approx(camera[2, 3] - WALL_Z, abs=1e-4)
    assert cloud.colors[:, :3].mean() == pytest.approx(255 * ((scene.frames[0] / 255) ** 2.2).mean(), rel=0.1)


def test_given_world_frame_keeps_its_vertical_axis(tmp_path):
    tilted = make_poses(Rotation.from_euler("x", -105, degrees=True).as_matrix(), np.zeros(3))
    scene = replace(make_wall_scene(1), c2w=tilted[None], units="metric")
    assert np.allclose(Rotation.from_quat(export_glb(scene, tmp_path).nodes[0].rotation).apply([0, 0, 1]), [0, 1, 0])


def test_ground_plane_is_horizontal_at_height_zero(tmp_path):
    slope = np.array([0, -0.6, -0.8, 2]) @ np.linalg.inv(ROOM_TO_WORLD)
    export_glb(make_wall_scene(1, up=(slope[:3],), ground=(slope,)), tmp_path)
    np.testing.assert_allclose(trimesh.load(tmp_path / "a.glb").graph["Scene"][0][1], slope, atol=1e-6)


def test_wall_clock_times_stay_precise_and_quaternions_stay_continuous(tmp_path):
    rotations = Rotation.from_euler("y", np.arange(12)[:, None] * 60, degrees=True).as_matrix()
    times = 1.3e9 + np.arange(12) / 30
    gltf = export_glb(
        replace(make_wall_scene(12, (32, 24)), c2w=make_poses(rotations, np.zeros(3)), timestamps=times), tmp_path
    )
    keyframes = read_channels(gltf)
    assert np.abs(keyframes["time"].astype(float) + gltf.animations[0].extras["time_offset"] - times).max() < 1e-6
    assert ((keyframes["rotation"][1:] * keyframes["rotation"][:-1]).sum(1) > 0).all()


def test_off_centre_principal_point_gives_warning(tmp_path):
    scene = make_wall_scene(1)
    scene.intrinsics[:, :2, 2] += [9.6, 4.8]
    [warning] = scene.export("glb", tmp_path / "a.glb").warnings
    assert "X to -0.10000 and Y to 0.05000" in warning
