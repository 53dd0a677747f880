import cv2
import numpy as np
import pytest

from ugg4d.depth.propagation import GreyView
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.division_model import compute_distorted_flow
from ugg4d.geometry.poses import make_poses
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.imaging.matting import upsample_matte
from ugg4d.matching.optical_flow import warp_image
from ugg4d.model.motion import INPUT_CHANNELS
from ugg4d.runtime.stack import Stack
from ugg4d.segmentation.motion_context import CONTEXT_CHANNELS, AppearanceContext, warp_context
from ugg4d.segmentation.motion_cues import CUE_CHANNELS, IMAGE_CHANNELS, FlowNeighbour, compute_motion_cues
from ugg4d.segmentation.object_completion import propose_static_parts
from ugg4d.segmentation.object_tracks import find_verified_regions, keep_verified_tracks

SIZE, INTERIOR = (96, 64), np.s_[12:-12, 16:-16]
RESIDUAL, ACROSS_EPIPOLAR_LINE, DEPTH_EXCESS = IMAGE_CHANNELS + np.array([0, 2, 8])
OBJECT, DOOR = np.s_[10:30, 10:25], np.s_[5:35, 40:55]


def compute_wall_cues(true_depth, distortion=0.0):
    """The camera steps sideways before a textured wall, which the model puts at depth 4."""
    poses = make_poses(np.tile(np.eye(3), (2, 1, 1)), np.array([[0, 0, 0], [0.2, 0, 0]]))
    first, second = (Camera(c2w, make_intrinsics(80, SIZE), SIZE) for c2w in poses)
    depth = np.full(SIZE[::-1], true_depth, np.float32)
    flows = [compute_distorted_flow(a, b, depth, distortion, distortion) for a, b in ((first, second), (second, first))]
    grey = cv2.resize(np.random.default_rng(0).integers(0, 255, (16, 24), np.uint8), SIZE)
    neighbour = FlowNeighbour(GreyView(warp_image(grey, flows[1]), second, distortion), *flows)
    return compute_motion_cues(GreyView(grey, first, distortion), cv2.merge([grey] * 3), 0 * depth + 4, [neighbour])


def test_cues_and_context_fill_the_network_input():
    assert CUE_CHANNELS + CONTEXT_CHANNELS == INPUT_CHANNELS


@pytest.mark.parametrize("distortion", [0.0, -0.3])
def test_static_scene_has_no_residual(distortion):
    cues = compute_wall_cues(4, distortion)
    assert not cues.unexplained.any()
    np.testing.assert_allclose(cues.channels[RESIDUAL], 0, atol=1e-3)


def test_motion_along_epipolar_lines_shows_as_excess_inverse_depth():
    cues = compute_wall_cues(2)
    np.testing.assert_allclose(cues.channels[ACROSS_EPIPOLAR_LINE], 0, atol=1e-3)
    np.testing.assert_allclose(np.expm1(cues.channels[DEPTH_EXCESS]) / 4, 4 / 2 - 1, rtol=0.02)
    assert cues.unexplained[INTERIOR].mean() > 0.9


def test_appearance_context_transfers_motion_to_a_frame_in_which_the_object_pauses():
    rng = np.random.default_rng(0)
    wall, animal = rng.normal(size=(2, 32))
    features, probabilities = np.tile(wall, (5, 10, 15, 1)), np.zeros((5, 40, 60), np.float32)
    features[:, 2:7, 3:7], probabilities[[0, 1, 3, 4], 8:28, 12:28] = animal, 1
    features = (features + 0.2 * rng.normal(size=features.shape)).astype(np.float32)
    context = warp_context((40, 60), [], [])
    AppearanceContext(Stack.wrap(features), Stack.wrap(probabilities)).fill_context(context, 2)
    for channel in context[[3, 5]]:
        assert channel[12:24, 16:24].min() > 0.5 and channel[:, 36:].max() < -0.5


def verify_objects(frames_with_evidence):
    probabilities, unexplained = np.zeros((6, 40, 60), np.float32), np.zeros((6, 40, 60), bool)
    probabilities[(slice(None), *OBJECT)] = probabilities[(slice(None), *DOOR)] = 0.9
    unexplained[(frames_with_evidence, *OBJECT)] = True
    no_flow = np.zeros((40, 60, 2), np.float32)
    verified = [find_verified_regions(*frame, 0.002, 0.5) for frame in zip(probabilities, unexplained, strict=True)]
    return np.asarray(keep_verified_tracks(Stack.wrap(probabilities), Stack.wrap(verified), lambda _: no_flow, True))


def test_whole_track_is_kept_if_flow_verifies_part_of_it():
    expected = np.zeros((6, 40, 60), np.float32)
    expected[(slice(None), *OBJECT)] = 0.9
    np.testing.assert_array_equal(verify_objects([3, 4]), expected)


def test_evidence_in_isolated_frames_is_rejected():
    assert not verify_objects([1, 4]).any()


def test_resting_body_is_proposed_but_a_separate_duplicate_is_not():
    rng = np.random.default_rng(0)
    wall, animal, head = rng.normal(size=(3, 32))
    features, probabilities = np.tile(wall, (3, 24, 32, 1)), np.zeros((3, 24, 32), np.float32)
    features[:, 3:12, 3:9] = features[:, 3:12, 14:20] = animal
    features[:, 3:6, 3:9], probabilities[:, 3:6, 3:9] = animal + 0.5 * head, 1
    proposals = np.asarray(propose_static_parts(*map(Stack.wrap, (features, 1 + 0 * probabilities, probabilities))))
    assert proposals[:, 3:12, 3:9].min() > 0.5 and (proposals > 0).sum() == 3 * 9 * 6


def test_matte_follows_the_colour_edge_between_map_pixels():
    alpha = np.zeros((128, 128), np.float32)
    cv2.circle(alpha, (63, 61), 37, 1.0, -1)
    image = (40 * alpha[..., None] + (1 - alpha[..., None]) * (200, 180, 90)).astype(np.uint8)
    probability = cv2.GaussianBlur(cv2.resize(alpha, (32, 32), interpolation=cv2.INTER_AREA), (0, 0), 0.7)
    plain_error = np.abs(cv2.resize(probability, (128, 128)) - alpha).sum()
    assert np.abs(upsample_matte(probability, image) - alpha).sum() < plain_error / 4
