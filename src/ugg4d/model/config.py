"""The model configuration, as stored in config.json. It holds every difference between models."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ugg4d.runtime.errors import UserError

STREAMS = ("rgb", "ray", "depth")

RAY_SPACING = {"patch": 28, "wan": 16}
"""The pixel spacing of the ray latent's grid, by codec."""


@dataclass(frozen=True)
class StreamConfig:
    channels: int
    patch: int
    """The side of a token, in latent pixels."""
    heads: int = 1
    """The number of output heads. Each predicts an equal, contiguous range of channels."""


@dataclass(frozen=True)
class TransformerConfig:
    width: int
    heads: int
    ffn_width: int
    layers: int
    streams: dict[str, StreamConfig]
    predicts: Literal["velocity", "clean"] = "velocity"
    rope_base: float = 10000.0
    time_features: int = 256
    text_width: int = 0
    """0 for a model without cross-attention."""
    text_length: int = 512
    guide_features: int = 0
    """0 for a model without a guide. A model with a guide also encodes each token's absolute position."""
    guide_width: int = 768

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads):
            raise ValueError(f"width must be a multiple of 2 * heads ({2 * self.heads}), got {self.width}")
        if set(self.streams) != set(STREAMS):
            raise ValueError(f"streams must be {', '.join(STREAMS)}, got {', '.join(self.streams)}")

    @property
    def expert_weight_count(self) -> int:
        """The number of matrix weights in one expert of one block."""
        return 4 * self.width**2 + 2 * self.width * self.ffn_width

    def count_flops(self, token_count: int) -> int:
        """Count the floating-point operations in a forward pass without a prompt."""
        return self.layers * token_count * (2 * self.expert_weight_count + 4 * token_count * self.width)


@dataclass(frozen=True)
class DetailConfig:
    pixels: int = 448 * 336
    """The pixel count of the training images, at any aspect ratio."""
    dino_layers: tuple[int, ...] = (3, 6, 9, 12)
    widths: tuple[int, int, int, int, int] = (32, 64, 96, 192, 256)
    """Channel counts at strides 2, 4, 8, 16 and 32."""
    context_layers: int = 4

    def __post_init__(self) -> None:
        if min(*self.widths, *self.dino_layers, self.pixels // 256) < 1 or not self.dino_layers:
            raise UserError(f"a detail decoder needs positive widths and dino_layers, and pixels >= 256, got {self}")
        if self.widths[-1] > 64 and self.widths[-1] % 64:
            raise UserError(f"the last of widths must split into heads of 64 channels, got {self.widths[-1]}")


@dataclass(frozen=True)
class CodecConfig:
    kind: Literal["patch", "wan"]
    size: tuple[int, int]
    """(width, height) of the frames that the model was trained on."""
    window: int
    """The maximum number of frames in one forward pass."""
    vae: str | None = None
    """A VAE directory, or a hub repository with a `vae` subdirectory."""
    text_encoder: str | None = None
    """A directory or hub repository with `text_encoder` and `tokenizer` subdirectories."""
    guide_encoder: str | None = None
    """A DINOv2 directory or hub repository. If None, the guide contains only pixels and flow."""
    detail: DetailConfig | None = None
    """The detail decoder's configuration, if the model has one. It requires `guide_encoder`."""

    def __post_init__(self) -> None:
        if self.window < 2:
            raise UserError(f"window must be at least 2 frames, not {self.window}")
        if self.kind == "wan" and self.window % 4 != 2:
            raise UserError(f"this model's window must be 2, 6, 10, 14 ... frames, not {self.window}")

    @property
    def uses_whole_frame(self) -> bool:
        """Whether the model takes whole frames, landscape or portrait, rather than a centre crop."""
        return self.kind == "patch"

    @property
    def needs_scene_depth(self) -> bool:
        """Whether the length unit is the median depth, which cameras alone cannot determine."""
        return self.kind == "patch"


@dataclass(frozen=True)
class SamplerSettings:
    steps: int = 40
    shift: float = 3.0
    history_guidance: float = 0.0
    text_guidance: float = 0.0
    context_label: Literal["clean", "authors"] = "clean"
    samples: int = 1

    @property
    def calls_per_step(self) -> int:
        return 1 + bool(self.history_guidance) + bool(self.text_guidance)


@dataclass(frozen=True)
class InferenceConfig:
    """The model's default inference settings."""

    settings: SamplerSettings = SamplerSettings()
    tasks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Overrides of `settings` by task name (see `sampling/tasks.py`)."""
    trained_tasks: tuple[str, ...] = ()
    search_steps: int = 1
    """The minimum step count at which candidates differ. It applies when `samples` > 1."""
    prune: bool = False
    """Whether a search drops its worst candidates during denoising by default."""
    flow: Literal["dis", "raft"] = "dis"
    key_frames_only: bool = False
    """Whether the model runs only on a video's keyframes, and the result is propagated to the other frames."""
    sparse_frames: int = 2
    """The clip length used for an input of one or two images."""
    reproject: bool = False
    """Whether new views reproject the observed pixels by default, because the generated ones are blurry."""

    def get_settings(self, task: str) -> SamplerSettings:
        return replace(self.settings, **self.tasks.get(task, {}))


@dataclass(frozen=True)
class ModelConfig:
    name: str
    transformer: TransformerConfig
    codec: CodecConfig
    inference: InferenceConfig = InferenceConfig()

    def __post_init__(self) -> None:
        size = list(self.codec.size)
        token_size = RAY_SPACING[self.codec.kind] * self.transformer.streams["ray"].patch
        if any(side < token_size or side % token_size for side in size):
            raise UserError(f"this model's frame width and height must be multiples of {token_size}, not {size}")

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "ModelConfig":
        """Invert `dataclasses.asdict` after a JSON round trip."""
        transformer, codec, inference = data["transformer"], data["codec"], data["inference"]
        streams = {name: StreamConfig(**stream) for name, stream in transformer["streams"].items()}
        if detail := codec.get("detail"):
            settings: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in detail.items()}
            codec = codec | {"detail": DetailConfig(**settings)}
        typed = {
            "settings": SamplerSettings(**inference["settings"]),
            "trained_tasks": tuple(inference["trained_tasks"]),
        }
        return ModelConfig(
            data["name"],
            TransformerConfig(**transformer | {"streams": streams}),
            CodecConfig(**codec | {"size": tuple(codec["size"])}),
            InferenceConfig(**inference | typed),
        )
