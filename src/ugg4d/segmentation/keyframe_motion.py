"""The motion probability of each pixel of a reconstruction's keyframes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ugg4d.depth.densification import align_prior
from ugg4d.depth.propagation import GreyView
from ugg4d.matching.optical_flow import compute_flow_magnitude
from ugg4d.runtime.array_types import Flags, Flow, Map, Mask
from ugg4d.runtime.stack import CachedStack, DiskBackedStack, Stack
from ugg4d.runtime.threads import threaded_map
from ugg4d.segmentation.motion_context import CONTEXT_CHANNELS, AppearanceContext, Context, warp_context
from ugg4d.segmentation.motion_cues import FlowNeighbour, compute_motion_cues
from ugg4d.segmentation.object_completion import propose_static_parts
from ugg4d.segmentation.object_tracks import find_verified_regions, keep_verified_tracks
from ugg4d.sfm.reconstruction import Reconstruction

_MAX_PHOTO_FLOW = 0.04  # as a fraction of the square root of the image area

type MotionModel = Callable[[np.ndarray], Map]
"""Maps the concatenated cues and context of a frame to its motion probability."""


@dataclass(frozen=True)
class MotionMaskConfig:
    enabled: bool = True
    min_area: float = 0.002
    """Of the frame, for a region to count as evidence of motion."""
    min_unexplained_fraction: float = 0.5
    """Of such a region, in which flow must contradict the static scene, to show that anything moves."""
    min_object_fraction: float = 0.2
    """The same for each object, once the shot is known to have motion."""
    radius: int = 8
    """Keyframes this near to one with evidence are segmented too."""


class KeyframeMotion:
    """Runs `model` on the keyframes. `prior_depth` is at the scale of the problem's priors."""

    def __init__(
        self, reconstruction: Reconstruction, prior_depth: Stack, model: MotionModel, config: MotionMaskConfig
    ) -> None:
        self._problem, self._state, self._graph = (
            reconstruction.problem,
            reconstruction.state,
            reconstruction.problem.graph,
        )
        self._prior_depth, self._model, self._config = prior_depth, model, config
        self._unexplained = DiskBackedStack(bool)

    def detect_motion(self) -> Stack:
        """Return probabilities [K,h,w] from one pass without context, which needs no features."""
        results = threaded_map(lambda i: self._predict(i, self._compute_cues(i)), range(len(self._graph)))
        probabilities = DiskBackedStack.from_iterable(results)
        return self._verify(probabilities, probabilities, require_pair=True)

    def segment_motion(self, selected: Flags, features: Stack, pass_count: int) -> Stack:
        """Return probabilities [K,h,w] after `pass_count` passes with context. They are 0 unless `selected`."""
        keyframes, ranks = np.flatnonzero(selected).tolist(), np.cumsum(selected) - 1
        cues = CachedStack(Stack(len(selected), self._compute_cues), np.float16)

        def expand(results: Stack) -> Stack:
            return Stack(len(selected), lambda i: results[ranks[i]] if selected[i] else self._make_zeros(i))

        def run_pass(get_context: Callable[[int], Context | None]) -> Stack:
            results = threaded_map(lambda i: self._predict(i, cues[i], get_context(i)), keyframes)
            return expand(DiskBackedStack.from_iterable(results))

        def build_context(previous: Stack, appearance: AppearanceContext, keyframe: int) -> Context:
            others = self._select_neighbours(keyframe)
            flows = [self._graph.get_flows(keyframe, other)[0] for other in others]
            context = warp_context(previous[keyframe].shape, [previous[other] for other in others], flows)
            appearance.fill_context(context, ranks[keyframe])
            return context

        first = probabilities = run_pass(lambda _: None)
        for _ in range(pass_count):
            proposals = propose_static_parts(
                *(stack.take(keyframes) for stack in (features, self._prior_depth, probabilities))
            )
            appearance = AppearanceContext(features.take(keyframes), proposals)
            probabilities = run_pass(partial(build_context, expand(proposals), appearance))
        return self._verify(probabilities, first, require_pair=False)

    def _verify(self, probabilities: Stack, first_pass: Stack, require_pair: bool) -> Stack:
        """Only regions of the `first_pass` are evidence, as later passes add parts that are at rest."""

        def get_flow_to_previous(keyframe: int) -> Flow | None:
            is_tracked = keyframe - 1 in self._select_neighbours(keyframe)
            return self._graph.get_flows(keyframe, keyframe - 1)[0] if is_tracked else None

        def find_evidence(keyframe: int) -> Mask:
            probability, config = first_pass[keyframe], self._config
            min_fraction = config.min_unexplained_fraction if require_pair else config.min_object_fraction
            if not probability.any():
                return probability > 0
            return find_verified_regions(probability, self._unexplained[keyframe], config.min_area, min_fraction)

        return keep_verified_tracks(
            probabilities, Stack(len(first_pass), find_evidence), get_flow_to_previous, require_pair
        )

    def _predict(self, keyframe: int, cues: np.ndarray, context: Context | None = None) -> Map:
        if not self._select_neighbours(keyframe):
            return self._make_zeros(keyframe)
        context = np.zeros((CONTEXT_CHANNELS, *cues.shape[1:]), np.float32) if context is None else context
        return self._model(np.concatenate([cues, context])) * ~self._graph.views.get_mask(keyframe)

    def _make_zeros(self, keyframe: int) -> Map:
        return np.zeros(self._graph.views.get_map_size(keyframe)[::-1], np.float32)

    def _compute_cues(self, keyframe: int) -> np.ndarray:
        graph, others = self._graph, self._select_neighbours(keyframe)
        neighbours = [FlowNeighbour(self._get_view(other), *graph.get_flows(keyframe, other)) for other in others]
        depth = np.exp(-align_prior(self._problem, self._state, keyframe, self._prior_depth[keyframe]))
        cues = compute_motion_cues(self._get_view(keyframe), graph.views.colour[keyframe], depth, neighbours)
        self._unexplained[keyframe] = cues.unexplained
        return cues.channels

    def _get_view(self, keyframe: int) -> GreyView:
        view = GreyView.from_frame(self._graph.views, keyframe, self._problem.get_camera(self._state, keyframe))
        return view._replace(distortion=self._state.distortion[keyframe] * self._problem.intrinsics_model.distorted)

    def _select_neighbours(self, keyframe: int) -> list[int]:
        """Between distant photos, a change of lighting or occlusion would be mistaken for motion."""

        def is_close(other: int) -> bool:
            if self._graph.get_edge(keyframe, other).is_continuous:
                return True
            magnitudes = compute_flow_magnitude(self._graph.get_flows(keyframe, other)[0][::4, ::4])
            return bool(np.quantile(magnitudes, 0.75) < 4 * _MAX_PHOTO_FLOW * magnitudes.size**0.5)

        nearest = sorted(self._graph.get_flow_neighbours(keyframe), key=lambda other: abs(other - keyframe))[:2]
        return list(filter(is_close, nearest))
