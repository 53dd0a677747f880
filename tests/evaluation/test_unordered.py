import numpy as np
import pytest

from ugg4d import UserError
from ugg4d.data.procedural import benchmark, procedural_dataset
from ugg4d.evaluation import evaluate
from ugg4d.evaluation.metrics import compute_all_pair_errors
from ugg4d.geometry.poses import make_identity_poses, to_rotation_matrix
from ugg4d.options import EvaluateOptions


def test_auc_is_the_area_under_the_recall_of_pairs():
    truth = make_identity_poses(3)
    truth[:, 0, 3] = [0, 1, 2]
    predicted = truth.copy()
    predicted[2, :3, :3] = to_rotation_matrix(np.radians([10, 0, 0]))
    # One pair is exact, and two have a rotation error of 10 degrees.
    expected = {"auc30": 700 / 9, "auc15": 500 / 9, "auc5": 100 / 3, "rpe_r": 10}
    assert compute_all_pair_errors(predicted, truth) == pytest.approx(expected)
    predicted[2] = np.nan
    assert compute_all_pair_errors(predicted, truth)["auc30"] == pytest.approx(100 / 3)
    assert compute_all_pair_errors(truth[::-1], truth)["auc30"] == 0


@pytest.mark.parametrize("registered_count", [4, 3, 0])
def test_shuffled_frames_are_scored_against_matching_cameras(tmp_path, monkeypatch, skip_figures, registered_count):
    monkeypatch.setattr(benchmark, "_SIZE", (32, 24))
    monkeypatch.setattr(benchmark, "_FRAME_COUNT", 4)
    monkeypatch.setattr(benchmark, "_render_clip", benchmark._render_clip.__wrapped__)
    c2w = procedural_dataset()["jumble-4"].c2w.copy()
    c2w[registered_count:] = np.nan
    (tmp_path / "saved/jumble-4").mkdir(parents=True)
    np.savez(tmp_path / "saved/jumble-4/cameras.npz", c2w=c2w)
    options = {"task": "pose", "unordered": 4, "clips": ["jumble-4"], "predictions": tmp_path / "saved"}
    (clip,) = evaluate("procedural", tmp_path / "out", **options).clips
    assert clip.frames != sorted(clip.frames) == [0, 1, 2, 3]
    assert clip.final["auc5"] == pytest.approx(100 * registered_count * (registered_count - 1) / 12, abs=1e-3)


@pytest.mark.parametrize("options", [{"task": "depth"}, {"sparse": True}, {"unordered": 1}])
def test_unordered_requires_dense_pose_task_and_several_frames(options):
    with pytest.raises(UserError, match="unordered takes"):
        EvaluateOptions(**{"task": "pose", "unordered": 5} | options)
