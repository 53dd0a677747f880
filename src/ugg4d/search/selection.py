"""Test-time search: sample candidates for a window, and select those that fit the input frames best."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ugg4d.findings import Finding
from ugg4d.geometry.alignment import compute_depth_ratio
from ugg4d.options import ReconstructOptions
from ugg4d.runtime.array_types import Float, Indices, Intrinsics, Poses
from ugg4d.sampling.sample import Sample, collect_samples
from ugg4d.sampling.window import Window
from ugg4d.scene_data import Candidate
from ugg4d.search.appearance import make_dino_extractor
from ugg4d.search.pruning import is_pruning_enabled, sample_with_pruning
from ugg4d.search.ranking import Ranking, rank_candidates
from ugg4d.search.verifier import VERIFIERS, VerifierInputs

_COARSE_SIDE = 128
"""The maximum side, in pixels, of the depth maps recorded for each candidate."""


@dataclass(frozen=True)
class Selection:
    """The pose winner's cameras and the depth winner's depth, on one scale, laid out as in `Sample`."""

    c2w: Poses
    intrinsics: Intrinsics
    depth: Float[np.ndarray, "T h w"]
    candidates: tuple[Candidate, ...] = ()
    """Empty if only one was sampled. Their `frames` are the indices of the observed frames within the window."""
    findings: tuple[Finding, ...] = ()

    @staticmethod
    def from_sample(sample: Sample) -> "Selection":
        return Selection(sample.c2w, sample.intrinsics, sample.depth)


def select_geometry(window: Window[ReconstructOptions]) -> Selection:
    if window.settings.samples == 1:
        return Selection.from_sample(next(window.draw_samples()))
    rank = make_ranker(window)
    prunes = is_pruning_enabled(window)
    samples = sample_with_pruning(window, rank) if prunes else collect_samples(window.draw_samples())
    return combine_winners(window, samples, rank(samples))


def make_ranker(window: Window[ReconstructOptions]) -> Callable[[Sequence[Sample]], Ranking]:
    """Return a function that ranks samples on pose and depth, except where these are given.

    The frames are matched in the background from now on, so call this before denoising.
    """
    frames = list(window.observation.frames)
    streams = {"pose": "ray", "depth": "depth"}
    subjects = [subject for subject, stream in streams.items() if stream in window.context.generated_streams]
    inputs = VerifierInputs(window.flows, frames, window.view.image_size, make_dino_extractor(window.model))
    verifier = VERIFIERS[window.options.verifier](inputs)
    verifier.start_matching(subjects)
    return partial(rank_candidates, verifier, subjects=subjects)


def combine_winners(window: Window, samples: Sequence[Sample], ranking: Ranking) -> Selection:
    pose_winner, depth_winner = samples[ranking.get_winner("pose")], samples[ranking.get_winner("depth")]
    frames = np.array(list(window.observation.frames) or [0])
    # A sample's depth is on the scale of its own cameras.
    scale = compute_depth_ratio(depth_winner.depth[frames], pose_winner.depth[frames])
    candidates = tuple(
        record_candidate(window, sample, frames, *ranking.get_result(index)) for index, sample in enumerate(samples)
    )
    depth = depth_winner.depth * np.float32(scale)
    return Selection(pose_winner.c2w, pose_winner.intrinsics, depth, candidates, _report_abstentions(ranking))


def record_candidate(
    window: Window, sample: Sample, frames: Indices, scores: dict[str, float], won: tuple[str, ...] = ()
) -> Candidate:
    """Record the cameras, coarse depth and `scores` of `sample` at `frames`."""
    stride = -(-max(sample.depth.shape[1:]) // _COARSE_SIDE)
    depth = sample.depth[frames, stride // 2 :: stride, stride // 2 :: stride]
    cameras = sample.c2w[frames], sample.intrinsics[frames]
    return Candidate(window.index, sample.index, frames, *cameras, depth, scores, won)


def _report_abstentions(ranking: Ranking) -> tuple[Finding, ...]:
    subjects: dict[str, list[str]] = {}
    for subject, reason in ranking.abstentions.items():
        subjects.setdefault(reason, []).append(subject)
    messages = (f"the search abstained on {' and '.join(names)}: {cause}" for cause, names in subjects.items())
    return tuple(Finding("search-abstained", f"{message}; use --samples 1 to skip it") for message in messages)
