"""The thresholds and switches of each reconstruction stage. `accuracy.py ablation` in benchmarks/ varies them."""

from dataclasses import dataclass

from ugg4d.segmentation.dominant_motion import DominantMotionConfig
from ugg4d.segmentation.keyframe_motion import MotionMaskConfig
from ugg4d.sfm.config import SfmConfig


@dataclass(frozen=True)
class ViewGraphConfig:
    mask_overlays: bool = True
    keyframe_spacing: float = 0.09
    """In the flow chain's arc length."""
    min_keyframes: int = 16


@dataclass(frozen=True)
class PriorConfig:
    """Spacings, in the flow chain's arc length, of the frames that the model processes."""

    spacing: float = 0.45
    """Wide, because refinement estimates the cameras and needs only depth that covers the scene."""
    unrefined_spacing: float = 0.12
    sharpening_spacing: float = 0.3
    window_length: int = 4
    """Attention is quadratic in it, and frames further apart overlap too little to help."""


@dataclass(frozen=True)
class RefinementConfig:
    max_iterations: int = 3
    max_rotation_change: float = 0.7
    """Degrees. If adjustment rotates a camera further, its guided matches were searched at the wrong pixels."""
    max_interpolated_gap: int = 4
    """In keyframes."""
    remap_after_masking: bool = True


@dataclass(frozen=True)
class ValidationConfig:
    """The first three decide whether a keyframe is trusted; the others raise findings about a shot."""

    max_error: float = 1.5
    """Held-out reprojection error in working pixels. Ordinary video has 0.1 to 0.6."""
    max_rotation_discrepancy: float = 3.0
    """Degrees."""
    reject_occluded_outliers: bool = True
    max_median_error: float = 0.9
    min_inlier_ratio: float = 0.5
    max_rms_rotation_discrepancy: float = 0.8
    max_path_discrepancy: float = 0.05
    max_focal_discrepancy: float = 0.1
    max_scale_drift: float = 0.1


@dataclass(frozen=True)
class SolverConfig:
    """One entry for each stage, in the order in which they run."""

    view_graph: ViewGraphConfig = ViewGraphConfig()
    prior: PriorConfig = PriorConfig()
    sfm: SfmConfig = SfmConfig()
    dominant_motion: DominantMotionConfig = DominantMotionConfig()
    motion_masks: MotionMaskConfig = MotionMaskConfig()
    refinement: RefinementConfig = RefinementConfig()
    validation: ValidationConfig = ValidationConfig()
