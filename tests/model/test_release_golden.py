"""The denoiser, encodings and camera decoding match the authors' golden vectors."""

import json

import numpy as np
import pytest
import torch

from tests.tiny_release import GOLDEN_DIRECTORY, assert_within, load_golden, load_golden_model
from ugg4d.geometry.depth_encoding import decode_depth, encode_depth
from ugg4d.geometry.poses import compute_rotation_angle, invert_poses, scale_translation
from ugg4d.geometry.rays import compute_ray_maps
from ugg4d.geometry.viewport import Viewport
from ugg4d.model import release
from ugg4d.model.transformer import Transformer
from ugg4d.model.wan_codec import unpack_averaged_rays

FULL_SIZE = (384, 288)


@pytest.fixture(scope="module")
def codec():
    return load_golden_model().codec


class MockTensorFiles:
    """A mock checkpoint that has shapes but no values, and records which tensors are read."""

    def __init__(self, shapes):
        self.shapes, self.names_read = shapes, set()

    def read(self, name):
        self.names_read.add(name)
        return torch.empty(self.shapes[name], device="meta")


def test_golden_keys_at_full_size_are_read_or_ignored_exactly(monkeypatch, tmp_path):
    keys = json.loads((GOLDEN_DIRECTORY / "release_keys.json").read_text())
    ignored = keys["unused_certain"] | keys["unused_inferred_from_file_size"] | keys["unused_likely"]
    files = MockTensorFiles(keys["used"] | ignored)
    monkeypatch.setattr(release, "TensorFiles", lambda path: files)

    config, weights = release.read_checkpoint(tmp_path / release.CHECKPOINT)

    assert config == release.create_release_config()
    with torch.device("meta"):
        expected = Transformer(config.transformer).state_dict()
    assert {name: x.shape for name, x in weights} == {name: x.shape for name, x in expected.items()}
    assert files.names_read == set(keys["used"])


@pytest.mark.parametrize("text", ["zero", "text"])
def test_golden_denoiser(text):
    data = {name: torch.from_numpy(array) for name, array in load_golden("denoiser").items()}
    latents = {name: data[name] for name in ("rgb", "ray", "depth")}
    levels = dict(zip(latents, (data["timesteps"] / 1000).chunk(3, 1), strict=True))
    within_length = torch.arange(7) < data["text_lengths"][:, None]
    prompt = data["text"] * within_length[..., None] if text == "text" else None

    velocity = load_golden_model().runner.prepare(latents, prompt)(latents, levels, tuple(latents))

    assert_within(velocity["rgb"], data[f"{text}_rgb"], 5e-5)
    assert_within(velocity["ray"], torch.cat([data[f"{text}_direction"], data[f"{text}_moment"]], 1), 5e-5)
    assert_within(velocity["depth"], data[f"{text}_depth"], 5e-5)


@pytest.mark.parametrize("shape", ["wide", "tall"])
def test_golden_frames_are_cropped_and_resized(codec, shape):
    data = load_golden("preprocess")
    video, indices = data[f"{shape}_video"], data[f"{shape}_indices"]
    view = Viewport.from_centre_crop(video.shape[2:0:-1], (32, 24))
    frames = torch.stack([codec.prepare_image(video[index], view) for index in indices])
    assert_within(frames, data[f"{shape}_frames"], 1e-5)


@pytest.mark.parametrize(("shape", "max_count"), [("wide", 50), ("tall", 6)])
def test_golden_frame_counts_are_the_longest_that_need_no_padding(codec, shape, max_count):
    # The authors round the frame count down. The codec rounds it up and pads, so that no frame is dropped.
    data = load_golden("preprocess")
    available = min(len(data[f"{shape}_video"]), max_count)
    unpadded = [count for count in range(1, available + 1) if codec.round_frame_count(count) == count]
    assert unpadded[-1] == len(data[f"{shape}_indices"])


def test_golden_depth_is_cropped_and_resized(codec):
    data = load_golden("preprocess")
    view = Viewport.from_centre_crop((101, 45), (32, 24))
    depth = torch.stack([codec.prepare_depth(frame, view) for frame in data["wide_depth"]])
    assert_within(encode_depth(depth / 4), data["wide_depth_image"], 1e-5)


