"""Verifiers score candidate geometry using only the input frames. docs/search.md describes both."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from ugg4d.geometry.poses import compute_angle_between, compute_relative_pose, compute_rotation_angle
from ugg4d.geometry.projection import resize_intrinsics
from ugg4d.matching.feature_matching import match_images
from ugg4d.matching.matches import Matches
from ugg4d.matching.pair_flows import FramePair, PairFlows
from ugg4d.matching.two_view import (
    MIN_TWO_VIEW_MATCHES,
    TwoView,
    compute_sampson_error,
    estimate_essential_pose,
    has_parallax,
    refine_two_view,
)
from ugg4d.runtime.array_types import Float, Intrinsics, Poses, Size
from ugg4d.runtime.threads import submit_task, threaded_map
from ugg4d.search.appearance import (
    Difference,
    FeatureExtractor,
    FeatureMap,
    make_colour_difference,
    make_feature_difference,
)
from ugg4d.search.correspondences import (
    compute_gradient_magnitude,
    extract_flow_matches,
    sample_nearest,
    select_frame_pairs,
)
from ugg4d.search.depth_score import Residuals, Scores, compute_depth_residuals, rank_across_pairs

_DENSE_PIXELS = 2500  # per pair, where appearance is compared
_MIN_GRADIENT = 4.0  # grey levels per pixel; below this, flow is only interpolated from the neighbourhood
_ROTATION_WEIGHT = 0.5
_CANDIDATE_STARTS = 4
_PAIR_SETTINGS = {"pose": (16, 32), "depth": (12, 16)}
"""For each subject, the number of anchor frames and the flow between a pair's frames, in pixels."""


class Geometry(Protocol):
    """One candidate, with an entry for every frame of the window."""

    @property
    def c2w(self) -> Poses: ...

    @property
    def intrinsics(self) -> Intrinsics: ...

    @property
    def depth(self) -> Float[np.ndarray, "T h w"]: ...


@dataclass(frozen=True)
class VerifierInputs:
    flows: PairFlows
    frames: Sequence[int]
    """The observed frames, in order."""
    image_size: Size
    """The size that the candidates' intrinsics refer to."""
    extract_features: FeatureExtractor | None = None
    """Used only when there are more than two frames."""


class Abstention(Exception):
    """The input frames cannot discriminate between the candidates. The message gives the reason."""


class _Reference(NamedTuple):
    two_view: TwoView
    inliers: Matches


