"""SIFT feature matching, for baselines too wide for optical flow alone."""

from functools import cache

import numpy as np

from ugg4d.geometry.poses import normalise_vectors
from ugg4d.matching.matches import Matches
from ugg4d.matching.sift import DESCRIPTOR_NORM, Features, detect_features
from ugg4d.runtime.array_types import Float32, Grey, Indices, Int, Int64, UInt8
from ugg4d.runtime.kernels import kernel

MIN_VERIFIED_MATCHES = 15
"""Unrelated images give about this many matches that fit some epipolar geometry by chance."""

type IndexPairs = Int[np.ndarray, "N 2"]
"""The two feature indices of each match."""

_STRICT_RATIO, _LOOSE_RATIO = 0.85, 0.95  # Lowe's ratio test
_NEIGHBOURHOOD = 0.12  # radius, times sqrt(image area)
_MIN_SUPPORT_COUNT = 2
_MAX_DEFORMATION = 0.45  # error of the position that one match predicts for another, relative to their distance
_ROWS_IN_CACHE = 96
_MAX_SQUARED_DISTANCE = round((0.55 * DESCRIPTOR_NORM) ** 2)  # between the descriptors of a guided match
_REDUCED_DIMENSION, _MAX_EXACT_COMPARISONS = 62, 1_500_000


def match_features(first: Features, second: Features, area: float) -> IndexPairs:
    """Return mutual nearest neighbours that agree with nearby matches. `area` is the image area in pixels."""
    if len(first.keypoints) * len(second.keypoints) > _MAX_EXACT_COMPARISONS:
        candidates = _find_mutual_nearest(first, second, _LOOSE_RATIO, approximate=True)
        index_pairs = _filter_by_local_support(first, second, candidates, area)
        # The approximate search loses a few per cent of the matches, which matters only for a weak pair.
        if not MIN_VERIFIED_MATCHES / 2 < len(index_pairs) < 3 * MIN_VERIFIED_MATCHES:
            return index_pairs
    return _filter_by_local_support(first, second, _find_mutual_nearest(first, second, _LOOSE_RATIO), area)


def _filter_by_local_support(first: Features, second: Features, index_pairs: IndexPairs, area: float) -> IndexPairs:
    index_pairs = _remove_duplicate_points(first, index_pairs)
    a, b = first.keypoints[index_pairs[:, 0]], second.keypoints[index_pairs[:, 1]]
    return index_pairs[_count_support(a, b, _NEIGHBOURHOOD * area**0.5) >= _MIN_SUPPORT_COUNT]


def _remove_duplicate_points(first: Features, index_pairs: IndexPairs) -> IndexPairs:
    """Keep one match per position in `first`: SIFT repeats a keypoint for each of its orientations."""
    return index_pairs[np.sort(np.unique(first.points[index_pairs[:, 0]].view(np.int64), return_index=True)[1])]


def expand_matches(first: Features, second: Features, seeds: IndexPairs, area: float) -> IndexPairs:
    """Extend `seeds` by guided matching of nearby features that are ambiguous over the whole image."""
    radius = _NEIGHBOURHOOD * area**0.5
    guided = _match_near_seeds(*first, *second, seeds.astype(np.int64, order="C"), radius)
    index_pairs = np.vstack([seeds, guided])
    index_pairs = index_pairs[np.unique(index_pairs[:, 1], return_index=True)[1]]
    return _remove_duplicate_points(first, index_pairs[index_pairs[:, 0].argsort()])


def match_images(first: Grey, second: Grey) -> Matches:
    """Match SIFT features with a strict ratio test and no verification. On a wide baseline, most may be outliers."""
    a, b = detect_features(first), detect_features(second)
    index_pairs = _find_mutual_nearest(a, b, _STRICT_RATIO)
    index_pairs = index_pairs if len(index_pairs) >= MIN_VERIFIED_MATCHES else index_pairs[:0]
    return Matches.from_points(a.points[index_pairs[:, 0]], b.points[index_pairs[:, 1]])


