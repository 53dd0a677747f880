import cv2
import numpy as np
import pytest

from ugg4d.matching.resized_frames import resize_frames
from ugg4d.matching.stereo_layouts import reject_stereo
from ugg4d.progress import Progress
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack


def render_view(seed, baseline=0):
    """Render a textured plane that is nearer at the bottom, from a camera that is shifted sideways by `baseline`."""
    texture = np.random.default_rng(seed).integers(30, 226, (30, 50, 3), np.uint8)
    y, x = np.mgrid[:180, :240].astype(np.float32)
    return cv2.remap(texture, (x + baseline * (1 + y / 60)) / 6, y / 6, cv2.INTER_CUBIC)


def check_not_stereo(image):
    reject_stereo(resize_frames(Stack.wrap([np.ascontiguousarray(image)]), Progress()))


EYES = [render_view(0), render_view(0, baseline=3)]


@pytest.mark.parametrize(
    ("image", "layout"),
    [
        (np.hstack(EYES), "side-by-side"),
        (np.hstack(EYES)[:, ::2], "side-by-side"),
        (np.hstack([np.pad(eye, ((0, 0), (20, 20), (0, 0))) for eye in EYES]), "side-by-side"),
        (np.vstack(EYES), "top-and-bottom"),
    ],
    ids=["full width", "half width", "pillarboxed", "top and bottom"],
)
def test_stereo_error_names_the_layout(image, layout):
    with pytest.raises(UserError, match=f"is {layout} stereo.*crop="):
        check_not_stereo(image)


def test_split_screen_mirror_and_repeating_textures_are_accepted():
    checkerboard = np.kron(np.indices((6, 8)).sum(0) % 2, np.ones((40, 40)))[..., None] * [200, 200, 200]
    for image in (
        np.hstack([EYES[0], render_view(1)]),
        np.hstack([EYES[0], EYES[0][:, ::-1]]),
        np.tile(EYES[0][:60, :80], (4, 6, 1)),
        checkerboard.astype(np.uint8),
        0 * EYES[0],
    ):
        check_not_stereo(image)
