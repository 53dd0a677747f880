"""Count the matches that are missing where the cameras predict that two keyframes overlap.

Two copies of a repeated structure match with a consistent geometry, but their surroundings do not. The evidence is a
region that each keyframe matches in a third one, so that it is textured and static, but not in the other.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.matching.flow_tracking import find_textured_pixels
from ugg4d.matching.optical_flow import refine_flow
from ugg4d.matching.patch_tracking import CELL_SIZE, sample_half_size_map
from ugg4d.runtime.array_types import Bool, Flags, Float, Flow, Indices, Map, Pixels, Points, Poses, Series
from ugg4d.sfm.bundle.problem import Problem, State
from ugg4d.sfm.bundle.residuals import TOLERANCE, fit_depths
from ugg4d.sfm.covisibility import predict_flow
from ugg4d.sfm.inliers import compute_robust_weights
from ugg4d.sfm.weak_connectivity import MIN_EDGE_INLIERS

_WINDOW_SIZE, _MIN_WINDOW_POINTS = 5, 6  # cells
_MAX_MISSING_RECALL = 0.12  # a point on a straight edge can match by chance
_MAX_UNOCCLUDED_DEPTH_RATIO = 1.05  # of a point's depth to that which the target sees there
_VIEW_CHANGE_TOLERANCE = 0.05  # radians, beyond the largest change across which a point has matched
_MIN_UNMATCHED_POINTS, _FLOW_TARGETS = 100, 4
_MAX_SEQUENCE_BASELINE = 0.15  # in median depths
_MAX_CORNER_SIGMA = 1.5  # pixels
_CACHED_KEYFRAMES = 256


class MatchCounts(NamedTuple):
    expected: int
    """Points that the target should match: it sees them, and they match in a view that differs about as much."""
    missing: int
    """Those of them around which almost none match."""
    distinctive: int = 0
    """Inliers that are missing in another target, so that they do not lie on a repeated structure."""


class ConfirmedPoints(NamedTuple):
    """A keyframe's grid points that are inliers in at least one target of guided matching."""

    pixels: Pixels
    positions: Points
    targets: Indices
    inlier_mask: Bool[np.ndarray, "E N"]
    inverse_depth: Map
    """For each grid cell, or 0 if no confirmed point is in it or adjacent."""


