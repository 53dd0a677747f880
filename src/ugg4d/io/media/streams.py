"""Random access to files that decode only sequentially, without decoding the whole file."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack

type Decoder = Callable[[int], Iterator[tuple[int, Any]]]
"""Yields (index, item) in order, starting at or before the given index."""


def create_streaming_stack(
    length: int, decode: Decoder, convert: Callable[[Any], np.ndarray], max_lookahead: int
) -> Stack:
    """Return a stack that continues decoding if an index is at most `max_lookahead` ahead, and else restarts."""
    lock = threading.Lock()
    items: Iterator[tuple[int, Any]] = iter(())
    position, item = length, None

    def read(index: int) -> np.ndarray:
        nonlocal items, position, item
        with lock:
            current, position = position, length
            if not current <= index <= current + max_lookahead:
                items, current = decode(index), -1
            while current < index:
                current, item = next(items, (length, None))
            if item is None:
                raise UserError(f"a stream ends before frame {index}")
            position = current
            return convert(item)

    return Stack(length, read)
