import cv2
import numpy as np
import pytest

from tests.io.sample_files import make_random_poses, write_colmap, write_images
from ugg4d.io.inputs import read_observation
from ugg4d.runtime.errors import UserError


@pytest.mark.parametrize(
    "camera",
    [
        "SIMPLE_RADIAL 640 480 400 322 236 -0.2",
        "RADIAL 640 480 400 322 236 -0.2 0.05",
        "OPENCV 640 480 400 410 322 236 -0.2 0.05 0.01 -0.02",
        "FULL_OPENCV 640 480 400 410 322 236 -0.2 0.05 0.01 -0.02 0.01 0.1 0.02 0.03",
        "OPENCV_FISHEYE 640 480 300 310 322 236 0.05 -0.01 0.02 0.01",
        "SIMPLE_RADIAL_FISHEYE 640 480 300 322 236 0",
    ],
)
def test_undistorted_marker_matches_pinhole_projection(tmp_path, camera):
    pycolmap = pytest.importorskip("pycolmap")
    model, _, _, *parameters = camera.split()
    colmap_camera = pycolmap.Camera(model=model, width=640, height=480, params=[*map(float, parameters)])
    point = np.array([0.6, -0.4, 1])
    # The frames are half the cameras' image size.
    distorted_pixel = colmap_camera.img_from_cam(point[None])[0] / 2
    pixels = np.stack(np.meshgrid(np.arange(320), np.arange(240)), -1) + 0.5
    marker = np.exp(-np.square(pixels - distorted_pixel).sum(-1) / 2)
    for name in ("a.png", "unregistered.png"):
        cv2.imwrite(str(tmp_path / name), (255 * marker).round().astype(np.uint8))
    cameras = write_colmap(tmp_path / "sparse", make_random_poses(1), ["a.png"], camera)

    observation = read_observation(tmp_path, cameras=cameras, depth={0: np.where(marker > 0.3, 2.0, 0)})
    expected = (colmap_camera.calibration_matrix() @ point)[:2] / 2
    np.testing.assert_allclose((observation.intrinsics[0] @ point)[:2], expected)
    findings = [(finding.code, finding.frames) for finding in observation.findings]
    assert findings == [("distortion-undone", ()), ("partly-given", (1,)), ("partly-given", (1,))]  # poses and depth
    assert np.linalg.norm(distorted_pixel - expected) > 5
    for frame in observation.frames.values():
        weights = frame[..., :1] / frame[..., 0].sum()
        np.testing.assert_allclose((weights * pixels).sum((0, 1)), expected, atol=0.1)
    assert set(np.unique(observation.depth[0])) == {0, 2}
    np.testing.assert_allclose(pixels[observation.depth[0] > 0].mean(0), expected, atol=1)


def test_unsupported_camera_model_is_rejected_by_name(tmp_path):
    cameras = write_colmap(tmp_path / "sparse", make_random_poses(1), ["a.png"], "FOV 64 48 60 60 32 24 0.9")
    with pytest.raises(UserError, match="model FOV, which cannot be undistorted"):
        read_observation(write_images(tmp_path, ["a.png"]), cameras=cameras)


def test_undistortion_and_missing_poses_are_reported(tmp_path):
    cameras = write_colmap(tmp_path / "sparse", make_random_poses(1), ["a.png"], "SIMPLE_RADIAL 64 48 40 32 24 -0.2")
    observation = read_observation(write_images(tmp_path, ["a.png", "b.png"]), cameras=cameras)
    findings = [(finding.code, finding.frames) for finding in observation.findings]
    assert findings == [("distortion-undone", ()), ("partly-given", (1,))]
