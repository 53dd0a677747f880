"""The configuration for training the motion segmentation network. Field names are recipe keys."""

from dataclasses import dataclass

from ugg4d.training.config import OptimizerConfig, Runtime, require_fraction, require_minimum


@dataclass(frozen=True)
class MotionTrainConfig:
    model: str = "nano"
    """It predicts the clips' depth and features, and is exported together with the trained network."""
    from_scratch: bool = True
    """If false, initialise from the model's motion network."""
    steps: int = 1
    batch: int = 1
    seed: int = 0
    clips: int = 1
    first_clips: int = 1
    new_clips: float = 1.0
    """Step n samples from the first `first_clips + n * new_clips` of the `clips`."""
    close_up_fraction: float = 0.0
    """The fraction of the clips with subjects whose main subject is near the camera."""
    frames: int = 6
    pixels: int = 92_000
    optimizer: OptimizerConfig = OptimizerConfig()
    runtime: Runtime = Runtime()

    def __post_init__(self) -> None:
        require_minimum(self, 1, "steps", "batch", "clips", "first_clips")
        require_minimum(self, 0, "seed", "new_clips")
        require_minimum(self, 3, "frames")
        require_minimum(self, 10_000, "pixels")
        require_fraction(self, "close_up_fraction")
