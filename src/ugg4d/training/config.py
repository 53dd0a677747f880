"""The training configuration. Field names are recipe keys, and the defaults are the paper's."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from ugg4d.data.layout import PATTERNS, PROCEDURAL
from ugg4d.data.mixture import Source
from ugg4d.data.procedural.casual_shots import WIDE_BASELINE_FRACTION
from ugg4d.model.devices import select_fast_dtype
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.threads import WORKER_COUNT
from ugg4d.training.patterns import PAPER_PATTERN_WEIGHTS, Pattern

SCRATCH = "scratch"


def require_minimum(config: Any, minimum: float, *names: str) -> None:
    for name in names:
        if (value := getattr(config, name)) is not None and value < minimum:
            raise UserError(f"{name} must be at least {minimum}, not {value}")


def require_fraction(config: Any, *names: str) -> None:
    for name in names:
        if not 0 <= (value := getattr(config, name)) <= 1:
            raise UserError(f"{name} must be from 0 to 1, not {value}")


def require_weights(name: str, weights: dict[str, float]) -> None:
    if min(weights.values(), default=0) < 0 or not any(weights.values()):
        raise UserError(f"{name} weights must be non-negative with a positive sum, got {weights}")


@dataclass(frozen=True)
class LossWeights:
    rgb: float = 0.25
    direction: float = 0.25
    moment: float = 0.25
    depth: float = 0.25
    edges: float = 0.0
    """The error in depth gradients, including those across patch borders."""
    reprojection: float = 0.0
    """The reprojection error of predicted depth in the predicted cameras."""

    def __post_init__(self) -> None:
        require_minimum(self, 0, *vars(self))
        if not any(vars(self).values()):
            raise UserError("objective.weights are all 0: at least one must be positive")


@dataclass(frozen=True)
class Objective:
    patterns: dict[str, float] = field(default_factory=PAPER_PATTERN_WEIGHTS.copy)
    """The sampling weight of each conditioning pattern, by task name."""
    weights: LossWeights = LossWeights()
    shift: float = 3.0
    pure_noise: float = 0.0
    """The fraction of clips whose targets are pure noise."""
    clean_context: float = 0.5
    """The fraction of clips whose context is noise-free."""
    level_floor: float = 0.0
    """The noise level below which the weight of the clean-latent error stops increasing."""
    root: bool = False
    """Take the square root of each clip's loss, so that hard clips do not dominate."""
    unknown_depth: Literal["far", "ignored"] = "far"

    def __post_init__(self) -> None:
        for name in self.patterns:
            Pattern.from_name(name)
        require_weights("patterns", self.patterns)
        require_minimum(self, 0.01, "shift")
        require_fraction(self, "pure_noise", "clean_context", "level_floor")


@dataclass(frozen=True)
class OptimizerConfig:
    kind: Literal["adamw", "muon"] = "adamw"
    """With "muon", only hidden matrices use Muon; other parameters use AdamW without weight decay."""
    rate: float = 4e-5
    warmup: int = 250
    final_share: float = 0.15
    """The fraction of `rate` at the end of the linear decay."""
    weight_decay: float = 0.05
    clip_norm: float = 1.0

    def __post_init__(self) -> None:
        require_minimum(self, 0, "rate", "warmup", "final_share", "weight_decay")
        require_minimum(self, 1e-6, "clip_norm")


@dataclass(frozen=True)
class Architecture:
    """The dimensions of a nano-style model that is trained from scratch."""

    width: int = 256
    heads: int = 4
    ffn_width: int = 768
    layers: int = 10
    guide_width: int = 768
    guide_encoder: str | None = None

    def __post_init__(self) -> None:
        require_minimum(self, 1, "width", "heads", "ffn_width", "layers", "guide_width")
        if self.width % (2 * self.heads) or self.width < 6 * self.heads:
            raise UserError(f"width / heads must be an even integer of at least 6, got {self.width} / {self.heads}")


