import numpy as np
import pytest

from ugg4d.geometry.poses import to_rotation_matrix
from ugg4d.geometry.vanishing_points import estimate_focal_from_lines


def make_segments(degrees, focal, aligned_fraction, seed=0):
    """Return 120 segments, `aligned_fraction` of them along the axes of a world rotated by `degrees`, and its up."""
    rng, axes = np.random.default_rng(seed), to_rotation_matrix(np.radians(degrees))
    midpoints = np.column_stack([rng.uniform(-0.4, 0.4, (120, 2)), np.full(120, focal)])
    directions = np.where(
        rng.random((120, 1)) < aligned_fraction, axes.T[rng.integers(0, 3, 120)], rng.normal(0, 0.6, (120, 3))
    )
    segments = midpoints[:, None] + 0.06 * np.stack([directions, -directions], 1)
    return focal * segments[..., :2] / segments[..., 2:] + rng.normal(0, 5e-4, (120, 2, 2)), -axes[:, 1]


@pytest.mark.parametrize("degrees", [(15, 30, 2), (-5, 50, 0), (35, -20, -4)])
@pytest.mark.parametrize("prior", [0.7, 1.1])
def test_manhattan_lines_correct_a_poor_focal_prior(degrees, prior):
    segments, up = make_segments(degrees, 0.9, aligned_fraction=0.7)
    tilted = to_rotation_matrix(np.radians([2, 0, -1])) @ up
    assert estimate_focal_from_lines(segments, prior, tilted) == pytest.approx(0.9, rel=0.03)


@pytest.mark.parametrize(
    ("degrees", "aligned_fraction", "count"), [((0, 0, 0), 0.7, 120), ((15, 30, 2), 0, 120), ((0, 0, 0), 0, 0)]
)
def test_uninformative_lines_keep_the_focal_prior(degrees, aligned_fraction, count):
    segments, up = make_segments(degrees, 1.3, aligned_fraction)
    assert estimate_focal_from_lines(segments[:count], 0.8, up) == pytest.approx(0.8, rel=0.12)
