import cv2
import numpy as np

from tests.accuracy import compute_ate_percent
from tests.reconstruction.findings import get_finding_codes
from ugg4d import Observation, Scene


def test_masked_pixels_do_not_affect_cameras_and_get_no_output(nano, orbit):
    unmasked = np.ones((240, 320), bool)
    unmasked[60:, 90:230] = False
    pattern = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    frames = [np.where(unmasked[..., None], rgb, np.roll(pattern, 3 * i, 0)) for i, rgb in enumerate(orbit.rgb)]
    scene = nano.complete(Observation(frames).mask_out(~unmasked))
    assert compute_ate_percent(scene.c2w, orbit.c2w) < 3
    for maps in (scene.depth, scene.confidence, scene.motion):
        assert not np.asarray(maps)[:, 62:, 92:228].any()
    assert np.asarray(scene.depth)[:, cv2.erode(unmasked.view(np.uint8), None) > 0].min() > 0
    x, y = scene.tracks.pixels.T
    assert len(x) > 500 and not ((x > 88) & (x < 232) & (y > 58)).any()


def test_detected_overlay_is_reported_stored_and_exported(nano, orbit, tmp_path):
    frames = np.pad(orbit.rgb[::2], ((0, 0), (40, 40), (0, 0), (0, 0)))
    scene = Scene.load(nano.reconstruct(frames).save(tmp_path / "result"))
    assert "fixed-to-camera" in get_finding_codes(scene)
    assert not np.asarray(scene.depth)[:, :32].any() and np.asarray(scene.depth)[:, 40:-40].min() > 0
    for export_format in ("nerfstudio", "colmap"):
        scene.export(export_format, tmp_path / export_format, keep_untrusted=True)
        mask = cv2.imread(str(tmp_path / export_format / "masks/000001.png"), cv2.IMREAD_GRAYSCALE)
        assert not mask[:40].any() and not mask[-40:].any() and mask[45:-45].mean() > 240
