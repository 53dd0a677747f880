"""`ugg4d train detail`, with a tiny decoder and tiny images."""

import math

import cv2
import numpy as np
import pytest
import torch

import ugg4d
from tests.training.runs import read_log, read_weights, run_training
from ugg4d.data.procedural.stills.still import Still
from ugg4d.geometry.projection import make_intrinsics, unproject_depth
from ugg4d.model.detail import DetailInput, DetailOutput
from ugg4d.model.detail_weights import load_detail_network
from ugg4d.model.loading import load_model
from ugg4d.model.model_directory import (
    DETAIL_FILE,
    NANO_DIRECTORY,
    WEIGHTS_FILE,
    dequantise_weights,
    read_config,
    read_detail_weights,
)
from ugg4d.options import LoadOptions, SamplingOptions
from ugg4d.sampling.sharpening import sample_single_image
from ugg4d.training.config_loading import load_recipe
from ugg4d.training.detail.dataset import DetailDataset, DetailTarget
from ugg4d.training.detail.loss import compute_loss_terms
from ugg4d.training.detail.photo_batches import _crop_still
from ugg4d.training.detail.stream import DetailStream, sample_single_images

RECIPE = """
preset = "detail"
steps = 30
batch = 2
first_stills = 2
stills = [{{ count = 3, places = {{ thing = 1 }} }}]
decoder = {{ pixels = 6000, dino_layers = [1], widths = [8, 8, 8, 16, 16], context_layers = 1 }}
optimizer = {{ rate = 2e-2, warmup = 1 }}
runtime = {{ checkpoint_every = 15, cache = "{cache}", precision = "float32" }}
"""


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("detail") / "recipe.toml"
    path.write_text(RECIPE.format(cache="cache"))
    return path


@pytest.fixture(scope="module")
def run(recipe):
    assert run_training(recipe, recipe.parent / "run") == 0
    return recipe.parent / "run"


def test_decoder_learns_edges_and_transformer_is_unchanged(run, nano, room):
    sides = [row["sides"] for row in read_log(run)]
    assert sum(sides[-8:]) < 0.9 * sum(sides[:8])
    torch.testing.assert_close(read_weights(run), read_weights(NANO_DIRECTORY), rtol=0, atol=0)
    trained = ugg4d.Pipeline.load(run, device="cpu")
    assert trained.model.detail.config.widths == (8, 8, 8, 16, 16)
    assert trained.model.fingerprint != nano.model.fingerprint
    assert trained.reconstruct([room.rgb[0]]).depth[0].min() > 0


def test_resumed_run_gives_identical_weights(run, recipe, tmp_path, monkeypatch):
    get_item, indices = DetailDataset.__getitem__, []

    def get_item_or_interrupt(self, index):
        indices.append(index)
        if len(indices) == 45:
            raise KeyboardInterrupt
        return get_item(self, index)

    monkeypatch.setattr(DetailDataset, "__getitem__", get_item_or_interrupt)
    assert run_training(recipe, tmp_path) != 0
    assert 15 < len(read_log(tmp_path)) < 30
    assert run_training(recipe, tmp_path) == 0
    assert read_log(tmp_path) == read_log(run)
    assert (tmp_path / DETAIL_FILE).read_bytes() == (run / DETAIL_FILE).read_bytes()


def test_more_detail_preset_starts_from_existing_decoder(run, tmp_path, capsys):
    continued_recipe = tmp_path / "more.toml"
    continued_recipe.write_text(
        RECIPE.format(cache=(run.parent / "cache").as_posix()).replace('"detail"', '"more-detail"')
    )
    assert run_training(continued_recipe, tmp_path / "run", "--model", run, "--steps", 1, "--seed", 0) == 0
    assert read_log(tmp_path / "run")[0]["sides"] < 0.9 * read_log(run)[0]["sides"]
    initial, exported = (
        dequantise_weights(read_detail_weights(read_config(directory), directory / WEIGHTS_FILE))
        for directory in (run, tmp_path / "run")
    )
    # Adam's first step changes a bias by the learning rate, and start_share = 0.5 halves that.
    assert abs(exported["mix4.last.bias"] - initial["mix4.last.bias"]).max() == pytest.approx(0.01, rel=0.01)
    assert run_training(continued_recipe, tmp_path / "other") != 0
    assert "nano has no decoder matching" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stills = []", "no training images"),
        ("stills = [{ count = 1, places = { moon = 1 } }]", "not moon"),
        ("decoder.widths = [8, 8, 8, 8, 100]", "heads of 64"),
        ("lora = 4", "no setting lora"),
    ],
)
def test_invalid_recipe_error_names_the_setting(tmp_path, capsys, line, message):
    (tmp_path / "recipe.toml").write_text(f'preset = "detail"\n{line}')
    assert run_training(tmp_path / "recipe.toml", tmp_path / "run") != 0
    assert message in capsys.readouterr().err


