"""The process group of a run: a single process, or all ranks started by torchrun."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

from ugg4d.model.devices import select_device
from ugg4d.runtime.distributed import get_local_rank, get_world_size
from ugg4d.runtime.errors import UserError

_COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""Long, because other ranks wait while rank 0 downloads weights or writes a model."""


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    mesh: DeviceMesh | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def log(self, message: str) -> None:
        if self.is_main:
            print(message, flush=True)

    def reduce_sum(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def run_on_main[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function` on rank 0, and broadcast its result or its UserError to all ranks."""
        if self.world_size == 1:
            return function()
        result: list[Any] = [None]
        if self.is_main:
            try:
                result = [function()]
            except UserError as error:
                result = [error]
        dist.broadcast_object_list(result)
        if isinstance(result[0], UserError):
            raise result[0]
        return result[0]


@contextmanager
def init_process_group(device_name: str | None) -> Iterator[ProcessGroup]:
    """Create a device mesh that shards weights within a node and replicates them across nodes."""
    device = select_device(f"cuda:{get_local_rank()}" if device_name == "cuda" else device_name)
    process_count = get_world_size()
    configure_device(device)
    if process_count == 1:
        yield ProcessGroup(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    local_count = int(os.environ.get("LOCAL_WORLD_SIZE", process_count))
    node_count = process_count // local_count
    shape = {"shard": local_count} if local_count == process_count else {"replicate": node_count, "shard": local_count}
    mesh = init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
    yield ProcessGroup(device, dist.get_rank(), process_count, mesh)
    dist.destroy_process_group()


def configure_device(device: torch.device) -> None:
    """Set this process's global state for training on `device`."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = True


def gather_tensor(tensor: Tensor) -> Tensor:
    """Return the full tensor. This is a collective: every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(tensor: Tensor, reference: Tensor) -> Tensor:
    """Shard `tensor`, which every rank holds in full, with the placements of `reference`."""
    if isinstance(reference, DTensor):
        return distribute_tensor(tensor, reference.device_mesh, reference.placements, src_data_rank=None)
    return tensor
