"""AdamW, optional Muon for the hidden matrices, and the learning rate schedule."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ugg4d.runtime.array_types import Float
from ugg4d.training.config import OptimizerConfig
from ugg4d.training.distributed import gather_tensor, shard_like

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)

type MuonFilter = Callable[[str, Tensor], bool]
"""Selects Muon's parameters: hidden matrices, and convolution kernels, which it flattens."""


def is_block_matrix(name: str, parameter: Tensor) -> bool:
    return parameter.ndim == 2 and name.endswith(".weight") and ("blocks." in name or "guide." in name)


def compute_learning_rate(config: OptimizerConfig, step: int, step_count: int) -> float:
    """Return the rate for the zero-based `step`: linear warm-up, then linear decay."""
    warmup_factor = (step + 1) / max(config.warmup, 1)
    decay_factor = 1 - (1 - config.final_share) * step / step_count
    return config.rate * min(warmup_factor, decay_factor)


class Optimizer:
    """`state` is allocated at construction, so that a checkpoint can be loaded into it in place."""

    def __init__(
        self, config: OptimizerConfig, parameters: Mapping[str, nn.Parameter], uses_muon: MuonFilter = is_block_matrix
    ) -> None:
        self._config, self._parameters = config, list(parameters.values())
        muon = config.kind == "muon"
        matrices = {name: p for name, p in parameters.items() if muon and uses_muon(name, p)}
        adam_parameters = {name: p for name, p in parameters.items() if name not in matrices}
        groups = [{"params": list(adam_parameters.values())}]
        weight_decay = 0 if muon else config.weight_decay
        self._adam = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=weight_decay, fused=True)
        self.state: dict[str, Tensor] = {}
        for name, parameter in adam_parameters.items():
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            self._adam.state[parameter] = moments | {"step": torch.zeros((), device=parameter.device)}
            self.state |= {f"{key}/{name}": value for key, value in self._adam.state[parameter].items()}
        self._by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name, matrix in matrices.items():
            self.state[f"momentum/{name}"] = momentum = torch.zeros_like(matrix)
            self._by_shape[matrix.shape].append((matrix, momentum))

    def clip_gradients(self) -> Tensor:
        """Return the gradient norm before clipping."""
        return gather_tensor(nn.utils.clip_grad_norm_(self._parameters, self._config.clip_norm))

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        for group in self._by_shape.values():
            if used := [pair for pair in group if pair[0].grad is not None]:
                self._apply_muon([matrix for matrix, _ in used], [momentum for _, momentum in used], rate)

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _apply_muon(self, matrices: list[Tensor], momenta: list[Tensor], rate: float) -> None:
        """Update same-shaped `matrices` as one batch: torch.optim.Muon launches 25 small kernels per matrix."""
        gradients = [matrix.grad for matrix in matrices if matrix.grad is not None]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        nesterov = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
        stacked = torch.stack([gather_tensor(direction) for direction in nesterov])
        flat = stacked.flatten(2)
        updates = orthogonalise(flat).to(stacked.dtype).contiguous().view_as(stacked)
        shards = [shard_like(update, matrix) for update, matrix in zip(updates, matrices, strict=True)]
        torch._foreach_mul_(matrices, 1 - rate * self._config.weight_decay)
        # Match the RMS of AdamW's updates, so that both use the same learning rate.
        torch._foreach_add_(matrices, shards, alpha=-rate * 0.2 * max(flat.shape[1:]) ** 0.5)


def orthogonalise(matrices: Float[Tensor, "B M N"]) -> Float[Tensor, "B M N"]:
    """Bring every singular value near 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
