"""How much work lies ahead, which decides whether compiling the model repays its cost."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_factor = ContextVar("workload_factor", default=1.0)


@contextmanager
def scale_workload(factor: float) -> Iterator[None]:
    """Declare that this thread does `factor` times the work of one window, such as a window for each scene of a batch.

    Nested factors multiply.
    """
    token = _factor.set(_factor.get() * factor)
    try:
        yield
    finally:
        _factor.reset(token)


def get_workload_factor() -> float:
    return _factor.get()
