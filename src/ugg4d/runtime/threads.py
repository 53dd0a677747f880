"""A shared thread pool for work that releases the GIL: OpenCV, Numba and file reads."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from threading import Lock, Thread, local

from threadpoolctl import ThreadpoolController

_CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
WORKER_COUNT = min(_CORE_COUNT, 16)

_get_controller = cache(ThreadpoolController)
_lock, _blas_limit, _active_count = Lock(), ExitStack(), 0
_thread_state = local()


def threaded_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Run `map` on the thread pool, in order, with a bounded number of pending items to limit memory use."""
    if hasattr(_thread_state, "is_worker"):  # a nested map would deadlock waiting for a free worker
        yield from map(function, items)
        return
    pool, task = _get_pool(os.getpid()), limit_blas_threads()(function)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(task, item))
            if len(pending) > 4 * WORKER_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def submit_task[Result](task: Callable[[], Result]) -> Future[Result]:
    """Start `task` on the thread pool. Tasks start in order, so a later one may wait for it."""
    return _get_pool(os.getpid()).submit(limit_blas_threads()(task))


def import_in_background(module: str) -> None:
    """Import `module` on a new thread, to overlap the import with work that releases the GIL."""
    if module not in sys.modules:
        Thread(target=import_module, args=[module]).start()


@cache
def _get_pool(pid: int) -> ThreadPoolExecutor:
    """Cached by `pid`, because a forked process does not inherit its parent's threads."""
    return ThreadPoolExecutor(WORKER_COUNT, initializer=lambda: setattr(_thread_state, "is_worker", True))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, so that its threads do not busy-wait against the pool's.

    The limit is process-wide and reference-counted by running jobs and map items, so neither overlapping maps nor an
    unfinished one can leave it set.
    """
    global _active_count
    with _lock:
        if not _active_count:
            # threadpoolctl restores a limit only on the thread that set it.
            owner, limit = _blas_limit.enter_context(ThreadPoolExecutor(1)), ExitStack()
            _blas_limit.callback(owner.submit, limit.close)
            owner.submit(lambda: limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))).result()
        _active_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if not _active_count:
                _blas_limit.close()
