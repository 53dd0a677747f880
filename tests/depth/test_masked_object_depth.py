import numpy as np

from ugg4d.depth.masked_object_depth import restore_masked_object


def test_masked_object_gets_its_depth_and_connected_foreground():
    """The coarse mask covers the body but not the head, which has the wall's depth in the static scene."""
    static_depth, truth = np.full((2, 60, 80), 4, np.float32)
    truth[10:, 30:50], truth[5:15, 65:75] = 1, 2
    truth[40:, 50:70] = 1.5  # a measured wall that the model predicts as near
    coarse_mask = np.zeros((60, 80), bool)
    coarse_mask[25:, 25:55] = True
    depth, moving = restore_masked_object(
        static_depth, 0.3 * truth, coarse_mask, np.zeros_like(coarse_mask), measured_mask=truth == 1.5
    )
    np.testing.assert_allclose(depth[moving], truth[moving], rtol=1e-3)
    np.testing.assert_array_equal(moving, coarse_mask | (truth == 1))
