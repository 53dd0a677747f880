"""End-to-end generation jobs on the nano model."""

import av
import cv2
import numpy as np
import PIL.Image
import pytest
from PIL.ExifTags import IFD, Base

from tests.io.sample_files import write_colmap
from ugg4d import Observation
from ugg4d.generation import frames as storage
from ugg4d.generation.job import generate
from ugg4d.geometry.camera_paths import DepthRange, create_named_path
from ugg4d.geometry.poses import compute_rotation_angle, invert_poses, make_poses, scale_translation, to_rotation_matrix
from ugg4d.io import result
from ugg4d.io.inputs import read_observation
from ugg4d.options import GenerateOptions
from ugg4d.progress import Progress
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import Maps, Provenance, SceneData

WORLD_TRANSFORM = make_poses(to_rotation_matrix([0.3, 1.0, -0.2]), np.array([5.0, -2, 1]))


def get_finding_codes(scene):
    return {finding.code for finding in scene.findings}


def test_truck_right_shifts_image_left_and_preserves_sharpness(nano, room):
    scene = nano.generate(room.rgb[0], path="truck", frames=4)
    first, last = (cv2.cvtColor(scene.frames[frame], cv2.COLOR_RGB2GRAY) for frame in (0, 3))
    shift = np.median(cv2.DISOpticalFlow_create().calc(first, last, None), axis=(0, 1))
    assert scene.c2w[3, 0, 3] > 0
    assert shift[0] < -5 < -1 < shift[1] < 1
    assert np.abs(np.diff(last.astype(int))).mean() > 0.75 * np.abs(np.diff(first.astype(int))).mean()
    np.testing.assert_array_equal(scene.frames[0], room.rgb[0])
    assert scene.provenance.generated
    assert not scene.warnings


def test_interpolated_frames_follow_given_cameras_in_any_world_frame_and_unit(nano, room, psnr):
    c2w = scale_translation(WORLD_TRANSFORM @ room.c2w, 100)
    scene = nano.generate(room.rgb[0], room.rgb[4], cameras={"c2w": c2w, "intrinsics": room.intrinsics})
    np.testing.assert_array_equal(scene.frames[[0, 4]], room.rgb[[0, 4]])
    np.testing.assert_array_equal(scene.c2w, c2w)
    np.testing.assert_array_equal(scene.intrinsics, room.intrinsics)
    assert psnr(scene.frames[2], room.rgb[2]) > psnr(room.rgb[0], room.rgb[2]) + 7
    assert np.median(scene.depth[2] / room.depth[2]) == pytest.approx(100, rel=0.03)
    assert scene.units == "given"


def test_cameras_between_two_images_are_estimated(nano, room, psnr):
    scene = nano.generate(room.rgb[0], room.rgb[2], frames=3)
    angle, expected = (compute_rotation_angle(c2w[0, :3, :3].T @ c2w[2, :3, :3]) for c2w in (scene.c2w, room.c2w))
    assert angle == pytest.approx(expected, rel=0.4)
    assert psnr(scene.frames[1], room.rgb[1]) > psnr(room.rgb[0], room.rgb[1]) + 4


def test_given_depth_sets_keyframe_scale_and_is_returned_exactly(nano, room, psnr):
    keyframes = {"c2w": room.c2w[[0, 2]], "intrinsics": room.intrinsics[0]}
    scene = nano.generate(room.rgb[0], cameras=keyframes, depth=room.depth[0], frames=3)
    np.testing.assert_array_equal(scene.depth[0], room.depth[0])
    np.testing.assert_array_equal(scene.c2w[[0, 2]], room.c2w[[0, 2]])
    assert psnr(scene.frames[2], room.rgb[2]) > psnr(room.rgb[0], room.rgb[2]) + 5
    assert not scene.warnings


def test_path_without_parallax_reports_finding(nano, room):
    scene = nano.generate(room.rgb[0], cameras=scale_translation(room.c2w[:2], 1e-4), scene_depth=4.0)
    assert "path-without-parallax" in get_finding_codes(scene)
    assert np.median(scene.depth[0]) == pytest.approx(4, rel=0.02)


