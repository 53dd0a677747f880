"""Training windows sampled from weighted datasets, as a function of the seed and the sample index."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.dataset import Dataset, open_dataset
from ugg4d.data.layout import PATTERNS, PROCEDURAL
from ugg4d.runtime.array_types import Indices, Size
from ugg4d.runtime.errors import UserError


@dataclass(frozen=True)
class Source:
    path: str
    """A dataset directory, or "procedural"."""
    weight: float = 1.0
    """The sampling weight, relative to the other sources."""
    layout: str | None = None
    fps: float | None = None
    """Overrides `Layout.fps`."""
    patterns: tuple[str, ...] | None = None
    """Overrides `Layout.patterns`."""


@dataclass(frozen=True)
class Excerpt:
    clip: Clip
    """In memory, at the requested size."""
    source: int
    """The index into `Mixture.sources`."""
    indices: tuple[int, ...]
    """The frame indices in the original clip."""
    patterns: tuple[str, ...]
    """The conditioning patterns that the source allows."""
    aspect: float
    """Width / height of the field of view, before any stretching."""
    skipped: tuple[str, ...] = ()
    """The error message of each corrupt clip that was sampled before this one."""


class Mixture:
    """Weighted sources. The same seed and sample index give the same window in every process."""

    def __init__(self, sources: Sequence[Source], seed: int = 0) -> None:
        weights = np.array([source.weight for source in sources], float)
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.sum() > 0):
            raise UserError(f"source weights must be non-negative with a positive sum, got {weights.tolist()}")
        for source in sources:
            if source.fps is not None and not source.fps > 0:
                raise UserError(f"the fps of {source.path} must be positive, got {source.fps}")
        self.sources, self.seed, self.probabilities = tuple(sources), seed, weights / weights.sum()
        self.datasets = [None if source.path == PROCEDURAL else _open_source(source) for source in sources]
        self.corrupt: list[set[int]] = [set() for _ in sources]
        """For each source, the indices of the clips that this process has failed to read."""
        self._attempted: list[set[int]] = [set() for _ in sources]

    def draw(self, number: int, frames: int, size: Size, crop: bool = True, spacing: float = 1) -> Excerpt:
        """Return the sample with index `number`. Without `crop`, whole frames are stretched to `size`.

        `spacing` multiplies the frame stride that the dataset's `fps` gives.
        """
        rng = np.random.default_rng([self.seed, number])
        source = int(rng.choice(len(self.sources), p=self.probabilities))
        if (dataset := self.datasets[source]) is None:
            return self._render_procedural_excerpt(source, int(rng.integers(2**62)), frames, size, crop)
        skipped: tuple[str, ...] = ()
        while True:
            index = int(rng.integers(len(dataset)))
            self._attempted[source].add(index)
            try:
                clip = dataset[index]
                indices = sample_window_indices(rng, clip, frames, dataset.fps, spacing)
                if dataset.reversible and rng.random() < 0.5:
                    indices = indices[::-1]
                width, height = size if crop else clip.image_size
                clip = _load_frames(clip.resize(size, crop), indices)
            except UserError as error:
                skipped += (str(error),)
                self._record_corrupt_clip(source, dataset, index, error)
            else:
                return Excerpt(clip, source, tuple(indices.tolist()), dataset.patterns, width / height, skipped)

    def _render_procedural_excerpt(self, source: int, seed: int, frames: int, size: Size, crop: bool) -> Excerpt:
        from ugg4d.data.procedural import random_shot, render_shots

        shot = random_shot(seed, frames, aspect=size[0] / size[1] if crop else None, portrait=size[1] > size[0])
        clip = render_shots([shot], size).clip(0).as_clip(f"{PROCEDURAL}/{seed}")
        patterns = self.sources[source].patterns or PATTERNS
        return Excerpt(clip, source, tuple(range(frames)), patterns, shot.aspect)

    def _record_corrupt_clip(self, source: int, dataset: Dataset, index: int, error: UserError) -> None:
        self.corrupt[source].add(index)
        corrupt_count, attempted_count = len(self.corrupt[source]), len(self._attempted[source])
        # Fail if more than half of all clips are corrupt, or of the attempted ones by three standard deviations.
        if 2 * corrupt_count > min(len(dataset), attempted_count + 3 * math.sqrt(attempted_count)):
            counts = f"{corrupt_count} of {attempted_count} clips tried"
            raise UserError(f"{dataset.root} is mostly corrupt ({counts}): {error}")


def sample_window_indices(
    rng: np.random.Generator, clip: Clip, frame_count: int, fps: float | None, spacing: float = 1
) -> Indices:
    """Return `frame_count` evenly spaced indices from a random start. They repeat if `clip` is short."""
    stride = clip.compute_stride(fps)
    span = min(round((frame_count - 1) * stride * spacing), len(clip) - 1)
    return rng.integers(len(clip) - span) + np.linspace(0, span, frame_count).round().astype(int)


def _open_source(source: Source) -> Dataset:
    dataset = open_dataset(source.path, source.layout)
    return replace(dataset, fps=source.fps or dataset.fps, patterns=source.patterns or dataset.patterns)


def _load_frames(clip: Clip, indices: Indices) -> Clip:
    """Decode each frame once, in ascending order, which is fastest for videos."""
    unique_indices, inverse = np.unique(indices, return_inverse=True)
    return clip.take(unique_indices).load_into_memory().take(inverse).load_into_memory()