def test_model_without_dinov2_is_rejected(tiny_release, tmp_path, capsys):
    assert run_training("detail", tmp_path, "--model", tiny_release) != 0
    assert "needs a nano-style model" in capsys.readouterr().err


def test_loss_penalises_wrong_edge_side_and_discounts_scale_error():
    code = torch.zeros(1, 1, 32, 32)
    code[..., 14:] = 1
    target = DetailTarget(code, code < 0, 0.8, torch.tensor([0.0, -1, 0]))
    side, gap = 20 * (code - 0.5), torch.zeros(1, 1, 8, 8)
    exact_output = DetailOutput(code, side, gap, code - 30, torch.tensor(math.log(0.8)), target.up)
    terms = compute_loss_terms(exact_output, target)
    assert max(value for name, value in terms.items() if name != "gaps") < 1e-3
    assert compute_loss_terms(exact_output._replace(side=-side), target)["sides"] > 5
    assert compute_loss_terms(exact_output._replace(code=code + 0.1), target)["depth"] == pytest.approx(0.01, rel=0.02)


def test_batched_network_and_loss_match_single_images(run):
    config = read_config(run)
    network = load_detail_network(config.codec.detail, read_detail_weights(config, run / WEIGHTS_FILE), 384)
    generator = torch.Generator().manual_seed(0)
    rgb, features, code, truth = (
        torch.randn(2, *shape, generator=generator) for shape in ((3, 32, 48), (6, 384), (1, 14, 14), (1, 32, 48))
    )
    focal, up = torch.tensor([0.5, 2.0]), torch.eye(3)[:2]
    sky = truth > torch.tensor([-9.0, 1])[:, None, None, None]  # the first image is all sky
    batched = compute_loss_terms(network(DetailInput(rgb, features, code, focal)), DetailTarget(truth, sky, focal, up))
    first, second = (
        compute_loss_terms(
            network(DetailInput(rgb[[row]], features[[row]], code[[row]], float(focal[row]))),
            DetailTarget(truth[[row]], sky[[row]], float(focal[row]), up[row]),
        )
        for row in range(2)
    )
    torch.testing.assert_close(batched, {name: (first[name] + second[name]) / 2 for name in batched})


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    settings = {"batch": 2, "stills": [{"count": 4, "places": {"plain": 1}}], "runtime": {"workers": 0}}
    settings |= {"stream": {"pixels": [12_000, 20_000], "reuse": 2}, "decoder": {"dino_layers": [1]}}
    model = load_model("nano", LoadOptions(device="cpu", precision="float32"))
    return model, DetailStream(model, load_recipe("gpu-detail", settings), tmp_path_factory.mktemp("stream"))


def test_stream_resumes_within_a_round_with_the_same_batch(stream):
    uninterrupted, resumed = list(stream[1].load_steps([0, 1])), list(stream[1].load_steps([1]))
    torch.testing.assert_close(resumed, uninterrupted[1:], rtol=0, atol=0)
    assert not torch.equal(uninterrupted[0][0][0].rgb, uninterrupted[1][0][0].rgb)


def test_batched_sampling_matches_single_image_sampling(stream, room):
    model, image = stream[0], room.rgb[0]
    view = model.codec.get_viewport(image.shape[1::-1])
    depth, focal = sample_single_images(model, model.codec.prepare_image(image, view)[None], view.extent, 0)
    expected_depth, expected_focal = sample_single_image(model, image, SamplingOptions())
    assert np.abs(depth[0, 0].numpy() / expected_depth - 1).mean() < 0.02
    assert float(focal) == pytest.approx(expected_focal, rel=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_cropped_still_keeps_ground_plane_consistent_with_focal_and_up(seed):
    def compute_plane_offsets(depth, focal, up):
        return unproject_depth(depth, make_intrinsics(focal * max(depth.shape), depth.shape[::-1])) @ up

    up = np.array([0.3, -0.6, -0.742], np.float32)
    depth = -1 / compute_plane_offsets(np.ones((240, 320)), 0.9, up)
    still = Still(cv2.imencode(".jpg", np.zeros((240, 320, 3), np.uint8))[1], depth.astype(np.float16), 0.9, up)
    _, depth, focal, up = _crop_still(still, (208, 160), np.random.default_rng(seed))
    np.testing.assert_allclose(compute_plane_offsets(depth.astype(float), focal, up), -1, atol=0.01)
