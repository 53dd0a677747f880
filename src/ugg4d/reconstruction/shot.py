"""The values that pass between the stages of `job.py`."""

from dataclasses import dataclass

from ugg4d.findings import Finding
from ugg4d.options import ReconstructOptions
from ugg4d.progress import Progress
from ugg4d.reconstruction.config import SolverConfig
from ugg4d.reconstruction.constraints import WorldAlignment
from ugg4d.reconstruction.estimate import Estimate
from ugg4d.reconstruction.keyframe_depth import KeyframeMaps
from ugg4d.reconstruction.model_prior import PriorPredictor
from ugg4d.reconstruction.validation import Validation
from ugg4d.reconstruction.view_graph_builder import MatchedFrames
from ugg4d.runtime.array_types import Indices
from ugg4d.sfm.reconstruction import Reconstruction


@dataclass(frozen=True)
class Context:
    options: ReconstructOptions
    config: SolverConfig
    predictor: PriorPredictor
    progress: Progress


@dataclass(frozen=True)
class Shot:
    """A connected component of the view graph, in the solver's world, where the scene depth is about 1."""

    frames: MatchedFrames
    frame_indices: Indices
    """The keyframes and the frames between them."""
    prior: Estimate
    """The model's prediction for the keyframes."""
    findings: list[Finding]
    reconstruction: Reconstruction | None
    """None if there is nothing to solve: the shot has one frame, or refinement is off."""

    @property
    def input_indices(self) -> Indices:
        return self.frames.input_indices[self.frame_indices]


@dataclass(frozen=True)
class RefinedShot(Shot):
    reconstruction: Reconstruction
    maps: KeyframeMaps
    validation: Validation
    world: WorldAlignment

    @property
    def estimate(self) -> Estimate:
        return self.prior.with_solution(self.reconstruction.state, self.maps.depth)
