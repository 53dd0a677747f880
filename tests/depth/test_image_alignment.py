from dataclasses import replace

import cv2
import numpy as np

from tests.wall_scene import make_wall_scene
from ugg4d.depth.mvs.image_alignment import align_source_image
from ugg4d.geometry.posed_image import PosedImage


def test_alignment_removes_shift_across_epipolar_lines_and_ignores_depth_error():
    scene = make_wall_scene(4, (192, 144), mover=False)
    view, source = (PosedImage(scene.camera(i), scene.frames[i], 1 / scene.depth[i]) for i in (0, 1))
    shifted = cv2.warpAffine(source.image, np.array([[1, 0, 0], [0, 1, 0.8]]), (192, 144))

    def compute_error(image):
        return np.abs(image.astype(float) - source.image)[8:-8, 8:-8].mean()

    assert compute_error(align_source_image(replace(source, image=shifted), view).image) < compute_error(shifted) / 3
    assert compute_error(align_source_image(source, view.scale_disparity(0.06)).image) < compute_error(shifted) / 3
