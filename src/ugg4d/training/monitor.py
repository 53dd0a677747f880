"""Training progress: console output, log.jsonl, TensorBoard curves and preview images."""

import json
import time
from datetime import timedelta
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import PIL.Image

from ugg4d.runtime.array_types import Image
from ugg4d.training.checkpoints import format_step_name
from ugg4d.training.trainer import StepMetrics

_PRINT_INTERVAL_SECONDS = 10


class Monitor:
    """Log entries after `start_step` are discarded, because a resumed run repeats those steps."""

    def __init__(self, directory: Path, start_step: int, last_step: int) -> None:
        self._directory, self._first_step, self._last_step = directory, start_step + 1, last_step
        self._log = (directory / "log.jsonl").open("a+b", buffering=0)
        with (directory / "log.jsonl").open("rb") as lines:
            self._log.truncate(sum(map(len, islice(lines, start_step))))
        self._tensorboard: Any = None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard = SummaryWriter(str(directory / "tensorboard"), purge_step=start_step + 1)
        else:
            print("note: TensorBoard curves need ugg4d's [train] extra; log.jsonl has the same values")
        self._start_time = self._print_time = time.monotonic()
        self._losses: list[float] = []
        self._frame_count = self._skipped_count = self._corrupt_count = 0

    def log_step(self, step: int, metrics: StepMetrics, rate: float, frame_count: int, corrupt_count: int) -> None:
        row = {"rate": rate, "corrupt_clips": corrupt_count, "skipped": not metrics.applied}
        if metrics.applied:
            row |= {"loss": metrics.loss, **metrics.terms, "gradient_norm": metrics.gradient_norm}
            self._losses.append(metrics.loss)
        else:
            print(f"step {step} is skipped: its loss or gradient is not finite", flush=True)
        self._log.write(json.dumps({"step": step} | row).encode() + b"\n")
        if self._tensorboard:
            for name, value in row.items():
                self._tensorboard.add_scalar(name, value, step)
        self._frame_count += frame_count
        self._skipped_count += not metrics.applied
        self._corrupt_count += corrupt_count
        if step in (self._first_step, self._last_step) or time.monotonic() - self._print_time > _PRINT_INTERVAL_SECONDS:
            self._print_progress(step)

    def log_preview(self, step: int, preview: Image) -> None:
        (self._directory / "samples").mkdir(exist_ok=True)
        PIL.Image.fromarray(preview).save(self._directory / "samples" / f"{format_step_name(step)}.png")
        if self._tensorboard:
            self._tensorboard.add_image("samples", preview, step, dataformats="HWC")
            self._tensorboard.flush()

    def close(self) -> None:
        self._log.close()
        if self._tensorboard:
            self._tensorboard.close()
        if self._corrupt_count:
            print(f"note: corrupt clips were sampled and skipped {self._corrupt_count} times")
        if self._skipped_count:
            print(f"note: {self._skipped_count} steps were skipped, as their loss or gradient was not finite")

    def _print_progress(self, step: int) -> None:
        now = time.monotonic()
        line = f"step {step}/{self._last_step}"
        if self._losses:
            line += f"  loss {fmean(self._losses):.4f}"
        if step == self._first_step:
            self._start_time = now  # exclude the first step, which includes compilation
        else:
            seconds_per_step = (now - self._start_time) / (step - self._first_step)
            remaining = timedelta(seconds=round(seconds_per_step * (self._last_step - step)))
            line += f"  {self._frame_count / (now - self._print_time):.1f} frames/s  {remaining} left"
        print(line, flush=True)
        self._print_time, self._losses, self._frame_count = now, [], 0
