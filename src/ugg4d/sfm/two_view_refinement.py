"""Two-view refinement of a relative pose and focal lengths, with a weak prior on each point's depth."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ugg4d.geometry.poses import compute_se3_exp, make_poses, transform_points
from ugg4d.geometry.projection import compute_pixel_rays
from ugg4d.matching.feature_matching import MIN_VERIFIED_MATCHES
from ugg4d.matching.matches import Matches
from ugg4d.matching.two_view import TwoView, estimate_essential_pose, estimate_homography_poses
from ugg4d.matching.view_graph import ImagePair
from ugg4d.runtime.array_types import Pose
from ugg4d.runtime.subsampling import sample_uniform_indices
from ugg4d.sfm.bundle.problem import Problem, State
from ugg4d.sfm.bundle.residuals import (
    EDGE_TERMS,
    TARGET_FOCAL,
    TARGET_TERMS,
    TOLERANCE,
    Edges,
    Linearisation,
    fit_depths,
    linearise,
)
from ugg4d.sfm.bundle.schur import EDGE_DAMPING
from ugg4d.sfm.pair_voting import CellVotes, count_cell_votes

_MAX_MATCHES, _MAX_SCALE_MATCHES = 500, 100
_MAX_CORNER_SIGMA = 0.7  # pixels
_STRICT_TOLERANCE = 1.0  # for ranking: a pose between two motions must lose to one that fits either exactly
_FOCAL_PRIOR_FRACTION = 0.2  # of the focal prior's weight, applied to one pair
_FOCAL_INDICES = [TARGET_TERMS, TARGET_FOCAL]  # of the source and the target, among an edge's unknowns


class Hypothesis(NamedTuple):
    pose: Pose
    log_focal_change: tuple[float, float] = (0.0, 0.0)
    """Of the source and the target."""


class TwoViewRefiner:
    """Generates, refines and scores relative poses on a subsample of the matches of `image_pair`.

    A focal length error of 10% can make rotation fit as translation in the opposite direction, with reversed depth.
    With `free_focal`, the depth prior corrects the focal length instead.
    """

    def __init__(self, problem: Problem, state: State, image_pair: ImagePair, free_focal: bool) -> None:
        (first, second), model = image_pair, problem.intrinsics_model
        matches, self._config = problem.graph.get_matches(first, second), problem.config
        matched = np.flatnonzero(matches.valid)
        chosen = matched[sample_uniform_indices(len(matched), _MAX_MATCHES)]
        self.matches, self._sampled_fraction = matches[chosen], len(chosen) / max(len(matched), 1)
        self._edges = problem.build_edges(state, first, [second], self.matches.source, self.matches.rows[None])
        self._prior, self._sigma = state.log_inverse_depth[first][chosen], problem.priors[first][1, chosen]
        self._target_pixels, self._target_depths = problem.graph.points[second], state.log_inverse_depth[second]
        self._cameras = problem.get_camera(state, first), problem.get_camera(state, second)
        self._fit_cache: dict[tuple[bytes, tuple[float, float]], Linearisation] = {}

        identity = np.eye(EDGE_TERMS)
        focals = identity[:, _FOCAL_INDICES][:, ~model.known[list(image_pair)] & free_focal]
        if focals.shape[1] == 2 and model.groups[first] == model.groups[second] and not model.zoom:
            focals = focals.sum(1, keepdims=True)
        self._parameter_basis = np.hstack([identity[:, :6], focals])
        self._focal_weights = _FOCAL_PRIOR_FRACTION / 2 * model.focal_weight[list(image_pair)]

    def refine(self, start: Hypothesis, sigma_scales: Sequence[float]) -> Hypothesis:
        """Take a Gauss-Newton step for each of `sigma_scales`. At large ones the depth prior prevents a reversal."""
        best, basis, depths = start, self._parameter_basis, self._prior
        if sigma_scales[0] <= 10:
            depths = self._fit_depths(start, 30 * _STRICT_TOLERANCE).log_inverse_depth
        for sigma_scale in (*sigma_scales, 1):
            edges = self._build_edges(best)._replace(sigma_scale=sigma_scale)
            equations = linearise(edges, depths, self._prior, self._sigma, TOLERANCE, 2)
            hessian, gradient, depths = equations.hessian, equations.gradient, equations.log_inverse_depth
            hessian[_FOCAL_INDICES, _FOCAL_INDICES] += self._focal_weights
            gradient[_FOCAL_INDICES] += self._focal_weights * best.log_focal_change
            step = -basis @ np.linalg.solve(basis.T @ (hessian + EDGE_DAMPING) @ basis, gradient @ basis)
            step *= min(1, 0.25 / max(np.abs(step[_FOCAL_INDICES]).max(), 1e-9))
            pose = compute_se3_exp(step[:6]) @ best.pose
            best = Hypothesis(pose, tuple(best.log_focal_change + step[_FOCAL_INDICES]))
        return best

    def compute_cost(self, hypothesis: Hypothesis) -> float:
        """Sum the costs at two tolerances, as noise varies between inputs. In each, an outlier costs 1."""
        default = self._get_fit(hypothesis)
        strict = fit_depths(
            self._build_edges(hypothesis), default.log_inverse_depth, self._prior, self._sigma, _STRICT_TOLERANCE, 1
        )
        priors = default.cost[1] + self._focal_weights @ np.square(hypothesis.log_focal_change)
        return strict.cost[0] / _STRICT_TOLERANCE**2 + default.cost[0] / TOLERANCE**2 + priors / 2

    def compute_mean_cost(self, hypothesis: Hypothesis) -> float:
        return self._get_fit(hypothesis).cost[0] / len(self.matches)

    def count_inliers(self, hypothesis: Hypothesis) -> tuple[int, CellVotes]:
        """Return the inlier count, extrapolated to all the pair's matches, and the votes of each cell."""
        inliers = self._get_fit(hypothesis).weights[0] > 0.5
        sizes = np.array([camera.size for camera in self._cameras])
        return round(np.count_nonzero(inliers) / self._sampled_fraction), count_cell_votes(self.matches, inliers, sizes)

    def estimate_log_scale(self, hypothesis: Hypothesis) -> float:
        """Return the median log ratio of the inliers' depth in the target camera to the target's own depth map."""
        fit, pixels = self._get_fit(hypothesis), self._target_pixels
        inliers = np.flatnonzero(fit.weights[0] > 0.5)
        inliers = inliers[sample_uniform_indices(len(inliers), _MAX_SCALE_MATCHES)]
        rays = compute_pixel_rays(self.matches.source[inliers], self._cameras[0].intrinsics)
        rays[:, :2] /= np.exp(hypothesis.log_focal_change[0])
        depth = transform_points(hypothesis.pose, rays / np.exp(fit.log_inverse_depth[inliers, None]))[:, 2]
        nearest = (self.matches.target[inliers] @ pixels.T - np.vecdot(pixels, pixels) / 2).argmax(1)
        return float(np.median(np.log(depth) + self._target_depths[nearest]))

    def generate_hypotheses(self) -> Iterator[Hypothesis]:
        """Run RANSAC on the whole image, its border and each side: a moving object seldom covers all of them."""
        source, target = self._cameras
        corners = self.matches.is_corner(_MAX_CORNER_SIGMA)
        x, y = (self.matches.source / source.size - 0.5).T
        whole_frame = corners if corners.sum() > 2 * MIN_VERIFIED_MATCHES else np.ones_like(corners)
        regions = [np.maximum(abs(x), abs(y)) > 0.33, x < -0.1, x > 0.1]
        regions *= int(corners.sum() > 8 * MIN_VERIFIED_MATCHES and self._config.region_hypotheses)
        for chosen in (whole_frame, *(corners & region for region in regions)):
            if chosen.sum() < MIN_VERIFIED_MATCHES:
                continue
            matches = self.matches[chosen]
            threshold = 2 / float(np.median(matches.whiteners[:, ::2].max(1)))
            candidates = [estimate_essential_pose(matches, source.intrinsics, target.intrinsics, threshold, quick=True)]
            if chosen is whole_frame:  # a planar scene has two solutions, and the five-point solver returns either
                candidates += estimate_homography_poses(matches, source.intrinsics, target.intrinsics, 3 * threshold)
            for candidate in filter(None, candidates):
                yield Hypothesis(_scale_baseline(candidate, matches, np.exp(self._prior[chosen])))

    def _get_fit(self, hypothesis: Hypothesis) -> Linearisation:
        if (cache_key := (hypothesis.pose.tobytes(), hypothesis.log_focal_change)) not in self._fit_cache:
            self._fit_cache[cache_key] = self._fit_depths(hypothesis, TOLERANCE)
        return self._fit_cache[cache_key]

    def _fit_depths(self, hypothesis: Hypothesis, tolerance: float) -> Linearisation:
        """Optimise only the depths, first at a wide tolerance so that they can move far from their priors."""
        fit = partial(fit_depths, self._build_edges(hypothesis), prior=self._prior, sigma=self._sigma)
        depths = fit(self._prior, tolerance=100 * _STRICT_TOLERANCE, depth_steps=3).log_inverse_depth
        return fit(depths, tolerance=tolerance, depth_steps=1)

    def _build_edges(self, hypothesis: Hypothesis) -> Edges:
        optics = self._edges.optics.copy()
        optics[:, :2] *= np.exp(hypothesis.log_focal_change)[:, None]
        return self._edges._replace(source_to_targets=hypothesis.pose[None], optics=optics)


def _scale_baseline(two_view: TwoView, matches: Matches, inverse_depth: np.ndarray) -> Pose:
    """Return the pose of `two_view` with the signed baseline that best fits the points' `inverse_depth`."""
    first = compute_pixel_rays(matches.source, two_view.source)
    second = compute_pixel_rays(matches.target, two_view.target)
    normals = np.cross(second, two_view.direction)
    parallax = -(np.cross(second, first @ two_view.rotation.T) * normals).sum(-1) / (np.square(normals).sum(-1) + 1e-12)
    return make_poses(two_view.rotation, two_view.direction * np.median(parallax / inverse_depth))
