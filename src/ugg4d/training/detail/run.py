"""The run that trains a detail decoder. It exports the frozen model together with the new decoder."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from einops import rearrange

from ugg4d.geometry.depth_encoding import decode_log_depth
from ugg4d.geometry.viewport import resize_image
from ugg4d.model.detail_network import DetailNetwork
from ugg4d.model.detail_weights import load_detail_network, quantise_state_dict
from ugg4d.model.loading import load_model
from ugg4d.model.model_directory import compute_fingerprint, read_detail_weights
from ugg4d.model.torch_loading import open_model
from ugg4d.options import LoadOptions
from ugg4d.runtime.array_types import Image
from ugg4d.runtime.errors import UserError
from ugg4d.training.detail.config import DetailTrainConfig
from ugg4d.training.detail.dataset import DetailDataset
from ugg4d.training.detail.stream import DetailStream
from ugg4d.training.detail.trainer import DetailSource, DetailTrainer
from ugg4d.training.loop import StepResult
from ugg4d.training.previews import colourise_depth
from ugg4d.training.run_directory import RunDirectory
from ugg4d.training.single_process import train_in_one_process

_PREVIEW_COUNT, _PREVIEW_SIZE = 6, (320, 240)


def train_detail(config: DetailTrainConfig, output: str | Path, device: str | None = None) -> None:
    """Train into the directory `output`, or resume the same run in it."""
    train_in_one_process(_DetailRun, "a detail decoder", config, output, device)


class _DetailRun:
    def __init__(self, config: DetailTrainConfig, directory: RunDirectory, device: torch.device) -> None:
        self._config, self._directory = config, directory
        frozen, weights, path = open_model(config.model)
        if not (frozen.codec.uses_whole_frame and frozen.codec.guide_encoder):
            raise UserError(f"a detail decoder needs a nano-style model with DINOv2 features, not {config.model}")
        self._dtype = config.runtime.get_fast_dtype(device)
        options = LoadOptions(device=str(device), precision="bfloat16" if self._dtype == torch.bfloat16 else "float32")
        loaded = load_model(config.model, options)
        # The examples do not depend on the model's decoder, so their cache key excludes it.
        model = replace(loaded, fingerprint=compute_fingerprint(path))
        self._dataset = (DetailStream if config.stream.enabled else DetailDataset)(model, config, directory.cache)
        self._initial_network, self.fingerprint = None, (model if config.from_scratch else loaded).fingerprint
        if not config.from_scratch:
            if frozen.codec.detail != config.decoder:
                raise UserError(f"{config.model} has no decoder matching the [decoder] settings to continue training")
            assert loaded.dino is not None
            detail = read_detail_weights(frozen, path)
            self._initial_network = load_detail_network(config.decoder, detail, loaded.dino.width).to(device)
        self._model = replace(frozen, codec=replace(frozen.codec, detail=config.decoder))
        self._weights = dict(weights)

    @cached_property
    def _trainer(self) -> DetailTrainer:
        """Created only after the directory is locked, because initialising a network writes examples to it."""
        return DetailTrainer(self._config, self._dataset, self._dtype, deepcopy(self._initial_network))

    @property
    def state(self) -> dict[str, torch.Tensor]:
        return self._trainer.state

    def run_steps(self, rates: Mapping[int, float]) -> Iterator[StepResult]:
        for rate, examples in zip(rates.values(), self._dataset.load_steps(list(rates)), strict=True):
            yield StepResult(self._trainer.step(examples, rate), self._config.batch)

    def render_preview(self) -> Image:
        return _render_preview(self._trainer.network, self._dataset)

    def write_model(self, step: int) -> None:
        trained = self._trainer.network.state_dict()
        if self._initial_network:
            weight = 1 - self._config.start_share
            trained = {name: x.lerp(trained[name], weight) for name, x in self._initial_network.state_dict().items()}
        self._directory.write_model(step, self._model, self._weights, quantise_state_dict(trained))


@torch.no_grad()
def _render_preview(network: DetailNetwork, dataset: DetailSource) -> Image:
    """Rows: the first images, the frozen model's depth, the decoder's depth, the true depth."""
    columns = []
    for index in range(min(_PREVIEW_COUNT, len(dataset))):
        inputs, target = dataset[index]
        photo = ((inputs.rgb[0].permute(1, 2, 0) + 1) * 127.5).round().byte().contiguous().cpu().numpy()
        maps = [colourise_depth(decode_log_depth(depth.code[0]))[0] for depth in (inputs, network(inputs), target)]
        columns.append([resize_image(image, _PREVIEW_SIZE) for image in (photo, *maps)])
    return rearrange(np.array(columns), "column row h w c -> (row h) (column w) c")
