"""Fine-tuning on unlabelled videos."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.io.sample_files import write_video
from tests.training.runs import read_log, run_training, write_recipe
from ugg4d import Pipeline
from ugg4d.data import Mixture, open_dataset
from ugg4d.findings import Finding
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import Maps, Provenance, SceneData
from ugg4d.training.pseudo_labels import extract_labelled_clips
from ugg4d.training.validation import select_held_out_clips

RECIPE = 'preset = "finetune"\nsteps = 1\nbatch = 1\nframes = [2]\nobjective.patterns.all = 1'


@pytest.fixture
def scene(room):
    """The ground-truth room, with low confidence in the top half and motion in the left quarter."""
    confidence, motion = np.full(room.depth.shape, 0.9, np.float16), np.zeros(room.depth.shape, bool)
    confidence[:, :64], motion[..., :48] = 0.5, True
    maps = Maps(*map(Stack.wrap, (room.depth, confidence, motion)))
    fields = Stack.wrap(room.rgb), room.c2w, room.intrinsics, maps, np.arange(5.0), Provenance("", "", 0)
    return SceneData(*fields, verdict="good")


def test_labels_keep_trusted_frames_and_confident_static_pixels(scene, room):
    findings = (Finding("untrusted-frames", ""),)
    (clip,) = extract_labelled_clips(replace(scene, trusted=np.arange(5) != 1, verdict="doubtful", findings=findings))
    expected = room.depth[[0, 2, 3, 4]]
    expected[:, :64] = expected[..., :48] = 0
    np.testing.assert_allclose(np.asarray(clip.depth), expected, rtol=1e-5)
    np.testing.assert_array_equal(clip.c2w, room.c2w[[0, 2, 3, 4]])


def test_labels_exclude_doubtful_scenes_and_never_span_cuts(scene):
    assert not list(extract_labelled_clips(replace(scene, verdict="doubtful", findings=(Finding("poor-fit", ""),))))
    (clip,) = extract_labelled_clips(replace(scene, frame_shots=np.array([0, 0, 1, 1, 1])))
    assert clip.timestamps.tolist() == [2, 3, 4]


def test_held_out_set_has_whole_videos_or_last_clip_of_single_video():
    assert select_held_out_clips([["a"], ["b", "c"]]) == ["b", "c"]
    assert select_held_out_clips([["a", "b", "c"]]) == ["c"]
    assert select_held_out_clips([["a"]]) == select_held_out_clips([]) == []


def test_unlabelled_videos_train_geometry_and_are_reconstructed_once(tiny_run, room, tmp_path, monkeypatch, capsys):
    (videos := tmp_path / "videos").mkdir()
    write_video(videos / "a.mp4", room.rgb[:3], crf="10")
    write_video(videos / "b.mp4", room.rgb[2:], crf="10")
    (videos / "broken.mp4").write_text("no video")
    recipe = write_recipe(tmp_path, RECIPE, [videos], label_videos=True, cache="cache")
    refined, sampled_videos, complete, draw = [], set(), Pipeline.complete, Mixture.draw

    def record_complete(pipeline, observation, **options):
        refined.append(options.get("refine", True))
        return complete(pipeline, observation, **options)

    def record_draw(mixture, *arguments):
        sampled_videos.update(name.split()[0] for name in mixture.datasets[0].names)
        return draw(mixture, *arguments)

    monkeypatch.setattr(Pipeline, "complete", record_complete)
    monkeypatch.setattr(Mixture, "draw", record_draw)
    assert run_training(recipe, tmp_path / "run", "--model", tiny_run) == 0

    stdout, record = capsys.readouterr().out, json.loads((tmp_path / "run/labels.json").read_text())
    assert "a.mp4: 3 of 3 frames model-labelled" in stdout
    assert "cannot read broken.mp4" in stdout
    assert all(f"{record[stage][0]['absrel']:.3f}" in stdout for stage in ("before", "after"))
    assert record["before"] != record["after"]
    assert sampled_videos == {"a.mp4"}
    assert min(read_log(tmp_path / "run")[0][term] for term in ("depth", "direction", "moment")) > 0
    depth = open_dataset(tmp_path / "cache/model-labelled" / record["held_out"][0])[0].depth[0]
    ratios = depth[depth > 0] / room.depth[2][depth > 0]
    assert np.median(np.abs(ratios / np.median(ratios) - 1)) < 0.1

    assert run_training(recipe, tmp_path / "run", "--model", tiny_run, "--steps", 2) == 0
    assert run_training(recipe, tmp_path / "again", "--model", tiny_run) == 0
    assert (sum(refined), sampled_videos) == (2, {"a.mp4"})


def test_video_without_parallax_is_rejected(tiny_run, room, tmp_path, capsys):
    (videos := tmp_path / "videos").mkdir()
    write_video(videos / "still.mp4", room.rgb[[0, 0, 0]])
    assert run_training("finetune", tmp_path / "run", "--model", tiny_run, "--data", videos) == 1
    assert "could be labelled; still.mp4: too few frames or too little parallax" in capsys.readouterr().err
