"""Bundle adjustment of the keyframes: robust Gauss-Newton on the reduced camera system."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ugg4d.geometry.poses import compute_se3_exp, invert_poses
from ugg4d.runtime.array_types import Indices
from ugg4d.sfm.bundle.blocks import BlockHessian, CooMatrix, LinearSolver, create_dense_solver
from ugg4d.sfm.bundle.problem import IntrinsicsModel, Problem, Solution, State
from ugg4d.sfm.bundle.schur import (
    ALIGNMENT_WEIGHTS,
    ASPECT,
    CAMERA_TERMS,
    DISTORTION,
    FOCAL,
    OPTICS,
    PRINCIPAL_POINT,
    READOUT,
    SCALE,
    linearise_keyframes,
)

COARSE_SCHEDULE, FINE_SCHEDULE = (60, 24, 10, 4, 2), (3,)
"""Graduated non-convexity: the factor on match sigma in each step, for a coarse and an accurate initialisation."""

# Match errors are correlated, so the matches overstate their information. These prior weights compensate for that.
_PRINCIPAL_POINT_WEIGHT = 0.02  # per keyframe
_READOUT_WEIGHT, _ASPECT_WEIGHT = 1e3, 1e2
_DISTORTION_WEIGHT = 2e7, 1e2  # if not free, as it trades off against the focal length; and if free
_SCALE_STEP_WEIGHT = 1e4  # without parallax, only the predicted depth prevents scale drift
_FOCAL_CAUCHY_SCALE = 0.2  # in log focal length; beyond it, the prior is downweighted
_MIN_PRINCIPAL_POINT_VIEWS = 4  # with fewer, an offset is indistinguishable from a rotation
_MAX_FOCAL_STEP = 0.25
_MIN_COST_REDUCTION = 2e-3
_MAX_DENSE_UNKNOWNS = 700


@dataclass(frozen=True)
class _MatchEquations:
    """The matches' normal equations at one state, over every unknown of every camera."""

    solution: Solution
    cost: float
    hessian: BlockHessian
    gradient: np.ndarray
    alignment_updates: list[tuple[Indices, np.ndarray]]


class NormalEquations:
    """The normal equations over the free unknowns of `problem`, including their priors."""

    def __init__(self, problem: Problem, equations: _MatchEquations) -> None:
        self._problem, self._equations, self._columns = problem, equations, _assign_columns(problem)
        self._priors, gradient, cost = _linearise_priors(problem, equations.solution.state, self._columns)
        self._gradient = np.bincount(self._columns.ravel() + 1, (equations.gradient + gradient).ravel())[1:]
        self.cost = equations.cost + cost

    @staticmethod
    def linearise(problem: Problem, state: State, sigma_scale: float = 1) -> "NormalEquations":
        return NormalEquations(problem, _linearise_matches(problem, state, sigma_scale))

    @property
    def state(self) -> State:
        return self._equations.solution.state

    @cached_property
    def solution(self) -> Solution:
        model = self._problem.intrinsics_model
        focal_information = self.compute_information(FOCAL) - _compute_focal_prior(model, self.state)[0].sum()
        return replace(
            self._equations.solution,
            focal_information=0.0 if model.focal_fixed else focal_information,
            distortion_information=self.compute_information(DISTORTION) if model.distorted else 0.0,
        )

    def compute_information(self, term: int) -> float:
        """Return the information on the mean of `term` over the cameras, with all other unknowns marginalised."""
        free = self._columns[self._columns[:, term] >= 0, term]
        if not len(free):
            return np.inf
        mean = np.bincount(free, minlength=len(self._gradient)) / len(free)
        return float(1 / (mean @ self._solve(mean)))

    def compute_sigma_step(self, keyframe: int, term: int) -> np.ndarray:
        """Return [K,13]: the expected change of all unknowns if a free one changes by its standard deviation."""
        column = self._columns[keyframe, term]
        covariances = self._solve((np.arange(len(self._gradient)) == column).astype(float))
        return np.append(covariances, 0.0)[self._columns] / np.sqrt(abs(covariances[column]))

    def predict_step(self, extended: Problem) -> tuple[float, State]:
        """Return the predicted relative cost reduction from the extra unknowns of `extended`, and the stepped state."""
        other = NormalEquations(extended, self._equations)
        reduction = other._predicted_reduction - self._predicted_reduction + self.cost - other.cost
        return reduction / max(self._equations.solution.match_cost, 1e-9), other.apply_step(1.0)

    def apply_step(self, length: float) -> State:
        """Return the state after `length` times the Gauss-Newton step."""
        state, updates = self._equations.solution.state, self._equations.alignment_updates
        step = np.append(self._step, 0.0)[self._columns]
        length = min(length, _MAX_FOCAL_STEP / max(np.abs(step[:, FOCAL]).max(), 1e-9))
        step *= length
        alignment_step = np.array(
            [update[:, :-1] @ step[cameras].ravel() + length * update[:, -1] for cameras, update in updates]
        )
        intrinsics = state.intrinsics.copy()
        intrinsics[:, :2, :2] *= np.exp(step[:, FOCAL])[:, None, None]
        intrinsics[:, 1, 1] *= np.exp(step[:, ASPECT].clip(-_MAX_FOCAL_STEP, _MAX_FOCAL_STEP))
        intrinsics[:, :2, 2] += step[:, PRINCIPAL_POINT]
        return State(
            state.c2w @ invert_poses(compute_se3_exp(step[:, :6])),
            intrinsics,
            # Depths are only rescaled with their prior here. The next linearisation optimises them.
            [values + float(scale) for values, scale in zip(state.log_inverse_depth, step[:, SCALE], strict=True)],
            state.alignment + np.column_stack([step[:, SCALE], alignment_step]),
            state.distortion + step[:, DISTORTION],
            state.readout + step[0, READOUT],
        )

    @cached_property
    def _solve(self) -> LinearSolver:
        if len(self._gradient) <= _MAX_DENSE_UNKNOWNS:
            return create_dense_solver(self._equations.hessian, self._priors, self._columns)
        from ugg4d.sfm.bundle.sparse import create_sparse_solver  # SciPy's import takes longer than a short solve

        return create_sparse_solver(self._equations.hessian, self._priors, self._columns, self.state.c2w)

    @cached_property
    def _step(self) -> np.ndarray:
        return self._solve(-self._gradient)

    @property
    def _predicted_reduction(self) -> float:
        return float(-self._gradient @ self._step)


