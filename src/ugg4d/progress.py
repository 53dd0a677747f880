"""Progress reporting and timing for the named stages of a job."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

type ProgressCallback = Callable[[str, int, int | None], None]
"""Called with the stage name, the completed item count and the total count, if known."""


class Progress:
    def __init__(self, callback: ProgressCallback | None = None) -> None:
        self.seconds: dict[str, float] = {}
        self._callback = callback or (lambda stage, done, total: None)

    @contextmanager
    def stage(self, name: str, total: int | None = None) -> Iterator[None]:
        start = time.perf_counter()
        self._callback(name, 0, total)
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def track[Item](self, name: str, items: Iterable[Item], total: int | None = None) -> Iterator[Item]:
        """Yield `items` as one stage."""
        with self.stage(name, total):
            for done, item in enumerate(items, 1):
                yield item
                self._callback(name, done, total)
