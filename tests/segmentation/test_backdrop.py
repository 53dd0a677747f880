import numpy as np
import pytest

from ugg4d.fusion.point_cloud import fuse_static_cloud
from ugg4d.segmentation.backdrop import segment_backdrop

ROWS, COLUMNS = np.mgrid[:120, :160]
RADIUS = np.hypot(ROWS - 60, COLUMNS - 80)
RING = (RADIUS > 15) & (RADIUS < 45)
TEXTURE = np.random.default_rng(0).integers(40, 200, (120, 160, 3))


def make_image(background, foreground_mask=RING):
    return np.where(foreground_mask[..., None], TEXTURE, background).astype(np.uint8)


@pytest.mark.parametrize("colour", [255, 0, (0, 180, 60)])
def test_backdrop_includes_holes_but_not_the_object(colour):
    backdrop = segment_backdrop(make_image(colour))
    assert backdrop[~RING].all() and not backdrop[(RADIUS > 17) & (RADIUS < 43)].any()


def test_shaded_wall_overexposed_sky_and_blank_frame_are_not_backdrops():
    for image in (make_image(220 + COLUMNS[..., None] // 10), make_image(255, ROWS > 70), 0 * make_image(0)):
        assert not segment_backdrop(image).any()


def test_backdrop_stays_out_of_the_cloud(nano):
    scene = nano.reconstruct(make_image(255))
    colours = fuse_static_cloud(scene, [0]).colours
    assert len(colours) > 100 and (colours.min(1) > 240).mean() < 0.01
