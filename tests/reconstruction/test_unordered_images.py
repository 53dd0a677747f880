"""Mixed sizes, shuffled frames and interleaved shots, through the API, the result and every export."""

import json
from dataclasses import replace

import av
import numpy as np
import pygltflib
import pytest
import trimesh
from PIL import Image
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from tests.exports.test_glb import read_accessor
from tests.photo_set_scene import MAIN_SHOT, OTHER_SHOT, SIZES, make_photo_set_scene, make_true_tracks
from tests.wall_scene import make_wall_scene, project_points
from ugg4d import Observation, Scene, UserError
from ugg4d.fusion.point_cloud import fuse_static_cloud
from ugg4d.fusion.view_selection import split_path_segments
from ugg4d.geometry.distortion import Distortion
from ugg4d.io.inputs import read_observation
from ugg4d.io.preview import BACKGROUND
from ugg4d.io.undistort import undistort_observation
from ugg4d.scene_data import Maps


@pytest.fixture(scope="module")
def scene():
    return replace(make_photo_set_scene(), tracks=make_true_tracks(make_photo_set_scene(), [MAIN_SHOT, OTHER_SHOT]))


@pytest.fixture(scope="module")
def result_directory(scene, tmp_path_factory):
    return scene.save(tmp_path_factory.mktemp("photos") / "out")


def export_colmap_model(scene, directory, **options):
    summary = scene.export("colmap", directory, **options)
    model = pytest.importorskip("pycolmap").Reconstruction(directory / "sparse/0")
    model.update_point_3d_errors()
    assert model.is_valid() and all(image.num_points3D for image in model.images.values())
    assert model.compute_mean_reprojection_error() == pytest.approx(summary.reprojection_error, abs=1e-3)
    return model


def test_shots_are_numbered_by_first_appearance():
    scene = make_wall_scene(5, (8, 6), frame_shots=[7, 2, 2, 7, 0])
    assert (scene.frame_shots.tolist(), scene.shots) == ([0, 1, 1, 0, 2], (0, 1, 4))
    assert scene.shot_ranges == [[0, 3], range(1, 3), range(4, 5)]


def test_result_stores_sizes_shots_distortion_and_tracks(scene, result_directory):
    loaded, sizes = Scene.load(result_directory), [SIZES[frame % 3] for frame in range(11)]
    assert np.load(result_directory / "cameras.npz")["image_sizes"].tolist() == [*map(list, sizes)]
    assert (loaded.shot_ranges, loaded.distortion, loaded.names) == (
        [MAIN_SHOT, OTHER_SHOT],
        scene.distortion,
        scene.names,
    )
    for name, stored in vars(loaded.tracks).items():
        assert np.array_equal(stored, getattr(scene.tracks, name))
    for stack in (loaded.frames, loaded.depth, loaded.confidence, loaded.motion):
        assert [item.shape[1::-1] for item in stack] == sizes
    assert "11 frames of 3 sizes in 2 shots" in loaded._repr_html_()


