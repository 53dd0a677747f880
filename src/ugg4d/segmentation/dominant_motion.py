"""Detection of a moving object that has more matches than the background, and that the solver therefore follows.

Three kinds are recognised by the layout of inliers and outliers: a followed subject, a turntable and a passing object.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import cv2
import numpy as np

from ugg4d.imaging.morphology import make_disc
from ugg4d.matching.matches import Matches
from ugg4d.matching.two_view import run_ransac
from ugg4d.runtime.array_types import Flags, Indices, Mask, Pixels
from ugg4d.runtime.stack import DiskBackedStack, SparseStack
from ugg4d.runtime.threads import threaded_map
from ugg4d.sfm.bundle.problem import Problem, State
from ugg4d.sfm.inliers import find_pair_inliers
from ugg4d.sfm.reconstruction import Reconstruction

# Distances and areas are fractions of the frame.
_MASK_SIZE = (96, 72)
_MIN_LAYER_FRACTION, _MIN_LAYER_MATCHES = 0.08, 40  # of a step's matches, for a second motion
_MIN_BORDER_CONTRAST = 0.04  # between the two layers' distances from the image centre
_AFFINE_TOLERANCE = 0.015  # within which an object's matches follow one affine motion
_MIN_RELATIVE_SHIFT = 0.06  # in one step; parallax is usually less
_MIN_TURNTABLE_SHIFT = 0.1  # over all steps
_MAX_OUTLINE_SPEED = 0.6  # of a turntable's subject, as a fraction of its surface's
_POOLED_STEPS = 3
_MAX_OBJECT_AREA = 0.8
_MIN_BACKGROUND_OFFSET = 0.1  # in log depth
_MAX_EXITING_FRACTION = 0.6  # of an object that is still in the frame after a step

type MotionKind = Literal["followed", "turntable", "passing"]


@dataclass(frozen=True)
class DominantMotionConfig:
    kinds: tuple[MotionKind, ...] = ("followed", "turntable", "passing")
    min_inlier_ratio: float = 0.7
    """Of the matches that remain after masking, for the new solution to count as one rigid scene."""


@dataclass(frozen=True)
class DominantMotion:
    kind: MotionKind
    get_mask: Callable[[int], Mask | None]
    """Returns the pixels to mask in a keyframe."""

    def expand_masks(self, keyframe_indices: Indices, frame_indices: Indices) -> SparseStack:
        """Return masks by position in `frame_indices`. A frame between two keyframes gets the union of theirs."""
        by_keyframe, positions, storage = (
            list(map(self.get_mask, range(len(keyframe_indices)))),
            [],
            DiskBackedStack(bool),
        )
        for position, frame in enumerate(frame_indices):
            neighbours = np.searchsorted(keyframe_indices, frame), np.searchsorted(keyframe_indices, frame, "right") - 1
            if masks := [mask for keyframe in neighbours if (mask := by_keyframe[keyframe]) is not None]:
                positions.append(position)
                storage.append(np.any(masks, axis=0))
        return SparseStack(positions, storage)


class _StepMatches(NamedTuple):
    """Matches from a keyframe to the next, in fractions of the frame."""

    matches: Matches
    inliers: Flags
    log_inverse_depth: np.ndarray

    @property
    def has_two_layers(self) -> bool:
        return min(self.inliers.sum(), (~self.inliers).sum()) > max(
            _MIN_LAYER_MATCHES, _MIN_LAYER_FRACTION * len(self.inliers)
        )

    def compute_contrast(self) -> tuple[float, float, float]:
        """Return how much nearer the border, deeper and faster the outliers are than the inliers."""
        source, target = self.matches.source, self.matches.target
        features = np.stack(
            [abs(source - 0.5).max(1), -self.log_inverse_depth, np.linalg.norm(target - source, axis=1)]
        )
        return tuple(np.median(features[:, ~self.inliers], 1) - np.median(features[:, self.inliers], 1))


def detect_dominant_motion(
    reconstruction: Reconstruction, is_sequential: bool, config: DominantMotionConfig
) -> DominantMotion | None:
    motion = _classify_motion(reconstruction.problem, reconstruction.state, is_sequential)
    # A subject of constant size before an approaching background fits as a zoom or another lens term.
    if motion is None and reconstruction.pinhole_solution:
        motion = _classify_motion(*reconstruction.pinhole_solution, is_sequential)
    return motion if motion and motion.kind in config.kinds else None


def _classify_motion(problem: Problem, state: State, is_sequential: bool) -> DominantMotion | None:
    graph = problem.graph

    @lru_cache(4 * _POOLED_STEPS)
    def get_step(keyframe: int) -> _StepMatches:
        if keyframe + 1 not in graph.get_flow_neighbours(keyframe):
            return _StepMatches(Matches.from_points(*np.empty((2, 0, 2))), np.empty(0, bool), np.empty(0))
        matches, points, inliers = find_pair_inliers(problem, state, keyframe, keyframe + 1)
        size, expected = graph.views.sizes[keyframe].astype(np.float32), problem.priors[keyframe][0, points]
        return _StepMatches(Matches.from_points(matches.source / size, matches.target / size), inliers, expected)

    keyframes = range(len(graph) - 1)
    contrasts = [
        contrast
        for contrast in threaded_map(
            lambda keyframe: get_step(keyframe).has_two_layers and get_step(keyframe).compute_contrast(), keyframes
        )
        if contrast
    ]
    if len(contrasts) > max(len(keyframes) / 2, 2):
        border_contrast, depth, speed = np.median(contrasts, 0)
        if border_contrast > _MIN_BORDER_CONTRAST and depth > 0:
            return DominantMotion(
                "followed", lambda keyframe: _segment_followed_object(get_step, keyframe, len(keyframes))
            )
        if (
            border_contrast < -_MIN_BORDER_CONTRAST
            and speed > 0
            and _is_rotating(map(get_step, keyframes), is_sequential)
        ):
            background = _segment_turntable_background(map(get_step, keyframes))
            return DominantMotion("turntable", lambda _: background)
    if is_sequential and contrasts and (passing := _segment_passing_objects(get_step, len(keyframes))):
        return DominantMotion("passing", passing.get)
    return None


def _segment_followed_object(get_step: Callable[[int], _StepMatches], keyframe: int, count: int) -> Mask:
    """Mask the region where most matches of the steps around `keyframe` move with the image centre."""
    votes = np.zeros((2, *_MASK_SIZE[::-1]), np.float32)
    for neighbour in range(max(keyframe - _POOLED_STEPS, 0), min(keyframe + _POOLED_STEPS, count)):
        matches, inliers, _ = get_step(neighbour)
        on_object = _select_affine_inliers(
            matches, inliers & (abs(matches.source[:, 0] - 0.5) < 0.25), _AFFINE_TOLERANCE / 2
        )
        points, weight = (
            matches.target if neighbour < keyframe else matches.source,
            0.5 ** abs(neighbour + 0.5 - keyframe),
        )
        votes += weight * np.stack([_compute_density(points[on_object]), _compute_density(points[~on_object])])
    return _fill_largest_component((votes[0] > votes[1]) & (votes[0] > 0.35 * np.quantile(votes[0], 0.9)), margin=1)


def _is_rotating(steps: Iterable[_StepMatches], is_sequential: bool) -> bool:
    """A rotating object's near side keeps its direction, unlike a swaying one's, and overtakes its own outline."""
    layers = [(matches, ~inliers) for matches, inliers, _ in steps if not inliers.all()]
    shifts = np.array([_compute_median_shift(*layer) for layer in layers])
    centres = [np.median(matches.source[outliers], 0) for matches, outliers in layers]
    path_length, displacement = np.linalg.norm(shifts, axis=1).sum(), np.linalg.norm(shifts.sum(0))
    # The medians of both halves are robust, and for a translating object half of its displacement apart.
    early, late = (np.median(half, 0) for half in np.array_split(centres, 2))
    is_translating = 2 * (late - early) @ shifts.sum(0) > _MAX_OUTLINE_SPEED * displacement**2
    is_steady = displacement > 0.7 * path_length and not is_translating
    return bool(path_length > _MIN_TURNTABLE_SHIFT and (is_steady or not is_sequential))


def _segment_turntable_background(steps: Iterable[_StepMatches]) -> Mask:
    moving, static = np.zeros((2, *_MASK_SIZE[::-1]), np.float32)
    for matches, inliers, _ in steps:
        moving, static = (
            moving + _compute_density(matches.source[~inliers]),
            static + _compute_density(matches.source[inliers]),
        )
    subject = _fill_largest_component((moving > 0.4 * static) & (moving > 0.05 * moving.max()), margin=0)
    hull = _fill_convex_hull(np.argwhere(subject)[:, ::-1] / _MASK_SIZE, margin=7)
    # Highlights on the subject are static too, so only static regions open to the outside are background.
    return ~_fill_largest_component(
        hull & ~((static > 8 * moving) & (static > 0.2 * np.quantile(static, 0.9))), margin=1
    )


def _segment_passing_objects(get_step: Callable[[int], _StepMatches], count: int) -> dict[int, Mask]:
    """Mask, by keyframe, the objects that enter the image, capture the solution and leave again."""
    masks: dict[int, Mask] = {}
    extrapolated: dict[int, Mask] = {}
    last_uniform = 0  # the last step with a single motion, which was the background's
    for keyframe in range(count):
        if keyframe in masks:
            continue
        if not get_step(keyframe).has_two_layers:
            last_uniform = keyframe
            continue
        outlines, shifts, is_followed = _track_object(
            get_step, range(keyframe, count), _select_entering_layer(get_step(last_uniform), get_step(keyframe))
        )
        # In a single step, motion blur or parallax can split the matches too.
        if not is_followed or len(shifts) < 2 or _is_behind(get_step, outlines):
            continue
        last, hulls = max(outlines), {frame: _fill_convex_hull(points, margin=2) for frame, points in outlines.items()}
        is_leaving = last < count and np.linalg.norm(shifts[-1]) > _MIN_RELATIVE_SHIFT
        # A layer that surrounds the other, or remains with most of the matches, is the background.
        if min(hull.mean() for hull in hulls.values()) < _MAX_OBJECT_AREA and (
            is_leaving or len(outlines[last]) < 0.5 * len(get_step(last - 1).inliers)
        ):
            masks |= hulls
            extrapolated |= _extrapolate_masks(outlines[keyframe], shifts[0], keyframe, range(keyframe - 1, -1, -1))
            extrapolated |= _extrapolate_masks(outlines[last], shifts[-1], last, range(last + 1, count + 1))
    return extrapolated | masks


def _track_object(
    get_step: Callable[[int], _StepMatches], keyframes: range, seeds: Flags
) -> tuple[dict[int, Pixels], list[np.ndarray], bool]:
    """Return the object's points in each keyframe, its shift in each step, and whether the solution follows it."""
    outlines: dict[int, Pixels] = {}
    shifts: list[np.ndarray] = []
    background_shift, is_followed = np.zeros(2), False
    for keyframe in keyframes:
        matches, inliers, _ = get_step(keyframe)
        on_object = _select_affine_inliers(
            matches,
            _sample_nearest(_fill_convex_hull(outlines[keyframe], margin=0), matches.source) if shifts else seeds,
        )
        if on_object.sum() < _MIN_LAYER_MATCHES or not (shifts or _has_distinct_motion(matches, on_object)):
            break
        # Once the object has stopped or left, its outline would track the background.
        shift = _compute_median_shift(matches, on_object)
        if shifts and np.linalg.norm(shift - background_shift) < np.linalg.norm(shift - shifts[-1]):
            break
        if not shifts or (~on_object).sum() >= _MIN_LAYER_MATCHES:
            background_shift = _compute_median_shift(matches, ~on_object)
        shifts.append(shift)
        is_followed |= bool(inliers[on_object].mean() > 0.5)
        outlines[keyframe] = np.vstack([outlines.get(keyframe, matches.source[on_object]), matches.source[on_object]])
        outlines[keyframe + 1] = matches.target[on_object]
    return outlines, shifts, is_followed