@pytest.mark.parametrize("moments", ["large", "small"])
def test_golden_rays_and_depth_use_same_length_unit(codec, moments):
    data, size = load_golden("geometry"), (48, 32)
    c2w = invert_poses(data[f"{moments}_c2w"][0]) @ data[f"{moments}_c2w"]
    intrinsics, depth = codec.to_device(data["intrinsics"]), codec.to_device(data["depth"])

    unit = codec.compute_length_unit(depth, (codec.to_device(c2w), intrinsics), size)
    scaled = codec.to_device(scale_translation(c2w, 1 / unit))

    assert_within(unit, data[f"{moments}_scale"], 1e-5)
    assert_within(compute_ray_maps(scaled, intrinsics, size, (6, 4)), data[f"{moments}_raymaps"], 1e-5)
    assert_within(codec.encode_cameras(scaled[None], intrinsics[None], size), data[f"{moments}_ray_latent"], 1e-5)
    assert_within(encode_depth(depth / unit), data[f"{moments}_depth_image"], 1e-5)


def test_golden_depth_alone_is_scaled_by_its_median(codec):
    data = load_golden("geometry")
    depth = codec.to_device(data["depth"])
    unit = codec.compute_length_unit(depth, None, (48, 32))
    assert_within(unit, data["nocam_scale"], 1e-5)
    assert_within(encode_depth(depth / unit), data["nocam_depth_image"], 1e-5)


@pytest.mark.parametrize(("name", "percentile"), [("p2", 2), ("p10", 10), ("none", None)])
def test_golden_depth_decoding(name, percentile):
    data = load_golden("geometry")
    depth = decode_depth(torch.from_numpy(data["decode_input"]), percentile)
    np.testing.assert_allclose(depth, data[f"decode_{name}"], rtol=1e-4)


def test_golden_vae(codec):
    data = load_golden("vae")
    latents = codec.encode_rgb(codec.to_device(data["video"]).permute(0, 3, 1, 2)[None] / 127.5 - 1)
    assert_within(latents, data["latents"], 5e-5)
    assert_within(codec.decode_rgb(codec.to_device(data["latents"])).transpose(1, 2), data["decoded"], 5e-5)


@pytest.fixture(scope="module", params=["clean", "noisy"])
def rays(request):
    """The ray latent, the authors' decodings of it, and the ground-truth poses in the clip's length unit."""
    data, errors = load_golden("cameras"), json.loads((GOLDEN_DIRECTORY / "cameras_errors.json").read_text())
    prefix = f"{request.param}_"
    case = {name.removeprefix(prefix): value for name, value in (data | errors).items() if prefix in name}
    errors = {f"{method}_errors": case.pop(method) for method in ("per_frame", "own_channels_not_official")}
    truth = scale_translation(invert_poses(data["true_c2w"][0]) @ data["true_c2w"], 1 / data["scale"])
    return case | errors | {"latent": torch.from_numpy(case["ray_latent"][0]).float(), "truth": truth}


def compute_rms_degrees(c2w, truth):
    return np.sqrt(np.mean(compute_rotation_angle((invert_poses(truth) @ c2w)[:, :3, :3]) ** 2))


def test_golden_averaged_rays(rays):
    assert_within(unpack_averaged_rays(rays["latent"], FULL_SIZE)[..., ::32, ::32], rays["rays_every_32px"], 1e-5)


def test_golden_cameras_with_shared_intrinsics(codec, rays):
    c2w, intrinsics = codec.decode_cameras(
        rays["latent"], Viewport.from_full_frame(FULL_SIZE, FULL_SIZE), averaged=True
    )
    assert_within(c2w, rays["shared_c2w"], 1e-4)
    assert_within(intrinsics, rays["shared_intrinsics"], 0.05)


def test_golden_cameras_with_intrinsics_for_each_frame(codec, rays):
    view = Viewport.from_full_frame(FULL_SIZE, FULL_SIZE)
    c2w, intrinsics = codec.decode_cameras(rays["latent"], view, shared=False, averaged=True)
    reference_scale = 24.935894012451172  # the authors' code multiplies these centres by it
    assert_within(c2w[:, :3, 3] * reference_scale, rays["per_frame_c2w"][:, :3, 3], 1e-3)
    # The authors' rotations and intrinsics come from RANSAC, so only the errors are comparable.
    reference = rays["per_frame_errors"]
    assert compute_rms_degrees(c2w, rays["truth"]) < 1.01 * reference["rotation_rms_deg"]
    assert np.median(intrinsics[:, 0, 0]) == pytest.approx(reference["fx"], rel=0.01)


def test_golden_cameras_from_per_frame_channels(codec, rays):
    c2w, intrinsics = codec.decode_cameras(rays["latent"], Viewport.from_full_frame(FULL_SIZE, FULL_SIZE))
    reference = rays["own_channels_not_official_errors"]
    assert compute_rms_degrees(c2w, rays["truth"]) < 1.1 * reference["rotation_rms_deg"]
    assert intrinsics[0, 0, 0] == pytest.approx(reference["fx"], rel=1e-3)
