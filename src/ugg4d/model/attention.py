"""Multi-head attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ugg4d.runtime.array_types import Float

_SCORES_PER_THREAD = 400_000


def attend(
    query: Float[Tensor, "B Q heads d"], key: Float[Tensor, "B K heads d"], value: Float[Tensor, "B K heads d"]
) -> Float[Tensor, "B Q D"]:
    heads = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    # On a CPU, bfloat16 speeds up explicit matrix products, but not torch's fused attention kernel.
    use_tiles = query.is_cpu and query.dtype == torch.bfloat16 and not torch.compiler.is_compiling()
    attended = _attend_in_tiles(*heads) if use_tiles else F.scaled_dot_product_attention(*heads)
    return attended.transpose(1, 2).flatten(2)


def _attend_in_tiles(query: Tensor, key: Tensor, value: Tensor) -> Float[Tensor, "B heads Q d"]:
    """Attend in tiles of query rows, sized so that each thread's scores fit in its CPU cache."""
    rows = max(_SCORES_PER_THREAD * torch.get_num_threads() // key.shape[2], 64)
    scaled = query * query.shape[-1] ** -0.5
    key, value = (part.expand(len(query), -1, -1, -1).flatten(0, 1) for part in (key, value))
    tiles = [
        (tile @ keys.T).softmax(-1) @ values
        for queries, keys, values in zip(scaled.flatten(0, 1), key, value, strict=True)
        for tile in queries.split(rows)
    ]
    return torch.cat(tiles).view(query.shape)
