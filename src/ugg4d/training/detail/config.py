"""The configuration for training a detail decoder. Field names are recipe keys."""

from dataclasses import dataclass

from ugg4d.data.procedural.stills.environments import STILL_ENVIRONMENTS
from ugg4d.model.config import DetailConfig
from ugg4d.runtime.errors import UserError
from ugg4d.training.config import OptimizerConfig, Runtime, require_minimum, require_weights


@dataclass(frozen=True)
class StillsGroup:
    """A run of `count` consecutive training images with the same distribution of scene types."""

    count: int
    places: dict[str, float]
    """The sampling weight of each scene type."""

    def __post_init__(self) -> None:
        require_minimum(self, 1, "count")
        if unknown := set(self.places) - set(STILL_ENVIRONMENTS):
            raise UserError(f"stills.places must be among {', '.join(STILL_ENVIRONMENTS)}, not {min(unknown)}")
        require_weights("places", self.places)


@dataclass(frozen=True)
class StreamConfig:
    enabled: bool = False
    """Render photos in batches and run the frozen networks on every use, instead of caching their outputs."""
    reuse: int = 3
    """Steps per rendered batch."""
    pixels: tuple[int, ...] = (100_000, 150_000, 240_000, 390_000)
    """Each batch samples one of these photo sizes."""

    def __post_init__(self) -> None:
        require_minimum(self, 1, "reuse")
        if min(self.pixels, default=0) < 4096:
            raise UserError(f"stream.pixels must list one or more sizes of at least 4096, got {list(self.pixels)}")


@dataclass(frozen=True)
class DetailTrainConfig:
    model: str = "nano"
    """The base model. The trained decoder replaces any that it has."""
    from_scratch: bool = True
    """If false, initialise from the model's decoder."""
    start_share: float = 0.0
    """The initial decoder's weight in the exported average. The mean of both scores better than either."""
    steps: int = 1
    batch: int = 1
    seed: int = 0
    stills: tuple[StillsGroup, ...] = ()
    first_stills: int = 1
    new_stills: float = 1.0
    """Step n samples from the first `first_stills + n * new_stills` images, unless `stream.enabled`."""
    stream: StreamConfig = StreamConfig()
    decoder: DetailConfig = DetailConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    runtime: Runtime = Runtime()

    def __post_init__(self) -> None:
        require_minimum(self, 1, "steps", "batch", "first_stills")
        require_minimum(self, 0, "seed", "new_stills", "start_share")
        if self.start_share > (0 if self.from_scratch else 1):
            raise UserError(f"start_share must be at most 1 and needs from_scratch = false, got {self.start_share}")
