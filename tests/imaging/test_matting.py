import numpy as np

from ugg4d.imaging.matting import upsample_matte


def test_matte_is_opaque_inside_an_uncertain_object_and_clear_outside():
    probability, image = np.full((24, 32), 0.4, np.float32), np.zeros((96, 128, 3), np.uint8)
    probability[6:18, 8:24], image[24:72, 32:96] = 0.6, 200
    matte = upsample_matte(probability, image)
    assert (matte[32:64, 40:88] == 1).all() and not matte[:16].any()
    np.testing.assert_array_equal(matte[32:64] > 0.5, image[32:64, :, 0] > 0)
