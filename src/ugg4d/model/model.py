"""A loaded model and its components."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ugg4d.model.codec import Codec
from ugg4d.model.config import ModelConfig
from ugg4d.model.detail import DetailDecoder
from ugg4d.model.image_encoder import ImageEncoder
from ugg4d.model.latents import Latents, NoiseLevels
from ugg4d.model.motion import DEFAULT_MOTION_PATH, MotionPredictor
from ugg4d.model.onnx_model import OnnxTransformer
from ugg4d.options import LoadOptions
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.arrays import Array, Device, to_torch_device
from ugg4d.runtime.errors import UserError

if TYPE_CHECKING:
    from ugg4d.model.runner import Runner
    from ugg4d.model.text_encoder import TextEncoder
    from ugg4d.model.transformer import Transformer


class Forward(Protocol):
    """The transformer's forward pass, bound to one window's conditioning."""

    def __call__(self, latents: Latents, levels: NoiseLevels, outputs: tuple[str, ...], /) -> Latents: ...


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    transformer: "Transformer | OnnxTransformer"
    codec: Codec
    dino: ImageEncoder | None
    fingerprint: str
    text_encoder: "TextEncoder | None" = None
    options: LoadOptions = LoadOptions()
    streamed_blocks: frozenset[int] = frozenset()
    """Indices of the blocks in host memory. If there are any, call the transformer only through `runner`."""
    detail: DetailDecoder | None = None
    batches_guidance: bool = False
    """Whether the passes with and without history run as one batch."""
    motion_path: Path = DEFAULT_MOTION_PATH

    @property
    def device(self) -> Device:
        return self.codec.device

    @cached_property
    def runner(self) -> "Runner | OnnxTransformer":
        if isinstance(self.transformer, OnnxTransformer):
            return self.transformer
        from ugg4d.model.runner import Runner

        return Runner(self.transformer, to_torch_device(self.device), self.options, self.streamed_blocks)

    @cached_property
    def motion(self) -> MotionPredictor:
        uses_onnx = isinstance(self.transformer, OnnxTransformer)
        return MotionPredictor(self.motion_path, None if uses_onnx else to_torch_device(self.device))

    def encode_prompt(self, prompt: str) -> Float[Array, "1 L text_width"]:
        if self.text_encoder is None:
            raise UserError(f"the {self.config.name} model takes no prompt; use --model release for text")
        return self.text_encoder(prompt).to(self.device)