class MissingMatchCounter:
    def __init__(self, problem: Problem, state: State) -> None:
        self._problem, self._state = problem, state
        self.get_confirmed_points = lru_cache(_CACHED_KEYFRAMES)(self._find_confirmed_points)

    def count_solved_pairs(self, keyframe: int, selected: Flags) -> dict[int, MatchCounts]:
        """Return the counts for each target of `keyframe` that is `selected` among all keyframes."""
        if not selected[self._problem.packed_matches[keyframe].targets].any():
            return {}
        points = self.get_confirmed_points(keyframe)
        changes = self._compute_view_changes(keyframe, self._state.c2w[points.targets], points.targets)
        matched_changes = np.where(points.inlier_mask, changes, -np.inf)
        masks = {}
        for row, target in enumerate(points.targets.tolist()):
            in_range = _is_in_range(changes[row], np.delete(matched_changes, row, 0))
            camera = self._problem.get_camera(self._state, target)
            masks[target] = self._find_missing(keyframe, target, camera, 1.0, in_range, points.inlier_mask[row])
        is_distinctive = np.any([missing for _, missing in masks.values()], 0)
        return {
            target: MatchCounts(expected_count, int(missing.sum()), int((inlier_mask & is_distinctive).sum()))
            for (target, (expected_count, missing)), inlier_mask in zip(masks.items(), points.inlier_mask, strict=True)
            if selected[target]
        }

    def count_hypothesis(
        self, keyframe: int, target: int, camera: Camera, depth_scale: float, inlier_mask: Flags
    ) -> MatchCounts:
        """Count as if `target` had `camera`, and `depth_scale` times its depth. `inlier_mask` is by confirmed point."""
        points = self.get_confirmed_points(keyframe)
        c2w = np.vstack([camera.c2w[None], self._state.c2w[points.targets]])
        changes = self._compute_view_changes(keyframe, c2w, np.append(target, points.targets))
        in_range = _is_in_range(changes[0], np.where(points.inlier_mask, changes[1:], -np.inf))
        expected_count, missing = self._find_missing(keyframe, target, camera, depth_scale, in_range, inlier_mask)
        return MatchCounts(expected_count, int(missing.sum()))

    def predict_flow(self, state: State, keyframe: int, target: int) -> Flow:
        """Use the depth of the grid points, which are in raster order."""
        views = self._problem.graph.views
        columns, rows = views.sizes[keyframe] // CELL_SIZE
        grid = np.exp(-state.log_inverse_depth[keyframe][: rows * columns], dtype=np.float32).reshape(rows, columns)
        depth = cv2.resize(cv2.medianBlur(grid, 3), views.get_map_size(keyframe))
        return predict_flow(self._problem, state, keyframe, target, depth)

    def _find_missing(
        self, keyframe: int, target: int, camera: Camera, depth_scale: float, in_range: Flags, inlier_mask: Flags
    ) -> tuple[int, Flags]:
        """Return the number of expected points, and which confirmed points are missing."""
        points, target_map = self.get_confirmed_points(keyframe), self.get_confirmed_points(target).inverse_depth
        pixels, depth = camera.project(points.positions)
        candidates = np.flatnonzero(in_range & (depth > 0) & camera.contains(pixels))
        cells = (pixels[candidates] // CELL_SIZE).astype(int) @ (1, target_map.shape[1])
        depth_ratios = depth[candidates] * target_map.flat[cells] / depth_scale
        is_visible = (depth_ratios > 0) & (depth_ratios < _MAX_UNOCCLUDED_DEPTH_RATIO)
        # One point for each cell of the target, which sees a foreshortened surface too coarsely to match the others.
        expected = candidates[is_visible][np.unique(cells[is_visible], return_index=True)[1]]
        maps = np.zeros((*points.inverse_depth.shape, 2), np.float32)
        columns, rows = (points.pixels[expected] // CELL_SIZE).astype(int).T
        maps[rows, columns, 0], maps[rows, columns, 1] = 1, inlier_mask[expected]
        window = cv2.boxFilter(maps, -1, (_WINDOW_SIZE,) * 2, normalize=False, borderType=cv2.BORDER_CONSTANT)
        totals, matched = window[rows, columns].T
        missing = np.zeros_like(inlier_mask)
        missing[expected] = (totals >= _MIN_WINDOW_POINTS) & (matched <= _MAX_MISSING_RECALL * totals)
        return len(expected), missing & ~inlier_mask

    def _compute_view_changes(self, keyframe: int, c2w: Poses, targets: Indices) -> Float[np.ndarray, "E N"]:
        """Return the angle between each confirmed point's two rays, plus half the log of its change of scale."""
        positions, focals = self.get_confirmed_points(keyframe).positions, self._state.intrinsics[:, 0, 0]
        source, target = positions - self._state.c2w[keyframe, :3, 3], positions - c2w[:, None, :3, 3]
        source_range, target_range = np.sqrt(np.vecdot(source, source)), np.sqrt(np.vecdot(target, target))
        angles = np.arccos((np.vecdot(source, target) / (source_range * target_range)).clip(-1, 1))
        return angles + abs(np.log(focals[targets, None] / focals[keyframe] * source_range / target_range)) / 2

    def _find_confirmed_points(self, keyframe: int) -> ConfirmedPoints:
        problem, state, packed = self._problem, self._state, self._problem.packed_matches[keyframe]
        (indices, matches), camera = packed.read_matched(), problem.get_camera(state, keyframe)
        inverse_depth = np.zeros((camera.size[1] // CELL_SIZE, camera.size[0] // CELL_SIZE), np.float32)
        pixels, on_grid = problem.graph.points[keyframe][: inverse_depth.size], indices < inverse_depth.size
        indices, inlier_mask = indices[on_grid], np.zeros((len(packed.targets), len(pixels)), bool)
        edges = problem.build_edges(state, keyframe, packed.targets, pixels[indices], matches[:, on_grid])
        weights = compute_robust_weights(problem, state, keyframe, edges._replace(sigma_scale=2), indices)
        inlier_mask[:, indices] = weights > 0.5
        is_dense = inlier_mask.sum(1) >= MIN_EDGE_INLIERS  # the other targets have only feature matches
        targets, inlier_mask = packed.targets[is_dense], inlier_mask[is_dense]
        depth = np.exp(-state.log_inverse_depth[keyframe][: len(pixels)])
        for row, recovered, recovered_depth in self._recover_points(keyframe, targets, ~inlier_mask.any(0)):
            inlier_mask[row, recovered], depth[recovered] = True, recovered_depth
        indices = np.flatnonzero(inlier_mask.any(0))
        inverse_depth.flat[indices] = 1 / depth[indices]
        inverse_depth = np.where(inverse_depth > 0, inverse_depth, cv2.dilate(inverse_depth, None))
        positions = camera.unproject(pixels[indices], depth[indices])
        return ConfirmedPoints(pixels[indices], positions, targets, inlier_mask[:, indices], inverse_depth)

    def _recover_points(
        self, keyframe: int, targets: Indices, unmatched: Flags
    ) -> Iterator[tuple[int, Indices, Series]]:
        """Match by optical flow in the nearest `targets`. Yield a position in `targets`, its inliers and their depth.

        Guided matching needs accurate depth, which the surroundings lack if the flow neighbours show another copy.
        In a closely spaced sequence, they do not.
        """
        problem, state, views = self._problem, self._state, self._problem.graph.views
        neighbours = problem.graph.get_flow_neighbours(keyframe)
        distances = np.linalg.norm(state.c2w[:, :3, 3] - state.c2w[keyframe, :3, 3], axis=1)
        baselines = distances[neighbours] * np.exp(np.median(state.log_inverse_depth[keyframe]))
        is_sequence = any(problem.graph.get_edge(keyframe, other).is_continuous for other in neighbours)
        if is_sequence and baselines.max() < _MAX_SEQUENCE_BASELINE:
            return
        grey, pixels = views.get_map_grey(keyframe), problem.graph.points[keyframe][: len(unmatched)]
        cells = unmatched.reshape(-1, views.sizes[keyframe, 0] // CELL_SIZE).view(np.uint8)
        unmatched = cv2.morphologyEx(cells, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)).ravel().view(bool)
        unmatched &= sample_half_size_map(find_textured_pixels(grey).view(np.uint8), pixels) > 0
        indices = np.flatnonzero(
            unmatched if problem.static is None else unmatched & problem.static[keyframe][: len(pixels)]
        )
        if len(indices) < _MIN_UNMATCHED_POINTS:
            return
        rows = np.argsort(distances[targets])
        rows = rows[~np.isin(targets[rows], neighbours)][:_FLOW_TARGETS]
        prior, sigma = state.log_inverse_depth[keyframe][indices], problem.priors[keyframe][1, indices]
        for row, target in zip(rows, targets[rows].tolist(), strict=True):
            flow = cv2.blur(self.predict_flow(state, keyframe, target).clip(-max(grey.shape), max(grey.shape)), (7, 7))
            predicted = pixels[indices] + 2 * sample_half_size_map(flow, pixels[indices])
            if problem.get_camera(state, target).contains(predicted).sum() < _MIN_UNMATCHED_POINTS:
                continue
            flow = refine_flow(grey, views.get_map_grey(target), flow, "quick")
            matches = views.match_points(keyframe, target, pixels[indices], flow)
            # Any match along a straight edge fits some depth.
            matches = matches.mask_valid(matches.is_corner(_MAX_CORNER_SIGMA))
            edges = problem.build_edges(state, keyframe, [target], matches.source, matches.rows[None])
            start = fit_depths(edges, prior, prior, sigma, 100, 3).log_inverse_depth
            fit = fit_depths(edges, start, prior, sigma, TOLERANCE, 1)
            is_inlier = fit.weights[0] > 0.5
            yield row, indices[is_inlier], np.exp(-fit.log_inverse_depth[is_inlier])


def _is_in_range(view_changes: Float[np.ndarray, " N"], matched_changes: Float[np.ndarray, "E N"]) -> Flags:
    """`matched_changes` is -inf where a point does not match."""
    return view_changes < matched_changes.max(0, initial=-np.inf) + _VIEW_CHANGE_TOLERANCE
