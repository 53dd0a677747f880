import json
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image

from tests.wall_scene import make_wall_scene, project_points
from ugg4d.geometry.poses import scale_translation


def export_dataset(scene, directory):
    scene.export("nerfstudio", directory)
    return json.loads((directory / "transforms.json").read_text())


@pytest.mark.parametrize("zoom", [0, 0.2])
def test_opengl_projection_of_seed_points_matches_scene(tmp_path, zoom):
    scene = make_wall_scene(3, zoom=zoom)
    transforms = export_dataset(scene, tmp_path)
    points = trimesh.load(tmp_path / transforms["ply_file_path"]).vertices
    assert ("fl_x" in transforms) == (not zoom)
    for index, frame in enumerate(transforms["frames"]):
        camera = transforms | frame
        x, y, z = trimesh.transform_points(points, np.linalg.inv(frame["transform_matrix"])).T
        pixels = np.stack([camera["cx"] + camera["fl_x"] * x / -z, camera["cy"] - camera["fl_y"] * y / -z], 1)
        assert np.abs(pixels - project_points(scene, index, points)).max() < 0.01
        assert Image.open(tmp_path / frame["file_path"]).size == (camera["w"], camera["h"])
        assert np.array_equal(np.array(Image.open(tmp_path / frame["mask_path"])) == 0, scene.motion[index])


@pytest.mark.parametrize(("scale", "suffix"), [(1, ".png"), (100, ".npy"), (0.001, ".npy")])
def test_depth_is_full_resolution_millimetres_at_any_scale(tmp_path, scale, suffix):
    scene = make_wall_scene(2)
    maps = replace(scene.maps, depth=scene.maps.depth.map(lambda depth: scale * depth[::2, ::2]))
    scene = replace(scene, maps=maps, c2w=scale_translation(scene.c2w, scale))
    path = tmp_path / export_dataset(scene, tmp_path)["frames"][1]["depth_file_path"]
    assert path.suffix == suffix
    depth = np.load(path) if suffix == ".npy" else np.array(Image.open(path))
    assert np.allclose(depth / 1000, scene.depth[1], rtol=1e-3, atol=0)
