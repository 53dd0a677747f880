import urllib.error
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.models.optical_flow import raft_large

from ugg4d import UserError
from ugg4d.matching.flow_estimators import load_flow_estimator
from ugg4d.matching.raft import WEIGHTS

CPU = torch.device("cpu")


@pytest.fixture
def weights_file(tmp_path, monkeypatch):
    """torchvision's cache path for RAFT's weights, with downloads disabled."""

    def fail_download(*arguments, **keywords):
        raise urllib.error.URLError("no network")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    yield tmp_path / "hub/checkpoints" / Path(WEIGHTS.url).name
    load_flow_estimator.cache_clear()


def test_flow_matches_torchvision_with_its_preprocessing(weights_file):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        reference = raft_large().eval().requires_grad_(False)
    torch.save(reference.state_dict(), weights_file)
    first, second = np.random.default_rng(0).integers(0, 256, (2, 128, 136, 3), np.uint8)

    raft = load_flow_estimator("raft", CPU)
    (flow,) = raft([(first, second)])

    images = (torch.from_numpy(image).permute(2, 0, 1)[None] for image in (first, second))
    expected = reference(*WEIGHTS.transforms()(*images))[-1][0].permute(1, 2, 0)
    np.testing.assert_allclose(flow, expected, atol=1e-2)
    assert load_flow_estimator("raft", CPU) is raft


@pytest.mark.parametrize("content", [None, b"", b"not weights"])
def test_missing_or_corrupt_weights_raise_user_error(weights_file, content):
    if content is not None:
        weights_file.write_bytes(content)
    with pytest.raises(UserError, match=r"RAFT's weights .* --flow dis"):
        load_flow_estimator("raft", CPU)
