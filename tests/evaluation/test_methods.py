import sys
from urllib.error import URLError

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ugg4d import Pipeline, UserError
from ugg4d.data import open_dataset, write_clip
from ugg4d.data.procedural import procedural_clip
from ugg4d.evaluation import evaluate
from ugg4d.evaluation.image_metrics import ImageMetrics, compute_ssim
from ugg4d.evaluation.metrics import compute_two_view_errors
from ugg4d.sampling.window import Window

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def small_pipeline():
    """nano at a sixth of its default pixel count."""
    return Pipeline.load("nano", device="cpu", frame_size=(112, 56))


def test_search_rows_use_the_same_candidates(small_pipeline, clips, tmp_path, monkeypatch):
    window_indices, draw_samples = [], Window.draw_samples
    monkeypatch.setattr(
        Window, "draw_samples", lambda window: window_indices.append(window.index) or draw_samples(window)
    )
    options = {"task": "pose", "sparse": True, "samples": 3, "steps": 2}
    report = evaluate(clips / "moving", tmp_path, pipeline=small_pipeline, **options)
    assert window_indices == [0, 0]  # the candidates, and the default sample
    errors = {row: metrics["tae"] for row, metrics in report.means.items()}
    assert list(errors) == ["default", "default + refinement", "one sample", "oracle", "search", "search + refinement"]
    assert errors["oracle"] <= min(errors["search"], errors["one sample"])
    for row, curve in report.curves.items():
        assert (curve[0], curve[-1]) == pytest.approx((errors["one sample"], errors[row]))
    assert (tmp_path / "search.png").is_file()
    assert report.as_json()["method"]["hash"] == small_pipeline.model.fingerprint

    clip = open_dataset(clips)["moving"].take([0, 3])
    scene = small_pipeline.reconstruct(list(clip.frames), samples=3, steps=2, refine=False)
    assert compute_two_view_errors(scene.c2w, clip.c2w)["tae"] == pytest.approx(errors["search"])
    default = small_pipeline.reconstruct(list(clip.frames), refine=False)
    assert compute_two_view_errors(default.c2w, clip.c2w)["tae"] == pytest.approx(errors["default"])


def test_cropping_model_is_scored_on_its_crop(tiny_release, clips, tmp_path, skip_figures):
    pipeline = Pipeline.load(tiny_release, device="cpu")
    report = evaluate(clips / "pan", tmp_path, pipeline=pipeline, task="depth", refine=False)
    assert list(report.means) == ["model"]
    assert report.clips[0].resolution == [84, 56]


def test_generated_and_reprojected_pixels_are_separate_rows(small_pipeline, clips, tmp_path):
    report = evaluate(clips / "pan", tmp_path, pipeline=small_pipeline, task="views", lpips="none")
    assert list(report.means) == ["own pixels", "reprojected"]
    assert report.means["reprojected"]["psnr"] > report.means["own pixels"]["psnr"]


def test_ssim_averages_uniform_windows_with_sample_covariance():
    rng = np.random.default_rng(0)
    truth = rng.integers(0, 200, (9, 10, 3), np.uint8)
    predicted = truth // 2 + rng.integers(0, 50, truth.shape, np.uint8)
    windows = (sliding_window_view(image / 255, (7, 7), (0, 1)).reshape(-1, 49) for image in (predicted, truth))
    expected = []
    for x, y in zip(*windows, strict=True):
        covariance = np.cov(x, y)
        luminance = (2 * x.mean() * y.mean() + 1e-4) / (x.mean() ** 2 + y.mean() ** 2 + 1e-4)
        expected.append(luminance * (2 * covariance[0, 1] + 9e-4) / (covariance.trace() + 9e-4))
    assert compute_ssim(predicted, truth) == pytest.approx(np.mean(expected))


def test_lpips_without_its_weights_is_unavailable(monkeypatch):
    def raise_url_error(*_, **__):
        raise URLError("no network")

    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", raise_url_error)
    image_metrics = ImageMetrics("squeeze", CPU)
    scores = image_metrics(np.zeros((32, 32, 3), np.uint8), np.full((32, 32, 3), 51, np.uint8))
    assert image_metrics.lpips.startswith("unavailable")
    assert scores.keys() == {"psnr", "ssim"}
    assert scores["psnr"] == pytest.approx(-20 * np.log10(0.2))


def test_lpips_uses_the_downloaded_backbone(monkeypatch):
    from torchvision.models import squeezenet1_1

    weights = squeezenet1_1().state_dict()
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: weights)
    image_metrics = ImageMetrics("squeeze", CPU)
    first, second = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)
    assert image_metrics.lpips == "squeeze"
    assert image_metrics(first, first)["lpips"] == 0 < image_metrics(first, second)["lpips"]


def test_colmap_baseline_reports_missing_pycolmap(clips, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    with pytest.raises(UserError, match="COLMAP baseline needs pycolmap"):
        evaluate(clips, tmp_path, task="pose", baseline="colmap")


def test_colmap_reconstructs_textured_room(tmp_path, skip_figures):
    pytest.importorskip("pycolmap")
    write_clip(tmp_path / "clip", procedural_clip(0, frames=4, size=(320, 240), camera="orbit", amount=0.3, moving=0))
    report = evaluate(tmp_path / "clip", tmp_path / "out", task="pose", baseline="colmap")
    assert report.means["COLMAP"]["ate_percent"] < 10
    sparse_report = evaluate(tmp_path / "clip", tmp_path / "ends", task="pose", sparse=True, baseline="colmap")
    assert sparse_report.means["COLMAP"]["tae"] < 15


def test_marigold_runs_through_diffusers(clips, tmp_path, skip_figures):
    from diffusers import AutoencoderKL, DDIMScheduler, MarigoldDepthPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    torch.manual_seed(0)
    sizes = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    text = CLIPTextConfig(vocab_size=4, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    MarigoldDepthPipeline(
        UNet2DConditionModel(in_channels=8, cross_attention_dim=8, attention_head_dim=2, **sizes, **blocks),
        AutoencoderKL(**sizes),
        DDIMScheduler(prediction_type="v_prediction", timestep_spacing="trailing", rescale_betas_zero_snr=True),
        CLIPTextModel(text),
        CLIPTokenizer(vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[], model_max_length=8),
        prediction_type="depth",
        default_denoising_steps=1,
        default_processing_resolution=32,
    ).save_pretrained(tmp_path / "tiny")
    options = {"task": "depth", "baseline": "marigold", "marigold": str(tmp_path / "tiny")}
    first, repeated = (evaluate(clips / "pan", tmp_path / name, **options).means for name in "ab")
    assert first == repeated
    assert 0 < first["Marigold"]["absrel"] < 1
