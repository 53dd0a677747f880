"""Storage, display and export of a verdict, its findings and the untrusted frames."""

import ast
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.io.sample_files import write_images
from tests.wall_scene import make_wall_scene
from ugg4d import Pipeline, Scene, UserError
from ugg4d.cli.main import main
from ugg4d.data import open_dataset
from ugg4d.findings import Finding
from ugg4d.fusion.point_cloud import fuse_static_cloud

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def doubtful():
    return make_wall_scene(
        4,
        (64, 48),
        verdict="doubtful",
        findings=(Finding("too-few-matches", "add views", tuple(np.array([2]))),),
        trusted=[True, True, False, True],
        error=[0.2, 0.3, np.nan, 0.4],
        up=([0, -1, 0],),
    )


def test_manual_lists_every_finding_code():
    nodes = (node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes())))
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding"]
    source_codes = {ast.literal_eval(call.args[0]) for call in calls if call.args}
    table = (ROOT / "docs/verdict.md").read_text("utf-8").split("## Codes")[1]
    assert sorted(re.findall(r"^\| `([a-z]+(?:-[a-z]+)*)` \|", table, re.MULTILINE)) == sorted(source_codes)


def test_verdict_is_stored_and_displayed(doubtful, tmp_path):
    loaded = Scene.load(doubtful.save(tmp_path / "out"))
    record = json.loads((tmp_path / "out/scene.json").read_text())
    assert record["findings"] == [{"code": "too-few-matches", "message": "add views", "frames": [2]}]
    assert (record["warnings"], record["up"], record["ground"]) == (["add views"], [[0, -1, 0]], [None])
    assert (loaded.verdict, loaded.findings, loaded.ground) == ("doubtful", doubtful.findings, (None,))
    for name in ("trusted", "error", "up"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(doubtful, name))
    assert "verdict doubtful, 1 untrusted frame" in loaded._repr_html_()


def test_format_1_result_has_no_verdict():
    scene = Scene.load(ROOT / "tests/golden/format1/searched")
    assert scene.verdict is None and scene.trusted.all() and np.isnan(scene.error).all()
    assert scene.up == scene.ground == (None,) and {finding.code for finding in scene.findings} == {"unclassified"}


def test_untrusted_frames_are_excluded(doubtful, tmp_path):
    assert set(fuse_static_cloud(doubtful, doubtful.shot()).frames) == {0, 1, 3}
    summary = doubtful.export("tum", tmp_path / "a.tum")
    assert summary.left_out == (2,) and "not trusted" in summary.warnings[0]
    np.testing.assert_allclose(np.loadtxt(tmp_path / "a.tum")[:, 0], doubtful.timestamps[[0, 1, 3]])
    with pytest.warns(UserWarning, match="left out 1 of"):
        clip = open_dataset(doubtful.save(tmp_path / "out"))[0]
    np.testing.assert_array_equal(clip.c2w, doubtful.c2w[[0, 1, 3]])


def test_failed_result_is_saved_but_exported_only_with_keep_untrusted(doubtful, tmp_path):
    failed = Scene.load(replace(doubtful, verdict="failed", trusted=[False] * 4).save(tmp_path / "out"))
    with pytest.raises(UserError, match="--keep-untrusted"):
        failed.export("ply", tmp_path / "a.ply")
    summary = failed.export("ply", tmp_path / "a.ply", keep_untrusted=True)
    assert summary.points > 1000 and "verdict is failed" in summary.warnings[0]


def test_batch_lists_doubtful_results_on_every_run(doubtful, tmp_path, monkeypatch, capsys):
    results = {"a": replace(doubtful, verdict="good"), "b": doubtful}
    monkeypatch.setattr(Pipeline, "reconstruct", lambda _, source, **__: results[source.name])
    for name in results:
        write_images(tmp_path / name, ["a.png"])
    for _ in range(2):
        assert main(["reconstruct", str(tmp_path / "a"), str(tmp_path / "b"), "-o", str(tmp_path / "out")]) == 0
        assert capsys.readouterr().out.endswith("1 of 2 results are not good: b (doubtful)\n")
