"""From frames to a view graph: overlay masks, frame order, optical flow, keyframes and matched pairs."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ugg4d.findings import Finding
from ugg4d.matching.flow_chain import FlowChain, build_flow_chain
from ugg4d.matching.geometric_verification import FeatureMatcher
from ugg4d.matching.image_ordering import (
    compute_pair_costs,
    find_poorly_matched,
    is_sequence,
    order_images,
    select_nearest_pairs,
)
from ugg4d.matching.pair_matching import build_view_graph
from ugg4d.matching.panoramas import reject_panoramas
from ugg4d.matching.resized_frames import ResizedFrames, inpaint_frames, resize_frames
from ugg4d.matching.retrieval import find_verified_pairs
from ugg4d.matching.stereo_layouts import reject_stereo
from ugg4d.matching.view_graph import ViewGraph
from ugg4d.observation import Observation
from ugg4d.options import LensModel
from ugg4d.progress import Progress
from ugg4d.reconstruction.config import ViewGraphConfig
from ugg4d.reconstruction.keyframes import find_continuous_steps, find_well_tracked, select_keyframes, split_segments
from ugg4d.runtime.array_types import Indices
from ugg4d.runtime.components import find_connected_components
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack
from ugg4d.segmentation.overlays import find_overlays

MAX_UNORDERED_IMAGES = 5000
"""Sequential images have a video's limit."""

_TURNTABLE_KEYFRAMES = 64
_PROBED_FRAMES = 60


@dataclass(frozen=True)
class MatchedFrames:
    """Frames in the order of their flow chain. A `frame_index` is a position in that order."""

    input_indices: Indices
    """Each frame's index in the caller's input."""
    observation: Observation
    chain: FlowChain
    is_sequential: bool
    segments: list[range]
    """Frames without a cut or a change of size between them, which the model can process together."""
    graph: ViewGraph | None
    """None if refinement is off."""
    is_turntable: bool = False
    is_object_masked: bool = False
    is_undistorted: bool = False
    """These two record the restarts that produced the frames."""

    @property
    def is_disconnected(self) -> bool:
        """Whether no two frames are connected."""
        has_edges = self.graph is None or bool(self.graph.edges)
        return len(self.chain) == 1 or (len(self.segments) == len(self.chain) and not has_edges)

    def get_lens_model(self, requested: LensModel) -> LensModel:
        return "pinhole" if self.is_undistorted else requested

    def inpaint_images(self) -> Stack:
        """Return the full-size images with their masked pixels inpainted, as the model sees them."""
        return inpaint_frames(self.observation.frames.stack, self.chain.views)

    def split_components(self) -> list[Indices]:
        """Return each shot's keyframe indices. Shots with more given geometry come first, to set the scale."""
        given_count = 2 * self.observation.has_depth + self.observation.has_pose
        if self.graph is None:
            components = [np.array(segment) for segment in self.segments]
        else:
            labels = find_connected_components(len(self.graph), np.array(list(self.graph.edges)))
            components = np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
            given_count = given_count[self.graph.frame_indices]
        return sorted(components, key=lambda keyframes: -given_count[keyframes].sum())

    def expand_keyframes(self, frame_indices: Indices) -> Indices:
        """Add the frames between the keyframes at `frame_indices`."""
        if not self.is_sequential:
            return frame_indices
        return np.concatenate([segment for segment in self.segments if segment.start in frame_indices])