def test_cameras_from_earlier_result_reproduce_its_frames(nano, room, psnr):
    earlier = nano.generate(room.rgb[0], path="crane", frames=2, scene_depth=50.0)
    repeated = nano.generate(room.rgb[0], cameras=earlier)
    observed = earlier.confidence[1] == 1  # inpainting is sensitive to rounding
    assert observed.mean() > 0.8 and psnr(repeated.frames[1][observed], earlier.frames[1][observed] + 0.1) > 36
    assert not repeated.warnings


def test_middle_frame_is_completed_and_reports_guessed_scale(nano, room):
    orbit, _ = create_named_path(
        "orbit", 3, DepthRange(near=6.0, subject=7.0, far=8.0, inverse_depth_step=0.0, field_size=1.0)
    )
    scene = nano.complete(Observation({1: room.rgb[1]}, c2w=orbit, intrinsics=room.intrinsics[0]))
    assert np.median(scene.depth[1]) == pytest.approx(7, rel=0.02)  # where the optical axes meet
    np.testing.assert_array_equal(scene.frames[1], room.rgb[1])
    assert (np.asarray(scene.depth) > 0).all()
    assert "scale-guessed" in get_finding_codes(scene) and "untrained-task" not in get_finding_codes(scene)


def test_search_keeps_the_candidate_with_the_best_score(nano, room):
    scene = nano.generate(room.rgb[0], frames=2, samples=2, steps=2, reproject=False)
    winner, loser = sorted(scene.candidates, key=lambda candidate: candidate.scores["video"])
    assert (winner.won, loser.won) == (("video",), ())
    np.testing.assert_allclose(scene.c2w[:, :3, :3], winner.c2w[:, :3, :3], atol=1e-6)
    assert not np.allclose(scene.c2w[:, :3, :3], loser.c2w[:, :3, :3], atol=1e-4)


@pytest.mark.parametrize("path", ["truck", None])
def test_exif_focal_length_sets_clip_intrinsics(nano, room, tmp_path, path):
    exif = PIL.Image.Exif()
    exif.get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] = 70
    PIL.Image.fromarray(room.rgb[0]).save(tmp_path / "photo.jpg", exif=exif)
    scene = nano.generate(tmp_path / "photo.jpg", path=path, frames=2, steps=1)
    np.testing.assert_allclose(scene.intrinsics[:, 0, 0], 70 * 192 / 36)


def test_scene_depth_scales_translation_and_depth_equally(nano, room):
    default, scaled = (nano.generate(room.rgb[0], frames=2, steps=2, scene_depth=d) for d in (None, 40.0))
    factor = 40 / np.median(default.depth[0])
    assert np.median(scaled.depth[0]) == pytest.approx(40, rel=0.01)
    np.testing.assert_allclose(scaled.c2w[1, :3, 3], factor * default.c2w[1, :3, 3], rtol=0.02)


def build_ideal_reconstruction(views, c2w, intrinsics, depth, shots=None):
    maps, times = Maps(*[Stack.wrap(depth)] * 3), np.arange(views.length)
    provenance = Provenance("ideal", "", 0)
    return SceneData(views.frames.stack, c2w, intrinsics, maps, times, provenance, frame_shots=shots)


@pytest.mark.parametrize("zoom", [False, True])
def test_two_images_are_reconstructed_once_and_may_zoom(nano, room, zoom):
    calls = []

    def reconstruct(views, options):
        calls.append(options)
        intrinsics = room.intrinsics[[0, 2]].copy()
        intrinsics[1, [0, 1], [0, 1]] *= 1.2 if options.zoom else 1
        return build_ideal_reconstruction(views, room.c2w[[0, 2]], intrinsics, room.depth[[0, 2]])

    observation = Observation({0: room.rgb[0], 2: room.rgb[2]})
    scene = generate(nano.model, reconstruct, observation, GenerateOptions(zoom=zoom), Progress())
    assert len(calls) == 1
    focals = scene.intrinsics[:, 0, 0] / room.intrinsics[0, 0, 0]
    np.testing.assert_allclose(focals, [1, 1.1, 1.2] if zoom else 1)


