"""The training loop of all runs: resuming, logging, and periodic checkpoints and model exports."""

from collections.abc import Iterator, Mapping
from contextlib import closing, nullcontext
from typing import NamedTuple, Protocol

from torch import Tensor

from ugg4d.runtime.array_types import Image
from ugg4d.training.distributed import ProcessGroup
from ugg4d.training.monitor import Monitor
from ugg4d.training.optimizer import compute_learning_rate
from ugg4d.training.run_directory import RunConfig, RunDirectory
from ugg4d.training.trainer import StepMetrics


class StepResult(NamedTuple):
    metrics: StepMetrics
    frame_count: int
    corrupt_count: int = 0


class TrainingRun(Protocol):
    @property
    def state(self) -> dict[str, Tensor]:
        """The tensors to checkpoint. Writing to them in place restores the run."""

    def run_steps(self, rates: Mapping[int, float]) -> Iterator[StepResult]:
        """Run one step per entry of `rates`, which maps zero-based step indices to learning rates."""

    def write_model(self, step: int) -> None: ...

    def render_preview(self) -> Image: ...


def run_training_loop(
    run: TrainingRun,
    config: RunConfig,
    directory: RunDirectory,
    ranks: ProcessGroup,
    start_step: int,
) -> None:
    """Run the steps from `start_step` to `config.steps`."""
    path, last_step = directory.path, config.steps
    if start_step:
        directory.checkpoints.load(start_step, run.state)
        ranks.log(f"resuming {path} at step {start_step} of {last_step}")
        run.write_model(start_step)  # the run may have been killed between the checkpoint and the export
    rates = {index: compute_learning_rate(config.optimizer, index, last_step) for index in range(start_step, last_step)}
    with closing(Monitor(path, start_step, last_step)) if ranks.is_main else nullcontext() as monitor:
        for step, result in enumerate(run.run_steps(rates), start_step + 1):
            if monitor:
                monitor.log_step(step, result.metrics, rates[step - 1], result.frame_count, result.corrupt_count)
            if step % config.runtime.checkpoint_every == 0 or step == last_step:
                directory.checkpoints.save(step, run.state)
                run.write_model(step)
                preview = run.render_preview()  # on every rank, as the weights are sharded
                if monitor:
                    monitor.log_preview(step, preview)
    ranks.log(f"{path}: trained for {last_step} steps; run it with --model {path}")
