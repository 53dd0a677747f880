"""Every task through the command arguments, on the tiny release model."""

import cv2
import numpy as np
import pytest

from ugg4d import Scene
from ugg4d.cli.main import main
from ugg4d.data.procedural import procedural_clip


@pytest.fixture(scope="module")
def clip():
    return procedural_clip(1, frames=6, size=(112, 64), camera="truck", moving=0)


@pytest.fixture
def generate(clip, tiny_release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, image in (("first.png", clip.rgb[0]), ("last.png", clip.rgb[-1])):
        cv2.imwrite(name, image[..., ::-1])
    np.savez("cameras.npz", c2w=clip.c2w, intrinsics=clip.intrinsics, image_size=(112, 64))
    np.save("depth.npy", clip.depth)

    def run(arguments, output="out"):
        assert main(["generate", *arguments.split(), "--model", str(tiny_release), "--steps", "1", "-o", output]) == 0
        return Scene.load(output)

    return run


@pytest.mark.parametrize(
    ("arguments", "task"),
    [
        ("first.png --frames 6", "first"),
        ("first.png --path orbit --frames 6", "first+cameras"),
        ("first.png --path spiral --frames 6 --reproject", "first+cameras"),
        ("first.png last.png --frames 6", "ends+cameras"),
        ("first.png last.png --cameras cameras.npz --samples 2", "ends+cameras"),
        ("first.png --depth depth.npy", "first+depth"),
        ("--depth depth.npy --prompt room", "none+depth"),
        ("--cameras cameras.npz --prompt street", "none+cameras"),
    ],
)
def test_task_preserves_inputs_and_generates_other_outputs(generate, clip, arguments, task):
    scene = generate(arguments)
    assert scene.provenance.settings["task"] == task
    assert scene.provenance.settings["reproject"] == ("--reproject" in arguments)
    assert scene.frames.shape == clip.rgb.shape
    assert np.isfinite([*scene.c2w.ravel(), *scene.intrinsics.ravel()]).all()
    assert (scene.depth[3][:, 20:-20] > 0).all()
    # Reconstructing the input images is a separate task, which may have its own finding.
    untrained = any(f.code == "untrained-task" and f"({task})" in f.message for f in scene.findings)
    assert untrained == task.startswith("none")
    for token, actual, given in (
        ("first.png", scene.frames[0], clip.rgb[0]),
        ("last.png", scene.frames[5], clip.rgb[5]),
        ("cameras.npz", scene.c2w, clip.c2w),
        ("depth.npy", np.asarray(scene.depth), clip.depth),
    ):
        assert np.array_equal(actual, given) == (token in arguments)


def test_text_only_output_depends_on_prompt(generate):
    garden, street = (generate(f"--prompt {token} --frames 2", token) for token in ("garden", "street"))
    assert garden.provenance.settings["text_guidance"] == 5
    assert not np.array_equal(garden.frames, street.frames)


def test_result_cameras_are_keyframes_of_path_longer_than_window(generate, tmp_path):
    earlier = generate("--cameras cameras.npz", "earlier")
    scene = generate("first.png --cameras earlier --frames 11")
    np.testing.assert_array_equal(scene.c2w[::2], earlier.c2w)
    assert (tmp_path / "out/video.mp4").stat().st_size > 0
