"""Load each step's micro-batches. They depend only on the seed and the step, so a run can resume at any step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise, tee
from typing import Any

import numpy as np
import torch

from ugg4d.runtime.errors import UserError
from ugg4d.training.clip_sources import BatchRequest, ClipSource, mirror_and_reverse
from ugg4d.training.config import TrainConfig
from ugg4d.training.distributed import ProcessGroup, configure_device
from ugg4d.training.encoding import BatchEncoder
from ugg4d.training.objective import Batch
from ugg4d.training.patterns import Pattern
from ugg4d.training.prefetch import map_in_workers
from ugg4d.training.rng import BatchRng

_MAX_CPU_PIXELS = 400_000
"""Per micro-batch. A larger one is no faster on a CPU, and a GPU-sized one would exhaust its memory."""
_PREVIEW_CLIP_INDEX = 2**60
"""A clip index that training never reaches."""


@dataclass(frozen=True)
class StepData:
    """One process's micro-batches for one step."""

    batches: list[Batch]
    frame_count: int
    """Summed over all processes."""
    corruption_messages: list[str]


@dataclass(frozen=True)
class _BatchBuilder:
    """Renders and encodes one micro-batch, for the step that requests it and the step that reuses it, if any."""

    config: TrainConfig
    source: ClipSource
    encoder: BatchEncoder
    device: torch.device

    def __call__(self, item: tuple[BatchRequest, Any]) -> tuple[list[Batch], tuple[str, ...]]:
        (request, prepared), config = item, self.config
        rng = BatchRng(config.seed, request.clip_indices, self.device)
        clips = self.source.build_batch(prepared, rng)
        batches = [self.encoder(clips, rng)]
        if config.mirrored_reuse:
            batches.append(self.encoder(mirror_and_reverse(clips), rng))
        return batches, clips.corruption_messages


def _create_producer(
    config: TrainConfig, source: ClipSource, create_encoder: Callable[[], BatchEncoder], device: torch.device
) -> _BatchBuilder:
    configure_device(device)
    return _BatchBuilder(config, source, create_encoder(), device)


class StepLoader:
    """Workers prepare clips on the CPU. Then producers, or else this process, render and encode them."""

    def __init__(
        self, config: TrainConfig, source: ClipSource, create_encoder: Callable[[], BatchEncoder], ranks: ProcessGroup
    ) -> None:
        self._config, self._source, self._ranks = config, source, ranks
        self._create_encoder, self._encoder = create_encoder, create_encoder()
        self.codec = codec = self._encoder.codec
        lengths = [min(length, codec.config.window) for length in config.frames]
        self._clip_lengths = [length if length == 1 else codec.round_frame_count(length) for length in lengths]
        for length in self._clip_lengths:
            if (clip_count := self._count_clips(length)) < ranks.world_size * self._count_micro_batches(length):
                problem = f"batch = {clip_count} cannot be split among {ranks.world_size} processes"
                raise UserError(f"{problem}: use a multiple of {ranks.world_size}")

    def load_steps(self, steps: Sequence[int]) -> Iterator[StepData]:
        """Yield the data of the consecutive `steps`."""
        use_count = 1 + self._config.mirrored_reuse
        first_steps = sorted({step - step % use_count for step in steps})
        built = self._build_batches(first_steps)
        for first_step in first_steps:
            requests = self.plan_requests(first_step)
            batches, messages = zip(*islice(built, len(requests)), strict=True)
            frame_count = self._count_clips(requests[0].frame_count) * requests[0].frame_count
            for step, step_batches in enumerate(zip(*batches, strict=True), first_step):
                if steps[0] <= step <= steps[-1]:
                    yield StepData(list(step_batches), frame_count, list(chain(*messages)))

    def _build_batches(self, steps: Sequence[int]) -> Iterator[tuple[list[Batch], tuple[str, ...]]]:
        config, source, device = self._config, self._source, self._ranks.device
        requests, requests_ahead = tee(request for step in steps for request in self.plan_requests(step))
        prepared = map_in_workers(
            partial(getattr, source, "prepare_clips"), requests_ahead, config.runtime.get_worker_count(device)
        )
        items = zip(requests, prepared, strict=True)
        if not config.runtime.producers:
            return map(_BatchBuilder(config, source, self._encoder, device), items)
        create_producer = partial(_create_producer, config, source, self._create_encoder, device)
        # An encoded batch takes gigabytes of GPU memory.
        return map_in_workers(create_producer, items, config.runtime.producers, spawn=True, prefetch_count=1)

    def plan_requests(self, step: int) -> list[BatchRequest]:
        """Return this process's micro-batches. All processes get equally many, as each pass runs collectives."""
        first_index, ranks = step * self._config.batch, self._ranks
        frame_count = int(np.random.default_rng([self._config.seed, step, 4]).choice(self._clip_lengths))
        clip_count = self._count_clips(frame_count)
        request_count = ranks.world_size * self._count_micro_batches(frame_count)
        bounds = [first_index + index * clip_count // request_count for index in range(request_count + 1)]
        requests = [BatchRequest(range(*limits), frame_count, first_index) for limits in pairwise(bounds)]
        return requests[ranks.rank :: ranks.world_size]

    def build_preview_batch(self, pattern: Pattern) -> Batch:
        """Encode one fixed clip, which is the same in every call and every process."""
        indices = range(_PREVIEW_CLIP_INDEX, _PREVIEW_CLIP_INDEX + 1)
        request = BatchRequest(indices, max(self._clip_lengths), _PREVIEW_CLIP_INDEX)
        rng = BatchRng(self._config.seed, request.clip_indices, self._ranks.device)
        return self._encoder(self._source.build_batch(self._source.prepare_clips(request), rng), rng, pattern)

    def _count_micro_batches(self, frame_count: int) -> int:
        micro_batch_size = self._config.runtime.micro_batch
        if self._ranks.device.type == "cpu":
            width, height = self._encoder.codec.config.size
            micro_batch_size = min(micro_batch_size, max(1, _MAX_CPU_PIXELS // (frame_count * width * height)))
        return -(-self._count_clips(frame_count) // (micro_batch_size * self._ranks.world_size))

    def _count_clips(self, frame_count: int) -> int:
        """Return a step's clip count over all processes. A single frame is encoded as two."""
        batch, max_frames = self._config.batch, self._config.frames_per_step
        return min(batch, max(1, max_frames // max(frame_count, 2))) if max_frames else batch