def _is_behind(get_step: Callable[[int], _StepMatches], outlines: dict[int, Pixels]) -> bool:
    """Whether the prior depth puts the layer behind the rest: it is then the background, seen past a near object."""
    offsets = []
    for keyframe in sorted(outlines)[:-1]:
        (matches, _, log_inverse_depth), density = get_step(keyframe), _compute_density(outlines[keyframe])
        on_object = (
            _sample_nearest(density, matches.source) > np.median(_sample_nearest(density, outlines[keyframe])) / 2
        )
        if 0 < on_object.mean() < 1:
            offsets.append(np.median(log_inverse_depth[~on_object]) - np.median(log_inverse_depth[on_object]))
    return bool(offsets and np.median(offsets) > _MIN_BACKGROUND_OFFSET)


def _extrapolate_masks(points: Pixels, shift: np.ndarray, keyframe: int, keyframes: range) -> dict[int, Mask]:
    """Move `points` by `shift` per keyframe: while an object enters or leaves, too little is visible to track."""
    masks = {}
    for other in keyframes:
        moved = points + (other - keyframe) * shift
        if not (inside := (abs(moved - 0.5) < 0.5).all(1)).any():
            break
        masks[other] = _fill_convex_hull(moved[inside], margin=2)
        if inside.mean() > _MAX_EXITING_FRACTION:
            break
    return masks


