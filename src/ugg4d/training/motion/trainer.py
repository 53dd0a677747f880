"""One optimisation step of the motion network, over the passes that reconstruction runs."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ugg4d.model.motion import INPUT_CHANNELS, STRIDE, load_motion_network
from ugg4d.model.motion_network import MotionNetwork
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.stack import Stack
from ugg4d.segmentation.motion_context import CONTEXT_CHANNELS, AppearanceContext, warp_context
from ugg4d.training.motion.augmentation import AugmentedClip
from ugg4d.training.motion.config import MotionTrainConfig
from ugg4d.training.trainer import ParameterUpdater, StepMetrics

_THIRD_PASS_PROBABILITY = 0.3
_OVERLAP_WEIGHT = 0.1


class MotionTrainer:
    """Computes gradients on a `dtype` copy of the network, one clip at a time because their shapes differ."""

    def __init__(self, config: MotionTrainConfig, initial_path: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._config, self._device, self._dtype = config, device, dtype
        self.network = _initialise_network(config.seed).to(device)
        if not config.from_scratch:
            self.network.load_state_dict(load_motion_network(initial_path, device).state_dict())
        self._replica = copy.deepcopy(self.network).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._parameters = dict(self.network.named_parameters())
        self.updater = ParameterUpdater(
            config.optimizer, self._parameters, lambda name, x: x.ndim > 1 and "head" not in name
        )

    def step(self, step: int, clips: Sequence[AugmentedClip], rate: float) -> StepMetrics:
        """Run the zero-based `step` on `clips`, at the learning rate `rate`."""
        rng = np.random.default_rng([self._config.seed, step, 1])
        self._replica.load_state_dict(self.network.state_dict())
        self._replica.zero_grad()
        terms = {"without_context": 0.0, "with_context": 0.0}
        for clip in clips:
            target = torch.from_numpy(clip.motion).to(self._device)
            scored: list[Tensor | slice] = [torch.from_numpy(np.flatnonzero(~clip.paused)), slice(None)]
            for name, logits, frames in zip(terms, self.run_passes(clip, rng), scored, strict=True):
                loss = _compute_loss(logits[frames], target[frames]) / len(clips)
                loss.backward()
                terms[name] += loss.item()
        for parameter, replica in zip(self._parameters.values(), self._replica.parameters(), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(replica.grad)
        with torch.autocast(self._device.type, torch.bfloat16, self._dtype == torch.bfloat16):
            return self.updater.apply_gradients(sum(terms.values()), terms, rate)

    def run_passes(self, clip: AugmentedClip, rng: np.random.Generator) -> list[Float[Tensor, "T h w"]]:
        """Return the logits of the first pass and of the last.

        In a third pass, half of the frames stand for those between keyframes, which have no features.
        """
        first = last = self._predict(
            clip, np.zeros((len(clip.cues), CONTEXT_CHANNELS, *clip.motion.shape[1:]), np.float32)
        )
        pass_count = 3 if rng.random() < _THIRD_PASS_PROBABILITY else 2
        for pass_index in range(1, pass_count):
            probabilities = last.detach().sigmoid().cpu().numpy()
            appearance, contexts = AppearanceContext(Stack.wrap(clip.features), Stack.wrap(probabilities)), []
            for frame, neighbours in enumerate(clip.neighbours):
                flows = [neighbour.forward for neighbour in neighbours.values()]
                contexts.append(warp_context(probabilities.shape[1:], list(probabilities[list(neighbours)]), flows))
                if pass_index == 1 or rng.random() < 0.5:
                    appearance.fill_context(contexts[-1], frame)
            with torch.set_grad_enabled(torch.is_grad_enabled() and pass_index + 1 == pass_count):
                last = self._predict(clip, np.stack(contexts))
        return [first, last]

    def _predict(self, clip: AugmentedClip, contexts: np.ndarray) -> Float[Tensor, "T h w"]:
        height, width = clip.motion.shape[1:]
        inputs = torch.from_numpy(np.concatenate([clip.cues, contexts], 1))
        inputs = inputs.to(self._device, self._dtype, memory_format=torch.channels_last)
        return self._replica(F.pad(inputs, (0, -width % STRIDE, 0, -height % STRIDE)))[:, 0, :height, :width].float()


def _compute_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy, plus one minus the soft intersection over union, which makes small objects count."""
    probability = logits.sigmoid()
    intersection, smoothing = (probability * target).sum(), 0.003 * target.numel()
    overlap = (intersection + smoothing) / (probability.sum() + target.sum() - intersection + smoothing)
    return F.binary_cross_entropy_with_logits(logits, target) + _OVERLAP_WEIGHT * (1 - overlap)


def _initialise_network(seed: int) -> MotionNetwork:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = MotionNetwork(INPUT_CHANNELS)
        for name, parameter in network.named_parameters():
            layer, suffix = name.split(".")[-2:]
            if suffix == "bias" or layer in ("last", "head", "summary"):
                nn.init.zeros_(parameter)
            else:
                nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return network
