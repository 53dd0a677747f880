import pytest
import torch

from ugg4d.model import attention


@pytest.mark.parametrize("key_batch", [1, 2])
def test_tiled_attention_matches_fused_kernel(monkeypatch, key_batch):
    monkeypatch.setattr(attention, "_SCORES_PER_THREAD", 1)
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(2, 150, 3, 16, generator=generator).bfloat16()
    key, value = torch.randn(2, key_batch, 40, 3, 16, generator=generator).bfloat16()
    expected = attention.attend(query.float(), key.float(), value.float())
    torch.testing.assert_close(attention.attend(query, key, value).float(), expected, rtol=0, atol=0.03)
