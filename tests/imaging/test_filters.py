import numpy as np

from ugg4d.imaging.filters import blur_edge_aware, compute_edge_distances, snap_to_edges

HALVES = np.broadcast_to(np.where(np.arange(60) < 30, 20, 220).astype(np.uint8)[:, None], (40, 60, 3)).copy()


def test_blur_does_not_cross_image_edge():
    seeds = np.zeros((40, 60, 1), np.float32)
    seeds[20, 22] = 1
    blurred = blur_edge_aware(seeds, compute_edge_distances(HALVES), 10)[20, :, 0]
    assert blurred[10] > 50 * blurred[34] >= 0


def test_blurred_step_snaps_to_image_edge():
    ramp = np.tile(np.clip((np.arange(60, dtype=np.float32) - 26.5) / 6, 0, 1), (40, 1))
    assert np.diff(snap_to_edges(ramp, HALVES)[20])[29] > 2.5 * np.diff(ramp[20]).max()


def test_snapping_preserves_slanted_plane():
    slope = np.add.outer(0.02 * np.arange(40), 0.01 * np.arange(60)).astype(np.float32)
    np.testing.assert_allclose(snap_to_edges(slope, np.zeros_like(HALVES)), slope, atol=0.01)


def test_blur_matches_reference_recursion():
    rng = np.random.default_rng(0)
    values, distances = rng.random((5, 7, 2), np.float32), 1 + 5 * rng.random((2, 5, 7), np.float32)
    expected = values.copy()
    for factor in (0.9, 0.45):
        horizontal, vertical = np.exp(-(2**0.5) * distances / (factor * 4))[..., None]
        for lines, feedback in ((expected.swapaxes(0, 1), horizontal.swapaxes(0, 1)), (expected, vertical)):
            for i in range(1, len(lines)):
                lines[i] += feedback[i] * (lines[i - 1] - lines[i])
            for i in range(len(lines) - 1, 0, -1):
                lines[i - 1] += feedback[i] * (lines[i] - lines[i - 1])
    np.testing.assert_allclose(blur_edge_aware(values, distances, 4), expected, atol=1e-6)
