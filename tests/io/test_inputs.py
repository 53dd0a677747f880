import subprocess
import sys

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
from PIL.ExifTags import IFD, Base

from tests.io.sample_files import INTRINSICS, make_image, make_random_poses, write_colmap, write_images, write_video
from tests.wall_scene import make_wall_scene
from ugg4d.io.inputs import read_observation, split_scenes
from ugg4d.options import InputOptions
from ugg4d.runtime.errors import UserError


def test_directory_is_read_in_natural_order_without_unrelated_files(tmp_path):
    names = ["frame2.png", "Frame010.PNG", "frame11.png"]
    directory = write_images(tmp_path / "my scène/rgb", names)
    for ignored in (".DS_Store", "._frame2.png", "Thumbs.db", "notes.txt", "frame2.depth.png"):
        (directory / ignored).write_text("not a frame")
    (directory / "more.png").mkdir()
    for source in (directory, str(directory.parent), [directory], (directory / name for name in names)):
        observation = read_observation(source)
        assert observation.names == names
        np.testing.assert_array_equal(observation.frames.stack, [*map(make_image, range(3))])
        assert (observation.timestamps, observation.is_video, observation.units) == (None, False, "relative")


def test_images_are_read_from_memory(tmp_path):
    images = np.stack([make_image(0), make_image(1)])
    tensor = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    path = write_images(tmp_path, ["a.png"]) / "a.png"
    for source in (images, list(images), tensor, [path, PIL.Image.fromarray(images[1]).convert("RGBA")]):
        np.testing.assert_array_equal(read_observation(source).frames.stack, images)
    for source in (images[0], tensor[0], PIL.Image.fromarray(images[0]), path):
        np.testing.assert_array_equal(read_observation(source).frames.stack, images[:1])


def test_invalid_source_raises_user_error(tmp_path):
    write_images(tmp_path / "photos", ["a.png"])
    (tmp_path / "text.jpg").write_text("not a picture")
    (tmp_path / "bare").mkdir()
    for source, message in [
        (tmp_path / "text.jpg", "is not an image"),
        (tmp_path / "bare", "contains no images"),
        ([tmp_path / "text.jpg", tmp_path / "bare"], "a separate scene"),
        ("", "empty path"),
        ([], "at least one frame"),
        (None, "not NoneType"),
        ([make_image(), None], "is None"),
    ]:
        with pytest.raises(UserError, match=message):
            read_observation(source)
    with pytest.raises(UserError, match="need timestamps"):
        read_observation(tmp_path / "photos/a.png", options=InputOptions(fps=5))


@pytest.mark.parametrize(
    "options", [{"fps": 0}, {"start": -1}, {"start": 2, "end": 1}, {"end": np.nan}, {"camera_pixels": "mine"}]
)
def test_invalid_options_are_rejected(options):
    with pytest.raises(UserError, match=next(iter(options))):
        InputOptions(**options)


def test_exif_gives_focal_hints_and_lens_names(tmp_path):
    for name, millimetres in (("a", 36), ("b", 36), ("zoomed", 72)):
        tags = PIL.Image.Exif()
        tags.get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] = millimetres
        PIL.Image.fromarray(make_image(size=(72, 48))).save(tmp_path / f"{name}.jpg", exif=tags)
    write_images(tmp_path, ["plain.png"], size=(48, 64))
    observation = read_observation(tmp_path)
    np.testing.assert_allclose(observation.focal_hints, [72, 72, np.nan, 144])
    a, b, plain, zoomed = observation.lens_names
    assert a == b != zoomed and plain is None and not observation.has_intrinsics.any()
    assert observation.image_sizes.tolist() == [[72, 48], [72, 48], [48, 64], [72, 48]]
    assert observation.frames.stack.get_reduced((30, 20)).image_sizes.tolist()[1:3] == [[36, 24], [48, 64]]


def test_geometry_with_ambiguous_orientation_is_rejected(tmp_path):
    tags = PIL.Image.Exif()
    tags[Base.Orientation] = 3
    PIL.Image.fromarray(make_image()).save(tmp_path / "a.jpg", exif=tags)
    cameras = write_colmap(tmp_path, make_random_poses(1), ["a.jpg"])
    with pytest.raises(UserError, match="--camera-pixels frames"):
        read_observation(tmp_path, cameras=cameras)
    assert read_observation(tmp_path, cameras=cameras, options=InputOptions(camera_pixels="frames")).has_pose[0]
    with pytest.raises(UserError, match="6x8, but the upright frames are 64x48"):
        read_observation(tmp_path, depth=np.ones((8, 6)))


def test_units_are_metric_only_if_declared(tmp_path):
    images = [make_image(0), make_image(1)]
    cv2.imwrite(str(tmp_path / "0.png"), np.full((6, 8), 1500, np.uint16))
    assert read_observation(images, cameras=INTRINSICS).units == "relative"
    assert read_observation(images, cameras=make_random_poses(2)).units == "given"
    assert read_observation(images, cameras=make_random_poses(2), options=InputOptions(metric=True)).units == "metric"
    assert read_observation(images, depth=torch.ones(2, 6, 8)).units == "given"
    assert read_observation(images, depth=[tmp_path / "0.png", None]).units == "metric"


