import numpy as np

from ugg4d.runtime.stack import DiskBackedStack, _MemoryBudget


def test_items_over_memory_budget_spill_to_disk_and_budget_is_released(monkeypatch):
    monkeypatch.setattr("ugg4d.runtime.stack._memory_budget", budget := _MemoryBudget(1000))
    rng, stack, reference = np.random.default_rng(0), DiskBackedStack(np.float32), {}
    for index in [*range(6), *rng.integers(0, 6, 60).tolist()]:
        reference[index] = rng.random((rng.integers(1, 30), 4), np.float32)
        stack[index] = written = reference[index].copy()
        written[:] = stack[index][:] = 0  # neither array may alias the stored one
        for stored_index, expected in reference.items():
            np.testing.assert_array_equal(stack[stored_index], expected)
            assert stack.get_size(stored_index) == expected.shape[::-1]
    assert sum(item.nbytes for item in reference.values()) > 1000 > budget._free_bytes >= 0
    del stack
    assert budget._free_bytes == 1000
