"""FP8 linear layers, with one scale per weight row and one per token."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import ScalingType, scaled_mm

from ugg4d.model.block import Block
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.errors import get_first_line

_FP8 = torch.float8_e4m3fn
_FP8_MAX = torch.finfo(_FP8).max


def diagnose_fp8(device: torch.device) -> str | None:
    """Return why FP8 layers fail on `device`, or None. Runs the kernel, as torch for Windows lacks it on any GPU."""
    ones = torch.ones(64, 64, dtype=torch.bfloat16, device=device)
    linear = nn.Linear(64, 64, device="meta")
    linear.weight, linear.bias = (nn.Parameter(tensor, requires_grad=False) for tensor in (ones, ones[0]))
    try:
        Fp8Linear(linear)(ones).sum().item()
    except (RuntimeError, TypeError, ValueError) as error:
        return get_first_line(error)
    return None


def quantise_experts(block: Block) -> None:
    """Convert the experts' linear layers to FP8. Cross-attention is skipped, as it runs only with a prompt."""
    for expert in block.experts.values():
        for name, layer in list(expert.named_children()):
            if isinstance(layer, nn.Linear):
                setattr(expert, name, Fp8Linear(layer))


class Fp8Linear(nn.Module):
    """Input and output are bfloat16, the only dtype that CUDA's row-wise kernel supports."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        weight, scale = _quantise_rows(linear.weight)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.scale = nn.Parameter(scale.view(1, -1), requires_grad=False)
        self.bias = linear.bias

    def forward(self, x: Float[Tensor, "*B inputs"]) -> Float[Tensor, "*B outputs"]:
        rows, scale = _quantise_rows(x.flatten(0, -2))
        multiply = partial(scaled_mm, rows, self.weight.T, output_dtype=x.dtype, use_fast_accum=True)
        if torch.compiler.is_compiling():
            # The kernel with scalar scales is faster, and the compiler fuses the row scales into the next operation.
            unit = (scale.new_ones(()), ScalingType.TensorWise)
            product = (multiply(*unit, *unit).float() * scale * self.scale + self.bias).to(x.dtype)
        else:
            product = multiply(scale, ScalingType.RowWise, self.scale, ScalingType.RowWise, bias=self.bias)
        return product.unflatten(0, x.shape[:-1])


def _quantise_rows(matrix: Float[Tensor, "M K"]) -> tuple[Float[Tensor, "M K"], Float[Tensor, "M 1"]]:
    scale = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / _FP8_MAX
    return (matrix / scale).clamp(-_FP8_MAX, _FP8_MAX).to(_FP8).contiguous(), scale
