"""Image retrieval: selects the pairs to match, so that matching cost is about linear in the frame count."""

from collections.abc import Iterator

import numpy as np

from ugg4d.geometry.poses import normalise_vectors
from ugg4d.matching.geometric_verification import FeatureMatcher
from ugg4d.matching.view_graph import ImagePair
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Flags, Float, Indices
from ugg4d.runtime.components import find_connected_components
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.runtime.threads import threaded_map

type Descriptors = Float[np.ndarray, "K D"]
"""One global descriptor per frame. A dot product is the similarity of two frames."""

_WORD_COUNT, _VOCABULARY_FRAMES, _VOCABULARY_FEATURES = 48, 100, 20_000
_MIN_CANDIDATES, _PAIR_BUDGET = 7, 300  # each photo gets max(7, 300 // photo count) candidates
_EXTRA_CANDIDATES = 12
_MIN_DEGREE = 3
_PEAK_RADIUS, _LOOP_CANDIDATES = 4, 2  # keyframes
_MAX_DRIFT_FREE_KEYFRAMES = 24  # up to this count, the solved cameras reveal any loop closure
_BLOCK_ROWS = 512


def find_verified_pairs(
    features: FeatureMatcher, frame_indices: Indices, has_reliable_flow: Flags, progress: Progress
) -> dict[ImagePair, int]:
    """Return the match count of each verified pair of keyframes (indices into `frame_indices`).

    A `has_reliable_flow` keyframe is already linked to its neighbours, so only its loop closures are searched.
    """
    count = len(frame_indices)
    if count < 2 or (has_reliable_flow.all() and count <= _MAX_DRIFT_FREE_KEYFRAMES):
        return {}
    descriptors = compute_vlad_descriptors(features, frame_indices, progress)

    def verify(pairs: set[tuple[int, int]]) -> dict[ImagePair, int]:
        ordered = sorted({(min(pair), max(pair)) for pair in pairs})
        index_pairs = threaded_map(lambda pair: features.get_index_pairs(*frame_indices[list(pair)]), ordered)
        counts = map(len, progress.track("matching", index_pairs, len(ordered)))
        return {pair: match_count for match_count, pair in zip(counts, ordered, strict=True) if match_count}

    candidate_count = max(_MIN_CANDIDATES, _PAIR_BUDGET // count)
    candidates = set()
    for keyframe, row in iterate_similarities(descriptors):
        is_linked = has_reliable_flow[keyframe]
        others = _find_loop_candidates(keyframe, row) if is_linked else select_top_k(row, candidate_count)
        candidates |= {(keyframe, other) for other in others}
    verified = verify(candidates)
    # A keyframe's top candidates may all lie in its own cluster, so weakly connected ones get more candidates.
    edges = np.array(list(verified), int).reshape(-1, 2)
    consecutive = np.flatnonzero(has_reliable_flow[:-1] & has_reliable_flow[1:])
    components = find_connected_components(count, np.vstack([edges, np.column_stack([consecutive, consecutive + 1])]))
    low_degree = (np.bincount(edges.ravel(), minlength=count) < _MIN_DEGREE) & ~has_reliable_flow
    disconnected = components != np.bincount(components).argmax()
    extra = set()
    for keyframe, row in iterate_similarities(descriptors):
        if low_degree[keyframe]:
            extra |= {(keyframe, other) for other in select_top_k(row, candidate_count + _EXTRA_CANDIDATES)}
        if disconnected[keyframe]:
            elsewhere = np.where(components == components[keyframe], -np.inf, row)
            top_k = 1 if has_reliable_flow[keyframe] else _MIN_DEGREE
            extra |= {(keyframe, other) for other in select_top_k(elsewhere, top_k)}
    return verified | verify(extra)


def compute_vlad_descriptors(features: FeatureMatcher, frame_indices: Indices, progress: Progress) -> Descriptors:
    """Compute VLAD (Jégou et al. 2010), with a vocabulary trained on the same frames."""
    detected = threaded_map(lambda frame: len(features[frame].keypoints), frame_indices)
    counts = list(progress.track("features", detected, len(frame_indices)))
    features.keyframes_detected = True
    if sum(counts) < 10 * _WORD_COUNT:
        return np.zeros((len(frame_indices), 1), np.float32)
    training_frames = sample_uniform_frames(frame_indices[np.flatnonzero(counts)].tolist(), _VOCABULARY_FRAMES)
    per_frame = _VOCABULARY_FEATURES // len(training_frames)
    words = _train_vocabulary(np.vstack([features[frame].unit_descriptors[:per_frame] for frame in training_frames]))

    def aggregate(frame: int) -> np.ndarray:
        sums, member_counts = _sum_by_word(features[frame].unit_descriptors, words)
        residuals = sums - member_counts * words
        return normalise_vectors(normalise_vectors(np.sign(residuals) * np.sqrt(np.abs(residuals))).ravel())

    return np.stack(list(threaded_map(aggregate, frame_indices)))


def iterate_similarities(descriptors: Descriptors) -> Iterator[tuple[int, Float[np.ndarray, " K"]]]:
    """Yield each frame's index and its row of the similarity matrix, holding `_BLOCK_ROWS` rows at a time."""
    descriptors = descriptors.astype(np.float32, copy=False)
    for start in range(0, len(descriptors), _BLOCK_ROWS):
        for keyframe, row in enumerate(descriptors[start : start + _BLOCK_ROWS] @ descriptors.T, start):
            row[keyframe] = -np.inf
            yield keyframe, row


def select_top_k(scores: Float[np.ndarray, " K"], count: int) -> list[int]:
    best = np.argsort(-scores, kind="stable")[:count]
    return best[np.isfinite(scores[best])].tolist()


def _find_loop_candidates(keyframe: int, similarity: Float[np.ndarray, " K"]) -> list[int]:
    """Return the highest local maxima of `similarity` over time, except the one at `keyframe`."""
    row = np.where(np.arange(len(similarity)) == keyframe, 1, similarity)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(row, _PEAK_RADIUS, "edge"), 2 * _PEAK_RADIUS + 1)
    peaks = (row >= windows.max(1)) & (row > np.median(row))
    return select_top_k(np.where(peaks, similarity, -np.inf), _LOOP_CANDIDATES)


def _train_vocabulary(samples: Float[np.ndarray, "N 128"]) -> Float[np.ndarray, "W 128"]:
    """Run five iterations of k-means."""
    words = samples[np.linspace(0, len(samples) - 1, _WORD_COUNT).astype(int)]
    for _ in range(5):
        sums, member_counts = _sum_by_word(samples, words)
        words = np.where(member_counts > 0, sums / member_counts.clip(1), words)
    return words


def _sum_by_word(samples: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    nearest = (samples @ words.T - np.square(words).sum(1) / 2).argmax(1)
    one_hot = np.eye(len(words), dtype=np.float32)[nearest]
    return one_hot.T @ samples, one_hot.sum(0)[:, None]
