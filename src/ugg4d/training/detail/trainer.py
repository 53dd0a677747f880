"""One optimisation step of the detail decoder."""

import copy
from collections.abc import Sequence

import torch
from torch import nn

from ugg4d.model.detail_network import DetailNetwork
from ugg4d.training.detail.config import DetailTrainConfig
from ugg4d.training.detail.dataset import DetailDataset, DetailExample
from ugg4d.training.detail.loss import LOSS_WEIGHTS, compute_loss_terms
from ugg4d.training.detail.stream import DetailStream
from ugg4d.training.trainer import ParameterUpdater, StepMetrics

_STATISTICS_EXAMPLE_COUNT = 64

type DetailSource = DetailDataset | DetailStream


class DetailTrainer:
    """Computes gradients on a `dtype` copy of the network."""

    def __init__(
        self, config: DetailTrainConfig, dataset: DetailSource, dtype: torch.dtype, initial: DetailNetwork | None
    ) -> None:
        self._dtype = dtype
        self.network = initial or _initialise_network(config, dataset)
        self._compute_network = copy.deepcopy(self.network).to_channels_last(self.network.feature_mean.device, dtype)
        self._parameters = dict(self.network.named_parameters())
        self._updater = ParameterUpdater(config.optimizer, self._parameters, _is_muon_parameter)

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """The tensors to checkpoint. Writing to them in place restores the run."""
        return self._updater.state | dict(self.network.named_buffers())

    def step(self, examples: Sequence[DetailExample], rate: float) -> StepMetrics:
        """Run one step on `examples`, which are equally large batches, at the learning rate `rate`."""
        self._compute_network.load_state_dict(self.network.state_dict())
        self._compute_network.zero_grad()
        rows = []
        for inputs, target in examples:
            terms = compute_loss_terms(self._compute_network(inputs), target)
            torch.stack([LOSS_WEIGHTS[name] * term for name, term in terms.items()]).sum().backward()
            rows.append(torch.stack([terms[name].detach() for name in LOSS_WEIGHTS]))
        for parameter, replica in zip(self._parameters.values(), self._compute_network.parameters(), strict=True):
            assert replica.grad is not None
            parameter.grad = torch.empty_like(parameter).copy_(replica.grad).div_(len(examples))
        means = dict(zip(LOSS_WEIGHTS, torch.stack(rows).mean(0).tolist(), strict=True))
        loss = sum(LOSS_WEIGHTS[name] * mean for name, mean in means.items())
        with torch.autocast(inputs.rgb.device.type, torch.bfloat16, self._dtype == torch.bfloat16):
            return self._updater.apply_gradients(loss, means, rate)


def _initialise_network(config: DetailTrainConfig, dataset: DetailSource) -> DetailNetwork:
    """Zero the output layers, so that the network initially returns the frozen model's depth."""
    features = torch.cat([dataset[n][0].features[0] for n in range(min(len(dataset), _STATISTICS_EXAMPLE_COUNT))])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        network = DetailNetwork(config.decoder, features.shape[1])
        for name, parameter in network.named_parameters():
            layer, suffix = name.split(".")[-2:]
            if suffix == "bias" or layer in ("last", "out") or layer.endswith("head"):
                nn.init.zeros_(parameter)
            else:
                nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    network.feature_mean, network.feature_spread = features.mean(0), features.std(0) + 0.05
    return network.to(features.device)


def _is_muon_parameter(name: str, parameter: torch.Tensor) -> bool:
    return parameter.ndim > 1 and "head" not in name and parameter[0].numel() > 16