def test_result_cameras_and_depth_round_trip_as_input(tmp_path):
    scene = make_wall_scene(3, (64, 48), units="metric", names=("IMG_1.jpg", "IMG_2.jpg", "IMG_3.jpg"))
    out = scene.save(tmp_path / "out")
    for cameras, depth in ((scene, scene), (out, out), (out / "cameras.npz", out / "depth.npy")):
        observation = read_observation(out, cameras=cameras, depth=depth)
        np.testing.assert_array_equal(observation.c2w, scene.c2w)
        np.testing.assert_array_equal(observation.intrinsics, scene.intrinsics)
        np.testing.assert_array_equal(observation.depth.stack, scene.maps.depth)
    partial = read_observation(write_images(tmp_path, ["IMG_0.jpg", "IMG_3.jpg"]), cameras=out, depth=out)
    assert (partial.has_pose.tolist(), list(partial.depth), partial.units) == ([False, True], [1], "metric")


def test_split_scenes_groups_images_and_separates_other_paths(tmp_path):
    photos = write_images(tmp_path / "photos", ["b.jpg", "a.JPG"])
    others = [tmp_path / "walk.mp4", photos / "Walk.mov", tmp_path / "walk"]
    others[0].write_text("video")
    others[1].write_text("video")
    others[2].mkdir()
    assert split_scenes([photos / "b.jpg", *others, str(others[0]), photos / "a.JPG"]) == {
        "photos": [photos / "b.jpg", photos / "a.JPG"],
        "walk": others[0],
        "Walk-2": others[1],
        "walk-3": others[2],
    }
    assert split_scenes([photos / "b.jpg"]) == {"b": [photos / "b.jpg"]}


def test_reading_imports_no_heavy_modules(tmp_path):
    video = write_video(write_images(tmp_path, ["a.jpg"]) / "a.mp4", [make_image()])
    script = f"""
import sys
from ugg4d.io.inputs import read_observation
read_observation({str(tmp_path)!r}).frames[0]
assert "av" not in sys.modules
read_observation({str(video)!r})
assert not {{"torch", "scipy", "numba", "pillow_heif"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_subdirectories_are_read_except_derived_ones(tmp_path):
    expected = ["a.png", "day2/a.png", "day10/images/a.png", "damask/a.png", "images_1/a.png", "images_2/a.png"]
    ignored = ["masks", "day2/depth_maps", "day2/images_2", "day10/other", ".cache", "day2/@eaDir/a"]
    for path in (tmp_path / name for name in [*expected, *(f"{name}/a.png" for name in ignored), "x/a.depth.png"]):
        write_images(path.parent, [path.name])
    (tmp_path / "day2/loop").symlink_to(tmp_path)
    scene = make_wall_scene(1, (16, 12))
    scene.save(tmp_path / "frames")
    scene.export("nerfstudio", tmp_path / "day2/export")
    observation = read_observation(tmp_path)
    assert sorted(observation.names) == sorted(expected) and observation.names[2:4] == expected[1:3]
    [finding] = observation.findings
    assert finding.code == "folders-skipped"
    assert "day2/depth_maps/, day2/images_2/, masks/" in finding.message  # the only record of which were skipped
    assert read_observation(tmp_path / "masks").names == ["a.png"]


def test_import_does_not_change_pillow_warnings():
    script = """
import warnings, PIL.Image, ugg4d.io.inputs, ugg4d.scene
PIL.Image.MAX_IMAGE_PIXELS = 60
with warnings.catch_warnings(record=True) as caught:
    PIL.Image.new("L", (1, 1)).crop((0, 0, 10, 10))
assert [warning.category for warning in caught] == [PIL.Image.DecompressionBombWarning]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_unit_options_without_geometry_are_reported():
    images, metric = [make_image(0), make_image(1)], InputOptions(metric=True)
    for cameras in (None, INTRINSICS):
        with pytest.raises(UserError, match="--metric"):
            read_observation(images, cameras=cameras, options=metric)
    with pytest.raises(UserError, match="--depth-unit"):
        read_observation(images, options=InputOptions(depth_unit=0.001))
    [finding] = read_observation(images, cameras=[np.eye(4)] * 2, options=metric).findings
    assert finding.code == "not-metric"


def test_partial_poses_and_depth_report_the_missing_frames():
    images = [make_image(seed) for seed in range(3)]
    observation = read_observation(images, cameras={1: np.eye(4)}, depth={0: np.ones((6, 8))})
    findings = [(finding.code, finding.frames) for finding in observation.findings]
    assert findings == [("partly-given", (0, 2)), ("partly-given", (1, 2))]


def test_raw_files_are_refused_by_name_unless_beside_developed_images(tmp_path):
    paths = [tmp_path / "a.CR2", tmp_path / "b.dng"]
    for path in paths:
        PIL.Image.fromarray(make_image()).save(path, "TIFF", tiffinfo={Base.DNGVersion: b"\1\4\0\0"})
    assert list(split_scenes(paths).values()) == [paths]
    for source in (tmp_path, paths, paths[0]):
        with pytest.raises(UserError, match=r"a\.CR2 is a camera RAW file"):
            read_observation(source)
    assert read_observation(write_images(tmp_path, ["a.jpg"])).names == ["a.jpg"]
    with pytest.raises(UserError, match=r"b\.tif is a camera RAW file"):
        read_observation(paths[1].rename(tmp_path / "b.tif"))


@pytest.mark.parametrize(("item", "type_name"), [(make_wall_scene(2, (16, 12)), "Scene"), (3, "int"), ({}, "dict")])
def test_frame_that_is_not_an_image_is_refused_by_type(item, type_name):
    with pytest.raises(UserError, match=f"a frame must be an image, not {type_name}"):
        read_observation([item, make_image()])
