"""The results of an evaluation, per clip and aggregated."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from ugg4d.evaluation.columns import COLUMNS, get_metric_names, get_primary_metric
from ugg4d.evaluation.metrics import Metrics
from ugg4d.evaluation.published import read_published_results
from ugg4d.evaluation.resume_state import FORMAT_VERSION
from ugg4d.io.files import require_existing_path
from ugg4d.io.text import read_json
from ugg4d.options import EvaluateOptions
from ugg4d.runtime.errors import UserError

type Table = list[list[str]]
"""A header row followed by data rows."""
Status = Literal["scored", "degenerate", "skipped", "failed"]
STATUSES = get_args(Status)


@dataclass(frozen=True)
class ClipResult:
    name: str
    status: Status
    """A degenerate clip has only some of the metrics. A skipped clip lacks ground truth."""
    reason: str | None = None
    frames: list[int] = field(default_factory=list)
    resolution: list[int] | None = None
    rows: dict[str, Metrics] = field(default_factory=dict)
    curves: dict[str, list[float]] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    picture: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def final(self) -> Metrics:
        """The metrics of the last row, which is the method's final prediction."""
        return next(reversed(self.rows.values()), {})


@dataclass(frozen=True)
class Report:
    run: dict[str, Any]
    """The data, the method, the options and the protocol."""
    options: EvaluateOptions
    clips: list[ClipResult]

    @staticmethod
    def load(source: str | Path) -> "Report":
        """Load a report from its directory or its report.json."""
        path = require_existing_path(source)
        if not (path := path / "report.json" if path.is_dir() else path).is_file():
            raise UserError(f"{source} contains no report.json from ugg4d evaluate")
        record = read_json(path)
        try:
            if record["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path} has format version {record['format_version']}, which needs a newer ugg4d")
            run = {key: record[key] for key in ("data", "method", "options", "protocol")}
            return Report(run, EvaluateOptions(**run["options"]), [ClipResult(**clip) for clip in record["clips"]])
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is not a report of ugg4d evaluate") from error

    @property
    def means(self) -> dict[str, Metrics]:
        """Unweighted means by row and metric, over the clips that have that metric."""
        return self._aggregate_metrics(np.mean)

    @property
    def medians(self) -> dict[str, Metrics]:
        return self._aggregate_metrics(np.median)

    @property
    def counts(self) -> dict[str, int]:
        status_counts = Counter(clip.status for clip in self.clips)
        return {status: status_counts[status] for status in STATUSES}

    @property
    def curves(self) -> dict[str, list[float]]:
        """The mean error of the search's and the oracle's selection among 1, 2, 3 ... candidates."""
        curves = [clip.curves for clip in self.clips if clip.curves]
        # Truncate to the shortest curve: the default candidate count can depend on the clip.
        truncated = {name: zip(*(curve[name] for curve in curves), strict=False) for name in next(iter(curves), {})}
        return {name: np.mean(list(errors), axis=1).tolist() for name, errors in truncated.items()}

    @property
    def published(self) -> dict[str, Metrics]:
        if self.options.unordered:
            return {}
        return read_published_results(self.run["data"]["layout"], self.options.task, self.options.sparse)

    @property
    def setting(self) -> str:
        if self.options.unordered:
            return f"pose from {self.options.unordered} unordered frames"
        if self.options.task == "views":
            return f"views from {'one frame' if self.options.sparse else 'two frames'}"
        return f"{'sparse' if self.options.sparse else 'dense'} {self.options.task}"

    @property
    def title(self) -> str:
        return f"{self.run['method']['name']}: {self.setting} on {self.run['data']['root']}"

    @property
    def summary_lines(self) -> list[str]:
        """The clip counts and the protocol, printed below the table."""
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.items())
        protocol = [f"{name.replace('_', ' ')}: {value}" for name, value in self.run["protocol"].items()]
        return [f"clips: {counts}", *protocol]

    @property
    def empty_reason(self) -> str:
        first = self.sort_worst_first()[0]
        return f"no clip could be scored; {first.name} {first.status}: {first.reason}"

    def sort_worst_first(self) -> list[ClipResult]:
        """Return failed clips, then clips from worst to best primary metric, then clips without that metric."""
        primary = get_primary_metric(self.options)

        def get_sort_key(clip: ClipResult) -> tuple[bool, bool, float]:
            return clip.status == "failed", primary in clip.final, COLUMNS[primary].sign * clip.final.get(primary, 0.0)

        return sorted(self.clips, key=get_sort_key, reverse=True)

    def build_table(self, rows: dict[str, Metrics]) -> Table:
        names = get_metric_names(self.options)
        body = [[row, *(format_metric(metrics, name) for name in names)] for row, metrics in rows.items()]
        return [["", *(COLUMNS[name].label for name in names)], *body]

    def build_summary_table(self) -> Table:
        """Tabulate the means, and the median of the primary metric."""
        primary, (heading, *body) = get_primary_metric(self.options), self.build_table(self.means)
        medians = [format_metric(metrics, primary) for metrics in self.medians.values()]
        body = [[*row, median] for row, median in zip(body, medians, strict=True)]
        return [[*heading, f"median {COLUMNS[primary].label}"], *body]

    def as_json(self) -> dict[str, Any]:
        stages = ("total", "metrics")
        return {
            "format_version": FORMAT_VERSION,
            **self.run,
            "counts": self.counts,
            "means": self.means,
            "medians": self.medians,
            "curves": self.curves,
            "published": self.published,
            "seconds": {stage: sum(clip.seconds.get(stage, 0) for clip in self.clips) for stage in stages},
            "clips": [asdict(clip) for clip in self.clips],
        }

    def _aggregate_metrics(self, reduce: Any) -> dict[str, Metrics]:
        values: dict[str, dict[str, list[float]]] = {}
        for clip in self.clips:
            for row, metrics in clip.rows.items():
                for name, value in metrics.items():
                    values.setdefault(row, {}).setdefault(name, []).append(value)
        return {row: {name: float(reduce(v)) for name, v in metrics.items()} for row, metrics in values.items()}


def format_metric(metrics: Metrics, name: str) -> str:
    return f"{metrics[name]:.{COLUMNS[name].digits}f}" if name in metrics else "n/a"
