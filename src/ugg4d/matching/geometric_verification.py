"""Feature matches verified by two-view geometry. Features and matches are computed on demand and cached."""

from copy import copy

import cv2
import numpy as np

from ugg4d.geometry.viewport import limit_size, resize_image
from ugg4d.imaging.masks import inpaint_masked
from ugg4d.matching.feature_matching import MIN_VERIFIED_MATCHES, IndexPairs, expand_matches, match_features
from ugg4d.matching.matches import Matches
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.matching.sift import Features, detect_features
from ugg4d.matching.two_view import run_ransac
from ugg4d.runtime.array_types import Indices
from ugg4d.runtime.stack import DiskBackedStack, Stack

_PHOTO_AREA, _COARSE_FEATURE_COUNT = 360_000, 600
_INLIER_PIXELS, _STATIONARY_PIXELS = 1.2, 4.0
_MIN_INLIER_FRACTION, _STRONG_MATCH_COUNT = 0.3, 60


class FeatureMatcher:
    """Matches frames in working-size pixels. If `photos` is given, features are detected in it at a higher resolution.

    With `turntable`, stationary matches are dropped: they are highlights or background.
    """

    def __init__(self, views: ResizedFrames, photos: Stack | None = None, turntable: bool = False) -> None:
        self._min_displacement = _STATIONARY_PIXELS * turntable
        self._views, self._photos, self._original_indices = views, photos, np.arange(len(views))
        self._keypoints, self._descriptors = DiskBackedStack(np.float32), DiskBackedStack(np.uint8)
        self._index_pairs: dict[tuple[int, int], IndexPairs] = {}
        self._detected: set[int] = set()
        self._coarse: set[int] = set()
        self.keyframes_detected = False
        """Whether the features of all keyframes are cached."""

    def reorder(self, order: np.ndarray) -> "FeatureMatcher":
        """Return a matcher with shared caches, whose frame i is this one's frame `order[i]`."""
        other = copy(self)
        other._original_indices = self._original_indices[order]
        return other

    def use_coarse_features(self, frame_indices: Indices) -> None:
        """Detect only a few large features in these frames, which is much faster and suffices for loop detection."""
        self._coarse.update(self._original_indices[frame_indices].tolist())

    def __getitem__(self, frame: int) -> Features:
        index = int(self._original_indices[frame])
        if index not in self._detected:
            self._keypoints[index], self._descriptors[index] = self._detect_features(index)
            self._detected.add(index)
        return Features(self._keypoints[index], self._descriptors[index])

    def get_index_pairs(self, first: int, second: int) -> IndexPairs:
        """Return the verified matches of two frames; none if there are too few inliers."""
        cache_key = int(self._original_indices[first]), int(self._original_indices[second])
        if cache_key[0] > cache_key[1]:
            return self.get_index_pairs(second, first)[:, ::-1]
        if cache_key not in self._index_pairs:
            area = float(self._views.sizes[cache_key[0]].prod())
            verified = match_and_verify(self[first], self[second], area, self._min_displacement)
            self._index_pairs[cache_key] = verified.astype(np.int16)
        return self._index_pairs[cache_key]

    def get_matches(self, first: int, second: int) -> Matches:
        in_first, in_second = self.get_index_pairs(first, second).T
        return Matches.from_points(self[first].points[in_first], self[second].points[in_second])

    def _detect_features(self, index: int) -> Features:
        working_size = self._views.sizes[index]
        size = working_size if self._photos is None else limit_size(self._photos.get_size(index), _PHOTO_AREA)
        if index in self._coarse:
            image = self._views.get_map_grey(index)
        elif self._photos is None or np.prod(size) < 1.5 * working_size.prod():
            image = self._views.grey[index]
        else:
            image = resize_image(cv2.cvtColor(self._photos.get_reduced(size)[index], cv2.COLOR_RGB2GRAY), size)
            image = inpaint_masked(image, self._views.get_mask(index))
        features = detect_features(image, _COARSE_FEATURE_COUNT) if index in self._coarse else detect_features(image)
        x, y = working_size / image.shape[::-1]
        keypoints = features.keypoints * np.array([x, y, x, 1, 1], np.float32)
        unmasked = self._views.is_unmasked(index, keypoints[:, :2], 2 + keypoints[:, 2])
        return Features(keypoints[unmasked], features.descriptors[unmasked])


def match_and_verify(first: Features, second: Features, area: float, min_displacement: float = 0) -> IndexPairs:
    """Return the inliers of a fundamental matrix or, where that is degenerate, of a homography."""
    index_pairs = match_features(first, second, area)
    displacement = np.linalg.norm(first.points[index_pairs[:, 0]] - second.points[index_pairs[:, 1]], axis=1)
    index_pairs = _select_inliers(first, second, index_pairs[displacement >= min_displacement])
    if not 0 < len(index_pairs) < _STRONG_MATCH_COUNT:
        return index_pairs
    # This pair may be a camera's only constraint, and a few clustered matches can fit a wrong pose.
    expanded = expand_matches(first, second, index_pairs, area)
    inliers = _select_inliers(first, second, expanded)
    return inliers if len(inliers) - len(index_pairs) > (len(expanded) - len(index_pairs)) / 3 else index_pairs


def _select_inliers(first: Features, second: Features, index_pairs: IndexPairs) -> IndexPairs:
    if len(index_pairs) < MIN_VERIFIED_MATCHES:
        return index_pairs[:0]
    a, b = first.points[index_pairs[:, 0]], second.points[index_pairs[:, 1]]
    inlier_mask = run_ransac(cv2.findFundamentalMat, a, b, cv2.USAC_FAST, _INLIER_PIXELS, 0.999, 2000)[1]
    if not inlier_mask.any():
        inlier_mask = run_ransac(cv2.findHomography, a, b, cv2.USAC_DEFAULT, 2 * _INLIER_PIXELS)[1]
    min_inlier_count = max(MIN_VERIFIED_MATCHES, _MIN_INLIER_FRACTION * len(a))
    return index_pairs[inlier_mask] if inlier_mask.sum() >= min_inlier_count else index_pairs[:0]