def match_frames(
    observation: Observation,
    config: ViewGraphConfig,
    progress: Progress,
    refine: bool = True,
    is_turntable: bool = False,
) -> MatchedFrames:
    """On a turntable the viewpoint changes far more than the image moves, so frames are matched like photos."""
    may_reorder = refine and not observation.is_video
    if may_reorder and observation.length > MAX_UNORDERED_IMAGES:
        _require_sequence(observation)
    images = None if observation.is_video else observation.frames.stack
    views = resize_frames(observation.frames.stack, progress, observation.masks)
    reject_panoramas(views)
    reject_stereo(views)
    with progress.stage("masking"):
        if refine and config.mask_overlays:
            observation, views = _mask_overlays(observation, views)
    matcher = FeatureMatcher(views, images, is_turntable)
    if (is_turntable and observation.length <= _TURNTABLE_KEYFRAMES) or (may_reorder and not is_sequence(views)):
        return _match_unordered(observation, views, matcher, is_turntable, progress)

    chain, graph = build_flow_chain(views, matcher, True, progress), None
    segments = split_segments(find_continuous_steps(chain))
    if refine:
        min_count = _TURNTABLE_KEYFRAMES if is_turntable else config.min_keyframes
        keyframes = select_keyframes(chain, segments, observation, config.keyframe_spacing, min_count)
        well_tracked = find_well_tracked(chain, keyframes) & (not is_turntable)
        matcher.use_coarse_features(keyframes[well_tracked])
        counts = find_verified_pairs(matcher, keyframes, well_tracked, progress)
        unmatched = find_poorly_matched(len(keyframes), counts) & ~well_tracked
        candidates = select_nearest_pairs(compute_pair_costs(chain.views.take(keyframes), {}, unmatched), unmatched)
        continuous = ~np.isin(keyframes[1:], [segment.start for segment in segments])
        graph = build_view_graph(chain, keyframes, continuous, matcher, counts, candidates, progress)
    return MatchedFrames(np.arange(observation.length), observation, chain, True, segments, graph, is_turntable)


def _match_unordered(
    observation: Observation, views: ResizedFrames, matcher: FeatureMatcher, is_turntable: bool, progress: Progress
) -> MatchedFrames:
    """Order the images so that neighbours overlap. Every image is a keyframe."""
    count, indices = observation.length, np.arange(observation.length)
    counts = find_verified_pairs(matcher, indices, np.zeros(count, bool), progress)
    with progress.stage("ordering"):
        unmatched = find_poorly_matched(count, counts)
        costs = compute_pair_costs(views, counts, unmatched)
        order = order_images(costs, count)
    ranks, matcher = np.argsort(order).tolist(), matcher.reorder(order)
    chain = build_flow_chain(views.take(order), matcher, False, progress)
    verified, candidates = (
        [(min(ranks[a], ranks[b]), max(ranks[a], ranks[b])) for a, b in pairs]
        for pairs in (counts, select_nearest_pairs(costs, unmatched))
    )
    graph = build_view_graph(chain, indices, np.zeros(count - 1, bool), matcher, verified, candidates, progress)
    segments = split_segments(np.array([b in graph.get_flow_neighbours(a) for a, b in pairwise(range(count))]))
    return MatchedFrames(order, observation.take(order), chain, False, segments, graph, is_turntable)


def _mask_overlays(observation: Observation, views: ResizedFrames) -> tuple[Observation, ResizedFrames]:
    if not (masks := find_overlays(views)):
        return observation, views
    fraction = max(max(np.mean(mask) for mask in masks.values()), 0.01)
    message = f"{fraction:.0%} of the image is fixed to the camera, like bars, text or a bonnet, and was masked"
    finding = Finding("fixed-to-camera", message, () if len(masks) == len(views) else tuple(masks))
    return observation.mask_out(masks).replace(findings=(*observation.findings, finding)), views.mask_pixels(masks)


def _require_sequence(observation: Observation) -> None:
    """Probe a few frames, so that too many unordered images are refused before all are read."""
    middle = observation.length // 2
    if not is_sequence(
        resize_frames(observation.frames.stack.take(range(middle, middle + _PROBED_FRAMES)), Progress())
    ):
        raise UserError(
            f"these {observation.length:,} images are in no order, which is allowed for {MAX_UNORDERED_IMAGES:,}: "
            "use fewer, or name them in the order in which they were taken"
        )
