import json
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import trimesh

from tests.wall_scene import make_candidates, make_wall_scene
from ugg4d import Scene, UserError
from ugg4d.io.preview import BACKGROUND
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import Maps, Provenance


def decode_video(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(int)


@pytest.fixture
def out(tmp_path):
    return make_wall_scene(3).save(tmp_path / "out")


def test_matte_is_stored_only_if_something_moves(tmp_path):
    scene = make_wall_scene(3)
    matte = np.zeros(scene.maps.motion.shape, np.uint8)
    for name, opacity in {"static": 60, "moving": 220}.items():
        matte[1, 10:25, 10:25] = opacity
        scene = replace(scene, maps=replace(scene.maps, motion=Stack.wrap(matte > 127), matte=Stack.wrap(matte)))
        loaded = Scene.load(scene.save(tmp_path / name))
        assert (tmp_path / name / "matte.npy").exists() == (name == "moving") == loaded.matte[1].any()
    np.testing.assert_array_equal(loaded.maps.matte, matte)
    np.testing.assert_array_equal(loaded.motion, np.asarray(loaded.matte) > 0.5)


def test_result_round_trips_through_standard_formats(tmp_path):
    settings = {"steps": np.int64(4), "cameras": Path("a.npz"), "bound": np.inf}
    provenance = Provenance("nano", "abc", 7, settings, "clip é.mp4")
    scene = make_wall_scene(
        zoom=0.2, provenance=provenance, units="metric", frame_shots=[0, 0, 1, 1, 1, 1], names=tuple("abcdef")
    )
    scene = replace(scene, candidates=make_candidates(scene, 2))
    out = scene.save(tmp_path / "out")

    assert {path.name for path in out.glob("[!.]*")} == {
        *("scene.json", "cameras.npz", "depth.npy", "confidence.npy", "motion.npy"),
        *("points.ply", "preview.mp4", "frames", "candidates"),
    }
    assert json.loads((out / "scene.json").read_text(), parse_constant=pytest.fail)["format_version"] == 3
    assert np.load(out / "cameras.npz")["image_size"].tolist() == [128, 96]
    assert len(trimesh.load(out / "points.ply").vertices) > 10_000
    assert len(decode_video(out / "preview.mp4")) == 6

    loaded = Scene.load(out)
    for name in ("depth", "confidence", "motion"):
        stack = getattr(scene.maps, name)
        assert np.array_equal(np.load(out / f"{name}.npy"), stack)
        assert np.array_equal(getattr(loaded.maps, name), stack)
    for name in ("c2w", "intrinsics", "timestamps", "units", "shots", "names"):
        assert np.array_equal(getattr(loaded, name), getattr(scene, name))
    assert loaded.provenance == replace(provenance, settings={"steps": 4, "cameras": "a.npz", "bound": None})
    assert np.abs(loaded.frames[:].astype(int) - scene.frames[:]).mean() < 8
    for before, after in zip(scene.candidates, loaded.candidates, strict=True):
        assert all(np.array_equal(value, getattr(after, name)) for name, value in vars(before).items())


def test_generated_frames_are_lossless_and_have_a_video(tmp_path):
    scene = make_wall_scene(4, (321, 241), provenance=Provenance("nano", "abc", 0, generated=True))
    out = scene.save(tmp_path / "out")
    assert (out / "frames" / "000003.png").exists()
    assert np.array_equal(Scene.load(out).frames, scene.frames)
    assert np.abs(decode_video(out / "video.mp4")[:, :241, :321] - scene.frames[:]).mean() < 6
    with av.open(out / "video.mp4") as container:
        stream = container.streams.video[0]
        codec = stream.codec_context
        assert (codec.name, codec.format.name, stream.average_rate) == ("h264", "yuv420p", 10)


def test_loaded_scene_overwrites_its_directory_without_loss(out):
    before = {path: path.read_bytes() for path in [*out.glob("frames/*"), *out.glob("*.npy")]}
    scene = Scene.load(out)
    scene.save(out, overwrite=True)
    assert before == {path: path.read_bytes() for path in before}
    assert np.array_equal(scene.maps.depth, np.load(out / "depth.npy"))


def test_preview_marks_motion_and_unknown_depth(tmp_path):
    scene = make_wall_scene(1)
    depth, motion = scene.depth[:], np.zeros((1, 4, 4), bool)
    depth[:, :, :32], motion[:, 2:, :2] = 0, True
    marked = replace(scene, maps=replace(scene.maps, depth=Stack.wrap(depth), motion=Stack.wrap(motion)))
    [plain] = decode_video(scene.save(tmp_path / "plain") / "preview.mp4")
    [frame] = decode_video(marked.save(tmp_path / "marked") / "preview.mp4")
    red, green, _ = (frame - plain)[150:260, 10:170].mean((0, 1))
    assert red > 20 and green < -10
    assert np.abs(frame[:, 370:440] - BACKGROUND).max() < 8 < np.abs(plain[:, 370:440] - BACKGROUND).max()


@pytest.mark.parametrize("size", [(1, 1), (3, 200), (200, 3)])
def test_empty_scene_of_any_size_is_saved(tmp_path, size):
    scene = make_wall_scene(2, size, translation=0)
    zeros = Stack.wrap(np.zeros((2, 2, 2), np.float32))
    scene = replace(scene, maps=replace(scene.maps, depth=zeros, confidence=zeros), timestamps=np.zeros(2))
    assert Scene.load(scene.save(tmp_path / "out")).image_size == size


def test_peak_memory_is_independent_of_frame_count(tmp_path):
    scene, peaks = make_wall_scene(2, (256, 192)), []
    for length in (15, 150):
        order = np.arange(length) % 2
        maps = Maps(*(stack.take(order) for stack in vars(scene.maps).values() if stack))
        cameras = (scene.c2w[order], scene.intrinsics[order])
        long_scene = Scene(scene.frames.take(order), *cameras, maps, np.arange(length) / 30, scene.provenance)
        tracemalloc.start()
        Scene.load(long_scene.save(tmp_path / str(length)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    depth_bytes = 150 * scene.depth[0].nbytes
    assert peaks[1] < peaks[0] + depth_bytes / 2


def test_saving_imports_no_heavy_modules(out):
    script = "import sys, ugg4d; ugg4d.Scene.load(sys.argv[1]).save(sys.argv[1] + '2'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, out], text=True).split()
    assert not {"torch", "scipy.sparse", "matplotlib", "trimesh"} & set(modules)


@pytest.mark.parametrize("name", ["scene.json", "cameras.npz", "depth.npy", "motion.npy", "frames/000001.jpg"])
def test_missing_or_truncated_file_raises_user_error(out, name):
    data = (out / name).read_bytes()
    for keep in (len(data) // 2, 0):
        (out / name).write_bytes(data[:keep])
        with pytest.raises(UserError, match=name):
            Scene.load(out).frames[:]
    (out / name).unlink()
    with pytest.raises(UserError, match=name):
        Scene.load(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 4}, "version 4"), ({"shots": [0, 9]}, "shots"), ({"timestamps": [0]}, "1 frames")],
)
def test_inconsistent_scene_json_is_rejected(out, change, message):
    (out / "scene.json").write_text(json.dumps(json.loads((out / "scene.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        Scene.load(out)


def test_loading_parent_directory_suggests_a_result(out):
    with pytest.raises(UserError, match=r"try .*out"):
        Scene.load(out.parent)


def test_lazy_reads_fail_after_result_is_replaced(tmp_path):
    first = make_wall_scene(3, (32, 24))
    out = replace(first, candidates=make_candidates(first, 1)).save(tmp_path / "out")
    loaded = Scene.load(out)
    before = loaded.frames[2]
    loaded.save(out, overwrite=True)
    assert np.array_equal(loaded.frames[2], before)
    replace(loaded, frames=first.frames.take([2, 1, 0])).save(out, overwrite=True)
    reduced = loaded.frames.take([2]).get_reduced((8, 6))
    for read in (lambda: loaded.frames[2], lambda: reduced[0], lambda: loaded.candidates[0].depth[0]):
        with pytest.raises(UserError, match="load it again"):
            read()


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    make_wall_scene(1, (8, 6)).save("~/out")
    Scene.load("~/out").export("tum", "~/a.tum")
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"out", "a.tum"}


def test_scene_json_contains_no_absolute_path(tmp_path):
    settings = {"masks": tmp_path / "masks", "priors": [str(tmp_path / "a")], "hub": "owner/name"}
    provenance = Provenance(str(tmp_path / "run"), "abc", 0, settings, str(tmp_path / "walk.mp4"))
    names = (str(tmp_path / "a.jpg"), str(tmp_path / "b/a.jpg"))
    out = make_wall_scene(2, (8, 6), provenance=provenance, names=names).save(tmp_path / "out")
    assert tmp_path.name not in (out / "scene.json").read_text()
    loaded = Scene.load(out)
    assert (loaded.provenance.source, loaded.names) == ("walk.mp4", ("a.jpg", "b/a.jpg"))
    assert loaded.provenance.settings == {"masks": "masks", "priors": ["a"], "hub": "owner/name"}