class PaperVerifier:
    """The paper's verifier. Lower scores are better, and scoring may raise `Abstention`.

    Measurements on the input frames are cached, so that candidates can be rescored during denoising.
    """

    def __init__(self, inputs: VerifierInputs) -> None:
        self._inputs, self._flows = inputs, inputs.flows
        self._dense = len(inputs.frames) > 2
        self._references: dict[FramePair, _Reference | Abstention] = {}
        self._features: dict[int, FeatureMap] = {}
        self._reference_matches: dict[FramePair, Future[Matches]] = {}

    def start_matching(self, subjects: Iterable[str]) -> None:
        """Start matching the pairs that score `subjects`, in the background. It does not depend on the candidates."""
        for subject in subjects:
            self._start_pairs(subject)

    def score_poses(self, candidates: Sequence[Geometry]) -> Scores:
        """Return each candidate's mean angular error, in degrees, against the poses estimated from matches."""
        pairs = _add_reversed_pairs(self._select_informative_pairs(candidates, "pose"))
        two_views = {pair: self._stack_two_views(pair, candidates) for pair in pairs}
        return np.mean(list(threaded_map(lambda pair: self._compute_pose_errors(pair, two_views[pair]), pairs)), axis=0)

    def score_depths(self, candidates: Sequence[Geometry]) -> Scores:
        """Return each candidate's mean rank, from 0 to 1, by how well its depth explains parallax and appearance."""
        pairs = self._select_informative_pairs(candidates, "depth")
        pairs = pairs if self._dense else _add_reversed_pairs(pairs)
        # Decoding and features may use the GPU, so they stay on this thread.
        depths = [candidate.depth for candidate in candidates]
        differences = {pair: self._make_differences(pair) if self._dense else [] for pair in pairs}
        residuals = threaded_map(lambda pair: self._compute_depth_residuals(pair, depths, differences[pair]), pairs)
        if not (usable := [values for values in residuals if values is not None]):
            raise Abstention("too few pixels show parallax")
        return rank_across_pairs(usable)

    def _find_reference_matches(self, pair: FramePair) -> Matches:
        """Return the matches to which the reference pose is fitted."""
        return self._find_flow_matches(pair)

    def _find_depth_matches(self, pair: FramePair) -> Matches:
        matches = self._find_flow_matches(pair)
        return matches.subsample(_DENSE_PIXELS) if self._dense else matches

    def _fit_reference(self, matches: Matches, two_views: TwoView) -> TwoView | None:
        return estimate_essential_pose(matches, *two_views.median_intrinsics)

    def _compute_pose_errors(self, pair: FramePair, two_views: TwoView) -> Scores:
        matches = self._find_flow_matches(pair)
        intrinsics_pairs = zip(two_views.source, two_views.target, strict=True)
        references = (estimate_essential_pose(matches, *intrinsics) for intrinsics in intrinsics_pairs)
        directions = [np.zeros(3) if reference is None else reference.direction for reference in references]
        return compute_angle_between(two_views.direction, np.array(directions))

    def _start_pairs(self, subject: str) -> list[FramePair]:
        """Return the pairs that score `subject`. Their flow is computed on this thread, as it may use the GPU."""
        if len(self._inputs.frames) < 2:
            return []
        pairs = select_frame_pairs(self._flows, self._inputs.frames, *_PAIR_SETTINGS[subject])
        self._flows.get_bidirectional_flows(pairs)
        for pair in pairs:
            if pair not in self._reference_matches:
                self._reference_matches[pair] = submit_task(partial(self._find_reference_matches, pair))
        return pairs

    def _select_informative_pairs(self, candidates: Sequence[Geometry], subject: str) -> list[FramePair]:
        """Return the frame pairs that have a reference pose."""
        if not (pairs := self._start_pairs(subject)):
            raise Abstention("scoring needs at least two frames")
        missing = {pair: self._stack_two_views(pair, candidates) for pair in pairs if pair not in self._references}
        references = threaded_map(lambda pair: self._find_reference(pair, missing[pair]), missing)
        self._references.update(zip(missing, references, strict=True))
        if not (informative := [pair for pair in pairs if isinstance(self._references[pair], _Reference)]):
            raise Abstention(self._references[pairs[0]])
        return informative

    def _find_reference(self, pair: FramePair, two_views: TwoView) -> _Reference | Abstention:
        matches = self._reference_matches[pair].result()
        if (reference := self._fit_reference(matches, two_views)) is not None:
            matches = matches[np.abs(compute_sampson_error(matches, reference)) < 2]
        if len(matches) >= MIN_TWO_VIEW_MATCHES and not has_parallax(matches, *two_views.median_intrinsics):
            return Abstention("there is no parallax, as when the camera is static or only rotates")
        if len(matches) < MIN_TWO_VIEW_MATCHES or reference is None:
            return Abstention("the frames have too few matches")
        return _Reference(reference, matches)

    def _get_reference(self, pair: FramePair) -> _Reference:
        reference = self._references[min(pair), max(pair)]
        assert isinstance(reference, _Reference)
        return reference if pair[0] < pair[1] else _Reference(reference.two_view.reverse(), reference.inliers.reverse())

    def _find_flow_matches(self, pair: FramePair) -> Matches:
        return extract_flow_matches(*self._flows.get_bidirectional_flows([pair])[0])

    def _sample_gradient(self, frame: int, matches: Matches) -> Float[np.ndarray, " N"]:
        return sample_nearest(compute_gradient_magnitude(self._flows.get_image(frame)), matches.source)

    def _stack_two_views(self, pair: FramePair, candidates: Sequence[Geometry]) -> TwoView:
        """Stack every candidate's relative pose and intrinsics for `pair`, in the flow's pixels."""
        c2w = np.stack([candidate.c2w[list(pair)] for candidate in candidates], 1)
        intrinsics = np.stack([candidate.intrinsics[list(pair)] for candidate in candidates], 1)
        source, target = resize_intrinsics(intrinsics, self._inputs.image_size, self._flows.size)
        return TwoView(compute_relative_pose(*c2w), source, target)

    def _compute_depth_residuals(
        self, pair: FramePair, depths: Sequence[Float[np.ndarray, "T h w"]], differences: Sequence[Difference]
    ) -> Residuals | None:
        if len(matches := self._find_depth_matches(pair)) < MIN_TWO_VIEW_MATCHES:
            return None
        maps = [depth[pair[0]] for depth in depths]
        pixels = matches.source * np.divide(maps[0].shape[::-1], self._flows.size)
        depth = np.array([sample_nearest(depth_map, pixels) for depth_map in maps])
        weight = self._sample_gradient(pair[0], matches)
        return compute_depth_residuals(matches, weight, depth, self._get_reference(pair).two_view, differences)

    def _make_differences(self, pair: FramePair) -> list[Difference]:
        first, second = (self._flows.get_image(frame) for frame in pair)
        if (extract_features := self._inputs.extract_features) is None:
            return [make_colour_difference(first, second)]
        for frame in set(pair) - set(self._features):
            self._features[frame] = extract_features(self._flows.get_image(frame))
        features = make_feature_difference(self._features[pair[0]], self._features[pair[1]], self._flows.size)
        return [make_colour_difference(first, second), features]


class RobustVerifier(PaperVerifier):
    """Adds feature matches for wide baselines, where flow fails, and refines the candidates' focal length."""

    def _find_reference_matches(self, pair: FramePair) -> Matches:
        greys = (cv2.cvtColor(self._flows.get_image(frame), cv2.COLOR_RGB2GRAY) for frame in pair)
        flow = self._find_flow_matches(pair)
        flow = flow[self._sample_gradient(pair[0], flow) > _MIN_GRADIENT]
        # Flow errors are spatially correlated, and the outlier fraction grows as fewer pixels pass the checks.
        return match_images(*greys).subsample(400) + flow.subsample(min(200, len(flow) // 40))

    def _find_depth_matches(self, pair: FramePair) -> Matches:
        return self._get_reference(pair).inliers

    def _fit_reference(self, matches: Matches, two_views: TwoView) -> TwoView | None:
        if (sampled := super()._fit_reference(matches, two_views)) is None:
            return None
        starts = np.concatenate([sampled.pose[None], two_views.pose[:_CANDIDATE_STARTS]])
        intrinsics = (np.broadcast_to(matrix, (len(starts), 3, 3)) for matrix in two_views.median_intrinsics)
        return refine_two_view(matches, TwoView(starts, *intrinsics))

    def _compute_pose_errors(self, pair: FramePair, two_views: TwoView) -> Scores:
        reference = self._get_reference(pair).two_view
        rotation_error = compute_rotation_angle(two_views.rotation @ reference.rotation.T)
        return compute_angle_between(two_views.direction, reference.direction) + _ROTATION_WEIGHT * rotation_error


VERIFIERS = {"robust": RobustVerifier, "paper": PaperVerifier}


def _add_reversed_pairs(pairs: list[FramePair]) -> list[FramePair]:
    return [*pairs, *((second, first) for first, second in pairs)]
