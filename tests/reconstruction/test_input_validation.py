import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.convention_errors import iterate_pose_corrections
from ugg4d.geometry.poses import OPENCV_TO_OPENGL, compute_se3_exp, invert_poses, make_poses, scale_translation
from ugg4d.reconstruction.input_validation import check_depth, check_poses
from ugg4d.runtime.errors import UserError

DEPTH = 4.0
WORLD = compute_se3_exp(np.array([30, -20, 5, 0.5, -0.9, 0.7]))
TWISTS = {
    "walk": [0.6, 0, 1.5, 0, 0.3, 0],
    "orbit": [-DEPTH, 0, 0, 0, 1, 0],
    "circle": [-6 * DEPTH, 0, 0, 0, 6, 0],
    "pan": [0, 0, 0, 0, 0.6, 0],
    "truck": [1, 0, 0, 0, 0, 0],
    "drive": [0, 0, 40, 0, 0, 0],
    "still": [0, 0, 0, 0, 0, 0],
}


def make_path(twist, count=20, jitter=0.0, seed=0):
    """Return a constant-velocity path with Gaussian pose noise of `jitter` degrees."""
    smooth = compute_se3_exp(np.linspace(0, 1, count)[:, None] * TWISTS.get(str(twist), twist))
    return smooth @ compute_se3_exp(np.random.default_rng(seed).normal(0, np.radians(jitter), (count, 6)))


def check_against_estimate(given, solved, noise=0.1):
    """Check `given` against `solved` with `noise` degrees of error, in another world frame and scale."""
    errors = np.random.default_rng(1).normal(0, np.radians(noise), (len(solved), 6)) * np.repeat([DEPTH, 1], 3)
    return check_poses(
        given, scale_translation(invert_poses(solved[0]) @ solved @ compute_se3_exp(errors), 0.3), 0.3 * DEPTH
    )


def roll_quaternions(c2w, shift):
    quaternions = np.roll(Rotation.from_matrix(c2w[:, :3, :3]).as_quat(), shift, 1)
    return make_poses(Rotation.from_quat(quaternions).as_matrix(), c2w[:, :3, 3])


@pytest.mark.parametrize("motion", ["walk", "orbit", "circle", "pan"])
@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (invert_poses, "world-to-camera, not camera-to-world$"),
        (lambda c2w: c2w @ OPENCV_TO_OPENGL, "if the camera axes .*OpenGL"),
        (lambda c2w: invert_poses(c2w @ OPENCV_TO_OPENGL), "world-to-camera.*OpenGL"),
        (lambda c2w: c2w[..., [2, 0, 1, 3]], "NED"),
        (lambda c2w: roll_quaternions(c2w, 1), "if the quaternions are w x y z"),
        (lambda c2w: roll_quaternions(invert_poses(c2w), -1), "world-to-camera.* quaternions are x y z w"),
    ],
)
def test_pose_convention_error_is_rejected_with_its_cause(motion, corrupt, cause):
    true = make_path(motion, jitter=1.5)
    with pytest.raises(UserError, match=cause):
        check_against_estimate(corrupt(WORLD @ true), true)


def test_convention_error_is_rejected_on_noiseless_orbit():
    with pytest.raises(UserError, match="OpenGL"):
        check_against_estimate(WORLD @ make_path("orbit") @ OPENCV_TO_OPENGL, make_path("orbit"))


@pytest.mark.parametrize("motion", TWISTS)
@pytest.mark.parametrize("count", [1, 2, 5, 300])
def test_correct_poses_give_no_findings(motion, count):
    true = make_path(motion, count, jitter=0.5)
    given = scale_translation(WORLD @ true, 1000)
    given[3::7] = np.nan
    assert check_against_estimate(given, true, noise=0.3) == []


MIRROR = np.diag([-1.0, -1, 1, 1])


