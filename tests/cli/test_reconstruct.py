import errno
import tempfile

import numpy as np
import pytest

from tests.io.sample_files import make_image, write_images, write_video
from tests.wall_scene import make_wall_scene
from ugg4d import Pipeline, Scene
from ugg4d.cli.main import main
from ugg4d.runtime.stack import _MemoryBudget


def run_reconstruct(*arguments):
    return main(["reconstruct", *map(str, arguments)])


@pytest.fixture
def photos(tmp_path):
    write_images(tmp_path / "photos", ["a.png", "b.png"])
    return tmp_path / "photos"


def test_batch_writes_one_directory_per_scene_and_is_deterministic(tmp_path, photos, capsys):
    write_images(tmp_path / "again", ["a.png", "b.png"])
    assert run_reconstruct(photos, tmp_path / "again", "-o", tmp_path / "out", "--seed", 3) == 0
    first, second = (Scene.load(tmp_path / "out" / name) for name in ("photos", "again"))
    np.testing.assert_array_equal(first.c2w, second.c2w)
    np.testing.assert_array_equal(first.depth, second.depth)
    assert (first.provenance.model, first.provenance.seed, first.names) == ("nano", 3, ("a.png", "b.png"))
    assert capsys.readouterr().out.count("2 frames of 64x48") == 2


def test_batch_continues_after_failure_and_skips_only_identical_jobs(tmp_path, photos, capsys):
    def run_batch(*options):
        status = run_reconstruct(*inputs, "-o", tmp_path / "out", "--no-refine", *options)
        return status, *capsys.readouterr()

    inputs = [tmp_path / "empty.mp4", tmp_path / "bad.mp4", photos]
    inputs[0].touch()
    inputs[1].write_text("not a video")
    status, _, errors = run_batch()
    assert status == 1 and errors.endswith("2 of 3 scenes failed: empty, bad\n")
    assert "empty.mp4 is empty" in errors and len(Scene.load(tmp_path / "out/photos")) == 2

    write_video(inputs.pop(1), [make_image()])
    inputs[0] = tmp_path / "bad.mp4"
    status, stdout, _ = run_batch()
    assert status == 0 and "photos: already done" in stdout and len(Scene.load(tmp_path / "out/bad")) == 1
    assert run_batch("--seed", 1)[2].count("already exists") == 2
    (photos / "a.png").write_bytes((photos / "b.png").read_bytes())
    assert run_batch()[2].endswith("1 of 2 scenes failed: photos\n")


def test_result_is_saved_to_sibling_if_output_becomes_occupied(tmp_path, photos, monkeypatch, capsys):
    def occupy_output(*_, **__):
        write_images(tmp_path / "out", ["mine.png"])
        return make_wall_scene(2, (64, 48))

    monkeypatch.setattr(Pipeline, "reconstruct", occupy_output)
    assert run_reconstruct(photos, "-o", tmp_path / "out") == 1
    assert "out-new" in capsys.readouterr().err and len(Scene.load(tmp_path / "out-new")) == 2


def test_disk_full_error_names_temporary_directory(tmp_path, photos, monkeypatch, capsys):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", raise_disk_full)
    monkeypatch.setattr("ugg4d.runtime.stack._memory_budget", _MemoryBudget(0))
    assert run_reconstruct(photos, "-o", tmp_path / "out") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{tempfile.gettempdir()} (set TMPDIR" in line


def test_existing_result_requires_overwrite(tmp_path, photos, capsys):
    out = tmp_path / "out"
    assert run_reconstruct(photos / "a.png", "-o", out) == 0
    assert run_reconstruct(photos, "-o", out) == 1
    assert "--overwrite" in capsys.readouterr().err and len(Scene.load(out)) == 1
    assert run_reconstruct(photos, "-o", out, "--overwrite") == 0
    assert len(Scene.load(out)) == 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["missing.mp4"], "missing.mp4"),
        (["text.mp4"], "text.mp4"),
        (["photos", "--model", "text.mp4"], "text.mp4"),
        (["photos", "--device", "abacus"], "abacus"),
        (["photos", "--samples", "0"], "samples"),
        ([], "give a video"),
    ],
)
def test_invalid_input_gives_one_line_error_and_no_output(tmp_path, photos, monkeypatch, capsys, arguments, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.mp4").write_text("not a video")
    assert run_reconstruct(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line and not (tmp_path / "out").exists()
