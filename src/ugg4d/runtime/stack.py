"""Lazy sequences of per-frame arrays, which keep memory use independent of a clip's length."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from io import BufferedRandom
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ugg4d.runtime.array_types import Size, Sizes
from ugg4d.runtime.errors import UserError


class Stack:
    """A lazy sequence of one array per frame. It is indexed like an array; `np.asarray` reads every item.

    Items may differ in size. `read_size` returns an item's (width, height), where that is faster than `read`.
    """

    def __init__(
        self, length: int, read: Callable[[int], np.ndarray], read_size: Callable[[int], Size] | None = None
    ) -> None:
        self._length, self._read, self._read_size = length, read, read_size
        self._sizes: dict[int, Size] = {}

    @staticmethod
    def wrap(items: "Stack | np.ndarray | Sequence[np.ndarray]") -> "Stack":
        return items if isinstance(items, Stack) else Stack(len(items), items.__getitem__)

    @cached_property
    def _layout(self) -> tuple[tuple[int, ...], np.dtype]:
        first = self[0]
        return first.shape, first.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The length, followed by the first item's shape."""
        return (len(self), *self._layout[0])

    @property
    def dtype(self) -> np.dtype:
        return self._layout[1]

    def get_size(self, index: int) -> Size:
        """Return the (width, height) of item `index`."""
        index = range(len(self))[index]
        if self._read_size:
            return self._read_size(index)
        if index not in self._sizes:
            height, width = (self[index].shape if index else self._layout[0])[:2]
            self._sizes[index] = width, height
        return self._sizes[index]

    @property
    def image_size(self) -> Size:
        """The first item's (width, height)."""
        return self.get_size(0)

    @cached_property
    def image_sizes(self) -> Sizes:
        return np.array([self.get_size(index) for index in range(len(self))], int).reshape(-1, 2)

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> "Stack":
        return Stack(len(self), lambda i: function(self[i]))

    def take(self, indices: ArrayLike) -> "Stack":
        selected = np.asarray(indices, int).tolist()
        return Stack(len(selected), lambda i: self[selected[i]], lambda i: self.get_size(selected[i]))

    def get_reduced(self, min_size: Size) -> "Stack":
        """Return these images at any resolution of at least `min_size`. Subclasses reduce it where that is faster."""
        return self

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> np.ndarray:
        if type(index) is int and 0 <= index < self._length:
            return self._read(index)
        frames, *item_index = index if isinstance(index, tuple) else (index,)
        if isinstance(frames, int | np.integer):
            item = self._read(range(len(self))[frames])
            return item[tuple(item_index)] if item_index else item
        items = [self[(i, *item_index)] for i in np.arange(len(self))[frames]]
        if len(shapes := {item.shape for item in items}) > 1:
            raise UserError(f"cannot stack frames of shapes {min(shapes)} and {max(shapes)}: read them one at a time")
        return np.stack(items)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class _MemoryBudget:
    def __init__(self, byte_count: int) -> None:
        # Reentrant, because garbage collection may finalise a stack while the lock is held.
        self._free_bytes, self._lock = byte_count, threading.RLock()

    def try_allocate(self, byte_count: int) -> bool:
        with self._lock:
            if is_available := byte_count <= self._free_bytes:
                self._free_bytes -= byte_count
            return is_available

    def release(self, items: Mapping[int, np.ndarray]) -> None:
        self.try_allocate(-sum(item.nbytes for item in items.values()))


_memory_budget = _MemoryBudget(200_000_000)


