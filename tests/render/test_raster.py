import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import make_poses
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.render.raster import warp_depth


def test_warp_depth_keeps_nearest_surface_and_is_zero_in_holes():
    source = Camera(np.eye(4), make_intrinsics(160, (192, 128)), (192, 128))
    depth, values = np.full((128, 192), 8, np.float32), np.full((128, 192), 0.25, np.float32)
    depth[:, 70:120], values[:, 70:120], depth[:, 150:160] = 2, 0.75, 0
    warped, warped_values = warp_depth(
        depth, values, source, source.replace_pose(make_poses(np.eye(3), np.array([0.2, 0, 0])))
    )
    # The card shifts left by 16 pixels, and the wall with its hole by 4.
    widths = [54, 50, 12, 30, 10, 32, 4]
    np.testing.assert_allclose(warped[60], np.repeat([8, 2, 0, 8, 0, 8, 0], widths), rtol=1e-6)
    np.testing.assert_array_equal(warped_values[60], np.repeat([0.25, 0.75, 0, 0.25, 0, 0.25, 0], widths))


def test_warp_depth_matches_ground_truth_at_different_resolution(room):
    source, target = (Camera(room.c2w[frame], room.intrinsics[frame], (192, 128)) for frame in (0, 2))
    warped, _ = warp_depth(room.depth[0], room.depth[0], source.resize((384, 256)), target)
    assert (warped > 0).mean() > 0.7
    assert np.quantile(np.abs(warped / room.depth[2] - 1)[warped > 0], 0.9) < 0.005