def adjust_bundle(problem: Problem, state: State, sigma_scales: Sequence[float], max_steps: int) -> NormalEquations:
    """Take one step for each of `sigma_scales`, then up to `max_steps`, each accepted only if it lowers the cost."""
    for sigma_scale in sigma_scales:
        state = NormalEquations.linearise(problem, state, sigma_scale).apply_step(1.0)
    best, length = NormalEquations.linearise(problem, state), 1.0
    for _ in range(max_steps):
        trial = NormalEquations.linearise(problem, best.apply_step(length))
        if not trial.cost < best.cost:
            length /= 4
            continue
        # Reweighted least-squares steps undershoot, so the step length doubles after a success.
        reduction, best, length = 1 - trial.cost / best.cost, trial, min(2 * length, 2.0)
        if reduction < _MIN_COST_REDUCTION:
            break
    return best


def _assign_columns(problem: Problem) -> np.ndarray:
    """Return [K,13]: each unknown's column in the system. Shared unknowns have the same, and fixed ones -1."""
    model, (widths, heights) = problem.intrinsics_model, problem.graph.views.sizes.T
    owners = np.tile(np.arange(len(problem))[:, None], CAMERA_TERMS)
    owners[:, READOUT], owners[:, DISTORTION] = 0, model.groups
    owners[:, ASPECT] = sensors = 2 * model.groups + (widths < heights)
    if not model.reframed:
        owners[:, PRINCIPAL_POINT] = sensors[:, None]
    if not model.zoom:
        owners[:, FOCAL] = model.groups
    labels = owners * CAMERA_TERMS + np.arange(CAMERA_TERMS)
    labels[problem.fixed_pose if problem.fixed_pose.any() else 0, :6] = -1
    labels[model.known, FOCAL] = labels[problem.fixed_depth, SCALE] = -1
    if model.focal_fixed:
        first_keyframes = np.unique(model.groups, return_index=True)[1]
        labels[np.isin(owners[:, FOCAL], owners[first_keyframes, FOCAL]), FOCAL] = -1
    view_counts = np.bincount(sensors)[sensors]
    fixed = np.isin(model.groups, model.groups[model.known]) | (view_counts < _MIN_PRINCIPAL_POINT_VIEWS)
    labels[fixed | (not (model.off_centre or model.reframed)), PRINCIPAL_POINT] = -1
    labels[fixed | (not model.squeezed), ASPECT] = -1
    if problem.rotation_only:
        labels[:, :3] = -1
    return np.unique(labels, return_inverse=True)[1].reshape(labels.shape) - 1


