"""The relative motion of a keyframe pair. The depth priors determine its baseline and its change of scale."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ugg4d.geometry.poses import compute_angle_between, compute_relative_pose, compute_rotation_angle
from ugg4d.matching.feature_matching import MIN_VERIFIED_MATCHES
from ugg4d.matching.view_graph import ImagePair
from ugg4d.runtime.array_types import Float, Pose
from ugg4d.sfm.bundle.problem import Problem, State
from ugg4d.sfm.pair_voting import NO_VOTES, CellVotes
from ugg4d.sfm.two_view_refinement import Hypothesis, TwoViewRefiner

_MIN_INLIERS = 9
_GUESS_SCHEDULE = (100, 40, 16, 8, 4, 2, 1)
_MAX_MEAN_COST = 2.2
_MAX_SOLVED_COST_RATIO = 1.3  # a pair optimised alone always fits slightly better than in the global solution
_MAX_DIRECTION_CHANGE = 40.0  # degrees between two translations

# By origin: the absolute and the relative tolerances of rotation, translation and log scale.
_TOLERANCES = {
    "solved": ((0.003, 0.003, 0.02), (0.02, 0.04, 0.05)),
    "measured": ((0.015, 0.02, 0.1), (0.1, 0.25, 0.3)),
    "guessed": ((0.1, 0.1, 0.2), (0.5, 0.5, 0.5)),
}


@dataclass(frozen=True)
class RelativeMotion:
    pose: Pose
    """From the first camera's frame to the second's, in the units of the first's depth."""
    log_scale: float
    """The log of the factor that converts the second keyframe's depth to those units."""
    inlier_count: int
    origin: Literal["solved", "measured", "guessed"]
    """Taken from the current solution, estimated from the matches, or an initial guess that they do not constrain."""
    log_focal_change: tuple[float, float] = (0.0, 0.0)
    votes: CellVotes = field(default_factory=lambda: NO_VOTES)
    """Zero unless `origin` is "measured"."""

    @property
    def similarity(self) -> Float[np.ndarray, "4 4"]:
        """From the first camera's frame and units to the second's."""
        return np.diag([*[np.exp(-self.log_scale)] * 3, 1]) @ self.pose

    @property
    def tolerance(self) -> Float[np.ndarray, "3"]:
        """The expected error bounds of rotation (radians), translation and log scale."""
        angle, baseline = np.radians(compute_rotation_angle(self.pose[:3, :3])), np.linalg.norm(self.pose[:3, 3])
        absolute, relative = _TOLERANCES[self.origin]
        inlier_count = max(self.inlier_count, MIN_VERIFIED_MATCHES)
        factor = 1 + (self.origin != "guessed") * 2 * MIN_VERIFIED_MATCHES / inlier_count
        return factor * np.add(absolute, np.multiply(relative, (min(angle, 0.5 + baseline), baseline, baseline)))


def estimate_relative_motion(problem: Problem, state: State, image_pair: ImagePair, solved: bool) -> RelativeMotion:
    """Unless `solved`, `state` holds predicted poses, which are valid only within `problem.same_scale_pairs`."""
    edge, related = problem.graph.edges[image_pair], solved or (problem.same_scale_pairs == image_pair).all(1).any()
    guess = Hypothesis(compute_relative_pose(*state.c2w[list(image_pair)]) if related else np.eye(4))
    refiner = TwoViewRefiner(
        problem, state, image_pair, free_focal=not (solved or problem.intrinsics_model.focal_fixed)
    )
    if len(refiner.matches) < MIN_VERIFIED_MATCHES:
        return RelativeMotion(guess.pose, 0.0, 0, "guessed")
    if solved and refiner.compute_mean_cost(guess) < _MAX_MEAN_COST:
        return RelativeMotion(guess.pose, 0.0, refiner.count_inliers(guess)[0], "solved")

    candidates = [refiner.refine(guess, _GUESS_SCHEDULE)] if solved or edge.flows is not None else []
    if not candidates or refiner.compute_mean_cost(candidates[0]) > _MAX_MEAN_COST:
        # A large initial sigma averages over all matches, so a large moving object biases the pose. Try RANSAC.
        hypotheses = sorted(refiner.generate_hypotheses(), key=refiner.compute_cost)
        candidates += [refiner.refine(hypothesis, (4, 2, 1)) for hypothesis in hypotheses[:2]]
    best = min(candidates, key=refiner.compute_cost, default=guess)
    if solved and refiner.compute_mean_cost(guess) < _MAX_SOLVED_COST_RATIO * refiner.compute_mean_cost(best):
        best = guess
    inlier_count, votes = refiner.count_inliers(best)
    # Where tracking was lost, the few matches may refine the predicted direction but not replace it.
    if inlier_count < _MIN_INLIERS or (
        edge.tracking_lost and compute_angle_between(best.pose[:3, 3], guess.pose[:3, 3]) > _MAX_DIRECTION_CHANGE
    ):
        return RelativeMotion(guess.pose, 0.0, 0, "guessed")
    if best is guess:
        return RelativeMotion(guess.pose, 0.0, inlier_count, "solved" if solved else "guessed")
    log_scale = refiner.estimate_log_scale(best)
    return RelativeMotion(best.pose, log_scale, inlier_count, "measured", best.log_focal_change, votes)
