import json
from dataclasses import asdict
from html import escape

import pytest

from ugg4d.cli.main import main
from ugg4d.evaluation.report import ClipResult, Report
from ugg4d.evaluation.report_rendering import write_report
from ugg4d.options import EvaluateOptions


def write_depth_report(directory, errors, frames=(0, 1), task="depth"):
    """Write a report whose clips have the AbsRel values in `errors`; None marks a failed clip."""
    options = EvaluateOptions(task=task)
    run = {"data": {"root": "data", "layout": "clips"}, "method": {"name": "m"}, "options": asdict(options)}
    clips = [
        ClipResult(name, "failed", "it broke")
        if error is None
        else ClipResult(name, "scored", frames=list(frames), rows={"m": {"absrel": error}})
        for name, error in errors.items()
    ]
    write_report(directory, Report(run | {"protocol": {"alignment": "none"}}, options, clips))
    return str(directory)


def test_means_cover_common_clips_and_names_are_escaped(tmp_path, capsys):
    first = write_depth_report(tmp_path / "ours", {"a": 0.1, "b": 0.3, "hard": 0.9, "extra": 0.5})
    second = write_depth_report(tmp_path / "theirs", {"a": 0.2, "b": 0.4, "hard": None})
    name, output = "<b>Ünï</b> | {{ 1 + 1 }}", tmp_path / "out"
    assert main(["compare", first, second, "--names", "ours", name, "-o", str(output)]) == 0
    record = json.loads((output / "comparison.json").read_text())
    means = {name: report["means"]["m"]["absrel"] for name, report in record["reports"].items()}
    assert means == pytest.approx({"ours": 0.2, name: 0.3})
    counts = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")][-2:]
    assert ["".join(filter(str.isdigit, line[-70:])) for line in counts] == ["400002", "200110"]
    html = (output / "comparison.html").read_text("utf-8")
    assert escape(name) in html
    assert "<b>" not in html
    assert "it broke" in html
    assert r"\<b\>Ünï\</b\> \| {{" in (output / "comparison.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("other", "flags", "message"),
    [
        ({"errors": {"a": 0.1}, "frames": (0, 2)}, [], "differ in the frames of a"),
        ({"errors": {"a": 0.1}, "task": "pose"}, [], "differ in task: dense depth and dense pose"),
        ({"errors": {"a": None, "b": 0.1}}, [], "no clip was scored in all"),
        ({"errors": {"a": 0.1}}, ["--names", "x"], "one name for each"),
        ({"errors": {"a": 0.1}}, ["--names", "x", "x"], "two reports are called x"),
    ],
)
def test_incompatible_reports_are_rejected(tmp_path, capsys, other, flags, message):
    reports = write_depth_report(tmp_path / "a", {"a": 0.1}), write_depth_report(tmp_path / "b", **other)
    assert main(["compare", *reports, *flags, "-o", str(tmp_path / "out")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_comparison_does_not_overwrite_report(tmp_path):
    reports = [write_depth_report(tmp_path / name, {"a": 0.1}) for name in "ab"]
    assert main(["compare", *reports, "-o", reports[0], "--overwrite"]) == 1
    assert Report.load(reports[0]).means == {"m": {"absrel": 0.1}}
