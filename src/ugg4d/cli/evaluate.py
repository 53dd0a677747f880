"""`ugg4d evaluate`."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from ugg4d.cli.console import ModelFlags, display_progress
from ugg4d.options import EvaluateOptions
from ugg4d.runtime import distributed
from ugg4d.runtime.errors import UserError


@dataclass(frozen=True)
class Command:
    """Score a model, a baseline or saved predictions against ground truth. Repeat the command to resume."""

    data: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="DATA")]
    """A directory of clips, a dataset in its published layout, or `procedural`, which needs no files."""
    scoring: EvaluateOptions
    output: Annotated[Path, tyro.conf.arg(aliases=["-o"], metavar="DIR")] = Path("report")
    """The directory for report.json, report.md and report.html."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Start again, replacing an earlier report."""
    loading: ModelFlags = field(default_factory=ModelFlags)

    def run(self) -> None:
        from ugg4d.evaluation import evaluate
        from ugg4d.evaluation.report_rendering import format_table

        runs_model = not (self.scoring.predictions or self.scoring.baseline)
        with display_progress() as progress:
            pipeline = self.loading.start_loading() if runs_model else None
            options: dict[str, Any] = dict(asdict(self.scoring), device=self.loading.device, overwrite=self.overwrite)
            report = evaluate(self.data, self.output, pipeline=pipeline, progress=progress, **options)
        if not report.means:
            raise UserError(report.empty_reason)
        if distributed.get_rank() == 0:
            failures = [f"{clip.name} failed: {clip.reason}" for clip in report.clips if clip.status == "failed"]
            print(report.title, format_table(report.build_summary_table()), *report.summary_lines, *failures, sep="\n")
            print(f"report: {self.output / 'report.html'}")
