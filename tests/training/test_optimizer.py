import pytest
import torch
from torch import nn

from ugg4d.training.config import OptimizerConfig
from ugg4d.training.optimizer import Optimizer, compute_learning_rate


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_optimizer_steps_match_torch(kind):
    generator = torch.Generator().manual_seed(0)
    initial = [torch.randn(shape, generator=generator) for shape in [(8, 24), (8, 24), (24, 8)]]
    actual, expected = ([nn.Parameter(x.clone()) for x in initial] for _ in range(2))
    named = {f"blocks.{index}.weight": parameter for index, parameter in enumerate(actual)}
    optimizer = Optimizer(OptimizerConfig(kind), named)
    if kind == "muon":
        reference = torch.optim.Muon(expected, 0.1, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    else:
        reference = torch.optim.AdamW(expected, 0.1, betas=(0.9, 0.95), weight_decay=0.05)

    for _ in range(3):
        for first, second in zip(actual, expected, strict=True):
            first.grad = torch.randn(first.shape, generator=generator)
            second.grad = first.grad.clone()
        optimizer.step(0.1)
        reference.step()

    # torch's Muon iterates in bfloat16.
    torch.testing.assert_close(actual, expected, atol=5e-3 if kind == "muon" else 1e-6, rtol=0)


def test_default_schedule_matches_paper():
    rates = [compute_learning_rate(OptimizerConfig(), step, 100_000) for step in (124, 249, 99_999)]
    assert rates == pytest.approx([2e-5, 4e-5, 6e-6], rel=0.01)
