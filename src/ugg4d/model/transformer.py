"""The denoiser: one transformer over RGB, camera rays and depth."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor, nn

from ugg4d.model.block import Block, TextCache, Tokens, modulate
from ugg4d.model.config import STREAMS, StreamConfig, TransformerConfig
from ugg4d.model.latents import Guide, Latent, Latents, NoiseLevels, patchify, unpatchify
from ugg4d.model.positional_encoding import POSITION_FEATURES, Rope, build_rope, encode_positions, encode_timesteps
from ugg4d.runtime.array_types import Float

type BlockCall = Callable[..., dict[str, Tokens]]


@dataclass(frozen=True)
class Conditioning:
    """The inputs of the forward pass that are constant across denoising steps."""

    ropes: dict[str, Rope]
    offsets: dict[str, Tokens]
    """Guide and position embeddings, which are added to the tokens."""
    text: Sequence[TextCache | Float[Tensor, "B L D"] | None]
    """One entry per block."""


class Head(nn.Module):
    def __init__(self, width: int, output_width: int) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.zeros(2, width))
        self.linear = nn.Linear(width, output_width)

    def forward(self, x: Tokens, time: Float[Tensor, "B S 1 D"]) -> Tensor:
        return self.linear(modulate(x, time + self.modulation[0], time + self.modulation[1]))


class Stream(nn.Module):
    """One stream's input embeddings and output heads."""

    def __init__(self, config: TransformerConfig, stream: StreamConfig) -> None:
        super().__init__()
        self.patch, values = stream.patch, stream.channels * stream.patch**2
        self.embed = nn.Linear(values, config.width)
        self.heads = nn.ModuleList(Head(config.width, values // stream.heads) for _ in range(stream.heads))
        if config.guide_features:
            self.place = nn.Linear(POSITION_FEATURES, config.width)
            self.guide = nn.Linear(config.guide_width, config.width)

    def get_grid(self, latent: Latent) -> tuple[int, int, int]:
        """Return the token grid's (slots, rows, columns)."""
        return latent.shape[2], latent.shape[3] // self.patch, latent.shape[4] // self.patch

    def project_output(self, x: Tokens, time: Float[Tensor, "B S 1 D"], rows: int) -> Latent:
        return unpatchify(torch.cat([head(x, time) for head in self.heads], -1), self.patch, rows)


class Transformer(nn.Module):
    """The blocks may use a lower precision. The other layers are small and stay in float32."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        streams = {name: Stream(config, config.streams[name]) for name in STREAMS}
        self.streams = cast(Mapping[str, Stream], nn.ModuleDict(streams))
        self.time = nn.Sequential(nn.Linear(config.time_features, width), nn.SiLU(), nn.Linear(width, width))
        self.time_projection = nn.Linear(width, 6 * width)
        self.blocks = cast(Sequence[Block], nn.ModuleList(Block(config) for _ in range(config.layers)))
        if config.text_width:
            self.text = nn.Sequential(nn.Linear(config.text_width, width), nn.GELU("tanh"), nn.Linear(width, width))
        if config.guide_features:
            self.guide = nn.Linear(config.guide_features, config.guide_width)

    @property
    def block_dtype(self) -> torch.dtype:
        return self.blocks[0].modulation.dtype

    def prepare_conditioning(
        self,
        latents: Latents,
        text: Float[Tensor, "B L text_width"] | None = None,
        guide: Guide | None = None,
        *,
        cache_text: bool = True,
        blocks: Iterable[Block] | None = None,
    ) -> Conditioning:
        """Precompute the conditioning for the shapes of `latents`. A batch of one broadcasts to any batch size.

        Sharded training sets `cache_text=False`, because a block's weights are gathered only while it runs.
        """
        config, device = self.config, latents["rgb"].device
        grids = {name: self.streams[name].get_grid(latent) for name, latent in latents.items()}
        rows, head_width = grids["rgb"][1], config.width // config.heads
        ropes = {
            name: build_rope(grid, rows / grid[1], head_width, config.rope_base, device) for name, grid in grids.items()
        }
        offsets = self._compute_guide_offsets(guide, grids) if guide is not None else {}
        if not config.text_width:
            return Conditioning(ropes, offsets, [None] * config.layers)
        if text is None:
            padded = torch.zeros(1, 1, config.text_width, device=device)
        else:
            padded = F.pad(text.float(), (0, 0, 0, config.text_length - text.shape[1]))
        embedded = self.text(padded).to(self.block_dtype)
        text_caches = [
            block.cross_attention.project_text(embedded) if cache_text and block.cross_attention else embedded
            for block in blocks or self.blocks
        ]
        return Conditioning(ropes, offsets, text_caches)

    def forward(
        self,
        latents: Latents,
        levels: NoiseLevels,
        conditioning: Conditioning,
        outputs: tuple[str, ...] = STREAMS,
        blocks: Iterable[BlockCall] | None = None,
    ) -> Latents:
        """Predict the velocity or the clean latent (see `config.predicts`) of the streams in `outputs`.

        `blocks` replaces `self.blocks`, for example with compiled or streamed versions of them.
        """
        tokens, times, modulations = {}, {}, {}
        for name, latent in latents.items():
            stream = self.streams[name]
            embedded = stream.embed(patchify(latent, stream.patch)) + conditioning.offsets.get(name, 0)
            tokens[name] = embedded.to(self.block_dtype)
            times[name] = self.time(encode_timesteps(levels[name], self.config.time_features))[:, :, None]
            modulation = self.time_projection(F.silu(times[name])).unflatten(-1, (6, -1))
            modulations[name] = modulation.to(self.block_dtype)
        block_calls: Iterable[BlockCall] = blocks or self.blocks
        for index, block in enumerate(block_calls):
            block_outputs = tuple(name for name in latents if name in outputs or index < self.config.layers - 1)
            tokens = block(tokens, modulations, conditioning.ropes, conditioning.text[index], block_outputs)
        return {
            name: self.streams[name].project_output(
                x.float(), times[name], self.streams[name].get_grid(latents[name])[1]
            )
            for name, x in tokens.items()
        }

    def _compute_guide_offsets(self, guide: Guide, grids: dict[str, tuple[int, int, int]]) -> dict[str, Tokens]:
        embedded = F.gelu(self.guide(guide.features), approximate="tanh")
        offsets = {}
        for name, grid in grids.items():
            side = grids["rgb"][1] // grid[1]
            pooled = reduce(embedded, "b s (h p w q) d -> b s (h w) d", "mean", h=grid[1], p=side, q=side)
            stream = self.streams[name]
            offsets[name] = stream.guide(pooled) + stream.place(encode_positions(grid, guide.extent))
        return offsets
