"""Stacks as .npy files, written and read a frame at a time."""

import math
import threading
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from ugg4d.runtime.stack import Stack


def write_stack(path: Path, stack: Stack, dtype: DTypeLike) -> None:
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": stack.shape}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for item in stack:
            if item.shape != stack.shape[1:]:
                raise ValueError(f"the maps of {path.name} differ in size")
            file.write(np.ascontiguousarray(item, dtype).data)


def read_stack(path: Path, dtype: DTypeLike) -> Stack:
    """Open a [T,h,w] file lazily. It is held open, so it stays readable if its directory is replaced."""
    # The memmap only parses the header and checks the file length; its pages are never accessed.
    memmap = np.lib.format.open_memmap(path, mode="r")
    if memmap.ndim != 3 or not memmap.size or not memmap.flags.c_contiguous:
        raise ValueError(f"{path.name} is not a C-ordered [T,h,w] array")
    shape, stored_dtype, start = memmap.shape[1:], memmap.dtype, memmap.offset
    item_bytes = math.prod(shape) * stored_dtype.itemsize
    file, lock = path.open("rb"), threading.Lock()

    def read(index: int) -> np.ndarray:
        item = np.empty(shape, stored_dtype)
        with lock:
            file.seek(start + index * item_bytes)
            file.readinto(item.data)
        return item.astype(dtype, copy=False)

    weakref.finalize(read, file.close)
    return Stack(len(memmap), read)