def _find_mutual_nearest(first: Features, second: Features, ratio: float, approximate: bool = False) -> IndexPairs:
    if min(len(first.keypoints), len(second.keypoints)) < MIN_VERIFIED_MATCHES:
        return np.empty((0, 2), int)
    a, b = first.unit_descriptors, second.unit_descriptors
    a, b = _reduce_dimension(a, b) if approximate else (normalise_vectors(a), normalise_vectors(b))
    by_polarity = []
    for polarity in (1, -1):  # dark blobs never match bright ones
        in_first, in_second = (np.flatnonzero(features.keypoints[:, 4] == polarity) for features in (first, second))
        if len(in_second):
            rows, columns = _match_rows(a[in_first], b[in_second], ratio)
            by_polarity.append(np.column_stack([in_first[rows], in_second[columns]]))
    index_pairs = np.vstack(by_polarity)
    return index_pairs[index_pairs[:, 0].argsort()]


def _match_rows(a: np.ndarray, b: np.ndarray, ratio: float) -> tuple[Indices, Indices]:
    nearest, best_similarity = np.empty(len(a), int), np.empty(len(a), np.float32)
    column_best = np.zeros(len(b), np.float32)
    for start in range(0, len(a), _ROWS_IN_CACHE):
        rows = slice(start, start + _ROWS_IN_CACHE)
        _select_nearest(a[rows] @ b.T, ratio, nearest[rows], best_similarity[rows], column_best)
    kept = np.flatnonzero((nearest >= 0) & (best_similarity >= column_best[nearest]))
    return kept, nearest[kept]


@cache
def _build_low_frequency_basis() -> Float32[np.ndarray, "128 K"]:
    """Build the lowest frequencies over a descriptor's rows, columns and orientations. The rest is mostly noise."""
    cells, harmonics = np.arange(4), np.arange(-3, 5)
    spatial = np.cos(np.pi * np.outer(cells, cells + 0.5) / 4)
    phases = np.pi * np.outer(harmonics, np.arange(8)) / 4
    angular = np.cos(phases) + np.sin(phases)
    frequency = np.add.outer(np.add.outer(cells**2, cells**2), 2 * (abs(harmonics) - 1) ** 2).ravel()
    basis = normalise_vectors(np.kron(np.kron(spatial, spatial), angular))
    return basis[np.argsort(frequency, kind="stable")[:_REDUCED_DIMENSION]].T.astype(np.float32, order="C")


