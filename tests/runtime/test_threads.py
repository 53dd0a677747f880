import time
from itertools import zip_longest

import numpy  # noqa: F401 (loads its BLAS)
import pytest
from threadpoolctl import ThreadpoolController

from ugg4d.runtime.threads import threaded_map


@pytest.fixture
def blas_threads():
    """Set NumPy's BLAS to three threads, and yield a function that returns its current thread count."""
    blas = ThreadpoolController().select(user_api="blas")
    numpy_blas = [library for library in blas.lib_controllers if "numpy" in library.filepath]
    if not numpy_blas:
        pytest.skip("NumPy does not bundle a BLAS library")
    with blas.limit(limits=3):
        for library in blas.lib_controllers:
            getattr(library, "clear_controlling_thread", lambda: None)()
        yield lambda _=None: numpy_blas[0].num_threads


def test_overlapping_and_nested_maps_limit_and_restore_blas_threads(blas_threads):
    def run_nested_map(_):
        return max(*threaded_map(blas_threads, range(3)), blas_threads())

    # The map that starts first also ends first, so the two limits are not nested.
    pairs = zip_longest(threaded_map(blas_threads, range(2)), threaded_map(run_nested_map, range(9)), fillvalue=1)
    assert set(pairs) == {(1, 1)}
    assert blas_threads() == 3


def test_failed_map_restores_blas_threads(blas_threads):
    with pytest.raises(ZeroDivisionError):
        list(threaded_map(lambda divisor: 1 / divisor, range(99)))
    assert blas_threads() == 3


def test_unfinished_map_restores_blas_threads(blas_threads):
    unfinished = threaded_map(blas_threads, range(99))
    assert next(unfinished) == 1
    for _ in range(1000):
        if blas_threads() == 3:
            return
        time.sleep(0.01)
    pytest.fail("the BLAS thread limit was not restored")