@pytest.mark.parametrize(
    ("true", "solved"),
    [
        pytest.param(make_path("still", jitter=0.2), make_path("orbit", jitter=0.2), id="turntable"),
        pytest.param(make_path("orbit"), make_path("still"), id="turntable, posed by the object"),
        pytest.param(
            make_path("walk", jitter=1),
            scale_translation(make_path("walk", jitter=1), -0.3),
            id="faster object in view",
        ),
        pytest.param(make_path("drive"), scale_translation(make_path("drive"), -0.1), id="behind a faster lorry"),
        pytest.param(make_path("orbit"), MIRROR @ make_path("orbit") @ MIRROR, id="depth reversal"),
        pytest.param(make_path("truck"), make_path([0, 0, 0, 0, 1 / DEPTH, 0]), id="translation solved as rotation"),
        pytest.param(make_path("pan"), make_path([0, 0, 0, 0, 1.2, 0]), id="a wrong focal length"),
        pytest.param(make_path("pan", 2), invert_poses(make_path("pan", 2)), id="two frames"),
    ],
)
def test_correct_poses_are_kept_despite_wrong_estimate(true, solved):
    assert {finding.code for finding in check_against_estimate(WORLD @ true, solved)} <= {
        "poses-misread",
        "poses-contradicted",
    }


def test_correct_poses_are_kept_despite_unrelated_estimates():
    rng, codes = np.random.default_rng(0), []
    for seed in range(60):
        twists = rng.normal(0, [1, 0.2, 1, 0.05, 0.3, 0.02], (2, 6))
        true, solved = (make_path(twist, 2 + seed % 8, seed % 2, seed + 99 * i) for i, twist in enumerate(twists))
        codes += [finding.code for finding in check_against_estimate(WORLD @ true, solved)]
    assert len(codes) > 30
    assert "poses-contradicted" in codes


def test_inconclusive_convention_error_is_reported_with_its_cause():
    true = WORLD @ make_path("drive")
    given = true @ OPENCV_TO_OPENGL
    [finding] = check_against_estimate(given, make_path("drive"))
    assert finding.code == "poses-misread"
    # The cause is a value in the message, which the code does not carry.
    assert next(cause for cause, c2w in iterate_pose_corrections(given) if np.allclose(c2w, true)) in finding.message


@pytest.fixture(scope="module")
def depth():
    return procedural_clip(3, frames=3, size=(160, 120)).depth


def simulate_estimate(maps):
    """Downsample and rescale `maps`, and add smooth errors of 15%."""
    errors = np.random.default_rng(0).normal(0, 0.15, (len(maps), 5, 6))
    resize = lambda values: cv2.resize(values, (56, 42), interpolation=cv2.INTER_CUBIC)  # noqa: E731
    return [0.3 * resize(values) * np.exp(resize(error)) for values, error in zip(maps, errors, strict=True)]


def drop_samples(maps, fraction):
    return maps * (np.random.default_rng(0).random(maps.shape) < fraction)


@pytest.mark.parametrize("fraction", [1, 0.02])
@pytest.mark.parametrize("normalised", [False, True])
def test_disparity_is_rejected(depth, fraction, normalised):
    disparity = 1 / depth
    if normalised:
        disparity = np.round(65535 * (disparity - disparity.min()) / np.ptp(disparity))
    with pytest.raises(UserError, match="disparity"):
        check_depth(drop_samples(disparity, fraction), simulate_estimate(depth))


@pytest.mark.parametrize("fraction", [1, 0.02, 1e-4, 0])
def test_correct_depth_gives_no_findings(depth, fraction):
    assert check_depth(drop_samples(1000 * depth, fraction), simulate_estimate(depth)) == []


def test_single_column_of_disparity_is_only_reported(depth):
    line = (np.arange(depth.shape[2]) == 80) / depth
    assert check_depth(line, simulate_estimate(depth))[0].code == "depth-contradicted"


@pytest.mark.parametrize("relief", [lambda x, y: x + y, lambda x, y: 2 * abs(x) + 0 * y], ids=["slope", "corner"])
def test_depth_reversal_of_planar_scene_is_only_reported(relief):
    shape = relief(*np.meshgrid(np.linspace(-1, 1, 80), np.linspace(-1, 1, 60)))[None]
    assert check_depth(1 / (1 + 0.3 * shape), 1 / (1 - 0.3 * shape))[0].code == "depth-contradicted"


def test_planar_depth_of_scene_with_pictorial_depth_is_accepted(depth):
    wall = 2 + 0.01 / depth
    assert check_depth(wall, simulate_estimate(depth)) == []
