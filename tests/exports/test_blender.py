import json
import shutil
import subprocess
from dataclasses import replace

import cv2
import numpy as np
import pytest

from tests.wall_scene import MOVER_Z, ROOM_TO_WORLD, make_wall_scene, project_points, to_room_frame
from ugg4d.geometry.poses import invert_poses, transform_points
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import Provenance

GROUND_PLANE = np.array([0, -1, 0, 1.5]) @ invert_poses(ROOM_TO_WORLD)
PROBE_SCRIPT = """
import bpy, json
from bpy_extras.object_utils import world_to_camera_view
scene = bpy.context.scene
points, views = [vertex.co for vertex in scene.objects["Scan"].data.vertices[:50]], []
for frame in range(scene.frame_start, scene.frame_end + 1):
    scene.frame_set(frame)
    views.append([world_to_camera_view(scene, scene.camera, point)[:2] for point in points])
markers = [marker.frame for marker in scene.timeline_markers]
print("PROBE", json.dumps([views, scene.render.fps / scene.render.fps_base, markers]))
scene.objects["Scan"].hide_render, scene.cycles.samples = True, 1
scene.render.filepath = bpy.data.images["000001.jpg"].filepath[:-10] + "../../render.png"
bpy.ops.render.render(write_still=True)
"""
HOLDOUT_SCRIPT = """
import bpy, json
scene = bpy.context.scene
scene.objects["Scan"].hide_render, scene.objects["Ground"].hide_render, scene.cycles.samples = True, True, 4
bpy.ops.mesh.primitive_plane_add(size=20)
card, scene.world = bpy.context.object, None  # without light, the card is black
card.parent = scene.camera
scene.frame_set(2)
for name, depth in (("behind", 2), ("front", 1)):
    card.location = (0, 0, -depth)
    scene.render.filepath = bpy.data.images["000000.jpg"].filepath[:-10] + f"../{name}.png"
    bpy.ops.render.render(write_still=True)
print("PROBE", json.dumps([item.location[:] for item in bpy.data.collections["Tracks"].objects]))
"""


def read_export(directory):
    record = json.loads((directory / "shot.json").read_text())
    return record, np.fromfile(directory / "vertices.bin", "<f4").reshape(-1, 3)


def test_ground_is_at_height_zero_and_script_is_constant(tmp_path):
    names = ('"; import os #.jpg', "b.jpg")
    make_wall_scene(2, up=(GROUND_PLANE[:3],), ground=(GROUND_PLANE,), names=names).export("blender", tmp_path / "a")
    record, points = read_export(tmp_path / "a")
    first = np.array(record["keys"][0]["matrix"])
    np.testing.assert_allclose(first, [[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 1.5], [0, 0, 0, 1]], atol=1e-9)
    assert np.median(points[:, 1]) == pytest.approx(4, abs=1e-3) and record["frame_rate"] == pytest.approx(10)

    [warning] = make_wall_scene(1).export("blender", tmp_path / "b").warnings
    assert "no ground" in warning and np.quantile(read_export(tmp_path / "b")[1][:, 2], 0.02) == pytest.approx(
        0, abs=1e-5
    )
    assert (tmp_path / "a/build.py").read_bytes() == (tmp_path / "b/build.py").read_bytes()


def test_frame_of_different_size_is_letterboxed_with_adjusted_intrinsics(tmp_path):
    scene = make_wall_scene(3)
    narrow = np.ascontiguousarray(scene.frames[1][::2, :64:2])
    replace(scene, frames=Stack.wrap([scene.frames[0], narrow, scene.frames[2]])).export("blender", tmp_path / "a")
    image = cv2.imread(str(tmp_path / "a/footage/000001.jpg"))
    assert image.shape == (96, 128, 3) and image[:, :24].max() < 8 < image[:, 34:94].mean(2).min()
    expected = [[2, 0, 32], [0, 2, 0], [0, 0, 1]] @ scene.intrinsics[1]
    np.testing.assert_allclose(read_export(tmp_path / "a")[0]["keys"][1]["intrinsics"], expected)


