"""Ordering of photos into a video-like sequence, so that optical flow and the model see overlapping neighbours."""

from collections.abc import Iterable, Mapping
from functools import cache

import cv2
import numpy as np

from ugg4d.geometry.viewport import compute_size_for_area, resize_image
from ugg4d.matching.graphs import DisjointSets
from ugg4d.matching.optical_flow import compute_dis_flow, warp_image
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.matching.retrieval import iterate_similarities, select_top_k
from ugg4d.matching.view_graph import ImagePair
from ugg4d.runtime.array_types import Flags, Image, Indices
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.runtime.threads import threaded_map

_MAX_PROBE_FRAMES, _MAX_REFERENCE_FRAMES = 200, 2000
_STRONG_MATCH_COUNT = 60
_RETRIEVAL_CANDIDATES, _NEIGHBOUR_COUNT = 24, 4
_SMALL_AREA = 80 * 60


def is_sequence(views: ResizedFrames) -> bool:
    """Return whether the frames are already ordered: most are about as similar to the next frame as to any other."""
    if (views.sizes != views.sizes[0]).any():
        return False
    if len(views) <= 2:
        return True
    probes = sample_uniform_frames(range(len(views) - 1), _MAX_PROBE_FRAMES)
    references = sample_uniform_frames(range(len(views)), _MAX_REFERENCE_FRAMES)
    frame_sets = probes, np.add(probes, 1), references
    current, following, others = (views.thumbnails[frames].astype(np.float32) for frames in frame_sets)
    to_next = np.square(current - following).sum(1) / 2
    # Use the third nearest reference: the first two may be the frame itself and its predecessor.
    to_other = np.sort(np.square(current).sum(1)[:, None] - current @ others.T, 1)[:, 2]
    return bool(np.median(to_next) < 0.5 and np.mean(to_next < 2 * to_other + 0.01) > 0.75)


def compute_pair_costs(
    views: ResizedFrames, match_counts: Mapping[ImagePair, int], needs_retrieval: Flags
) -> dict[ImagePair, float]:
    """Return each pair's flow warping residual, discounted by its feature match count, in ascending order.

    The pairs are those in `match_counts`, and each `needs_retrieval` image with its most similar images.
    """
    retrieved = set()
    for frame, row in iterate_similarities(views.thumbnails) if needs_retrieval.any() else ():
        if needs_retrieval[frame]:
            retrieved |= {(min(frame, other), max(frame, other)) for other in select_top_k(row, _RETRIEVAL_CANDIDATES)}
    pairs = [(a, b) for a, b in sorted(retrieved | set(match_counts)) if views.get_size(a) == views.get_size(b)]
    get_small = cache(
        lambda frame: resize_image(views.colour[frame], compute_size_for_area(views.get_size(frame), _SMALL_AREA, 8))
    )
    residuals = threaded_map(lambda pair: _compute_warp_residual(get_small(pair[0]), get_small(pair[1])), pairs)
    discounts = [1 + match_counts.get(pair, 0) / _STRONG_MATCH_COUNT for pair in pairs]
    costs = [residual / discount for residual, discount in zip(residuals, discounts, strict=True)]
    return dict(sorted(zip(pairs, costs, strict=True), key=lambda item: item[1]))


def find_poorly_matched(image_count: int, match_counts: Mapping[ImagePair, int]) -> Flags:
    """Flag the images with few strong pairs. Without texture, their neighbours must come from global similarity."""
    strong = np.array([pair for pair, count in match_counts.items() if count >= _STRONG_MATCH_COUNT], int)
    return np.bincount(strong.ravel(), minlength=image_count) < min(_NEIGHBOUR_COUNT, image_count - 1)


def select_nearest_pairs(sorted_pairs: Iterable[ImagePair], needs_retrieval: Flags) -> list[ImagePair]:
    """Select the first `_NEIGHBOUR_COUNT` of `sorted_pairs` for each `needs_retrieval` image."""
    remaining, selected = _NEIGHBOUR_COUNT * needs_retrieval.astype(int), []
    for pair in sorted_pairs:
        if remaining[list(pair)].max() > 0:
            remaining[list(pair)] -= 1
            selected.append(pair)
    return selected


def _compute_warp_residual(first: Image, second: Image) -> float:
    """Sum, over both directions, the mean photometric error after flow warping, relative to image contrast."""
    greys = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (first, second)]
    total = 0.0
    for direction in (1, -1):
        source, target = (image.astype(np.float32) for image in (first, second)[::direction])
        residual = source - warp_image(target, compute_dis_flow(*greys[::direction]))
        total += cv2.norm(cv2.subtract(residual, cv2.mean(residual)), cv2.NORM_L1) / residual.size / (source.std() + 1)
    return total


def order_images(sorted_pairs: Iterable[ImagePair], image_count: int) -> Indices:
    """Build paths greedily from `sorted_pairs`, without branches or cycles, and concatenate them into one order."""
    neighbours: list[list[int]] = [[] for _ in range(image_count)]
    paths = DisjointSets()
    for a, b in sorted_pairs:
        if max(len(neighbours[a]), len(neighbours[b])) < 2 and paths.merge(a, b):
            neighbours[a].append(b)
            neighbours[b].append(a)
    order: dict[int, None] = {}
    for start in range(image_count):
        unvisited = [start] if len(neighbours[start]) < 2 else []
        while unvisited := [frame for frame in unvisited if frame not in order]:
            order[unvisited[0]] = None
            unvisited = neighbours[unvisited[0]]
    return np.array(list(order))
