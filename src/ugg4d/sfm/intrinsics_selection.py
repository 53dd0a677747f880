"""Model selection for the intrinsics: a term is freed only if it lowers the cost significantly."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ugg4d.geometry.division_model import compute_equidistant_coefficients
from ugg4d.options import LensModel
from ugg4d.sfm.bundle.adjust import COARSE_SCHEDULE, FINE_SCHEDULE, NormalEquations, adjust_bundle
from ugg4d.sfm.bundle.problem import IntrinsicsModel, Problem, Solution, State
from ugg4d.sfm.reconstruction import MIN_FOCAL_INFORMATION

_FIRST_STEP_FRACTION = 0.3
"""With robust weights, the first Gauss-Newton step covers only about this fraction of a term's final value."""
_MIN_DISTORTION_INFORMATION = 1e4
_MAX_FOCAL_DIVERGENCE = 0.5  # in log focal length
_MAX_DISTORTION, _MAX_EQUIDISTANT_RATIO = 0.25, 2.0
"""Of a real lens's coefficient, plus for barrel distortion this multiple of an equidistant fisheye's."""
_MIN_BARREL_DISTORTION, _MIN_FOCAL_EXCESS = 0.02, 0.25  # the second is in log focal length, above its prior


class _TermCriteria(NamedTuple):
    measure: Callable[[Problem, State], float]
    """Returns the term's magnitude."""
    min_predicted_reduction: float
    """The relative cost reduction that one step must predict for the term to be tried."""
    min_magnitude: float = 0.0
    min_product: float = 0.0
    """Of magnitude and actual cost reduction. A small term only adds variance to the others."""
    min_reduction: float = 0.04


def _measure_zoom(problem: Problem, state: State) -> float:
    model = problem.intrinsics_model
    changes = np.log(state.intrinsics[:, 0, 0]) - model.log_focal
    return max(float(np.ptp(changes[model.groups == group])) for group in np.unique(model.groups))


def _measure_principal_point_drift(problem: Problem, state: State) -> float:
    return float(np.linalg.norm((state.intrinsics[:, :2, 2] / problem.graph.views.sizes).std(0)))


def _measure_aspect(_: Problem, state: State) -> float:
    return float(np.abs(np.log(state.intrinsics[:, 1, 1] / state.intrinsics[:, 0, 0])).max())


# Keys are fields of `IntrinsicsModel`. The minimum magnitudes exclude focus breathing and mild stabilisation.
_TERMS = {
    "zoom": _TermCriteria(_measure_zoom, 0.025, 0.06, 0.03),
    "reframed": _TermCriteria(_measure_principal_point_drift, 0.04, 0.03, 0.012),
    "squeezed": _TermCriteria(_measure_aspect, 0.008, 0.06, 0.006, 0.02),
    "distorted": _TermCriteria(lambda _, state: float(np.abs(state.distortion).max()), 0.01, 0.0, 0.006),
    "off_centre": _TermCriteria(lambda *_: 1.0, 0.008),
}

SUBTLE_TERMS = "distorted", "off_centre"
"""They may need wide-baseline matches to show, and barely move the cameras."""


def select_intrinsics_model(
    problem: Problem, system: NormalEquations, lens_model: LensModel, fine_terms: Collection[str] = ()
) -> tuple[Problem, NormalEquations]:
    """Free intrinsics terms greedily, in order of cost reduction, while the reduction is significant.

    With `fine_terms`, the cameras are assumed to be nearly right, and only those terms are tried.
    A spurious focal length is then fixed at its prior, and a fixed one is freed if it has become observable.
    """
    if fine_terms and problem.intrinsics_model.focal_fixed:
        freed = _update_model(problem, focal_fixed=False)
        trial = adjust_bundle(freed, system.state, FINE_SCHEDULE, 8)
        if trial.solution.focal_information > MIN_FOCAL_INFORMATION:
            problem, system = freed, trial
    selected, adjusted = _add_significant_terms(problem, system, lens_model, fine_terms)
    if not (fine_terms and is_focal_spurious(selected, adjusted.solution)):
        return selected, adjusted
    problem = fix_focal(problem)
    return problem, adjust_bundle(problem, _reset_to_priors(problem, system.state), COARSE_SCHEDULE, 4)


