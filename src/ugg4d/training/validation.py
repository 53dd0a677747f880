"""Select pseudo-labelled clips to hold out of training, and score a model on them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ugg4d.data import Clip
from ugg4d.evaluation.columns import COLUMNS
from ugg4d.evaluation.metrics import Metrics
from ugg4d.evaluation.protocol import EvaluationProtocol
from ugg4d.evaluation.report import format_metric
from ugg4d.evaluation.report_rendering import format_table
from ugg4d.evaluation.tasks import Prediction
from ugg4d.observation import Observation
from ugg4d.options import EvaluateOptions
from ugg4d.pipeline import Pipeline
from ugg4d.runtime.subsampling import sample_uniform_frames

_VIDEO_STRIDE, _MAX_VIDEOS, _MAX_CLIPS = 8, 16, 32
_FRAME_COUNT, _MAX_FRAME_SPAN = 9, 33
_METRIC_NAMES = ("absrel", "ate_percent", "rpe_r")


def select_held_out_clips(videos: Sequence[Sequence[str]]) -> list[str]:
    """Select all clips of every eighth video. With a single video, select its last clip if it has several."""
    if len(videos) == 1:
        return list(videos[0][1:][-1:])
    return [clip for video in videos[::-_VIDEO_STRIDE][:_MAX_VIDEOS] for clip in video]


def score_clips(pipeline: Pipeline, clips: Sequence[Clip]) -> list[Metrics]:
    """Score one unrefined sample per clip, as refinement would mask changes in the model."""
    tasks = EvaluateOptions(task="depth", max_depth=math.inf), EvaluateOptions(task="pose")
    protocols = [EvaluationProtocol(options, "clips", pipeline.model) for options in tasks]
    scores = []
    for index in sample_uniform_frames(range(len(clips)), _MAX_CLIPS):
        frames = sample_uniform_frames(range(min(len(clips[index]), _MAX_FRAME_SPAN)), _FRAME_COUNT)
        clip = clips[index].take(frames).load_into_memory()
        scene = pipeline.complete(Observation(clip.frames), refine=False, samples=1)
        prediction = Prediction(scene.c2w, scene.maps.depth)
        depth, pose = (protocol.create_task(clip).score(prediction) for protocol in protocols)
        scores.append({name: error for name, error in (depth | pose).items() if name in _METRIC_NAMES})
    return scores


def format_score_change(before: Sequence[Metrics], after: Sequence[Metrics]) -> str:
    def format_mean(scores: Iterable[Metrics], name: str) -> str:
        errors = [metrics[name] for metrics in scores if name in metrics]
        return format_metric({name: float(np.mean(errors))} if errors else {}, name)

    table = [["", "before", "after", "clips that improved"]]
    for name in _METRIC_NAMES:
        improved = [new[name] < old[name] for old, new in zip(before, after, strict=True) if name in old]
        means = format_mean(before, name), format_mean(after, name)
        table.append([COLUMNS[name].label, *means, f"{sum(improved)} of {len(improved)}"])
    return f"errors on the held-out, model-labelled clips (lower is better):\n{format_table(table)}"