def _reduce_dimension(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Project unit descriptors onto the basis, augmented so that a dot product equals 1 - squared distance / 2."""
    a, b = first @ _build_low_frequency_basis(), second @ _build_low_frequency_basis()
    return (
        np.column_stack([a, 1 - np.vecdot(a, a) / 2, np.ones(len(a), np.float32)]),
        np.column_stack([b, np.ones(len(b), np.float32), -np.vecdot(b, b) / 2]),
    )


@kernel
def _select_nearest(
    similarity: Float32[np.ndarray, "N M"],
    ratio: float,
    nearest: Int64[np.ndarray, " N"],
    best_similarity: Float32[np.ndarray, " N"],
    column_best: Float32[np.ndarray, " M"],
) -> None:
    """Write each row's best column to `nearest` (-1 if it fails the `ratio` test), and update `column_best`."""
    # Positive floats sort like their bit patterns, and only an integer maximum is vectorised.
    bits, column_bits, zero = similarity.view(np.int32), column_best.view(np.int32), np.int32(0)
    for i in range(len(bits)):
        best = second_bits = best_index = zero
        for j in range(bits.shape[1]):
            column_bits[j], best = max(column_bits[j], bits[i, j]), max(best, bits[i, j])
        for j in range(bits.shape[1]):
            second_bits = max(second_bits, bits[i, j] if bits[i, j] < best else zero)
            best_index = max(best_index, np.int32(j) if bits[i, j] == best else zero)
        best_similarity[i], second_best = similarity[i, best_index], np.int32(second_bits).view(np.float32)
        nearest[i] = best_index if 1 - best_similarity[i] < ratio**2 * (1 - second_best) else -1


@kernel
def _count_support(
    first: Float32[np.ndarray, "N 5"], second: Float32[np.ndarray, "N 5"], radius: float
) -> Int64[np.ndarray, " N"]:
    """Count, for each match, the matches within `radius` that agree with its change of scale and orientation."""
    count = len(first)
    transforms, support_counts = np.empty(count, np.complex64), np.zeros(count, np.int64)
    for i in range(count):
        angle, scale = second[i, 3] - first[i, 3], first[i, 2] / second[i, 2]
        transforms[i] = complex(scale * np.cos(angle), -scale * np.sin(angle))  # second to first
    for i in range(count):
        for j in range(i):
            offset = complex(first[j, 0] - first[i, 0], first[j, 1] - first[i, 1])
            squared_distance = offset.real**2 + offset.imag**2
            if not 9 < squared_distance < radius**2:
                continue
            second_offset = complex(second[j, 0] - second[i, 0], second[j, 1] - second[i, 1])
            error_i, error_j = second_offset * transforms[i] - offset, second_offset * transforms[j] - offset
            if (
                max(error_i.real**2 + error_i.imag**2, error_j.real**2 + error_j.imag**2)
                < _MAX_DEFORMATION**2 * squared_distance
            ):
                support_counts[i] += 1
                support_counts[j] += 1
    return support_counts


@kernel
def _match_near_seeds(
    first: Float32[np.ndarray, "N 5"],
    first_descriptors: UInt8[np.ndarray, "N 128"],
    second: Float32[np.ndarray, "M 5"],
    second_descriptors: UInt8[np.ndarray, "M 128"],
    seeds: Int64[np.ndarray, "S 2"],
    radius: float,
) -> Int64[np.ndarray, "K 2"]:
    """Match each feature among those whose position, orientation and scale agree with its nearest seed."""
    index_pairs, count = np.empty((len(first), 2), np.int64), 0
    for i in range(len(first)):
        nearest, min_seed_distance = 0, radius**2
        for seed in range(len(seeds)):
            seed_feature = seeds[seed, 0]
            seed_distance = (first[i, 0] - first[seed_feature, 0]) ** 2 + (first[i, 1] - first[seed_feature, 1]) ** 2
            if seed_distance < min_seed_distance:
                nearest, min_seed_distance = seed, seed_distance
        if not 1 < min_seed_distance < radius**2:
            continue
        a, b = first[seeds[nearest, 0]], second[seeds[nearest, 1]]
        scale, angle = b[2] / a[2], b[3] - a[3]
        offset = complex(first[i, 0] - a[0], first[i, 1] - a[1]) * scale * complex(np.cos(angle), np.sin(angle))
        x, y, tolerance = b[0] + offset.real, b[1] + offset.imag, (3 + _MAX_DEFORMATION * abs(offset)) ** 2
        min_distance = _MAX_SQUARED_DISTANCE
        for j in range(len(second)):
            if (second[j, 0] - x) ** 2 + (second[j, 1] - y) ** 2 > tolerance or second[j, 4] != first[i, 4]:
                continue
            if np.cos(second[j, 3] - first[i, 3] - angle) < 0.8 or not 0.6 < second[j, 2] / first[i, 2] / scale < 1.6:
                continue
            distance = 0
            for k in range(128):
                distance += int(np.int32(first_descriptors[i, k]) - np.int32(second_descriptors[j, k])) ** 2
            if distance < min_distance:
                index_pairs[count, 0], index_pairs[count, 1], min_distance = i, j, distance
        count += min_distance < _MAX_SQUARED_DISTANCE
    return index_pairs[:count]
