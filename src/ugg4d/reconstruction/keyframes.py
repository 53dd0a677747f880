"""Segments and keyframes of a flow chain."""

from itertools import pairwise

import numpy as np

from ugg4d.matching.flow_chain import RELIABLE_FLOW_CONSISTENCY, FlowChain
from ugg4d.matching.resized_frames import MOSTLY_MASKED_FRACTION
from ugg4d.observation import Observation
from ugg4d.runtime.array_types import Flags, Indices

_GAP_RADIUS = 4  # keyframes on each side of a step where tracking is lost


def find_continuous_steps(chain: FlowChain) -> Flags:
    """Flag the steps that are neither a change of size nor a cut: lost tracking beside a well-tracked step.

    Where tracking is lost for longer, the model must connect the steps, as it does between two photos.
    """
    consistency, sizes = np.pad(chain.consistency, 1), chain.views.sizes
    cuts = chain.tracking_lost & (np.maximum(consistency[:-2], consistency[2:]) > RELIABLE_FLOW_CONSISTENCY)
    for step in np.flatnonzero(cuts).tolist():  # tracking is bound to fail in a mostly masked frame
        cuts[step] = max(chain.views.get_mask(frame).mean() for frame in (step, step + 1)) < MOSTLY_MASKED_FRACTION
    return ~cuts & (sizes[:-1] == sizes[1:]).all(1)


def split_segments(continuous_steps: Flags) -> list[range]:
    starts = [0, *(np.flatnonzero(~continuous_steps) + 1).tolist(), len(continuous_steps) + 1]
    return [range(start, stop) for start, stop in pairwise(starts)]


def select_spaced_frames(chain: FlowChain, candidates: Indices, spacing: float, min_count: int) -> Indices:
    """Select `candidates` about `spacing` apart in arc length, with the first, the last and both sides of a gap."""
    if len(candidates) <= min_count:
        return candidates
    positions = chain.arc_length[candidates]
    targets = np.linspace(positions[0], positions[-1], max(min_count, round(np.ptp(positions) / spacing) + 1))
    selected = np.interp(targets, positions, np.arange(len(candidates))).round().astype(int)
    gaps = np.flatnonzero(np.logical_or.reduceat(chain.tracking_lost[: candidates[-1]], candidates[:-1]))
    return candidates[np.unique(np.concatenate([selected, gaps, gaps + 1]))]


def select_keyframes(
    chain: FlowChain, segments: list[range], observation: Observation, spacing: float, min_count: int
) -> Indices:
    """Select the frames for bundle adjustment. They include both ends of every interval with given geometry."""
    selected = []
    for segment in segments:
        usable = np.array(segment)[~chain.dropouts[segment]]
        selected.append(select_spaced_frames(chain, usable, spacing, min_count))
        for is_given in (observation.has_pose, observation.has_depth):
            padded = np.pad(is_given[usable], 1)
            selected.append(usable[padded[1:-1] & ~(padded[:-2] & padded[2:])])
    return np.unique(np.concatenate(selected))


def find_well_tracked(chain: FlowChain, keyframes: Indices) -> Flags:
    """Flag the `keyframes` with reliable flow to both neighbours that are not needed to span a gap."""
    min_consistency = np.minimum.reduceat(chain.consistency, keyframes[:-1]) if len(keyframes) > 1 else np.empty(0)
    well_tracked = np.ones(len(keyframes), bool)
    for step in np.flatnonzero(min_consistency < RELIABLE_FLOW_CONSISTENCY):
        radius = _GAP_RADIUS if chain.tracking_lost[keyframes[step] : keyframes[step + 1]].any() else 1
        well_tracked[max(step + 1 - radius, 0) : step + 1 + radius] = False
    return well_tracked