def _add_significant_terms(
    problem: Problem, system: NormalEquations, lens_model: LensModel, fine_terms: Collection[str]
) -> tuple[Problem, NormalEquations]:
    terms, sigma_scales = (fine_terms, ()) if fine_terms else (_TERMS, COARSE_SCHEDULE[2:])
    if problem.intrinsics_model.focal_fixed:  # the misfit that made it diverge would go into any other shared term
        terms = set(terms) & {"zoom"}

    def readjust(extended: Problem, system: NormalEquations) -> NormalEquations:
        return adjust_bundle(extended, system.state, sigma_scales, 4)

    def try_term(term: str) -> NormalEquations | None:
        extended = _update_model(problem, **{term: True})
        trials = [readjust(extended, system)] if _is_promising(term, extended, system) else []
        if term == "distorted" and not fine_terms and _may_be_fisheye(problem, (*trials, system)[0].state):
            start = assume_fisheye(problem, _reset_to_priors(problem, system.state))  # leaves the local minimum
            trials.append(adjust_bundle(extended, start, COARSE_SCHEDULE, 8))
        return min(trials, key=lambda trial: trial.cost, default=None)

    untried = [
        term
        for term in terms
        if not getattr(problem.intrinsics_model, term) and (lens_model, term) != ("pinhole", "distorted")
    ]
    while trials := {term: trial for term in untried if (trial := try_term(term))}:
        margins = (_compute_cost_reduction(system, trials[term]) - _TERMS[term].min_reduction for term in trials)
        if max(margins) <= 0:
            break
        if problem.config.converge_baseline:  # or its remaining convergence is attributed to the new term
            system = min(system, readjust(problem, system), key=lambda candidate: candidate.cost)
        reductions = {term: _compute_cost_reduction(system, trial) for term, trial in trials.items()}
        untried = [
            term
            for term in trials
            if _is_significant(term, reductions[term], problem, trials[term])
            and not has_focal_diverged(problem.intrinsics_model, system.state, trials[term].state)
        ]
        if untried:
            best = max(untried, key=reductions.__getitem__)
            # Per-frame principal points also absorb a shared offset, so the shared one is freed first.
            untried.remove(best := "off_centre" if best == "reframed" and "off_centre" in untried else best)
            problem, system = _update_model(problem, **{best: True}), trials[best]
    return problem, system


def is_focal_spurious(problem: Problem, solution: Solution) -> bool:
    """Return whether the focal length is far above its prior although the matches do not constrain it.

    Towards the orthographic limit, a moving object or correlated match errors fit as a static scene.
    """
    is_long = _compute_focal_excess(problem.intrinsics_model, solution.state) > _MAX_FOCAL_DIVERGENCE
    return problem.config.fix_diverged_focal and is_long and solution.focal_information < MIN_FOCAL_INFORMATION


def fix_focal(problem: Problem) -> Problem:
    return _update_model(problem, focal_fixed=True)


def assume_fisheye(problem: Problem, state: State) -> State:
    """Return `state` with the distortion of an equidistant fisheye."""
    return replace(state, distortion=compute_equidistant_coefficients(state.intrinsics, problem.graph.views.sizes))


def is_distortion_observed(problem: Problem, solution: Solution) -> bool:
    """Return whether the matches constrain the distortion, and to a value that a real lens can have."""
    distortion, equidistant = solution.state.distortion, assume_fisheye(problem, solution.state).distortion
    is_plausible = (_MAX_EQUIDISTANT_RATIO * equidistant - _MAX_DISTORTION < distortion) & (
        distortion < _MAX_DISTORTION
    )
    return solution.distortion_information > _MIN_DISTORTION_INFORMATION and bool(is_plausible.all())


def has_focal_diverged(model: IntrinsicsModel, before: State, after: State) -> bool:
    """Return whether the focal length is much further from its prior in `after` than in `before`.

    A real term changes it little. But at a long focal length a translating object fits as camera rotation, and a new
    term can open a path to that minimum.
    """
    old, new = (abs(_compute_focal_excess(model, state)) for state in (before, after))
    return bool(new > old + _MAX_FOCAL_DIVERGENCE)


def _compute_focal_excess(model: IntrinsicsModel, state: State) -> float:
    return float(np.median(np.log(state.intrinsics[:, 0, 0]) - model.log_focal))


def _may_be_fisheye(problem: Problem, state: State) -> bool:
    """Small rotations of a fisheye also fit a pinhole with about twice its focal length and with warped depth."""
    is_long = _compute_focal_excess(problem.intrinsics_model, state) > _MIN_FOCAL_EXCESS
    return is_long or bool(np.median(state.distortion) < -_MIN_BARREL_DISTORTION)


def _reset_to_priors(problem: Problem, state: State) -> State:
    """Reset the depths, and the median focal length of each group."""
    model, intrinsics = problem.intrinsics_model, state.intrinsics.copy()
    excess = np.log(intrinsics[:, 0, 0]) - model.log_focal
    for group in np.unique(model.groups):
        members = (model.groups == group) & ~model.known
        intrinsics[members, :2, :2] /= np.exp(np.median(excess[members]) if members.any() else 0)
    return problem.reset_depths(replace(state, intrinsics=intrinsics))


def _compute_cost_reduction(before: NormalEquations, after: NormalEquations) -> float:
    return 1 - after.cost / before.cost


def _update_model(problem: Problem, **flags: Any) -> Problem:
    return replace(problem, intrinsics_model=replace(problem.intrinsics_model, **flags))


def _is_promising(name: str, extended: Problem, system: NormalEquations) -> bool:
    term, (reduction, state) = _TERMS[name], system.predict_step(extended)
    return (
        reduction > term.min_predicted_reduction
        and term.measure(extended, state) >= _FIRST_STEP_FRACTION * term.min_magnitude
    )


def _is_significant(name: str, reduction: float, problem: Problem, trial: NormalEquations) -> bool:
    term = _TERMS[name]
    magnitude = term.measure(problem, trial.state)
    return (
        (name != "distorted" or is_distortion_observed(problem, trial.solution))
        and reduction > term.min_reduction
        and magnitude >= term.min_magnitude
        and reduction * magnitude >= term.min_product
    )
