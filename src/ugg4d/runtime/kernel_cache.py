"""A Numba cache that also reads the kernels shipped in a read-only installation.

Numba ignores any cache directory that it cannot write to. This uses its internal classes, hence the pinned version.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core import caching


class _ShippedLocator(caching.InTreeCacheLocator):
    def ensure_cache_path(self) -> None:
        """Skip the check for write access."""


class _ShippedCacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (_ShippedLocator,)


class _ShippedCache(caching.FunctionCache):
    _impl_class = _ShippedCacheImpl


class LayeredCache(caching.NullCache):
    """Loads from the package's `__pycache__`, or else from Numba's writable cache, which receives new kernels."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._shipped = self._writable = caching.NullCache()
        with suppress(RuntimeError):  # the function has no source file
            self._shipped = _ShippedCache(function)
        with suppress(RuntimeError):  # neither the package directory nor the home directory is writable
            self._writable = caching.FunctionCache(function)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        with suppress(OSError):
            if (overload := self._shipped.load_overload(signature, target_context)) is not None:
                return overload
        return self._writable.load_overload(signature, target_context)

    def save_overload(self, signature: Any, overload: Any) -> None:
        self._writable.save_overload(signature, overload)
