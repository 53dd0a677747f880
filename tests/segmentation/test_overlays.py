import cv2
import numpy as np
import pytest

from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.imaging.masks import resize_mask
from ugg4d.matching.resized_frames import resize_frames
from ugg4d.progress import Progress
from ugg4d.runtime.stack import Stack
from ugg4d.segmentation.field_stop import find_field_stop_mask
from ugg4d.segmentation.overlays import find_overlays, find_text_mask

SIZE = (368, 248)
X, Y = (make_pixel_centres(SIZE) / np.float32(SIZE)).transpose(2, 0, 1)
BONNET = Y > 0.72 + 0.4 * (X - 0.5) ** 2


def make_texture(seed):
    coarse = np.random.default_rng(seed).integers(30, 226, (40, 90, 3), np.uint8)
    return cv2.resize(coarse, (720, 320), interpolation=cv2.INTER_CUBIC)


def render_scene(shift, seed=0):
    """Sample the texture with a horizontal `shift` in pixels, which may be per-pixel."""
    return cv2.remap(make_texture(seed), np.float32(X * SIZE[0] + shift), Y * SIZE[1], cv2.INTER_LINEAR)


def render_text(text, x, y):
    return cv2.putText(np.zeros(SIZE[::-1], np.uint8), text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 255, 2) > 127


def blend(mask, foreground, background):
    return np.where(mask[..., None], foreground, background)


def make_noisy_frames(frames):
    rng = np.random.default_rng(0)
    noisy = [(frame + rng.normal(0, 1.5, (*frame.shape[:2], 1))).clip(0, 255) for frame in frames]
    return resize_frames(Stack.wrap([frame.astype(np.uint8) for frame in noisy]), Progress())


@pytest.mark.parametrize(
    ("mask", "look"),
    [
        (BONNET, lambda i: render_scene(0, seed=1)),
        (BONNET, lambda i: 60 + 12 * i + 20 * X[..., None]),  # smooth paint under changing light
        (render_text("TV 7", 300, 30) | render_text("and this is the hall", 90, 230), lambda i: 255),
        (abs(Y - 0.5) > 0.35, lambda i: 16),
        (abs(X - 0.5) > 0.2, lambda i: 255),
        (np.hypot(X - 0.5, Y - 0.5) > 0.56, lambda i: 4),
    ],
    ids=["bonnet", "paint", "text", "letterbox", "white pillars", "vignette"],
)
def test_overlay_is_detected(mask, look):
    views = make_noisy_frames(blend(mask, look(i), render_scene(21 * i)) for i in range(12))
    detected = resize_mask(views.mask_pixels(find_overlays(views)).get_mask(5), SIZE)
    assert detected[mask].mean() > 0.99 and (detected & ~mask).mean() < 0.08


@pytest.mark.parametrize("frame_count", [1, 6])
def test_field_stop_is_masked_without_camera_motion_despite_shadow_that_splits_the_field(frame_count):
    surround, shadow = np.hypot((X - 0.45) * 1.5, Y - 0.5) > 0.45, abs(X - 0.5) < 0.03
    views = make_noisy_frames([blend(surround | shadow, 2, render_scene(0))] * frame_count)
    detected = resize_mask(find_overlays(views)[0], SIZE)
    assert detected[surround].all() and detected[~surround].mean() < 0.12


def test_changing_silhouette_on_black_is_not_a_field_stop():
    masks = (np.maximum(abs(X - 0.5) * (1 + i / 4), abs(Y - 0.5) * (3 - i / 4)) < 0.45 for i in range(8))
    greys = np.stack([mask * np.uint8(200) for mask in masks])
    assert not find_field_stop_mask(greys, np.zeros(greys.shape[1:], bool)).any()


def test_overlay_is_detected_despite_pause_and_mixed_sizes():
    frames = [blend(BONNET, render_scene(0, seed=1), render_scene(21 * i)) for i in [*[0] * 30, *range(8)]]
    detected = find_overlays(make_noisy_frames([*frames, render_scene(0).swapaxes(0, 1)]))
    assert list(detected) == list(range(38)) and resize_mask(detected[0], SIZE)[BONNET].mean() > 0.99


def test_caption_is_masked_only_near_its_frames():
    caption = render_text("here is the garden", 90, 230)
    detected = find_overlays(make_noisy_frames(blend(caption & (i < 30), 255, render_scene(4 * i)) for i in range(72)))
    assert all(resize_mask(detected[frame], SIZE)[caption].all() for frame in range(30)) and 71 not in detected


def render_road(i):
    """Render plain tarmac between two converging lane markings."""
    side = abs(X - 0.5) - 1.1 * (Y - 0.58)
    return blend(side < 0, np.where(side > -0.012, 240, 90)[..., None], render_scene(21 * i))


@pytest.mark.parametrize(
    "frame",
    [
        lambda i: blend(abs(X - 0.2 - 0.07 * i) < 0.2, render_scene(-26 * i, seed=1), render_scene(0)),
        lambda i: blend((abs(X - 0.5) < 0.38) & (Y > 0.1), render_scene(21 * i, seed=1), render_scene(0)),
        lambda i: blend(Y < 0.4, 200 + 30 * Y[..., None], render_scene(21 * i)),
        lambda i: blend(Y > 0.7, 120, render_scene(21 * i)),
        lambda i: blend((Y > 0.9 - 0.1 * X) & (0.3 + 0.01 * i < X), 20, render_scene(21 * i)),
        lambda i: render_scene(60 * i * np.maximum(Y - 0.3, 0)),
        lambda i: blend(Y < 0.7, render_scene(0, seed=1 + i), render_scene(0)),
        lambda i: blend(np.hypot(X - 0.5, Y - 0.5) < 0.3, render_scene(21 * i), 3),
        render_road,
    ],
    ids=["tripod", "turntable", "sky", "table", "roof", "far distance", "sea", "black backdrop", "road"],
)
def test_scene_content_is_not_masked(frame):
    assert not find_overlays(make_noisy_frames(map(frame, range(8))))


def test_text_mask_includes_subtitles_but_not_bar_or_bonnet():
    bar, subtitles, bonnet = np.zeros((3, 180, 240), bool)
    bar[:8], subtitles[90:115, 30:210], bonnet[140:, 20:220] = True, True, True
    np.testing.assert_array_equal(find_text_mask(bar | subtitles | bonnet), subtitles)
