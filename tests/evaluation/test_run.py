import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from ugg4d import UserError
from ugg4d.cli.main import main
from ugg4d.data import open_dataset
from ugg4d.data.readers import LAYOUTS
from ugg4d.evaluation import evaluate
from ugg4d.evaluation.method import MethodScores
from ugg4d.evaluation.protocol import EvaluationProtocol
from ugg4d.evaluation.published import DATASET_NAMES, read_published_results
from ugg4d.evaluation.report_rendering import render_markdown
from ugg4d.evaluation.tasks import Prediction
from ugg4d.options import EvaluateOptions

PERFECT_SCORES = {"delta": 1, "psnr": 100, "ssim": 1}


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("task", ["depth", "pose", "views"])
def test_ground_truth_scores_perfectly(clips, exact_predictions, tmp_path, task, sparse, skip_figures):
    report = evaluate(clips, tmp_path / "out", task=task, sparse=sparse, predictions=exact_predictions, lpips="none")
    (means,) = report.means.values()
    assert means == pytest.approx({name: PERFECT_SCORES.get(name, 0) for name in means}, abs=1e-5)
    assert [clip.status for clip in report.clips] == ["scored", "degenerate" if task == "pose" else "scored"]
    assert report.clips[0].frames == ([0, 3] if sparse and task != "views" else [0, 1, 2, 3])


def test_command_writes_report_with_worst_clip_first(clips, exact_predictions, tmp_path, capsys):
    depth = np.load(exact_predictions / "pan/depth.npy")
    np.save(exact_predictions / "pan/depth.npy", depth[:, ::-2, ::2])
    output = tmp_path / "out"
    assert (
        main(["evaluate", str(clips), "--task", "depth", "--predictions", str(exact_predictions), "-o", str(output)])
        == 0
    )
    record = json.loads((output / "report.json").read_text())
    errors = [clip["rows"]["saved predictions"]["absrel"] for clip in record["clips"]]
    assert record["means"]["saved predictions"]["absrel"] == pytest.approx(np.mean(errors))
    assert record["clips"][1]["resolution"] == [112, 56]
    assert "exact L1 scale and shift" in record["protocol"]["alignment"]
    html = (output / "report.html").read_text("utf-8")
    assert html.index("<h3>pan") < html.index("<h3>moving")
    assert all((output / clip["picture"]).is_file() for clip in record["clips"])
    assert f"{np.mean(errors):.3f}" in capsys.readouterr().out
    assert f"{np.mean(errors):.3f}" in (output / "report.md").read_text("utf-8")


def test_skipped_and_failed_clips_are_listed_and_counted(clips, exact_predictions, tmp_path, skip_figures):
    data = shutil.copytree(clips, tmp_path / "data")
    shutil.copytree(data / "pan", data / "<img src=x> | lost")
    shutil.rmtree(data / "pan/depth")
    report = evaluate(data, tmp_path / "out", task="depth", predictions=exact_predictions)
    assert report.counts == {"scored": 1, "degenerate": 0, "skipped": 1, "failed": 1}
    assert "<img src=x>" not in (tmp_path / "out/report.html").read_text("utf-8")
    assert r"\<img src=x\> \| lost (failed): there is no" in render_markdown(report)
    assert "pan (skipped): no ground-truth depth" in render_markdown(report)


@pytest.mark.parametrize(("frames", "message"), [([0, 1, 2], "has 3 frames"), ([0, 1, 2, 3], "1 of 4 frames")])
def test_incomplete_cameras_fail_the_command(clips, exact_predictions, tmp_path, capsys, frames, message):
    c2w = np.load(exact_predictions / "moving/cameras.npz")["c2w"][frames]
    c2w[1] = np.nan
    np.savez(exact_predictions / "moving/cameras.npz", c2w=c2w)
    arguments = ["--task", "pose", "--predictions", str(exact_predictions / "moving"), "-o", str(tmp_path / "out")]
    assert main(["evaluate", str(clips / "moving"), *arguments]) == 1
    assert message in capsys.readouterr().err


def test_scale_alignment_does_not_remove_shift(clips, exact_predictions, tmp_path, skip_figures):
    np.save(exact_predictions / "pan/depth.npy", np.load(exact_predictions / "pan/depth.npy") + 20)
    errors = [
        evaluate(clips, tmp_path / align, task="depth", clips=["p*"], align=align, predictions=exact_predictions).means
        for align in ("scale-shift", "scale")
    ]
    assert errors[0]["saved predictions"]["absrel"] < 1e-5 < 0.02 < errors[1]["saved predictions"]["absrel"]


