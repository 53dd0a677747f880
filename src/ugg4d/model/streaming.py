"""Streaming of blocks from host memory: each is copied to the GPU while the previous one runs."""

from collections.abc import Iterator, Sequence
from copy import deepcopy

import torch

from ugg4d.model.block import Block

BUFFER_COUNT = 2
"""Double buffering: one block runs while the next is copied."""


def move_to_host(block: Block) -> None:
    for parameter in block.parameters():
        # Asynchronous copies require pinned memory.
        pinned = torch.empty_like(parameter, device="cpu", pin_memory=parameter.is_cuda)
        parameter.data = pinned.copy_(parameter)


class StreamedBlocks:
    """Iterates over `blocks`. For `streamed_indices` it yields a device copy that is valid until the next iteration."""

    def __init__(self, blocks: Sequence[Block], streamed_indices: frozenset[int], device: torch.device) -> None:
        self._blocks, self._streamed_indices, self._device = blocks, sorted(streamed_indices), device
        self._buffers = [deepcopy(blocks[self._streamed_indices[0]]).to(device) for _ in range(BUFFER_COUNT)]
        self._backend = torch.get_device_module(device)
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()

    def __iter__(self) -> Iterator[Block]:
        self._start_copy(0)
        for index, block in enumerate(self._blocks):
            if index not in self._streamed_indices:
                yield block
                continue
            position = self._streamed_indices.index(index)
            self._backend.current_stream(self._device).wait_stream(self._copy_stream)
            if position + 1 < len(self._streamed_indices):
                self._start_copy(position + 1)
            yield self._buffers[position % BUFFER_COUNT]

    def _start_copy(self, position: int) -> None:
        source, buffer = self._blocks[self._streamed_indices[position]], self._buffers[position % BUFFER_COUNT]
        # The buffer's current block may not have finished running.
        self._copy_stream.wait_stream(self._backend.current_stream(self._device))
        with self._backend.stream(self._copy_stream):
            for device_parameter, host_parameter in zip(buffer.parameters(), source.parameters(), strict=True):
                device_parameter.copy_(host_parameter, non_blocking=True)
