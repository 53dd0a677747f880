"""The entry point of training, and the run that trains the transformer."""

import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import torch

from ugg4d.data.check import check_dataset
from ugg4d.data.mixture import Mixture
from ugg4d.model.config import ModelConfig
from ugg4d.model.dino import Dino
from ugg4d.model.torch_loading import load_codec
from ugg4d.runtime.array_types import Image
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.torch_compile import set_inductor_cache_directory
from ugg4d.training.cache import EncodingCache
from ugg4d.training.clip_sources import DatasetClipSource, ProceduralClipSource
from ugg4d.training.config import TrainConfig
from ugg4d.training.data_loader import StepLoader
from ugg4d.training.detail.config import DetailTrainConfig
from ugg4d.training.detail.run import train_detail
from ugg4d.training.distributed import ProcessGroup, init_process_group
from ugg4d.training.encoding import BatchEncoder
from ugg4d.training.initialisation import load_initial_model
from ugg4d.training.loop import StepResult, run_training_loop
from ugg4d.training.motion.config import MotionTrainConfig
from ugg4d.training.motion.run import train_motion
from ugg4d.training.network import build_network
from ugg4d.training.objective import Loss
from ugg4d.training.previews import render_preview
from ugg4d.training.run_directory import RunConfig, RunDirectory
from ugg4d.training.trainer import Trainer
from ugg4d.training.video_dataset import UnlabelledVideos

_MIN_BFLOAT16_PARAMETERS = 10**9
"""With export_dtype = "auto", a model with at least this many parameters is written in bfloat16."""
_MAX_CORRUPTION_MESSAGES = 20


def train(config: RunConfig, output: str | Path, device: str | None = None) -> None:
    """Train into the directory `output`, or resume the same run in it."""
    if isinstance(config, DetailTrainConfig):
        train_detail(config, output, device)
        return
    if isinstance(config, MotionTrainConfig):
        train_motion(config, output, device)
        return
    set_inductor_cache_directory()
    with init_process_group(device) as ranks:
        directory = RunDirectory(Path(output).expanduser(), config, ranks)
        resuming = ranks.run_on_main(directory.find_resume_step) > 0
        mixture = Mixture(config.data, config.seed)
        if config.runtime.check_data and not resuming:
            ranks.run_on_main(lambda: _check_data(mixture))
        videos = UnlabelledVideos(config, directory, ranks)
        videos.apply_labels(mixture, resuming)
        run = TransformerRun(config, mixture, directory, ranks)
        with directory.acquire_lock(run.fingerprint) as start_step:
            ranks.run_on_main(videos.save_record)
            try:
                run_training_loop(run, config, directory, ranks, start_step)
            except torch.OutOfMemoryError as error:
                advice = "under [runtime], lower micro_batch or set recompute = true"
                raise UserError(f"the GPU ran out of memory: {advice}") from error
            del run  # Free its memory for validation.
            ranks.run_on_main(videos.report_validation)


class TransformerRun:
    def __init__(self, config: TrainConfig, mixture: Mixture, directory: RunDirectory, ranks: ProcessGroup) -> None:
        self._config, self._directory, self._ranks = config, directory, ranks
        initial = load_initial_model(config)
        self.model = model = initial.config
        self.fingerprint, self._detail = initial.fingerprint, initial.detail
        has_datasets = any(mixture.datasets)
        source = DatasetClipSource(config, model, mixture) if has_datasets else ProceduralClipSource(config, model)
        create_encoder = partial(_create_encoder, config, model, directory.cache, ranks.device, ranks.world_size)
        self.loader = StepLoader(config, source, create_encoder, ranks)
        self.codec = self.loader.codec
        network = build_network(model.transformer, initial.weights, config, ranks)
        loss = Loss(config.objective, model.transformer, self.codec)
        self.trainer = Trainer(network, loss, config.optimizer, ranks)
        self._logged_messages: set[str] = set()

    @property
    def state(self) -> dict[str, torch.Tensor]:
        return self.trainer.state

    def run_steps(self, rates: Mapping[int, float]) -> Iterator[StepResult]:
        for rate, data in zip(rates.values(), self.loader.load_steps(list(rates)), strict=True):
            metrics = self.trainer.step(data.batches, rate)
            yield StepResult(metrics, data.frame_count, self._count_corrupt_clips(data.corruption_messages))

    def render_preview(self) -> Image:
        return render_preview(self.trainer.network, self.model, self.codec, self.loader)

    def write_model(self, step: int) -> None:
        network, name = self.trainer.network, self._config.runtime.export_dtype
        if name == "auto":
            name = "bfloat16" if sum(p.numel() for p in network.parameters()) >= _MIN_BFLOAT16_PARAMETERS else "float32"
        dtype, is_main = getattr(torch, name), self._ranks.is_main
        weights = {key: tensor.to("cpu", dtype) for key, tensor in network.merge_weights() if is_main}
        self._ranks.run_on_main(lambda: self._directory.write_model(step, self.model, weights, self._detail))

    def _count_corrupt_clips(self, messages: list[str]) -> int:
        """Print this rank's first _MAX_CORRUPTION_MESSAGES distinct messages, and return the count over all ranks."""
        for message in messages:
            if message not in self._logged_messages and len(self._logged_messages) < _MAX_CORRUPTION_MESSAGES:
                self._logged_messages.add(message)
                print(f"skipping a corrupt clip: {message}", file=sys.stderr)
        return int(self._ranks.reduce_sum(torch.tensor([len(messages)], device=self._ranks.device)))


def _create_encoder(
    config: TrainConfig, model: ModelConfig, cache_directory: Path, device: torch.device, world_size: int
) -> BatchEncoder:
    dtype = config.runtime.get_dtype(device)
    dino = Dino(model.codec.guide_encoder, device, dtype) if model.codec.guide_encoder else None
    cache = EncodingCache(cache_directory, model, str(dtype), config.runtime.latent_cache_gb * 1e9, world_size)
    return BatchEncoder(model, config.objective, load_codec(model, device, dtype), dino, cache)


def _check_data(mixture: Mixture) -> None:
    for dataset in filter(None, mixture.datasets):
        if problem := check_dataset(dataset).problem:
            advice = "if the data is correct, set check_data = false under [runtime]"
            raise UserError(f"{dataset.root} failed the data check: {problem} ({advice})")