def test_crop_excludes_side_columns(clips, exact_predictions, tmp_path, skip_figures):
    depth = np.load(exact_predictions / "pan/depth.npy")
    depth[..., :18] = depth[..., -18:] = 0
    np.save(exact_predictions / "pan/depth.npy", depth)
    report = evaluate(clips, tmp_path / "out", task="depth", clips=["pan"], crop=True, predictions=exact_predictions)
    assert report.means["saved predictions"]["delta"] == 1
    assert report.clips[0].resolution == [75, 56]


class Oracle:
    """Replaces COLMAP with the ground truth, and raises KeyboardInterrupt in call number `interrupt_at`."""

    name = fingerprint = "oracle"
    interrupt_at = None

    def __init__(self):
        self.clip_names = []

    def __call__(self, task):
        self.clip_names.append(task.clip.name)
        if len(self.clip_names) == self.interrupt_at:
            raise KeyboardInterrupt
        return MethodScores.from_prediction(self.name, task, Prediction(c2w=task.clip.c2w))


@pytest.fixture
def oracle(monkeypatch, skip_figures):
    method = Oracle()
    monkeypatch.setattr("ugg4d.evaluation.run.Colmap", lambda _: method)
    return method


def evaluate_poses(data, output, **options):
    return evaluate(data, output, task="pose", baseline="colmap", **options)


def test_interrupted_run_resumes_and_different_options_are_rejected(clips, tmp_path, oracle):
    output, oracle.interrupt_at = tmp_path / "out", 2
    with pytest.raises(KeyboardInterrupt):
        evaluate_poses(clips, output)
    assert len(evaluate_poses(clips, output).clips) == 2
    assert oracle.clip_names == ["moving", "pan", "pan"]
    with pytest.raises(UserError, match="differs in stride"):
        evaluate_poses(clips, output, stride=2)


def test_run_resumes_if_stored_options_lack_a_new_key(clips, tmp_path, oracle):
    evaluate_poses(clips, tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["options"]["zoom"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert len(evaluate_poses(clips, tmp_path).clips) == 2


def test_modified_clip_is_rescored(clips, tmp_path, oracle):
    data, output = shutil.copytree(clips, tmp_path / "data"), tmp_path / "out"
    evaluate_poses(data, output)
    shutil.copy(*sorted((data / "pan/rgb").iterdir())[:2])
    evaluate_poses(data, output)
    record = json.loads((data / "moving/clip.json").read_text())
    record["c2w"][1][0][3] += 1
    (data / "moving/clip.json").write_text(json.dumps(record))
    evaluate_poses(data, output)
    assert oracle.clip_names == ["moving", "pan", "pan", "moving"]


def test_overwrite_keeps_old_report_until_new_one_is_complete(clips, tmp_path, oracle):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    evaluate_poses(clips, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before, oracle.interrupt_at = read_files(), 4
    with pytest.raises(KeyboardInterrupt):
        evaluate_poses(clips, tmp_path, stride=2, overwrite=True)
    assert before.items() <= read_files().items()
    evaluate_poses(clips, tmp_path, stride=2, overwrite=True)
    assert oracle.clip_names[2:] == ["moving", "pan", "pan"] and read_files().keys() == before.keys()
    before = read_files()
    assert json.loads(before[tmp_path / "report.json"])["clips"][0]["frames"] == [0, 2]
    with pytest.raises(UserError, match=r"no clip could be scored.*was kept"):
        evaluate(clips, tmp_path, task="pose", predictions=clips, overwrite=True)
    assert before.items() <= read_files().items()


def test_directory_with_unrelated_files_is_rejected(clips, exact_predictions):
    with pytest.raises(UserError, match="other than an evaluation"):
        evaluate(clips, exact_predictions, task="pose", predictions=exact_predictions, overwrite=True)


def test_paper_datasets_use_its_grid_and_published_results(clips, exact_predictions, tmp_path, skip_figures):
    assert set(DATASET_NAMES) <= set(LAYOUTS)
    task = EvaluationProtocol(EvaluateOptions(task="depth"), "sintel", None).create_task(open_dataset(clips)[0])
    assert task.size == (320, 240)
    rows = read_published_results("sintel", "depth", sparse=False)
    assert {"Geo4D", "ChronoDepth", "Gen3R", "Aether", "Marigold", "UGG"} <= rows.keys()
    assert rows["UGG"] == {"absrel": 0.303, "delta": 0.654}
    report = evaluate(clips, tmp_path / "out", task="pose", sparse=True, predictions=exact_predictions)
    assert "Published" not in render_markdown(report)
    tum_report = replace(report, run=report.run | {"data": {"root": "tum", "layout": "tum"}})
    assert "not measured here" in render_markdown(tum_report)
    assert "9.94" in render_markdown(tum_report)
