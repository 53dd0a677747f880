"""One Mixture-of-Transformers block: an expert for each stream around one joint attention."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ugg4d.model.attention import attend
from ugg4d.model.config import STREAMS, TransformerConfig
from ugg4d.model.positional_encoding import Rope, apply_rope
from ugg4d.runtime.array_types import Float

EPS = 1e-6

type Tokens = Float[Tensor, "B S N D"]
"""Slots have their own axis, so that a slot's modulation broadcasts over its tokens."""


class TextCache(NamedTuple):
    """The prompt's keys and values for one block's cross-attention."""

    key: Float[Tensor, "B L heads d"] | None
    value: Float[Tensor, "B L heads d"] | Float[Tensor, "B 1 1 D"]
    """If `key` is None, this is the cross-attention's constant output."""


def modulate(x: Tokens, shift: Tensor, scale: Tensor) -> Tokens:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=EPS), 1 + scale)


class Expert(nn.Module):
    """One stream's weights in one block."""

    fuses_gelu = False
    """Whether GELU runs inside the matrix product. Only CUDA's kernel has the model's tanh approximation."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm_q, self.norm_k = nn.RMSNorm(width, EPS), nn.RMSNorm(width, EPS)
        self.up, self.down = nn.Linear(width, config.ffn_width), nn.Linear(config.ffn_width, width)

    def project(self, x: Tokens, rope: Rope) -> list[Float[Tensor, "B S*N heads d"]]:
        """Return query, key and value. The norms span all channels, before the split into heads."""
        query, key, value = self.qkv(x).chunk(3, -1)
        query = apply_rope(self.norm_q(query).unflatten(-1, (self.heads, -1)), rope)
        key = apply_rope(self.norm_k(key).unflatten(-1, (self.heads, -1)), rope)
        return [part.flatten(1, 2) for part in (query, key, value.unflatten(-1, (self.heads, -1)))]

    def feed_forward(self, x: Tokens) -> Tokens:
        if self.fuses_gelu:
            hidden = torch._addmm_activation(self.up.bias, x.flatten(0, -2), self.up.weight.T, use_gelu=True)
            return self.down(hidden).view_as(x)
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class CrossAttention(nn.Module):
    """Attention from every stream's tokens to the prompt."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.norm = nn.LayerNorm(width, EPS)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm_q, self.norm_k = nn.RMSNorm(width, EPS), nn.RMSNorm(width, EPS)

    def project_text(self, text: Float[Tensor, "B L D"]) -> TextCache:
        if text.shape[1] == 1:
            # Without a prompt all rows are equal, so attention returns that row for any query.
            return TextCache(None, self.out(self.v(text))[:, None])
        key, value = self.norm_k(self.k(text)), self.v(text)
        return TextCache(key.unflatten(-1, (self.heads, -1)), value.unflatten(-1, (self.heads, -1)))

    def forward(self, x: Tokens, cache: TextCache) -> Tokens:
        if cache.key is None:
            return cache.value
        query = self.norm_q(self.q(self.norm(x))).flatten(1, 2).unflatten(-1, (self.heads, -1))
        key, value = (part.expand(len(x), -1, -1, -1) for part in (cache.key, cache.value))
        return self.out(attend(query, key, value)).view_as(x)


class Block(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.zeros(6, config.width))
        self.experts = cast(Mapping[str, Expert], nn.ModuleDict({name: Expert(config) for name in STREAMS}))
        self.cross_attention = CrossAttention(config) if config.text_width else None

    def forward(
        self,
        tokens: dict[str, Tokens],
        modulations: dict[str, Float[Tensor, "B S 1 6 D"]],
        ropes: dict[str, Rope],
        text: TextCache | Float[Tensor, "B L D"] | None,
        outputs: tuple[str, ...] = STREAMS,
    ) -> dict[str, Tokens]:
        """Return the updated tokens of the streams in `outputs`. Other streams contribute only keys and values."""
        experts = self.experts
        terms = {name: (modulations[name] + self.modulation).unbind(-2) for name in tokens}
        projected = {
            name: experts[name].project(modulate(x, *terms[name][:2]), ropes[name]) for name, x in tokens.items()
        }
        queries = [projected[name][0] for name in outputs]
        key, value = (torch.cat([parts[i] for parts in projected.values()], 1) for i in (1, 2))
        attention = attend(torch.cat(queries, 1), key, value).split([query.shape[1] for query in queries], 1)

        if self.cross_attention is not None and isinstance(text, Tensor):
            text = self.cross_attention.project_text(text)
        updated = {}
        for name, attended in zip(outputs, attention, strict=True):
            _, _, attention_gate, shift, scale, gate = terms[name]
            x = torch.addcmul(tokens[name], experts[name].out(attended).view_as(tokens[name]), attention_gate)
            if self.cross_attention is not None:
                x = x + self.cross_attention(x, text)
            updated[name] = torch.addcmul(x, experts[name].feed_forward(modulate(x, shift, scale)), gate)
        return updated
