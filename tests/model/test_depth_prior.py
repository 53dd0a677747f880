"""`--prior`, with a tiny DPT whose output is replaced by a known depth map."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ugg4d.data import write_clip
from ugg4d.evaluation import evaluate
from ugg4d.model.depth_prior import DepthPrior, align_prior_depth, load_depth_prior
from ugg4d.model.detail import Detail
from ugg4d.runtime.errors import UserError

ROWS = np.linspace(0, 1, 48, dtype=np.float32)[:, None].repeat(64, 1)
DEPTH = np.where(abs(np.arange(64) - 30) < 8, 1.5, 6 - 4 * ROWS).astype(np.float32)


@pytest.fixture(scope="module")
def tiny_dpt(tmp_path_factory):
    from transformers import DPTConfig, DPTForDepthEstimation, DPTImageProcessor

    directory = tmp_path_factory.mktemp("dpt")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 32}
    layers = {"num_hidden_layers": 4, "num_attention_heads": 1, "backbone_out_indices": [0, 1, 2, 3]}
    config = DPTConfig(**sizes, **layers, neck_hidden_sizes=[4] * 4, fusion_hidden_size=4)
    DPTForDepthEstimation(config).half().save_pretrained(directory)
    DPTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(directory)
    return directory


@pytest.fixture(params=["disparity", "depth"])
def output_type(request, monkeypatch):
    """Make the network predict a floor with a post for any input, as disparity or as depth."""
    from transformers.models.dpt.modeling_dpt import DPTDepthEstimationHead

    output = torch.tensor(40 / DEPTH - 3 if request.param == "disparity" else 7 * DEPTH)[None]
    monkeypatch.setattr(DPTDepthEstimationHead, "forward", lambda *_: output)
    load_depth_prior.cache_clear()
    yield request.param
    load_depth_prior.cache_clear()


def test_alignment_recovers_depth_from_relative_disparity_or_scaled_depth():
    np.testing.assert_allclose(align_prior_depth(40 / DEPTH - 3, DEPTH, True), DEPTH, rtol=1e-3)
    np.testing.assert_allclose(align_prior_depth(7 * DEPTH, DEPTH, False), DEPTH, rtol=1e-3)
    np.testing.assert_allclose(align_prior_depth(0 * DEPTH, DEPTH, True), DEPTH)


def test_float16_checkpoint_runs_in_float32_on_a_cpu(tiny_dpt):
    assert DepthPrior(str(tiny_dpt), torch.device("cpu"))._network.dtype == torch.float32


def test_alignment_ignores_sky(tiny_dpt, output_type):
    sky = ROWS < 0.3
    detail = Detail(np.where(sky, np.float32(150), DEPTH), sky, 1.0)
    aligned = DepthPrior(str(tiny_dpt), torch.device("cpu"))(np.zeros((48, 64, 3), np.uint8), detail)
    np.testing.assert_allclose(aligned.depth[~sky], DEPTH[~sky], rtol=1e-3)


def test_photo_depth_follows_prior_for_depth_and_disparity_outputs(tiny_dpt, output_type, nano, room):
    assert DepthPrior(str(tiny_dpt), torch.device("cpu")).predicts_disparity == (output_type == "disparity")
    depth = nano.reconstruct([room.rgb[0]], prior=tiny_dpt).depth[0]
    height, width = depth.shape
    post, far, near = depth[height // 8, width * 30 // 64], depth[height // 8, 5], depth[-height // 8, 5]
    assert post < near < far


def test_prior_runs_as_evaluation_baseline(tiny_dpt, output_type, room, tmp_path):
    clip = replace(room, rgb=room.rgb[:, :48, :64], depth=np.stack([DEPTH] * len(room))).as_clip("floor")
    write_clip(tmp_path / "data/floor", clip)
    report = evaluate(tmp_path / "data", tmp_path / "out", task="depth", baseline="prior", prior=tiny_dpt)
    assert report.means[tiny_dpt.name]["absrel"] < 0.002


def test_invalid_depth_model_is_rejected(nano, room, tmp_path):
    with pytest.raises(UserError, match="could not load the depth model"):
        nano.reconstruct([room.rgb[0]], prior=tmp_path)
