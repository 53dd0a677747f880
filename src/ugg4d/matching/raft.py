"""torchvision's RAFT-Large, the optical flow of the paper's verifier."""

from collections.abc import Sequence
from pickle import UnpicklingError

import numpy as np
import torch
from torchvision.models.optical_flow import Raft_Large_Weights, raft_large

from ugg4d.runtime.array_types import Flow, Image
from ugg4d.runtime.errors import UserError, explain_out_of_memory, get_first_line

WEIGHTS = Raft_Large_Weights.C_T_SKHT_V2

_BATCH_SIZE = 8


class RaftEstimator:
    area = 288 * 384

    def __init__(self, device: torch.device) -> None:
        self._device, self._network = device, raft_large().eval()
        try:
            self._network.load_state_dict(WEIGHTS.get_state_dict(check_hash=True, weights_only=True))
        except (OSError, RuntimeError, EOFError, UnpicklingError) as error:
            problem = f"could not load RAFT's weights from {WEIGHTS.url} or {torch.hub.get_dir()}"
            raise UserError(f"{problem} ({get_first_line(error)}): download them, or use --flow dis") from error
        self._network.to(device)

    @explain_out_of_memory()
    @torch.no_grad()
    def __call__(self, pairs: Sequence[tuple[Image, Image]]) -> list[Flow]:
        flows: list[Flow] = []
        for start in range(0, len(pairs), _BATCH_SIZE):
            images = torch.from_numpy(np.array(pairs[start : start + _BATCH_SIZE])).to(self._device)
            first, second = (images.permute(1, 0, 4, 2, 3) / 127.5 - 1).contiguous()
            flows.extend(self._network(first, second)[-1].permute(0, 2, 3, 1).contiguous().cpu().numpy())
        return flows
