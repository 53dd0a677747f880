"""An ordered map over worker processes."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import cv2
from torch.utils.data import DataLoader, Dataset

from ugg4d.runtime.errors import UserError


def map_in_workers[Key, Value](
    create_function: Callable[[], Callable[[Key], Value]],
    keys: Iterable[Key],
    worker_count: int,
    spawn: bool = False,
    prefetch_count: int = 2,
) -> Iterator[Value]:
    """Apply `create_function()` to `keys`, ahead of the consumer. With a `worker_count` of 0, it runs in this process.

    Workers that use a GPU need `spawn`, and then `create_function` must be picklable.
    Each worker computes up to `prefetch_count` values ahead.
    """
    sampler: Any = keys
    loader = DataLoader(
        _MappedDataset(create_function),
        batch_size=None,
        sampler=sampler,
        collate_fn=_skip_collation,
        num_workers=worker_count,
        prefetch_factor=prefetch_count if worker_count else None,
        worker_init_fn=_init_worker,
        multiprocessing_context="spawn" if spawn and worker_count else None,
    )
    for value in loader:
        if isinstance(value, UserError):
            raise value
        yield value


class _MappedDataset(Dataset):
    def __init__(self, create_function: Callable[[], Callable[[Any], Any]]) -> None:
        self._create_function = create_function

    @cached_property
    def _function(self) -> Callable[[Any], Any]:
        return self._create_function()

    def __getitem__(self, key: Any) -> Any:
        # Return the error, because DataLoader would embed a traceback in the message of a raised one.
        try:
            return self._function(key)
        except UserError as error:
            return error


def _skip_collation(value: Any) -> Any:
    return value


def _init_worker(_: int) -> None:
    cv2.setNumThreads(0)  # OpenCV's thread pool is not fork-safe