def _select_entering_layer(previous: _StepMatches, current: _StepMatches) -> Flags:
    """Select the layer of `current` whose motion differs more from the inliers' in `previous`."""
    if not previous.inliers.any():
        return ~current.inliers
    previous_shift = _compute_median_shift(previous.matches, previous.inliers)
    changes = np.linalg.norm(current.matches.target - current.matches.source - previous_shift, axis=1)
    return current.inliers == (np.median(changes[current.inliers]) > np.median(changes[~current.inliers]))


def _has_distinct_motion(matches: Matches, on_object: Flags) -> bool:
    if on_object.mean() > 0.9:
        return False
    return bool(
        np.linalg.norm(_compute_median_shift(matches, on_object) - _compute_median_shift(matches, ~on_object))
        > _MIN_RELATIVE_SHIFT
    )


def _compute_median_shift(matches: Matches, selected: Flags) -> np.ndarray:
    return np.median((matches.target - matches.source)[selected], 0)


def _select_affine_inliers(matches: Matches, seeds: Flags, tolerance: float = _AFFINE_TOLERANCE) -> Flags:
    """Select the matches that share the affine motion of most of `seeds`."""
    if seeds.sum() < _MIN_LAYER_MATCHES / 2:
        return np.zeros(len(matches), bool)
    source, target = matches.source.astype(np.float32), matches.target.astype(np.float32)
    affine, inliers = run_ransac(cv2.estimateAffine2D, source[seeds], target[seeds], None, cv2.RANSAC, tolerance / 2)
    errors = np.linalg.norm(source @ affine[:2, :2].T + affine[:2, 2] - target, axis=1)
    return (errors < tolerance) & inliers.any()


