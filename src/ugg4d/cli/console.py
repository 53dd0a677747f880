"""Flags, progress display and result summary for the commands that run a model."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ugg4d.options import LoadOptions
from ugg4d.progress import Progress
from ugg4d.runtime.errors import UserError

if TYPE_CHECKING:
    from ugg4d.pipeline import Pipeline
    from ugg4d.scene import Scene


@dataclass(frozen=True, kw_only=True)
class ModelFlags(LoadOptions):
    model: str = "nano"
    """nano, release, or the path of a model."""

    def start_loading(self) -> "Pipeline":
        from ugg4d.pipeline import Pipeline

        # Imports hold the GIL: a short switch interval keeps the optical flow threads running.
        sys.setswitchinterval(5e-4)
        return Pipeline.load(wait=False, **asdict(self))


@contextmanager
def display_progress() -> Iterator[Progress]:
    """Yield a `Progress` that draws a bar for the current stage, if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield Progress()
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (bars.SpinnerColumn(), "{task.description}", bars.BarColumn(), bars.TimeRemainingColumn())
    with bars.Progress(*columns, console=Console(stderr=True), transient=True) as display:

        def show(stage: str, done: int, total: int | None) -> None:
            if not done:
                for finished in display.task_ids:
                    display.remove_task(finished)
                display.add_task(stage, total=total)
            display.update(display.task_ids[-1], completed=done)

        yield Progress(show)


def save_result(scene: "Scene", directory: Path, overwrite: bool, progress: Progress) -> None:
    """Save `scene`. If `directory` became occupied during the job, save to a sibling and raise `UserError`."""
    from ugg4d.io.atomic import check_destination, find_unused_path

    with progress.stage("saving"):
        try:
            check_destination(directory, overwrite)
        except UserError as error:
            raise UserError(f"{error}; the new result is in {scene.save(find_unused_path(directory))}") from error
        scene.save(directory, overwrite=overwrite)


def print_summary(scene: "Scene", directory: Path, seconds: float) -> None:
    width, height = scene.image_size
    frames = f"{len(scene)} frame{'s' * (len(scene) > 1)} of {width}x{height}"
    shots = f" in {len(scene.shots)} shots" * (len(scene.shots) > 1)
    focal = scene.intrinsics[0, 0, 0]
    fields = [frames + shots, f"focal length {focal:.0f} px", f"{scene.units} units", scene.verdict_summary]
    print(f"{directory}: {', '.join(filter(None, fields))}, {seconds:.1f} s")
    for finding in scene.findings:
        print(f"  note: {finding.message} [{finding.code}]")
