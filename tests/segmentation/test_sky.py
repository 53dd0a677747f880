import numpy as np
import pytest

from ugg4d.segmentation.sky import compute_background_depth, estimate_far_depth, segment_sky

ROWS, COLUMNS = np.mgrid[:120, :160]
ABOVE = ROWS < 50
BRICKS = np.random.default_rng(0).integers(20, 140, (120, 160, 3))


def make_image(top):
    return np.where(ABOVE[..., None], top, BRICKS).astype(np.uint8)


def test_sky_extends_to_roof_despite_foreground_depth_bleeding():
    colour = make_image((150, 190, 240) + ROWS[..., None] // 5)
    mast = ABOVE & (abs(COLUMNS - 80) < 4)
    colour[mast] = 40
    sky = segment_sky(colour, np.where((ROWS < 38) & (abs(COLUMNS - 80) > 12), 60, 2).astype(np.float32))
    assert sky[ABOVE & ~mast].all() and not sky[52:].any() and not sky[:, 79:82].any()


def test_a_white_wall_and_a_far_field_are_not_sky():
    for top, distance in [((250, 250, 250), 7), ((90, 160, 80), 60)]:
        assert not segment_sky(make_image(top), np.where(ABOVE, distance, 2).astype(np.float32)).any()


@pytest.mark.parametrize(("hill_depth", "expected"), [(2, 20), (50, 50)])
def test_background_depth_is_beyond_far_objects_and_median_depth(hill_depth, expected):
    colour = make_image((150, 190, 240))
    depth = np.select([ABOVE, ROWS < 65], [900, hill_depth], 2).astype(np.float32)
    assert compute_background_depth(depth, ABOVE, estimate_far_depth([(colour, depth)])) == expected
