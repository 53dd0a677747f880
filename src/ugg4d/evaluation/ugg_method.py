"""A UGG model as an evaluated method. With several samples, all rows are computed from the same candidates."""

import zlib
from dataclasses import fields, replace
from functools import partial
from math import comb
from typing import Any

import numpy as np

from ugg4d.evaluation.columns import COLUMNS, get_primary_metric
from ugg4d.evaluation.method import MethodScores
from ugg4d.evaluation.metrics import Metrics
from ugg4d.evaluation.tasks import Prediction, Task
from ugg4d.options import EvaluateOptions, ReconstructOptions, SamplingOptions
from ugg4d.pipeline import Pipeline
from ugg4d.progress import Progress
from ugg4d.reconstruction.job import reconstruct
from ugg4d.reconstruction.windows import CandidateSelector
from ugg4d.sampling.sample import Sample, collect_samples
from ugg4d.sampling.window import Window
from ugg4d.scene import Scene
from ugg4d.search.pruning import is_pruning_enabled
from ugg4d.search.ranking import Ranking
from ugg4d.search.selection import Selection, combine_winners, make_ranker, select_geometry

_RECORDED_SETTINGS = ("samples", "steps", "shift", "history_guidance", "text_guidance", "context_label")


class UggMethod:
    def __init__(self, pipeline: Pipeline, options: EvaluateOptions) -> None:
        self._pipeline, self._options = pipeline, options
        self._sampling_options = _extract_options(options, SamplingOptions)
        self._reconstruct_options = ReconstructOptions(**_extract_options(options, ReconstructOptions))
        self.name = pipeline.model.config.name
        self.fingerprint: str | None = pipeline.model.fingerprint

    def __call__(self, task: Task) -> MethodScores:
        return self._score_views(task) if self._options.task == "views" else self._score_geometry(task)

    def _score_views(self, task: Task) -> MethodScores:
        rows = {}
        for name, reproject in (("own pixels", False), ("reprojected", True)):
            scene = self._pipeline.complete(task.build_observation(), reproject=reproject, **self._sampling_options)
            rows[name] = task.score(_to_prediction(scene))
        return _build_scores(rows, scene, {})

    def _score_geometry(self, task: Task) -> MethodScores:
        candidates = _CandidateCache()
        scene = self._reconstruct(task, candidates.search_candidates, refine=False)
        selected_metrics, count = task.score(_to_prediction(scene)), scene.provenance.settings["samples"]
        rows: dict[str, Metrics] = {"model": selected_metrics}
        curves: dict[str, list[float]] = {}
        if count > 1:
            selectors = (partial(candidates.select_candidate, i) for i in range(count))
            scenes = (self._reconstruct(task, selector, refine=False) for selector in selectors)
            candidate_metrics = [task.score(_to_prediction(candidate)) for candidate in scenes]
            scores = candidates.average_scores(self._options.task)
            rows, curves = self._build_search_rows(selected_metrics, candidate_metrics, scores)
            rows = self._score_default(task, candidates) | rows
        if self._options.refine:
            scene = self._reconstruct(task, candidates.search_candidates, refine=True)
            rows["search + refinement" if count > 1 else "model + refinement"] = task.score(_to_prediction(scene))
        return _build_scores(rows, scene, curves)

    def _score_default(self, task: Task, candidates: "_CandidateCache") -> dict[str, Metrics]:
        """Score the model without a search and at its default step count, which a search must beat to be of use."""
        rows = {}
        for name, refine in [("default", False), ("default + refinement", True)][: 1 + self._options.refine]:
            scene = self._reconstruct(task, candidates.search_candidates, refine=refine, samples=1, steps=None)
            rows[name] = task.score(_to_prediction(scene))
        return rows

    def _build_search_rows(
        self, selected_metrics: Metrics, candidate_metrics: list[Metrics], scores: np.ndarray | None
    ) -> tuple[dict[str, Metrics], dict[str, list[float]]]:
        """If the verifier abstained (`scores` is None), search counts as a random choice: the candidates' mean."""
        average = {name: float(np.mean([metrics[name] for metrics in candidate_metrics])) for name in selected_metrics}
        primary = get_primary_metric(self._options)
        ranked_by = primary if primary in selected_metrics else "rpe_r"
        errors = np.array([metrics[ranked_by] for metrics in candidate_metrics])
        costs = COLUMNS[ranked_by].sign * errors
        search = average if scores is None else selected_metrics
        rows = {"one sample": average, "oracle": candidate_metrics[costs.argmin()], "search": search}
        if primary not in selected_metrics:
            return rows, {}
        search_curve = [average[primary]] * len(errors) if scores is None else compute_expected_errors(errors, scores)
        return rows, {"search": search_curve, "oracle": compute_expected_errors(errors, costs)}

    def _reconstruct(self, task: Task, selector: CandidateSelector, **overrides: Any) -> Scene:
        options = replace(self._reconstruct_options, **overrides)
        return reconstruct(lambda: self._pipeline.model, task.build_observation(), options, Progress(), selector)


def compute_expected_errors(errors: np.ndarray, scores: np.ndarray) -> list[float]:
    """For each n, return the error of the lowest-scoring of n candidates, averaged over all subsets of size n."""
    total, ranked = len(errors), errors[scores.argsort(kind="stable")]
    return [
        sum(comb(total - 1 - rank, n - 1) / comb(total, n) * float(error) for rank, error in enumerate(ranked))
        for n in range(1, total + 1)
    ]


class _CandidateCache:
    """One clip's candidates and rankings, reused for windows with the same index, settings and frames."""

    def __init__(self) -> None:
        self._samples: dict[tuple, list[Sample]] = {}
        self._rankings: dict[tuple, Ranking] = {}

    def select_candidate(self, index: int, window: Window) -> Selection:
        return Selection.from_sample(self._get_samples(window)[index])

    def search_candidates(self, window: Window) -> Selection:
        samples, key = self._get_samples(window), _make_cache_key(window)
        if len(samples) == 1:
            return Selection.from_sample(samples[0])
        if key not in self._rankings:
            self._rankings[key] = make_ranker(window)(samples)
        if is_pruning_enabled(window):
            return select_geometry(window)
        return combine_winners(window, samples, self._rankings[key])

    def average_scores(self, subject: str) -> np.ndarray | None:
        """Average the verifier's scores over the ranked windows. Return None if it abstained on all of them."""
        scores = [ranking.scores[subject] for ranking in self._rankings.values() if subject in ranking.scores]
        return np.mean(scores, axis=0) if scores else None

    def _get_samples(self, window: Window) -> list[Sample]:
        if (key := _make_cache_key(window)) not in self._samples:
            self._samples[key] = collect_samples(window.draw_samples())
        return self._samples[key]


def _extract_options(options: EvaluateOptions, options_type: type[SamplingOptions]) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in fields(options_type)}


def _make_cache_key(window: Window) -> tuple:
    frames = window.observation.frames.values()
    return window.index, window.settings, *(zlib.crc32(frame.tobytes()) for frame in frames)


def _to_prediction(scene: Scene) -> Prediction:
    return Prediction(scene.c2w, scene.maps.depth, scene.frames)


def _build_scores(rows: dict[str, Metrics], scene: Scene, curves: dict[str, list[float]]) -> MethodScores:
    settings: dict[str, Any] = {name: scene.provenance.settings.get(name) for name in _RECORDED_SETTINGS}
    return MethodScores(rows, _to_prediction(scene), curves, scene.warnings, settings)
