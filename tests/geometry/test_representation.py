"""Round trips of cameras and depth through the model's representation."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tiny_release import load_golden_model
from ugg4d.geometry.depth_encoding import decode_depth, encode_depth
from ugg4d.geometry.intrinsics_fit import fit_rotations_and_intrinsics
from ugg4d.geometry.poses import (
    compute_rotation_angle,
    invert_poses,
    make_poses,
    normalise_vectors,
    scale_translation,
    to_rotation_matrix,
)
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.geometry.viewport import Viewport
from ugg4d.model.config import CodecConfig
from ugg4d.model.patch_codec import PatchCodec

FRAMES = 6
SIZES = {"patch": (224, 168), "wan": (384, 288)}

codecs = pytest.mark.parametrize("kind", list(SIZES))
seeds = st.integers(0, 2**32 - 1)
image_sizes = st.sampled_from([(1920, 1080), (1080, 1920), (1242, 375), (641, 479)])
quick = settings(max_examples=8, deadline=None, derandomize=True, database=None)


def make_random_poses(rng):
    """Return independent random poses, including backward-facing ones."""
    rotations = np.stack([to_rotation_matrix(rng.normal(size=3) * 2) for _ in range(FRAMES)])
    c2w = make_poses(rotations, rng.normal(size=(FRAMES, 3)) * 10 ** rng.uniform(-1, 2))
    return invert_poses(c2w[0]) @ c2w


def run_round_trip(kind, c2w, intrinsics, image_size, *, shared=True, noise=None):
    size = SIZES[kind]
    codec = load_golden_model().codec if kind == "wan" else PatchCodec(CodecConfig(kind, size, 9), torch.device("cpu"))
    view = Viewport.from_centre_crop(image_size, size) if kind == "wan" else codec.get_viewport(image_size)
    view_intrinsics = codec.to_device(view.from_frame @ intrinsics)
    unit = codec.compute_length_unit(None, (codec.to_device(c2w), view_intrinsics), view.size)
    latent = codec.encode_cameras(
        codec.to_device(scale_translation(c2w, 1 / unit))[None], view_intrinsics[None], view.size
    )[0]
    if noise is not None:
        latent += codec.to_device(noise(latent.shape))
    poses, decoded_intrinsics = codec.decode_cameras(latent, view, shared=shared)
    return scale_translation(poses, unit), decoded_intrinsics


@codecs
@pytest.mark.parametrize("zoom", [False, True])
@quick
@given(seed=seeds, image_size=image_sizes)
def test_random_cameras_round_trip(kind, zoom, seed, image_size):
    rng = np.random.default_rng(seed)
    c2w = make_random_poses(rng)
    focals = np.resize(rng.uniform(0.5, 3, FRAMES if zoom else 1), FRAMES) * max(image_size)
    intrinsics = np.stack([make_intrinsics(focal, image_size) for focal in focals])

    poses, decoded_intrinsics = run_round_trip(kind, c2w, intrinsics, image_size, shared=not zoom)

    assert compute_rotation_angle((invert_poses(c2w) @ poses)[:, :3, :3]).max() < 0.01
    np.testing.assert_allclose(poses[:, :3, 3], c2w[:, :3, 3], atol=1e-3 * np.abs(c2w[:, :3, 3]).max())
    np.testing.assert_allclose(decoded_intrinsics, intrinsics, rtol=1e-3)


def test_wan_codec_keeps_off_centre_principal_point_and_non_square_pixels():
    intrinsics = np.tile([[500.0, 0, 290], [0, 540, 265], [0, 0, 1]], (FRAMES, 1, 1))
    _, decoded_intrinsics = run_round_trip("wan", make_random_poses(np.random.default_rng(0)), intrinsics, (640, 480))
    np.testing.assert_allclose(decoded_intrinsics, intrinsics, rtol=1e-3)


@codecs
@quick
@given(seed=seeds)
def test_shared_focal_is_within_one_percent_from_noisy_rays(kind, seed):
    rng, image_size = np.random.default_rng(seed), (640, 480)
    intrinsics = np.tile(make_intrinsics(rng.uniform(400, 700), image_size), (FRAMES, 1, 1))

    _, decoded_intrinsics = run_round_trip(
        kind, make_random_poses(rng), intrinsics, image_size, noise=lambda shape: rng.normal(0, 0.02, shape)
    )

    assert (decoded_intrinsics == decoded_intrinsics[0]).all()
    np.testing.assert_allclose(np.diag(decoded_intrinsics[0]), np.diag(intrinsics[0]), rtol=0.01)


def test_shared_intrinsics_minimise_the_robust_error_as_scipy_does():
    from scipy.optimize import least_squares
    from scipy.spatial.transform import Rotation

    rng, size = np.random.default_rng(0), (384, 288)
    pixels, truth = rng.uniform(0, size, (150, 2)), [300.0, 320, 180, 150]

    def compute_rays(values):
        local = np.c_[(pixels - values[2:4]) / values[:2], np.ones(len(pixels))]
        return normalise_vectors(local) @ Rotation.from_rotvec(np.reshape(values[4:], (-1, 3))).as_matrix().mT

    start = np.r_[truth, rng.normal(0, 0.5, 9)]
    noise = rng.normal(0, 1, (3, 150, 3)) * np.where(rng.random((3, 150, 1)) < 0.1, 0.3, 0.005)
    rays = normalise_vectors(compute_rays(start) + noise)
    expected = least_squares(lambda x: (compute_rays(x) - rays).ravel(), start, loss="soft_l1", f_scale=0.035).x

    _, intrinsics = fit_rotations_and_intrinsics(rays, pixels, size, camera_model="pinhole", shared=True)

    np.testing.assert_allclose(intrinsics[0, [0, 1, 0, 1], [0, 1, 2, 2]], expected[:4], atol=0.2)


@codecs
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_degenerate_rays_give_a_valid_camera(kind, shared, value):
    codec = (
        load_golden_model().codec
        if kind == "wan"
        else PatchCodec(CodecConfig(kind, SIZES[kind], 9), torch.device("cpu"))
    )
    view = codec.get_viewport((640, 480))
    c2w, decoded_intrinsics = codec.decode_cameras(
        torch.full(codec.get_latent_shapes(2, view.size)["ray"], value), view, shared=shared
    )
    assert np.isfinite(c2w).all() and np.isfinite(decoded_intrinsics).all()
    np.testing.assert_allclose(np.linalg.det(c2w), 1)
    assert (decoded_intrinsics[:, [0, 1], [0, 1]] > 0).all()


@given(st.floats(2e-3, 500))
@settings(quick, max_examples=50)
def test_depth_encoding_round_trips(depth):
    code = encode_depth(torch.tensor([depth]))
    assert -1 < code < 1
    assert decode_depth(code).item() == pytest.approx(depth, rel=1e-4)


def test_unknown_depth_encodes_as_far_and_decoding_is_finite():
    assert encode_depth(torch.tensor([0, -1, torch.nan, torch.inf])).tolist() == [-1] * 4
    depth = decode_depth(torch.tensor([-3.0, -1, 1, 3]))
    assert torch.isfinite(depth).all() and (depth > 0).all()


@quick
@given(image_size=image_sizes)
def test_pad_to_frame_agrees_with_viewport_transform(image_size):
    view = Viewport.from_centre_crop(image_size, (96, 64))
    marked = np.ones((64, 96), np.float32)
    marked[20, 70] = 2
    padded = view.pad_to_frame(marked)
    centre = (np.argwhere(padded == 2).mean(0)[::-1] + 0.5) * np.divide(image_size, padded.shape[::-1])
    np.testing.assert_allclose(view.from_frame @ [*centre, 1], [70.5, 20.5, 1], atol=1)
    assert (padded > 0).mean() == pytest.approx(view.coverage, abs=0.02)
