"""Evaluate one method on every clip of a dataset."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ugg4d.data import Clip, Dataset, open_dataset
from ugg4d.data.layout import PROCEDURAL
from ugg4d.evaluation.baselines import Colmap, DepthPriorBaseline, Marigold
from ugg4d.evaluation.method import Method
from ugg4d.evaluation.protocol import EvaluationProtocol, select_frames
from ugg4d.evaluation.report import ClipResult, Report
from ugg4d.evaluation.report_rendering import write_report
from ugg4d.evaluation.resume_state import ResumeState
from ugg4d.evaluation.saved_predictions import SavedPredictions
from ugg4d.evaluation.tasks import MissingGroundTruth
from ugg4d.io.atomic import replace_atomically
from ugg4d.io.files import expand_home
from ugg4d.options import EvaluateOptions, check_keywords, coerce_type
from ugg4d.pipeline import Pipeline
from ugg4d.progress import Progress
from ugg4d.runtime import distributed
from ugg4d.runtime.errors import UserError, describe_error, explain_full_disk
from ugg4d.runtime.workload import scale_workload


def evaluate(
    data: str | Path,
    output: str | Path,
    *,
    pipeline: Pipeline | None = None,
    device: str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Score a method on the clips in `data`, and write report.json, .md and .html to `output`.

    `data` is a directory, or "procedural" for a fixed set of scenes that are rendered locally. The method is
    `pipeline` (by default nano) unless `predictions` or `baseline` is given; `device` applies to a method that this
    call loads. The other keywords are those of `EvaluateOptions`. Repeating a call resumes it, and under `torchrun`
    the clips are split among the ranks.
    """
    check_keywords(options, EvaluateOptions)
    config = EvaluateOptions(**options)
    dataset = _open_evaluation_dataset(data, config.layout)
    names = _filter_clip_names(dataset, config.clips)
    model = None
    if config.predictions:
        method: Method = SavedPredictions(dataset, config)
    elif config.baseline == "prior":
        method = prior = DepthPriorBaseline(config, device)
        config = replace(config, disparity=prior.predicts_disparity)
    elif config.baseline:
        method = Colmap(config) if config.baseline == "colmap" else Marigold(config, device)
    else:
        from ugg4d.evaluation.ugg_method import UggMethod

        pipeline = pipeline or Pipeline.load(device=device)
        method, model = UggMethod(pipeline, config), pipeline.model
    protocol = EvaluationProtocol(config, dataset.layout, model)
    loading = model and model.options.get_result_settings()
    run = {
        "data": {"root": str(dataset.root), "layout": dataset.layout, "clips": names},
        "method": {"name": method.name, "hash": method.fingerprint, "loading": loading},
        "options": asdict(config),
        "protocol": protocol.describe(),
    }

    state = ResumeState(expand_home(output), run, coerce_type("overwrite", overwrite, bool))
    _wait_for_ranks()
    if distributed.get_rank() == 0:
        state.begin()
    _wait_for_ranks()
    scorer = _ClipScorer(dataset, config, protocol, method, state)
    local_clips = distributed.shard_items(list(enumerate(names)))
    tracked = (progress or Progress()).track("scoring clips", local_clips, len(local_clips))
    with scale_workload(len(local_clips)):
        results = distributed.gather_results(scorer.resume_or_score(index, name) for index, name in tracked)
    report = Report(run, config, results)
    if state.replaces_report and not report.means:
        raise UserError(f"{report.empty_reason}; the earlier report was kept")
    if distributed.get_rank() == 0:
        write_report(state.directory, report)
        state.finish()
    return report


@dataclass(frozen=True)
class _ClipScorer:
    dataset: Dataset
    options: EvaluateOptions
    protocol: EvaluationProtocol
    method: Method
    state: ResumeState

    def resume_or_score(self, index: int, name: str) -> ClipResult:
        """Return the stored result if its fingerprint matches and it did not fail; otherwise score the clip."""
        start, fingerprint = time.perf_counter(), None
        try:
            with explain_full_disk():
                full_clip = self.dataset[name]
                frames = select_frames(len(full_clip), self.options)
                clip = full_clip.take(frames)
                fingerprint = self.method.fingerprint and self.state.compute_fingerprint(clip)
                stored = fingerprint and self.state.read_result(index, fingerprint)
                if stored and stored["status"] != "failed":
                    return ClipResult(**stored)
                result = self._score_clip(name, clip, frames, self.state.get_figure_name(index))
        except MissingGroundTruth as reason:
            result = ClipResult(name, "skipped", str(reason))
        except ImportError:
            raise
        except Exception as error:  # a failing clip must not abort the evaluation
            result = ClipResult(name, "failed", describe_error(error))
        result = replace(result, seconds=result.seconds | {"total": time.perf_counter() - start})
        self.state.write_result(index, fingerprint, asdict(result))
        return result

    def _score_clip(self, name: str, clip: Clip, frames: list[int], figure_name: str) -> ClipResult:
        task = self.protocol.create_task(clip)
        scores = self.method(task)
        if not all(math.isfinite(value) for row in scores.rows.values() for value in row.values()):
            raise UserError(f"the metrics are not finite: {scores.rows}")
        with replace_atomically(self.state.directory / figure_name) as path:
            task.draw_prediction(scores.final_prediction).savefig(path, dpi=100)
        return ClipResult(
            name=name,
            status="degenerate" if task.degenerate else "scored",
            reason=task.degenerate,
            frames=frames,
            resolution=list(task.size or clip.image_size),
            rows=scores.rows,
            curves=scores.curves,
            settings=scores.settings,
            warnings=list(scores.warnings),
            picture=figure_name,
            seconds={"metrics": task.seconds},
        )


def _open_evaluation_dataset(data: str | Path, layout: str | None) -> Dataset:
    if data != PROCEDURAL:
        return open_dataset(data, layout)
    from ugg4d.data.procedural import procedural_dataset

    return procedural_dataset()


def _filter_clip_names(dataset: Dataset, patterns: Sequence[str]) -> list[str]:
    def is_match(name: str, pattern: str) -> bool:
        return name == pattern or fnmatchcase(name, pattern)

    patterns = patterns or ["*"]
    for pattern in patterns:
        if not any(is_match(name, pattern) for name in dataset.names):
            raise UserError(f"no clip in {dataset.root} matches {pattern}; the first is {dataset.names[0]}")
    return [name for name in dataset.names if any(is_match(name, pattern) for pattern in patterns)]


def _wait_for_ranks() -> None:
    distributed.gather_results([None])
