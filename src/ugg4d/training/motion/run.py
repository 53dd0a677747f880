"""The run that trains the motion network. It exports the frozen model together with the new weights."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save

from ugg4d.geometry.viewport import resize_image
from ugg4d.io.atomic import replace_atomically
from ugg4d.model.loading import load_model
from ugg4d.model.model_directory import read_detail_weights
from ugg4d.model.motion import MOTION_FILE
from ugg4d.model.torch_loading import open_model
from ugg4d.options import LoadOptions
from ugg4d.runtime.array_types import Image
from ugg4d.training.loop import StepResult
from ugg4d.training.motion.augmentation import AugmentedClip, augment_clip
from ugg4d.training.motion.config import MotionTrainConfig
from ugg4d.training.motion.dataset import MotionDataset, MotionExample
from ugg4d.training.motion.trainer import MotionTrainer
from ugg4d.training.prefetch import map_in_workers
from ugg4d.training.run_directory import RunDirectory
from ugg4d.training.single_process import train_in_one_process

_PREVIEW_COUNT, _PREVIEW_SIZE = 8, (200, 150)
_MAX_SUBJECT_AREA = 0.6


def train_motion(config: MotionTrainConfig, output: str | Path, device: str | None = None) -> None:
    """Train into the directory `output`, or resume the same run in it."""
    train_in_one_process(_MotionRun, "the motion network", config, output, device)


class _MotionRun:
    def __init__(self, config: MotionTrainConfig, directory: RunDirectory, device: torch.device) -> None:
        model = load_model(config.model, LoadOptions(device=str(device)))
        self._config, self._directory, self._device, self.fingerprint = config, directory, device, model.fingerprint
        self._dataset = MotionDataset(model, config, directory.cache)
        self._trainer = MotionTrainer(config, model.motion_path, device, config.runtime.get_fast_dtype(device))

    @property
    def state(self) -> dict[str, torch.Tensor]:
        return self._trainer.updater.state

    def run_steps(self, rates: Mapping[int, float]) -> Iterator[StepResult]:
        config, worker_count = self._config, self._config.runtime.get_worker_count(self._device)
        if worker_count:
            create_loader = partial(_create_step_loader, config, self._directory.cache, self._device)
            batches = map_in_workers(create_loader, list(rates), worker_count, spawn=True)
        else:
            batches = map(partial(_load_step, config, self._dataset), rates)
        for (step, rate), clips in zip(rates.items(), batches, strict=True):
            yield StepResult(self._trainer.step(step, clips, rate), config.batch * config.frames)

    @torch.no_grad()
    def render_preview(self) -> Image:
        """Rows: a frame of each of the first clips, the first pass, the last pass, the true mask."""
        columns, rng = [], np.random.default_rng(0)
        for index in range(min(_PREVIEW_COUNT, self._config.clips)):
            example = self._dataset[index]
            clip = augment_clip(example, rng)
            maps = [logits[1].sigmoid().cpu().numpy() for logits in self._trainer.run_passes(clip, rng)]
            images = [64 * (clip.cues[1, :3].transpose(1, 2, 0) + 2)]
            images += [np.dstack([255 * values] * 3) for values in (*maps, clip.motion[1])]
            columns.append(np.vstack([resize_image(image.astype(np.uint8), _PREVIEW_SIZE) for image in images]))
        return np.hstack(columns)

    def write_model(self, step: int) -> None:
        frozen, weights, path = open_model(self._config.model)
        self._directory.write_model(step, frozen, dict(weights), read_detail_weights(frozen, path))
        trained = {name: x.half().cpu().contiguous() for name, x in self._trainer.network.state_dict().items()}
        with replace_atomically(self._directory.path / MOTION_FILE) as temporary_path:
            temporary_path.write_bytes(save(trained))


def _create_step_loader(
    config: MotionTrainConfig, cache: Path, device: torch.device
) -> Callable[[int], list[AugmentedClip]]:
    """Runs in a worker process, which needs its own copy of the model."""
    model = load_model(config.model, LoadOptions(device=str(device)))
    return partial(_load_step, config, MotionDataset(model, config, cache))


def _load_step(config: MotionTrainConfig, dataset: MotionDataset, step: int) -> list[AugmentedClip]:
    rng = np.random.default_rng([config.seed, step])
    available = min(config.clips, config.first_clips + step * config.new_clips)
    indices = (available * rng.random(config.batch) ** 0.8).astype(int).tolist()
    return [augment_clip(_load_example(dataset, index), rng) for index in indices]


def _load_example(dataset: MotionDataset, index: int) -> MotionExample:
    """Replace a clip in which a subject fills the view: nothing in it tells the subject from the scene."""
    example = dataset[index]
    is_filled = example["motion"].mean((1, 2)).max() > 255 * _MAX_SUBJECT_AREA
    return _load_example(dataset, index - 1) if is_filled and index else example
