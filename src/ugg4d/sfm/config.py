"""The thresholds and switches of global mapping and of motion model selection."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SfmConfig:
    max_iterations: int = 4
    """Of pair voting, and of relative pose estimation followed by bundle adjustment."""
    min_trusted_inlier_ratio: float = 0.6
    pair_voting: bool = True
    region_hypotheses: bool = True
    """Whether RANSAC also runs on the image's border and on each side."""
    disambiguate: bool = True
    """Whether a shot is mapped again without the pairs that match only on a repeated structure."""
    readjust_reframed: bool = True
    converge_baseline: bool = True
    """Whether the current intrinsics model is adjusted further before it is compared with an extended one."""
    static_border_test: bool = True
    fix_diverged_focal: bool = True
