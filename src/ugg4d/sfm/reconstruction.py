"""The result of structure from motion on one connected view graph."""

from dataclasses import dataclass

from ugg4d.sfm.bundle.problem import Problem, Solution, State

MIN_FOCAL_INFORMATION = 5e3
_MIN_METRIC_FOCAL_INFORMATION = 2e3  # an error of about 15%, as match errors are correlated


@dataclass(frozen=True)
class Reconstruction:
    problem: Problem
    solution: Solution
    initial_state: State
    """The averaged poses with the predicted intrinsics and depth, before bundle adjustment."""
    pinhole_solution: tuple[Problem, State] | None = None
    """The solution before the first extra term of the intrinsics was selected, if any was."""
    is_stationary: bool = False
    """Whether the camera neither translates nor rotates."""

    @property
    def state(self) -> State:
        return self.solution.state

    @property
    def is_focal_measured(self) -> bool:
        """Whether the focal length is accurate enough for metric lengths."""
        return self.solution.focal_information > _MIN_METRIC_FOCAL_INFORMATION

    @property
    def is_focal_unobserved(self) -> bool:
        return not self.problem.intrinsics_model.known.all() and self.solution.focal_information < MIN_FOCAL_INFORMATION
