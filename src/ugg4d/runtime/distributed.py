"""Sharding of work across `torchrun` processes. With a single process, torch is not imported."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from threading import Event

_lockstep = Event()


def get_rank() -> int:
    """Return this process's global rank. Rank 0 writes the shared outputs."""
    return int(os.environ.get("RANK", 0))


def get_local_rank() -> int:
    """Return this process's rank on its machine, which is also its GPU index."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def run_in_lockstep() -> Iterator[None]:
    """Declare that all ranks run the same job inside this context, so that the job may shard its work."""
    _lockstep.set()
    try:
        yield
    finally:
        _lockstep.clear()


def is_lockstep() -> bool:
    return _lockstep.is_set() and get_world_size() > 1


def shard_items[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Return this rank's shard of `items`, which must be equal on all ranks."""
    return items[get_rank() :: get_world_size()]


def gather_results[Item](results: Iterable[Item]) -> list[Item]:
    """All-gather `results`, one per item of this rank's shard, into the order of the unsharded items.

    Every rank must call this. Results are pickled, so they must be in host memory.
    """
    local_results, world_size = list(results), get_world_size()
    if world_size == 1:
        return local_results
    import torch.distributed as dist

    if not dist.is_initialized():
        # The timeout must cover the slowest rank's whole shard.
        dist.init_process_group("gloo", timeout=timedelta(days=7))
    shards: list[list[Item]] = [[] for _ in range(world_size)]
    dist.all_gather_object(shards, local_results)
    return [shards[index % world_size][index // world_size] for index in range(sum(map(len, shards)))]
