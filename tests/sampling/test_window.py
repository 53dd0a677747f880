from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.tiny_release import load_golden, load_golden_model
from ugg4d import Observation, UserError
from ugg4d.geometry.camera_paths import DepthRange, create_named_path
from ugg4d.geometry.projection import make_intrinsics, make_pixel_centres
from ugg4d.model.presets import PRESETS
from ugg4d.model.release import create_release_config
from ugg4d.options import LoadOptions, SamplingOptions
from ugg4d.runtime.workload import scale_workload
from ugg4d.sampling.tasks import get_task_name, resolve_settings
from ugg4d.sampling.window import Window

TWO_STEPS = SamplingOptions(steps=2)


@pytest.fixture(scope="module")
def video():
    return load_golden("sampler")["video"]


@pytest.mark.parametrize("length", [1, 2, 3, 7])
def test_clip_of_any_length_keeps_every_frame(video, length):
    window = Window(load_golden_model(), Observation(video[:length]), TWO_STEPS)
    sample = next(window.draw_samples())
    assert sample.depth.shape == (length, 64, 96)
    assert np.isfinite(sample.depth).all()
    assert sample.c2w.shape == (length, 4, 4)
    np.testing.assert_allclose(sample.c2w[0], np.eye(4), atol=1e-9)


def test_depth_outside_centre_crop_is_unknown_unless_whole_frame(video):
    portrait = Observation(video[:2].transpose(0, 2, 1, 3))
    cropped = Window(load_golden_model(), portrait, TWO_STEPS)
    known_rows = next(cropped.draw_samples()).depth[0].all(1)
    assert known_rows.mean() == pytest.approx(4 / 9, abs=0.01)
    assert known_rows[len(known_rows) // 2] and not known_rows[0] and not known_rows[-1]
    messages = {finding.code: finding.message for finding in cropped.findings}
    assert "--whole-frame" in messages["centre-crop"]

    whole = Window(load_golden_model(), portrait, replace(TWO_STEPS, whole_frame=True))
    assert whole.view.size == (64, 96)
    assert next(whole.draw_samples()).depth.all()
    assert "centre-crop" not in [finding.code for finding in whole.findings]


def test_untrained_task_is_reported(video):
    trained = Window(load_golden_model(), Observation({0: video[0]}, length=2), TWO_STEPS)
    untrained = Window(load_golden_model(), Observation({1: video[1]}, length=2), TWO_STEPS)
    assert trained.findings == []
    assert Window(load_golden_model(), Observation({0: video[0], 5: video[1]}), TWO_STEPS).findings == []
    assert [finding.code for finding in untrained.findings] == ["untrained-task"]


def test_samples_are_reproducible_and_independent_of_batching(video):
    def create_window():
        return Window(load_golden_model(), Observation(video[:2]), replace(TWO_STEPS, seed=5, samples=3))

    unbatched, repeated = ([sample.latents["ray"] for sample in create_window().draw_samples()] for _ in range(2))
    assert torch.equal(torch.cat(unbatched), torch.cat(repeated))
    assert not torch.allclose(unbatched[0], unbatched[1], atol=0.1)
    torch.testing.assert_close(
        create_window().create_sampler(range(3)).run()["ray"], torch.cat(unbatched), atol=1e-4, rtol=0
    )


def test_expected_call_count_includes_samples_and_declared_workload(video, monkeypatch):
    runner, call_counts = load_golden_model().runner, []
    prepare = runner.prepare
    monkeypatch.setattr(runner, "prepare", lambda *inputs: call_counts.append(inputs[-1]) or prepare(*inputs))
    options = replace(TWO_STEPS, samples=3)
    with scale_workload(5), scale_workload(7):
        next(Window(load_golden_model(), Observation(video[:2]), options).draw_samples())
    next(Window(load_golden_model(), Observation(video[:2]), options).draw_samples())
    assert call_counts == [12 * 35, 12]


def test_image_pair_encodes_and_decodes_only_two_frames(video, monkeypatch):
    codec, lengths = load_golden_model().codec, []
    encode, decode = codec.encode_rgb, codec.decode_rgb
    monkeypatch.setattr(codec, "encode_rgb", lambda rgb: lengths.append(rgb.shape[1]) or encode(rgb))
    monkeypatch.setattr(codec, "decode_rgb", lambda latent: lengths.append(latent.shape[2]) or decode(latent))
    pair, options = Observation({0: video[0], 9: video[9]}), replace(TWO_STEPS, far_percentile=0)

    endpoints = next(Window(load_golden_model(), pair, options, observed_only=True).draw_samples()).depth

    assert lengths == [2, 2]
    whole = next(Window(load_golden_model(), pair, options).draw_samples()).depth
    np.testing.assert_allclose(1 / (1 + endpoints[[0, -1]]), 1 / (1 + whole[[0, -1]]), atol=0.01)
    assert not endpoints[1:-1].any()


def test_holes_in_input_depth_are_filled_before_encoding(video):
    wall = np.full((2, 64, 96), 3.0)
    holed = wall.copy()
    holed[:, 10:30, 20:50] = 0

    def encode_depth(depth):
        return Window(load_golden_model(), Observation(video[:2], depth=depth), TWO_STEPS).context.latents["depth"]

    assert torch.equal(encode_depth(holed), encode_depth(wall))


@pytest.mark.parametrize(
    ("frames", "cameras", "depth", "name"),
    [
        ("1111", "0000", "0000", "all"),
        ("1001", "1111", "0000", "ends+cameras"),
        ("1000", "0000", "1111", "first+depth"),
        ("0100", "1000", "0000", "some+some-cameras"),
        ("0000", "0000", "0000", "none"),
    ],
)
def test_task_name_encodes_known_inputs(frames, cameras, depth, name):
    assert get_task_name(*(np.array([digit == "1" for digit in flags]) for flags in (frames, cameras, depth))) == name


@pytest.mark.parametrize(
    ("preset", "task", "options", "expected"),
    [
        ("exact", "all", {}, (40, 3.0, 1.0, 0.0)),
        ("exact", "first+cameras", {}, (40, 0.9, 1.5, 0.0)),
        ("exact", "ends+cameras", {}, (60, 0.7, 1.5, 0.0)),
        ("exact", "none", {"history_guidance": 2.0}, (40, 3.0, 0.0, 5.0)),
        ("fast", "ends+cameras", {}, (20, 0.7, 1.5, 0.0)),
        ("fastest", "ends+cameras", {}, (8, 0.7, 0.0, 0.0)),
        ("fastest", "all", {"steps": 30}, (30, 3.0, 0.0, 0.0)),
    ],
)
def test_settings_precedence_is_options_then_preset_then_task(preset, task, options, expected):
    inference = PRESETS[preset].apply(create_release_config().inference)
    settings = resolve_settings(inference, task, SamplingOptions(**options), has_prompt=True)
    assert (settings.steps, settings.shift, settings.history_guidance, settings.text_guidance) == expected
    assert settings.samples == 1


def test_invalid_options_are_rejected(video):
    with pytest.raises(UserError, match="nothing to start from"):
        Window(load_golden_model(), Observation(length=2), TWO_STEPS)
    with pytest.raises(UserError, match="text guidance needs a prompt"):
        Window(load_golden_model(), Observation(video[:2]), replace(TWO_STEPS, text_guidance=2.0))
    with pytest.raises(UserError, match="ray_decoding must be one of own, averaged"):
        SamplingOptions(ray_decoding="average")
    with pytest.raises(UserError, match="precision must be one of"):
        LoadOptions(precision="half")
    with pytest.raises(UserError, match="history_guidance"):
        SamplingOptions(history_guidance=float("nan"))


@pytest.fixture(params=["nano", "release"])
def model(request):
    return request.getfixturevalue("nano").model if request.param == "nano" else load_golden_model()


def test_encoded_rays_decode_to_input_cameras(model, video):
    c2w, _ = create_named_path(
        "spiral", 6, DepthRange(near=3.0, subject=5.0, far=9.0, inverse_depth_step=0.0, field_size=1.0)
    )
    intrinsics = make_intrinsics(100, (video.shape[2], video.shape[1]))
    window = Window(model, Observation({0: video[0]}, c2w=c2w, intrinsics=intrinsics), TWO_STEPS, scene_depth=5.0)
    [decoded] = window.to_samples(window.context.latents, [0])
    np.testing.assert_allclose(decoded.c2w, c2w, atol=2e-3)


@pytest.mark.parametrize("size", [(1920, 1080), (1242, 375), (333, 501)])
def test_viewport_maps_marker_to_frame_pixel(model, size):
    centre = np.multiply(size, (0.45, 0.55))
    blob = np.exp(-np.square((make_pixel_centres(size) - centre) / (0.06 * min(size))).sum(-1))
    view = model.codec.get_viewport(size)
    prepared = model.codec.prepare_image(np.dstack([(255 * blob).round().astype(np.uint8)] * 3), view)[0] + 1
    centroid = np.average(make_pixel_centres(view.size).reshape(-1, 2), 0, np.asarray(prepared).astype(float).ravel())
    np.testing.assert_allclose(view.to_frame @ [*centroid, 1], [*centre, 1], atol=0.1)