def test_disconnected_images_are_merged_into_one_world_frame_and_cross_fade(nano, room):
    def reconstruct(views, options):
        c2w = np.stack([WORLD_TRANSFORM, *scale_translation(room.c2w[[0, 1]], 30)])
        depth = np.stack([np.full((128, 192), 2, np.float32), *30 * room.depth[:2]])
        return build_ideal_reconstruction(views, c2w, room.intrinsics[:3], depth, shots=[0, 1, 1])

    images = Observation({0: np.zeros_like(room.rgb[0]), 2: room.rgb[0], 4: room.rgb[1]})
    scene = generate(nano.model, reconstruct, images, GenerateOptions(), Progress())
    step = scale_translation(invert_poses(room.c2w[0]) @ room.c2w[1], 2 / np.median(room.depth[0]))
    np.testing.assert_allclose(
        scene.c2w[[0, 2, 4]], [WORLD_TRANSFORM, WORLD_TRANSFORM, WORLD_TRANSFORM @ step], atol=1e-5
    )
    assert np.median(scene.depth[2]) == pytest.approx(2, rel=0.01)
    assert 0.25 < scene.frames[1].mean() / room.rgb[0].mean() < 0.75
    assert "cross-fade" in get_finding_codes(scene)


def test_wide_baseline_pair_without_matches_reports_unmeasured_depth(nano, room):
    def reconstruct(views, options):
        return build_ideal_reconstruction(views, room.c2w[[0, 4]], room.intrinsics[[0, 4]], room.depth[[0, 4]])

    observation = Observation({0: room.rgb[0], 2: np.zeros_like(room.rgb[4])})
    scene = generate(nano.model, reconstruct, observation, GenerateOptions(), Progress())
    assert "depth-unmeasured" in get_finding_codes(scene)


@pytest.mark.parametrize("reproject", [True, False])
def test_lazy_frames_equal_stored_frames(nano, room, monkeypatch, reproject):
    stored = nano.generate(room.rgb[0], path="truck", frames=3, reproject=reproject)
    monkeypatch.setattr(storage, "_ALWAYS_STORED_BYTES", 0)
    monkeypatch.setattr(storage, "_MAX_STORED_PIXELS", 0)
    monkeypatch.setattr(storage, "_MIN_RENDER_PIXELS", 96 * 64)
    lazy = nano.generate(room.rgb[0], path="truck", frames=3, reproject=reproject)
    assert isinstance(lazy.frames, storage.LazyFrames)
    np.testing.assert_array_equal(lazy.frames, stored.frames)
    assert lazy.frames.get_reduced((12, 8)).shape == (3, 64, 96, 3)
    assert np.median(np.asarray(lazy.depth) / stored.depth) == pytest.approx(1, abs=0.01)


def test_large_clip_saves_downsampled_video_and_full_size_frames(nano, room, monkeypatch, tmp_path):
    monkeypatch.setattr(storage, "_ALWAYS_STORED_BYTES", 0)
    monkeypatch.setattr(storage, "_MAX_STORED_PIXELS", 0)
    monkeypatch.setattr(result, "_MAX_VIDEO_PIXELS", 96 * 64)
    scene = nano.generate(room.rgb[0], path="truck", frames=2)
    np.testing.assert_array_equal(scene.load(scene.save(tmp_path / "out")).frames, scene.frames)
    with av.open(tmp_path / "out/video.mp4") as video:
        assert [(frame.width, frame.height) for frame in video.decode()] == [(96, 64)] * 2