class DiskBackedStack(Stack):
    """A writable, thread-safe stack whose items may differ in shape.

    All instances share one memory budget, and items beyond it are stored in a temporary file. With
    `copy_on_read=False`, an item that is read may alias the stored array and must not be modified.
    """

    def __init__(self, dtype: DTypeLike, copy_on_read: bool = True) -> None:
        self._copy_on_read = copy_on_read
        self._dtype, self._length, self._file_size = np.dtype(dtype), 0, 0
        self._in_memory: dict[int, np.ndarray] = {}
        self._file_entries: dict[int, tuple[int, tuple[int, ...]]] = {}  # index -> (offset, shape)
        self._lock = threading.RLock()
        weakref.finalize(self, _memory_budget.release, self._in_memory)

    @staticmethod
    def from_iterable(items: Iterable[np.ndarray]) -> "DiskBackedStack":
        """Store `items`, which must not be empty."""
        iterator = iter(items)
        first = next(iterator)
        stack = DiskBackedStack(first.dtype)
        stack.append(first)
        for item in iterator:
            stack.append(item)
        return stack

    def append(self, item: np.ndarray) -> int:
        """Append `item` and return its index."""
        with self._lock:
            self[self._length] = item
            return self._length - 1

    def extend(self, items: Iterable[np.ndarray]) -> Stack:
        """Append `items` and return a view of them."""
        return self.take([self.append(item) for item in items])

    def __setitem__(self, index: int, item: np.ndarray) -> None:
        data, index = np.array(item, self._dtype, order="C"), int(index)
        with self._lock:
            replaced_bytes = self._in_memory[index].nbytes if index in self._in_memory else 0
            if _memory_budget.try_allocate(data.nbytes - replaced_bytes):
                self._in_memory[index] = data
            else:
                self._write(index, data)
                _memory_budget.release({index: self._in_memory.pop(index)} if index in self._in_memory else {})
            self._length = max(self._length, index + 1)
            vars(self).pop("image_sizes", None)

    def get_size(self, index: int) -> Size:
        index = range(len(self))[index]
        height, width = (self._in_memory[index].shape if index in self._in_memory else self._file_entries[index][1])[:2]
        return width, height

    @cached_property
    def _file(self) -> BufferedRandom:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finaliser)
        weakref.finalize(self, file.close)
        return file

    def _write(self, index: int, data: np.ndarray) -> None:
        if index not in self._file_entries or self._file_entries[index][1] != data.shape:
            self._file_entries[index], self._file_size = (self._file_size, data.shape), self._file_size + data.nbytes
        file = self._file
        try:
            file.seek(self._file_entries[index][0])
            file.write(data.reshape(-1).data)
            file.flush()
        except OSError as error:
            file.raw.close()  # otherwise `close` would retry the buffered write
            advice = "free disk space, or set TMPDIR to another directory"
            raise UserError(f"{error.strerror} in {tempfile.gettempdir()}: {advice}") from error

    def _read(self, index: int) -> np.ndarray:
        if (cached := self._in_memory.get(index)) is not None:
            return cached.copy() if self._copy_on_read else cached
        with self._lock:
            offset, shape = self._file_entries[index]
            item = np.empty(shape, self._dtype)
            self._file.seek(offset)
            self._file.readinto(item.reshape(-1).data)
        return item


class CachedStack(Stack):
    """A stack that caches each item of a slow `source` on first read."""

    def __init__(self, source: Stack, dtype: DTypeLike) -> None:
        cache, cached_indices = DiskBackedStack(dtype), set()

        def read(index: int) -> np.ndarray:
            if index not in cached_indices:
                cache[index] = source[index]
                cached_indices.add(index)
            return cache[index]

        super().__init__(len(source), read)


class SparseStack(Mapping[int, np.ndarray]):
    """A stack for a subset of a clip's frames, keyed by frame index."""

    def __init__(self, indices: Iterable[int], stack: Stack) -> None:
        self.stack = stack
        self._positions = {int(frame): position for position, frame in enumerate(indices)}

    @staticmethod
    def create_empty() -> "SparseStack":
        return SparseStack([], Stack.wrap([]))

    def take(self, frames: Iterable[int]) -> "SparseStack":
        """Select `frames`, and key each stored item by its position in `frames`."""
        positions = {new: self._positions[old] for new, old in enumerate(frames) if old in self._positions}
        return SparseStack(positions, self.stack.take(list(positions.values())))

    def get_size(self, frame: int) -> Size:
        return self.stack.get_size(self._positions[frame])

    def __getitem__(self, frame: int) -> np.ndarray:
        return self.stack[self._positions[frame]]

    def __contains__(self, frame: object) -> bool:
        return frame in self._positions

    def __iter__(self) -> Iterator[int]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)
