"""The start of a run that trains an auxiliary network, in one process, beside a frozen model."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch

from ugg4d.runtime.errors import UserError
from ugg4d.training.detail.config import DetailTrainConfig
from ugg4d.training.distributed import init_process_group
from ugg4d.training.loop import TrainingRun, run_training_loop
from ugg4d.training.motion.config import MotionTrainConfig
from ugg4d.training.run_directory import RunDirectory


class AuxiliaryRun(TrainingRun, Protocol):
    fingerprint: str
    """Of the frozen model."""


def train_in_one_process[Config: DetailTrainConfig | MotionTrainConfig](
    make_run: Callable[[Config, RunDirectory, torch.device], AuxiliaryRun],
    network_name: str,
    config: Config,
    output: str | Path,
    device: str | None,
) -> None:
    with init_process_group(device) as ranks:
        if ranks.world_size > 1:
            raise UserError(f"{network_name} trains in one process: start it without torchrun")
        directory = RunDirectory(Path(output).expanduser(), config, ranks)
        directory.find_resume_step()
        run = make_run(config, directory, ranks.device)
        with directory.acquire_lock(run.fingerprint) as start_step:
            run_training_loop(run, config, directory, ranks, start_step)
