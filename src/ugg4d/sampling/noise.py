"""Seeded Gaussian noise that is the same for NumPy and torch."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from ugg4d.model.latents import Latents
from ugg4d.runtime.arrays import Array, get_namespace

_BLOCK_SIZE = 16


class SeededNoise:
    """One candidate's noise. It has its own CPU generator, so the result is independent of batching and device."""

    def __init__(self, *entropy: int) -> None:
        self._seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])

    def __call__(self, like: Latents) -> Latents:
        return {name: self._draw_like(x) for name, x in like.items()}

    def _draw_like(self, like: Array) -> Array:
        if (xp := get_namespace(like)) is np:
            return _sample_torch_normal(self._numpy_rng, math.prod(like.shape)).reshape(like.shape)
        # A copy from pinned memory does not wait for the GPU, so the host draws noise while earlier steps run.
        noise = xp.randn(like.shape, generator=self._torch_rng, pin_memory=like.is_cuda)
        return noise.to(like, non_blocking=like.is_cuda)

    @cached_property
    def _torch_rng(self) -> Any:
        import torch

        return torch.Generator().manual_seed(self._seed)

    @cached_property
    def _numpy_rng(self) -> "np.random.RandomState":
        return np.random.RandomState(self._seed % 2**32)


def _sample_torch_normal(rng: "np.random.RandomState", count: int) -> np.ndarray:
    """Reproduce `torch.randn`: Box-Muller on blocks of 24-bit uniforms, with a partial last block redrawn in full."""

    def draw_uniform(size: int) -> np.ndarray:
        return (rng.randint(0, 2**32, size, dtype=np.uint32) & 0xFFFFFF).astype(np.float32) / 2**24

    def to_normal(uniform: np.ndarray) -> np.ndarray:
        first, second = uniform.reshape(-1, 2, _BLOCK_SIZE // 2).swapaxes(0, 1).copy()
        radius, angle = np.sqrt(-2 * np.log(1 - first)), math.tau * second
        return np.hstack([radius * np.cos(angle), radius * np.sin(angle)]).ravel()

    values, aligned_count = draw_uniform(count), count - count % _BLOCK_SIZE
    values[:aligned_count] = to_normal(values[:aligned_count])
    if aligned_count < count:
        values[-_BLOCK_SIZE:] = to_normal(draw_uniform(_BLOCK_SIZE))[-count:]
    return values
