import numpy as np
import pytest

from ugg4d.imaging.components import remove_small_components, select_seeded_components

# Regions 1 and 2 touch only diagonally.
REGIONS = np.array([[1, 1, 0, 0, 3], [1, 1, 0, 0, 0], [0, 0, 2, 0, 0], [0, 0, 2, 0, 0]])


@pytest.mark.parametrize(("connectivity", "expected"), [(4, [1]), (8, [1, 2])])
def test_only_components_that_contain_a_seed_are_selected(connectivity, expected):
    seeds = np.zeros(REGIONS.shape, bool)
    seeds[0, 0] = seeds[3, 4] = True  # the second lies on the background
    np.testing.assert_array_equal(
        select_seeded_components(REGIONS > 0, seeds, connectivity), np.isin(REGIONS, expected)
    )


def test_small_components_are_removed():
    np.testing.assert_array_equal(remove_small_components(REGIONS > 0, 0.1), np.isin(REGIONS, [1, 2]))