def test_preview_keeps_frame_order_and_aspect_ratios(scene, result_directory):
    with av.open(result_directory / "preview.mp4") as container:
        previews = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        assert container.streams.video[0].average_rate == 3
    for preview, frame in zip(previews, scene.frames, strict=True):
        panel = preview[:, : (preview.shape[1] - 320) // 2]
        is_content = np.abs(panel.astype(int) - BACKGROUND).max(-1) > 12
        rows, columns = (np.flatnonzero(is_content.mean(axis) > 0.4) for axis in (1, 0))
        thumbnail = Image.fromarray(panel[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
        assert thumbnail.width / thumbnail.height == pytest.approx(frame.shape[1] / frame.shape[0], rel=0.04)
        assert np.abs(np.array(thumbnail.resize(frame.shape[1::-1]), int) - frame).mean() < 12


def test_path_segments_join_only_continuous_frames(scene):
    assert [len(segment) for segment in split_path_segments(scene, MAIN_SHOT)] == [1] * 9
    cut = make_wall_scene(8, (8, 6), frame_shots=[0, 0, 0, 1, 1, 0, 0, 0])
    assert [segment.tolist() for segment in split_path_segments(cut, cut.shot())] == [[0, 1, 2], [5, 6, 7]]


def test_shuffled_frames_give_equally_complete_cloud():
    scene, order = make_wall_scene(60, (32, 24), translation=4, mover=False), np.random.default_rng(0).permutation(60)
    maps = Maps(*(stack.take(order) for stack in vars(scene.maps).values() if stack))
    shuffled = replace(scene, frames=scene.frames.take(order), c2w=scene.c2w[order], maps=maps)
    ordered, other = (fuse_static_cloud(variant, variant.shot()).points for variant in (scene, shuffled))
    assert len(other) == pytest.approx(len(ordered), rel=0.25)
    assert np.quantile(KDTree(other).query(ordered)[0], 0.98) < 0.2


def test_colmap_export_has_scene_tracks_and_one_camera_per_size(scene, tmp_path):
    model = export_colmap_model(scene, tmp_path)
    assert sorted(model.images) == [frame + 1 for frame in MAIN_SHOT] and model.num_cameras() == 3
    for image in model.images.values():
        assert (image.camera.width, image.camera.height) == Image.open(tmp_path / "images" / image.name).size
    assert model.compute_mean_track_length() > 4 and model.compute_mean_reprojection_error() < 1e-3
    points = list(model.points3D.values())
    assert KDTree(scene.tracks.points).query([point.xyz for point in points])[0].max() == 0
    x, y = project_points(scene, 0, np.array([point.xyz for point in points])).astype(int).T
    assert np.array_equal([point.color for point in points], scene.frames[0][y, x])
    assert sorted(export_colmap_model(scene, tmp_path, shot=1, overwrite=True).images) == [3, 8]


@pytest.mark.parametrize("tracked", [[], [MAIN_SHOT[:4]]])
def test_colmap_export_matches_unordered_frames_without_tracks(scene, tmp_path, tracked):
    model = export_colmap_model(replace(scene, tracks=make_true_tracks(scene, tracked) if tracked else None), tmp_path)
    assert model.compute_mean_track_length() > 3.5 + 0.5 * (not tracked)
    assert model.compute_mean_reprojection_error() < 0.5
    assert min(point.track.length() for point in model.points3D.values()) > 1


def test_nerfstudio_export_keeps_each_frame_size(scene, tmp_path):
    scene.export("nerfstudio", tmp_path)
    entries = json.loads((tmp_path / "transforms.json").read_text())["frames"]
    for frame, entry in zip(MAIN_SHOT, entries, strict=True):
        image, mask, depth = (Image.open(tmp_path / entry[f"{name}_path"]) for name in ("file", "mask", "depth_file"))
        assert image.size == mask.size == depth.size == (entry["w"], entry["h"]) == SIZES[frame % 3]
        assert entry["fl_x"] == scene.intrinsics[frame, 0, 0]
        assert np.allclose(np.array(depth) / 1000, scene.depth[frame], atol=1e-3)


def test_gltf_camera_steps_to_each_pose_and_aspect_ratio(scene, tmp_path):
    summary = scene.export("glb", tmp_path / "a.glb")
    gltf = pygltflib.GLTF2.load(tmp_path / "a.glb")
    [animation] = gltf.animations
    position, rotation, fov, aspect = (read_accessor(gltf, sampler.output) for sampler in animation.samplers)
    assert {sampler.interpolation for sampler in animation.samplers} == {"STEP"}
    assert "aspectRatio" in str(animation.channels[3].target.extensions) and "size" in summary.warnings[1]
    points = scene.tracks.points[:100]
    for index, frame in enumerate(MAIN_SHOT):
        x, y, z = Rotation.from_quat(rotation[index]).inv().apply(points - position[index]).T
        normalised = np.stack([x / aspect[index], -y], 1) / (-z * np.tan(fov[index] / 2))[:, None] + 1
        assert np.abs(normalised * scene.image_sizes[frame] / 2 - project_points(scene, frame, points)).max() < 0.01


def test_export_contains_one_shot_and_reports_omitted_frames(scene, tmp_path):
    summary = scene.export("ply", tmp_path / "a.ply")
    cloud = KDTree(trimesh.load(tmp_path / "a.ply").vertices)
    assert np.median(cloud.query(make_true_tracks(scene, [MAIN_SHOT[1:]]).points)[0]) < 0.03
    assert summary.left_out == (2, 7)
    split = replace(scene, frame_shots=[0, 0, 1, 0, 0, 2, 0, 1, 0, 3, 0])
    [warning] = split.export("tum", tmp_path / "a.tum", shot=1).warnings
    assert (
        "shot 1, with 2 of the 11 frames, and it leaves out shot 0 (7 frames) and shots 2, 3 (1 frame each)" in warning
    )
    assert np.loadtxt(tmp_path / "a.tum")[:, 0].tolist() == [0.2, 0.7]


def test_result_is_valid_as_given_cameras_and_depth(scene, result_directory):
    for cameras, depth in (
        (scene, scene),
        (result_directory, result_directory),
        (result_directory / "cameras.npz", result_directory / "depth.npy"),
    ):
        observation = read_observation(result_directory, cameras=cameras, depth=depth)
        assert np.array_equal(observation.intrinsics, scene.intrinsics) and observation.distortion is None
        assert np.array_equal(observation.depth.stack, scene.maps.depth)


def test_cameras_are_associated_by_name_in_subdirectories(scene, result_directory, tmp_path):
    for name, frame in zip(scene.names, scene.frames, strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(tmp_path / name)
    observation = read_observation(tmp_path, cameras=result_directory)
    order = [scene.names.index(name) for name in observation.names]
    assert sorted(order) == list(range(11)) and np.array_equal(observation.c2w, scene.c2w[order])


def test_given_geometry_is_resized_to_each_photo(scene, tmp_path):
    scene.export("colmap", tmp_path)
    for path in (tmp_path / "images").iterdir():
        Image.open(path).reduce(2).save(path)
    depth = [scene.depth[frame] for frame in MAIN_SHOT]
    observation = read_observation(tmp_path, cameras=tmp_path, depth=depth)
    assert np.allclose(observation.intrinsics, np.diag([0.5, 0.5, 1]) @ scene.intrinsics[MAIN_SHOT])
    assert observation.depth[1].shape == (160, 120)
    with pytest.raises(UserError, match="160x120, but the upright frames are 60x80"):
        read_observation(tmp_path, depth=[depth[0]] * 9)
    with pytest.raises(UserError, match="one lens"):
        read_observation(tmp_path, cameras=scene.intrinsics[0])


def test_result_distortion_is_removed_only_from_original_frames(tmp_path):
    original, distortion = make_wall_scene(2), (Distortion("SIMPLE_RADIAL", (-0.1,)),) * 2
    undistorted = undistort_observation(Observation(original.frames), distortion, original.intrinsics).frames.stack
    result_directory = replace(original, frames=undistorted, distortion=distortion).save(tmp_path / "out")
    for source, expected in ((original.frames[:], distortion), (result_directory, None)):
        observation = read_observation(source, cameras=result_directory, depth=result_directory)
        assert observation.distortion == expected and tmp_path.name not in str(observation.findings)
        assert np.abs(observation.frames[1].astype(int) - undistorted[1]).mean() < 8
        assert np.array_equal(observation.depth.stack, original.maps.depth)
