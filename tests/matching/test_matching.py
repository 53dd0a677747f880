import cv2
import numpy as np
import pytest

from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.matching.feature_matching import expand_matches, match_features
from ugg4d.matching.flow_chain import build_flow_chain
from ugg4d.matching.geometric_verification import FeatureMatcher
from ugg4d.matching.optical_flow import compose_flows, compute_flow_magnitude, resize_flow
from ugg4d.matching.patch_tracking import PatchImage, match_points, select_grid_points
from ugg4d.matching.resized_frames import resize_frames
from ugg4d.matching.sift import detect_features
from ugg4d.progress import Progress
from ugg4d.runtime.stack import Stack

SIZE = (384, 240)


def make_texture():
    rng = np.random.default_rng(0)
    octaves = [
        cv2.resize(rng.normal(size=(240 // k, 384 // k)), SIZE, interpolation=cv2.INTER_CUBIC) for k in (3, 8, 24)
    ]
    return (128 + 25 * sum(octaves)).clip(0, 255).astype(np.uint8)


def warp_by_similarity(image, degrees, zoom, shift):
    """Return `image` warped by a known similarity, and the exact flow."""
    matrix = cv2.getRotationMatrix2D((192, 120), degrees, zoom) + np.array([[0, 0, shift[0]], [0, 0, shift[1]]])
    indices = make_pixel_centres(SIZE) - 0.5
    flow = (indices @ matrix[:, :2].T + matrix[:, 2] - indices).astype(np.float32)
    return cv2.warpAffine(image, matrix, SIZE, flags=cv2.INTER_CUBIC), flow


@pytest.mark.parametrize(("error", "search"), [(1.0, False), (3.0, True)])
def test_patch_tracking_is_subpixel_accurate_under_exposure_change(error, search):
    first = make_texture()
    second, flow = warp_by_similarity(first, 12, 1.15, (3.3, -2.6))
    points = select_grid_points(first)
    initial_flow = resize_flow(flow + np.float32(error), (192, 120))
    matches = match_points(
        PatchImage(first), PatchImage((0.7 * second + 20).astype(np.uint8)), points, initial_flow, search=search
    )
    valid = matches.valid
    expected = points + flow[points[:, 1].astype(int), points[:, 0].astype(int)]
    assert valid.mean() > 0.55
    assert np.quantile(np.linalg.norm(matches.target[valid] - expected[valid], axis=1), 0.8) < 0.1


def test_edge_match_is_precise_only_across_the_edge():
    stripes = np.tile((128 + 80 * np.sin(np.arange(384) / 3)).astype(np.uint8), (240, 1))
    matches = match_points(*[PatchImage(stripes)] * 2, select_grid_points(stripes), np.zeros((120, 192, 2), np.float32))
    across, _, along = np.median(matches.whiteners[matches.valid], axis=0)
    assert across > 50 * along


def test_aliased_edge_is_not_a_corner():
    x, y = make_pixel_centres((768, 480)).transpose(2, 0, 1)
    edge = cv2.resize(np.where(y > 0.4 * x + 80, 200, 40).astype(np.uint8), SIZE, interpolation=cv2.INTER_AREA)
    matches = match_points(*[PatchImage(edge)] * 2, select_grid_points(edge), np.zeros((120, 192, 2), np.float32))
    assert matches.valid.sum() > 40
    assert matches.is_corner(0.7).sum() < 0.1 * matches.valid.sum()


def test_features_guide_flow_through_large_rotation():
    first = make_texture()
    second, flow = warp_by_similarity(first, 50, 1.0, (30, 0))
    views = resize_frames(Stack.wrap([np.dstack([image] * 3) for image in (first, second)]), Progress())
    chain = build_flow_chain(views, FeatureMatcher(views), True, Progress())
    error = compute_flow_magnitude(chain.compute_flow(0, 1) - resize_flow(flow, views.get_map_size(0)))
    assert np.median(error[40:80, 60:120]) < 0.3


def test_chained_flows_compose():
    _, once = warp_by_similarity(make_texture(), 5, 1.0, (0, 0))
    _, twice = warp_by_similarity(make_texture(), 10, 1.0, (0, 0))
    np.testing.assert_allclose(compose_flows(once, once)[40:-40, 40:-40], twice[40:-40, 40:-40], atol=0.01)


def test_approximate_matching_agrees_with_exact_matching(monkeypatch):
    first = make_texture()
    features = detect_features(first), detect_features(warp_by_similarity(first, 20, 1.2, (5, 3))[0])
    results = []
    for limit in (0, np.inf):
        monkeypatch.setattr("ugg4d.matching.feature_matching._MAX_EXACT_COMPARISONS", limit)
        results.append(set(map(tuple, match_features(*features, first.size).tolist())))
    assert len(results[0] & results[1]) > max(100, 0.93 * len(results[0] | results[1]))


def compute_match_errors(first, second, index_pairs, flow):
    source, target = first.points[index_pairs[:, 0]], second.points[index_pairs[:, 1]]
    x, y = source.astype(int).T
    return np.linalg.norm(source + flow[y, x] - target, axis=1)


@pytest.mark.parametrize("polarity", [1, -1])
@pytest.mark.parametrize("sigma", [1.5, 4.0, 11.0])
def test_sift_recovers_blob_centre_and_scale(sigma, polarity):
    centre = (150.3, 101.8)
    bump = np.exp(-np.square(make_pixel_centres(SIZE) - centre).sum(-1) / (2 * sigma**2))
    x, y, diameter, _, dark = detect_features(np.rint(128 - 120 * polarity * bump).astype(np.uint8)).keypoints[0]
    assert np.hypot(x - centre[0], y - centre[1]) < 0.05 * sigma
    # The difference of Gaussians peaks where the blob's sigma is the geometric mean of the two.
    assert diameter == pytest.approx(2 * sigma / 2 ** (1 / 6), rel=0.1)
    assert dark == polarity


def test_sift_matches_opencv_in_position_scale_and_orientation():
    actual = detect_features(make_texture()).keypoints
    expected = [
        keypoint
        for keypoint in cv2.SIFT_create(300, enable_precise_upscale=True).detect(make_texture())
        if keypoint.size > 3
    ]
    shared = [
        (
            (np.linalg.norm(actual[:, :2] - 0.5 - keypoint.pt, axis=1) < 0.15 * keypoint.size)
            & (abs(np.log(actual[:, 2] / keypoint.size)) < 0.2)
            & (np.cos(actual[:, 3] - np.radians(keypoint.angle)) > 0.95)
        ).any()
        for keypoint in expected
    ]
    assert len(shared) > 50
    assert np.mean(shared) > 0.7


@pytest.mark.parametrize(("degrees", "zoom"), [(0, 1.0), (47, 1.3), (170, 0.7)])
def test_feature_matching_is_invariant_to_rotation_and_scale(degrees, zoom):
    image, flow = warp_by_similarity(make_texture(), degrees, zoom, (5, 3))
    features = detect_features(make_texture()), detect_features(image)
    errors = compute_match_errors(*features, match_features(*features, image.size), flow)
    assert len(errors) > 250
    assert np.mean(errors < 1.5) > 0.95


@pytest.mark.parametrize("shape", [(1, 1), (7, 300), (96, 96)])
def test_a_blank_or_tiny_image_has_no_features(shape):
    assert [values.shape for values in detect_features(np.full(shape, 90, np.uint8))] == [(0, 5), (0, 128)]


def test_expand_matches_adds_inliers():
    image, flow = warp_by_similarity(make_texture(), 30, 1.2, (5, 3))
    features = detect_features(make_texture()), detect_features(image)
    seeds = match_features(*features, image.size)[::30]
    expanded = expand_matches(*features, seeds, image.size)
    assert len(expanded) > 10 * len(seeds)
    assert np.mean(compute_match_errors(*features, expanded, flow) < 1.5) > 0.85
    assert all(len(np.unique(indices)) == len(expanded) for indices in expanded.T)


@pytest.mark.parametrize(("turntable", "shift"), [(False, 0), (True, 12)])
def test_turntable_mode_drops_stationary_matches(turntable, shift):
    first = make_texture()
    second = first.copy()
    second[80:160, 140:240] = first[80:160, 128:228]
    views = resize_frames(Stack.wrap([np.dstack([image] * 3) for image in (first, second)]), Progress())
    matches = FeatureMatcher(views, turntable=turntable).get_matches(0, 1)
    assert np.median(matches.target - matches.source, 0) == pytest.approx((shift, 0), abs=0.2)


def test_reordered_matcher_maps_frame_indices():
    images = make_texture(), warp_by_similarity(make_texture(), 0, 1.0, (12, 0))[0]
    matcher = FeatureMatcher(resize_frames(Stack.wrap([np.dstack([image] * 3) for image in images]), Progress()))
    swapped = matcher.reorder(np.array([1, 0]))
    assert len(swapped.get_index_pairs(0, 1)) > 100
    np.testing.assert_array_equal(swapped.get_index_pairs(0, 1), matcher.get_index_pairs(1, 0))