@dataclass(frozen=True)
class Runtime:
    """Execution settings. They do not affect what is learned, so they can change when a run resumes."""

    micro_batch: int = 1
    """The maximum number of clips per forward pass in each process."""
    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute dtype of the transformer blocks. "auto" is bfloat16 on a GPU that supports it."""
    recompute: bool = True
    """Activation checkpointing."""
    compile: bool = True
    """Compile the blocks and the renderer, on a GPU."""
    workers: int | None = None
    """DataLoader workers per rank. The default is up to 12 on a GPU and 0 on a CPU."""
    producers: int = 0
    """Processes per rank that render and encode procedural clips on the device while the trainer steps."""
    check_data: bool = True
    label_videos: bool = False
    """Pseudo-label clips that have neither cameras nor depth. Ignored when a run resumes."""
    cache: str | None = None
    """The directory for pseudo-labels, latents and caption embeddings. The default is inside the run directory."""
    latent_cache_gb: float = 0.0
    checkpoint_every: int = 500
    snapshots: bool = False
    """Keep a copy of the model at every checkpoint."""
    export_dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"

    def __post_init__(self) -> None:
        require_minimum(self, 1, "micro_batch", "checkpoint_every")
        require_minimum(self, 0, "workers", "producers", "latent_cache_gb")

    def should_compile(self, device: torch.device) -> bool:
        return self.compile and device.type == "cuda"

    def get_worker_count(self, device: torch.device) -> int:
        if self.workers is None:
            return 0 if device.type == "cpu" else min(WORKER_COUNT - 1, 12)
        return self.workers

    def get_dtype(self, device: torch.device) -> torch.dtype:
        """Return the dtype of the transformer's blocks, for which "auto" is float32 on every CPU."""
        return torch.float32 if self.precision == "auto" and device.type != "cuda" else self.get_fast_dtype(device)

    def get_fast_dtype(self, device: torch.device) -> torch.dtype:
        return select_fast_dtype(device) if self.precision == "auto" else getattr(torch, self.precision)


@dataclass(frozen=True)
class TrainConfig:
    model: str = "wan"
    """The initial weights: "scratch", "wan", or any value of --model."""
    steps: int = 100_000
    batch: int = 1024
    """Clips per step, summed over all processes."""
    frames_per_step: int = 0
    """If positive, steps with long clips have fewer than `batch` of them, so as not to exceed this frame count."""
    seed: int = 0
    frames: tuple[int, ...] = (50,)
    """Clip lengths. Each step samples one uniformly."""
    size: tuple[int, int] | None = None
    """(width, height), overriding the model's frame size."""
    spacing: int = 1
    """The maximum random multiplier of a dataset's frame stride."""
    freeze: tuple[Literal["rgb", "ray", "depth"], ...] = ()
    lora: int = 0
    """The LoRA rank. If it is positive, only the adapters are trained."""
    data: tuple[Source, ...] = ()
    scenery: Literal["simple", "varied", "everyday"] = "varied"
    """The scene generator, used when all of `data` is procedural."""
    wide_baseline_fraction: float = WIDE_BASELINE_FRACTION
    """With "everyday" scenery, the fraction of its own environments' shots whose camera moves faster."""
    mirrored_reuse: bool = False
    """Every second step reuses the preceding procedural clips, mirrored and reversed, with new patterns and noise."""
    architecture: Architecture = Architecture()
    objective: Objective = Objective()
    optimizer: OptimizerConfig = OptimizerConfig()
    runtime: Runtime = Runtime()

    def __post_init__(self) -> None:
        require_minimum(self, 1, "steps", "batch", "spacing")
        require_minimum(self, 0, "seed", "lora", "frames_per_step")
        require_fraction(self, "wide_baseline_fraction")
        if (self.mirrored_reuse or self.runtime.producers) and any(source.path != PROCEDURAL for source in self.data):
            raise UserError(f'mirrored_reuse and runtime.producers need every data.path to be "{PROCEDURAL}"')
        if min(self.frames, default=0) < 1:
            raise UserError(f"frames must list one or more lengths of at least 1, got {list(self.frames)}")
        if len(set(self.freeze)) == 3:
            raise UserError("freeze lists all three experts, which leaves no trainable parameters")
        if self.model == SCRATCH and (self.lora or self.freeze):
            raise UserError('lora and freeze need a trained model, not "scratch": pass --model')
        for source in self.data:
            if not source.path.strip():
                raise UserError('data.path is empty: set it to a directory or "procedural"')
            if unknown := set(source.patterns or ()) - set(PATTERNS):
                raise UserError(f"data.patterns must be among {', '.join(PATTERNS)}, not {min(unknown)}")
