"""Numba decorators with shared options: kernels are cached on disk and release the GIL."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any


class Kernel:
    """A lazy `numba.njit`. Numba is imported at the first call, as the import outlasts a short job's kernels."""

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self.py_func, self.targetoptions = function, options  # Numba's inliner reads these two attributes

    def __call__(self, *args: Any) -> Any:
        return self.dispatcher(*args)

    @cached_property
    def dispatcher(self) -> Any:
        from numba import njit

        from ugg4d.runtime.kernel_cache import LayeredCache

        dispatcher = njit(self.py_func, nogil=True, error_model="numpy", **self.targetoptions)
        dispatcher._cache = LayeredCache(self.py_func)
        return dispatcher

    @property
    def _numba_type_(self) -> Any:
        return self.dispatcher._numba_type_


kernel = partial(Kernel, fastmath=True)
strict_kernel = partial(Kernel, fastmath=False)
"""For code that handles infinities or NaN, which `kernel` assumes absent."""
inline_kernel = partial(Kernel, fastmath=True, inline="always")
scalar_kernel = partial(Kernel, fastmath=True, forceinline=True)
"""Like `inline_kernel`, for functions without array arguments. It compiles much faster."""
