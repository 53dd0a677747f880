"""Random numbers seeded per clip index, so they do not depend on the rank or micro-batch of a clip."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ugg4d.runtime.array_types import Float


class BatchRng:
    def __init__(self, seed: int, clip_indices: Sequence[int], device: torch.device) -> None:
        self.device = device
        self.clip_rngs = [np.random.default_rng([seed, index, 1]) for index in clip_indices]
        self._generators = [torch.Generator(device).manual_seed(int(rng.integers(2**62))) for rng in self.clip_rngs]

    def sample_uniform(self, *shape: int) -> Float[Tensor, "B ..."]:
        """Sample on the CPU, so `shape` should be small."""
        return torch.from_numpy(np.stack([rng.random(shape, np.float32) for rng in self.clip_rngs])).to(self.device)

    def sample_normal(self, *shape: int) -> Float[Tensor, "B ..."]:
        noise = torch.empty(len(self.clip_rngs), *shape, device=self.device)
        for row, generator in zip(noise, self._generators, strict=True):
            row.normal_(generator=generator)
        return noise