IMAGE = np.zeros((32, 48, 3), np.uint8)
POSES = np.tile(np.eye(4), (3, 1, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "no input was given"),
        ({"last": IMAGE}, "without a first image"),
        ({"first": IMAGE, "prompt": "a room"}, "takes no prompt"),
        ({"first": IMAGE, "path": "loop"}, "one of orbit"),
        ({"first": IMAGE, "path": "orbit", "cameras": POSES}, "not both"),
        ({"first": IMAGE, "last": IMAGE, "path": "orbit"}, "exactly one image"),
        ({"first": IMAGE, "last": IMAGE[1:]}, "48x32 and 48x31"),
        ({"first": IMAGE, "last": [IMAGE, IMAGE]}, "one image is needed"),
        ({"first": [IMAGE, IMAGE], "last": IMAGE}, "a last image applies to generating from an image"),
        ({"first": IMAGE, "path": "smooth"}, "needs a video or a result"),
        ({"first": IMAGE, "freeze": 0}, "need a video or a result"),
        ({"first": IMAGE, "frames": 1}, "at least 2 frames"),
        ({"first": IMAGE, "frames": 10**9}, "the limit is"),
        ({"first": IMAGE, "path": "orbit", "amount": float("nan")}, "amount must be"),
        ({"cameras": POSES, "depth": np.ones((2, 32, 48))}, "3 cameras for 2 depth maps"),
        ({"cameras": POSES, "reproject": True}, "needs an image"),
        ({"cameras": POSES}, "or use --model release"),
        ({"depth": np.ones((2, 32, 48))}, "or use --model release"),
        ({"first": IMAGE, "prune": True}, "no option prune"),
        ({"first": IMAGE, "start": 5}, "need timestamps"),
    ],
)
def test_invalid_arguments_are_rejected(nano, arguments, message):
    with pytest.raises(UserError, match=message):
        nano.generate(**arguments)


def test_camera_file_distortion_is_removed_and_unsupported_model_is_rejected(nano, room, tmp_path):
    def write_cameras(camera_line):
        return write_colmap(tmp_path / camera_line.split()[0], room.c2w[:2], ["a.png", "b.png"], camera_line)

    radial = write_cameras("SIMPLE_RADIAL 192 128 160 96 64 -0.2")
    scene = nano.generate(room.rgb[0], cameras=radial, scene_depth=4.0)
    np.testing.assert_array_equal(scene.frames[0], read_observation(room.rgb[:2], cameras=radial).frames[0])
    assert not np.array_equal(scene.frames[0], room.rgb[0])
    assert "distortion-undone" in get_finding_codes(scene)
    with pytest.raises(UserError, match="model FOV"):
        nano.generate(room.rgb[0], cameras=write_cameras("FOV 192 128 160 160 96 64 0.9"))


def test_size_crops_images_depth_and_intrinsics_and_fps_sets_timestamps(nano, room):
    height, width = room.depth[0].shape
    cameras = {"c2w": room.c2w[:2], "intrinsics": room.intrinsics[:2]}
    side, left = height // 2, (width - height) // 2
    scene = nano.generate(room.rgb[0], cameras=cameras, depth=room.depth[0], size=(side, side), fps=12.5)
    crop = np.s_[:, left : left + height]
    assert scene.frames.shape == (2, side, side, 3) and scene.timestamps.tolist() == [0, 0.08]
    expected = cv2.resize(room.rgb[0][crop], (side, side), interpolation=cv2.INTER_AREA)
    np.testing.assert_array_equal(scene.frames[0], expected)
    np.testing.assert_array_equal(scene.maps.depth[0], room.depth[0][crop])
    focal = room.intrinsics[0, 0, 0] / 2
    np.testing.assert_allclose(scene.intrinsics[0], [[focal, 0, side / 2], [0, focal, side / 2], [0, 0, 1]])
    assert scene.up[0] is not None


@pytest.mark.parametrize("options", [{"size": (0, 100)}, {"size": (40_000, 100)}, {"fps": 0}, {"fps": 500}])
def test_invalid_size_or_fps_is_rejected(nano, room, options):
    with pytest.raises(UserError, match=r"size|fps|limit"):
        nano.generate(room.rgb[0], path="truck", **options)
