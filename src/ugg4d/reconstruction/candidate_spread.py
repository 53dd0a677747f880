"""The spread of a search's candidate depths, in every frame."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import cv2
import numpy as np

from ugg4d.depth.uncertainty import compute_spread
from ugg4d.geometry.projection import fill_depth_holes
from ugg4d.matching.optical_flow import warp_image
from ugg4d.reconstruction.view_graph_builder import MatchedFrames
from ugg4d.runtime.array_types import Map
from ugg4d.runtime.stack import CachedStack, Stack
from ugg4d.scene_data import Candidate


def compute_candidate_spread(frames: MatchedFrames, candidates: Sequence[Candidate]) -> Stack:
    """Return [T,h,w] at map size, in log depth. It is 0 without `candidates`. Flow carries it to unsampled frames."""
    chain, frame_indices = frames.chain, {int(index): frame for frame, index in enumerate(frames.input_indices)}
    sources: dict[int, tuple[list[Candidate], int]] = {}
    for _, group in groupby(candidates, attrgetter("window")):
        window = list(group)
        sources |= {frame_indices[i]: (window, slot) for slot, i in enumerate(window[0].frames) if i in frame_indices}

    def compute_sampled(frame: int) -> Map:
        window, slot = sources[frame]
        samples = [fill_depth_holes(candidate.depth[slot]) for candidate in window]
        spread = compute_spread(np.exp(np.log(samples).mean(0)), samples)
        return cv2.resize(spread, chain.views.get_map_size(frame))

    sampled = CachedStack(Stack(len(chain), compute_sampled), np.float32)

    def interpolate(frame: int) -> Map:
        segment = next(segment for segment in frames.segments if frame in segment)
        nearest = min((other for other in sources if other in segment), key=lambda i: abs(i - frame), default=None)
        if nearest is None:
            return np.zeros(chain.views.get_map_size(frame)[::-1], np.float32)
        return sampled[frame] if nearest == frame else warp_image(sampled[nearest], chain.compute_flow(frame, nearest))

    return Stack(len(chain), interpolate)
