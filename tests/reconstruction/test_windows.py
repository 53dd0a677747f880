from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ugg4d.geometry.alignment import Similarity
from ugg4d.geometry.poses import compute_se3_exp, to_rotation_matrix
from ugg4d.reconstruction.windows import WindowStitcher, split_into_windows


@settings(derandomize=True)
@given(st.integers(1, 400), st.integers(2, 50))
def test_windows_fit_model_overlap_and_cover_all_frames(count, window):
    spans = split_into_windows(count, window)
    assert (spans[0].start, spans[-1].stop) == (0, count)
    assert all(min(count, 2) <= len(span) <= window for span in spans)
    assert all(a.start < b.start < a.stop for a, b in pairwise(spans))


@pytest.mark.parametrize("twist", [[0, 0, 0, 0, 0, 0], [0, 0, 0.1, 0, 0, 0], [0.1, 0, 0.02, 0.01, 0.05, 0]])
@pytest.mark.parametrize("window", [9, 50])
def test_stitcher_aligns_windows_with_random_similarities(twist, window):
    rng, count = np.random.default_rng(0), 120
    c2w = compute_se3_exp(np.arange(count)[:, None] * np.array(twist, float))
    depth = rng.uniform(1, 5, (count, 24, 32)).astype(np.float32)
    stitcher = WindowStitcher()
    for span in split_into_windows(count, window):
        similarity = Similarity(rng.uniform(0.2, 5), to_rotation_matrix(rng.normal(size=3)), rng.normal(size=3))
        similarity = similarity if span.start else Similarity()
        noisy = depth[span] * similarity.scale * rng.normal(1, 0.01, depth[span].shape)
        stitcher.add_window(
            span.start, similarity.transform_poses(c2w[span]), np.tile(np.eye(3), (len(span), 1, 1)), noisy
        )
    np.testing.assert_allclose(np.median(np.asarray(stitcher.depth) / depth, axis=(1, 2)), 1, atol=0.01)
    np.testing.assert_allclose(stitcher.c2w, c2w, atol=0.05)