def test_faces_option_exports_textured_mesh_instead_of_point_cloud(tmp_path):
    pytest.importorskip("fast_simplification")
    scene = make_wall_scene(3, provenance=Provenance("nano", "abc", 0, {"dense": True}), mover=False)
    summary = scene.export("blender", tmp_path / "a", faces=300)
    record, points = read_export(tmp_path / "a")
    corners = points[np.fromfile(tmp_path / "a/faces.bin", "<i4").reshape(summary.faces, 3)]
    world = transform_points(invert_poses(np.array(record["world_to_blender"])), corners.mean(1).astype(float))
    pixels = project_points(scene, 1, world).astype(int)
    visible = scene.camera(1).contains(pixels)
    texture = cv2.imread(str(tmp_path / "a/texture.jpg"), cv2.IMREAD_COLOR_RGB)[::-1]  # Blender's rows run bottom-up
    u, v = (np.fromfile(tmp_path / "a/uv.bin", "<f4").reshape(-1, 3, 2).mean(1) * texture.shape[1::-1]).astype(int).T
    errors = texture[v, u][visible].astype(int) - scene.frames[1][pixels[visible, 1], pixels[visible, 0]]
    assert record["mesh"] and np.median(np.abs(errors)) < 10


@pytest.mark.skipif(not shutil.which("blender"), reason="needs Blender")
def test_blender_projection_matches_scene_and_composites_over_frames(tmp_path):
    times = np.arange(5) * 1001 / 30000
    scene = make_wall_scene(5, zoom=0.3, frame_shots=[0, 1, 1, 1, 1], trusted=[1, 1, 0, 1, 1], timestamps=times)
    scene.intrinsics[:, :2, 2] += [9, -5]
    scene.export("blender", directory := tmp_path / "it's é")
    command = ["blender", "-b", "--factory-startup", "-P", directory / "build.py", "--python-expr", PROBE_SCRIPT]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    views, frame_rate, markers = json.loads(stdout.split("PROBE")[1].splitlines()[0])
    assert (frame_rate, markers) == (pytest.approx(29.97, abs=1e-3), [2])
    record, points = read_export(directory)
    points = transform_points(invert_poses(np.array(record["world_to_blender"])), points[:50].astype(float))
    for frame in (1, 3, 4):
        pixels = np.array(views[frame - 1]) * [128, -96] + [0, 96]
        np.testing.assert_allclose(pixels, project_points(scene, frame, points), atol=0.02)
    render, last = (cv2.imread(str(path)) for path in (tmp_path / "render.png", directory / "footage/000004.jpg"))
    assert np.abs(render.astype(int) - last).mean() < 1


@pytest.mark.skipif(not shutil.which("blender"), reason="needs Blender")
def test_moving_object_hides_what_is_inserted_behind_it_and_empties_follow_it(tmp_path):
    (scene := make_wall_scene(4, translation=0.3)).export("blender", directory := tmp_path / "a", tracks=True)
    command = ["blender", "-b", "--factory-startup", "-P", directory / "build.py", "--python-expr", HOLDOUT_SCRIPT]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    behind, front = (cv2.imread(str(directory / f"{name}.png"))[..., 2] > 160 for name in ("behind", "front"))
    assert (behind & scene.motion[2]).sum() / (behind | scene.motion[2]).sum() > 0.85 and not front.any()
    empties = np.array(json.loads(stdout.split("PROBE")[1].splitlines()[0]))
    world = transform_points(invert_poses(np.array(read_export(directory)[0]["world_to_blender"])), empties)
    np.testing.assert_allclose(np.median(to_room_frame(world), 0), [0.7 * 2 / 3 - 0.2, -0.3, MOVER_Z], atol=0.05)
