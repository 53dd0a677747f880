"""Completion of motion masks along the optical flow, for parts of an object that rest in some keyframes."""

import cv2
import numpy as np

from ugg4d.depth.propagation import compute_photometric_error
from ugg4d.imaging.components import remove_small_components, select_seeded_components
from ugg4d.imaging.morphology import dilate_mask, make_disc
from ugg4d.matching.optical_flow import compute_round_trip_error, find_in_bounds, warp_image
from ugg4d.matching.view_graph import ViewGraph
from ugg4d.runtime.array_types import Map
from ugg4d.runtime.stack import DiskBackedStack, Stack
from ugg4d.runtime.threads import threaded_map

_DECAY = 0.85  # of a keyframe's weight, per step along a track
_MIN_MEAN, _FULL_MEAN = 0.3, 0.55
_PHOTOMETRIC_TOLERANCE = 8.0  # grey levels
_MAX_HOLE_AREA = 0.02  # of the frame
_MIN_RADIUS = 2  # pixels, of an added area


def fill_along_tracks(probabilities: Stack, graph: ViewGraph) -> Stack:
    """Raise `probabilities` [K,h,w] on each pixel that moves in most of the keyframes through which flow tracks it."""
    keyframes = range(len(probabilities))

    def accumulate(direction: int) -> Stack:
        """Return [K,h,w,2]: the weighted sum of the earlier probabilities on each pixel's track, and its weight."""
        sums, carried = DiskBackedStack(np.float16), np.empty(0)
        for keyframe in keyframes[::direction]:
            own, previous = (
                np.dstack([probabilities[keyframe], np.ones_like(probabilities[keyframe])]),
                keyframe - direction,
            )
            total = np.zeros_like(own)
            if previous in graph.get_flow_neighbours(keyframe) and graph.is_continuous(previous, keyframe):
                flow, backward = graph.get_flows(keyframe, previous)
                grey, previous_grey = map(graph.views.get_map_grey, (keyframe, previous))
                error = compute_photometric_error(grey, previous_grey, flow)
                penalty = (1 + np.square(error / _PHOTOMETRIC_TOLERANCE)) * (
                    1 + np.square(compute_round_trip_error(flow, backward))
                )
                total = warp_image(carried, flow) * (np.float32(_DECAY) * find_in_bounds(flow) / penalty)[..., None]
            sums[keyframe], carried = total, total + own
        return sums

    earlier, later = threaded_map(accumulate, (1, -1))

    def fill(keyframe: int) -> Map:
        (total, weight), own = (
            cv2.split(np.add(earlier[keyframe], later[keyframe], dtype=np.float32)),
            probabilities[keyframe],
        )
        tracked = (((total + own) / (weight + 1) - _MIN_MEAN) / (_FULL_MEAN - _MIN_MEAN)).clip(0, 1)
        # Flow is inaccurate at outlines, where it would add a thin border.
        wide = cv2.morphologyEx(np.uint8((tracked > 0.5) & (own <= 0.5)), cv2.MORPH_OPEN, make_disc(_MIN_RADIUS)) > 0
        added = dilate_mask(wide, 2 * _MIN_RADIUS)
        filled = np.maximum(own, tracked * added)
        # Flow fails on parts that deform, such as a face, which leaves holes in the added area.
        is_background = filled <= 0.5
        holes = is_background & ~remove_small_components(is_background, _MAX_HOLE_AREA)
        return np.maximum(filled, select_seeded_components(holes, holes & added))

    return DiskBackedStack.from_iterable(threaded_map(fill, keyframes))