def _compute_density(points: Pixels) -> np.ndarray:
    counts = np.histogram2d(points[:, 1], points[:, 0], _MASK_SIZE[::-1], [(0, 1), (0, 1)])[0]
    return cv2.GaussianBlur(counts.astype(np.float32), (0, 0), 1.5)


def _fill_largest_component(mask: Mask, margin: int) -> Mask:
    contours = cv2.findContours(
        cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, make_disc(2)), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
    )[0]
    image = np.zeros(mask.shape, np.uint8)
    cv2.drawContours(image, sorted(contours, key=cv2.contourArea)[-1:], -1, 1, cv2.FILLED)
    return cv2.dilate(image, make_disc(margin)).view(bool)


def _fill_convex_hull(points: Pixels, margin: int) -> Mask:
    """Isolated `points` are ignored, since a single outlier would stretch the hull."""
    image, density = np.zeros(_MASK_SIZE[::-1], np.uint8), _sample_nearest(_compute_density(points), points)
    if len(points):
        kept = points[density >= 0.3 * np.median(density)]
        cv2.fillConvexPoly(image, cv2.convexHull((kept * _MASK_SIZE).astype(np.int32)), 1)
    return cv2.dilate(image, make_disc(margin)).view(bool)


def _sample_nearest(image: np.ndarray, points: Pixels) -> np.ndarray:
    columns, rows = (points * _MASK_SIZE).astype(int).clip(0, np.subtract(_MASK_SIZE, 1)).T
    return image[rows, columns]