def _linearise_matches(problem: Problem, state: State, sigma_scale: float) -> _MatchEquations:
    hessian = BlockHessian([np.append(i, packed.targets) for i, packed in enumerate(problem.packed_matches)])
    gradient, costs = np.zeros((len(problem), CAMERA_TERMS)), np.zeros(2)
    depths, information, updates = [], [], []
    for block in linearise_keyframes(problem, state, sigma_scale):
        hessian.add(block.cameras, block.hessian)
        gradient[block.cameras] += block.gradient
        depths.append(block.log_inverse_depth)
        information.append(block.information)
        updates.append((block.cameras, block.alignment_update))
        costs += block.cost
    counts = np.array([packed.match_count for packed in problem.packed_matches])
    solution = Solution(replace(state, log_inverse_depth=depths), information, costs[0], counts, np.inf)
    cost = costs.sum() + (ALIGNMENT_WEIGHTS * state.alignment**2).sum()
    return _MatchEquations(solution, cost, hessian, gradient, updates)


def _linearise_priors(problem: Problem, state: State, columns: np.ndarray) -> tuple[CooMatrix, np.ndarray, float]:
    """Return the Hessian, gradient and cost of the priors on the optics and on scale changes between keyframes."""
    count, model = len(problem), problem.intrinsics_model
    group_sizes = np.bincount(model.groups)[model.groups]
    focal_error = np.log(state.intrinsics[:, 0, 0]) - model.log_focal
    off_centre = state.intrinsics[:, :2, 2] - problem.graph.views.sizes / 2
    aspect = np.log(state.intrinsics[:, 1, 1] / state.intrinsics[:, 0, 0])
    errors = np.column_stack([focal_error, off_centre, np.full(count, state.readout), state.distortion, aspect])
    weights = np.zeros_like(errors)
    weights[:, 1:4] = _PRINCIPAL_POINT_WEIGHT, _PRINCIPAL_POINT_WEIGHT, _READOUT_WEIGHT / count
    weights[:, 4], weights[:, 5] = _DISTORTION_WEIGHT[model.distorted] / group_sizes, _ASPECT_WEIGHT / group_sizes
    weights *= columns[:, OPTICS] >= 0
    cost = (weights * errors**2).sum()
    weights[:, 0], focal_cost = _compute_focal_prior(model, state)

    first, second = problem.same_scale_pairs[~problem.fixed_depth[problem.same_scale_pairs].any(1)].T
    steps = state.alignment[second, 0] - state.alignment[first, 0]
    gradient, indices = np.zeros(columns.shape), np.arange(columns.size).reshape(columns.shape)
    gradient[:, OPTICS] = weights * errors
    gradient[:, SCALE] = _SCALE_STEP_WEIGHT * (np.bincount(second, steps, count) - np.bincount(first, steps, count))
    optics, a, b = indices[:, OPTICS].ravel(), indices[first, SCALE], indices[second, SCALE]
    scale_entries = _SCALE_STEP_WEIGHT * np.repeat([1, 1, -1, -1], len(steps))
    hessian = CooMatrix(
        np.concatenate([optics, a, b, a, b]), np.concatenate([optics, a, b, b, a]), np.append(weights, scale_entries)
    )
    return hessian, gradient, cost + focal_cost + _SCALE_STEP_WEIGHT * steps @ steps


def _compute_focal_prior(model: IntrinsicsModel, state: State) -> tuple[np.ndarray, float]:
    """Return each keyframe's robust weight in the Cauchy prior on its log focal length, and the prior's cost."""
    weights = model.focal_weight / np.bincount(model.groups)[model.groups] * ~model.known
    cauchy_factor = 1 + ((np.log(state.intrinsics[:, 0, 0]) - model.log_focal) / _FOCAL_CAUCHY_SCALE) ** 2
    return weights / cauchy_factor, _FOCAL_CAUCHY_SCALE**2 * weights @ np.log(cauchy_factor)
