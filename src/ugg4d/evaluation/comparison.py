"""Compare several reports on the clips that all of them scored."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ugg4d.evaluation.columns import COLUMNS, get_primary_metric
from ugg4d.evaluation.metrics import Metrics
from ugg4d.evaluation.report import STATUSES, ClipResult, Report, Table, format_metric
from ugg4d.runtime.errors import UserError


@dataclass(frozen=True)
class Comparison:
    reports: Mapping[str, Report]
    """Keyed by display name."""

    def __post_init__(self) -> None:
        if len(self.reports) < 2:
            raise UserError(f"a comparison needs two or more reports, got {len(self.reports)}")
        first, *others = self.reports
        for other in others:
            expected, actual = self._get_conditions(first), self._get_conditions(other)
            if key := next((key for key in expected if expected[key] != actual[key]), None):
                hint = "; to match a model that crops its input, evaluate with --crop" * ("resolution" in key)
                raise UserError(f"{first} and {other} differ in {key}: {expected[key]} and {actual[key]}{hint}")
        if not self.common_clips:
            raise UserError("no clip was scored in all of these reports")

    @cached_property
    def common_clips(self) -> list[str]:
        return [clip for clip in self._all_clips if all(self._get_final_metrics(name, clip) for name in self.reports)]

    @cached_property
    def common_reports(self) -> dict[str, Report]:
        """Each report, restricted to `common_clips` and, per clip, to the metrics that all reports have."""
        protocols = [report.run["protocol"] for report in self.reports.values()]
        incomparable = {name for name in ("ssim", "lpips") if len({protocol.get(name) for protocol in protocols}) > 1}

        def restrict_result(name: str, clip: str) -> ClipResult:
            common = set.intersection(*(set(self._get_final_metrics(other, clip)) for other in self.reports))
            common -= incomparable
            result = self._results[name][clip]
            rows = {label: {key: row[key] for key in row if key in common} for label, row in result.rows.items()}
            return ClipResult(clip, result.status, rows=rows)

        return {
            name: Report(report.run, report.options, [restrict_result(name, clip) for clip in self.common_clips])
            for name, report in self.reports.items()
        }

    @property
    def title(self) -> str:
        coverage = f"{len(self.common_clips)} of {len(self._all_clips)} clips"
        return f"{self._first_report.setting}, on the {coverage} that every report scored"

    @property
    def tables(self) -> dict[str, Table]:
        """The non-empty tables, keyed by heading."""
        label = COLUMNS[get_primary_metric(self._first_report.options)].label
        tables = {
            "Means on the shared clips": self._build_means_table(),
            "All clips": self._build_counts_table(),
            "Clips without a score": self._build_unscored_table(),
            f"{label} by clip": self._build_clip_table(),
            "Reports": self._build_sources_table(),
        }
        return {heading: table for heading, table in tables.items() if len(table) > 1}

    def as_json(self) -> dict[str, Any]:
        reports = {
            name: {"means": report.means, "medians": report.medians, "counts": self.reports[name].counts}
            for name, report in self.common_reports.items()
        }
        return {"format_version": 1, "shared": self.common_clips, "reports": reports}

    @property
    def _first_report(self) -> Report:
        return next(iter(self.reports.values()))

    @cached_property
    def _results(self) -> dict[str, dict[str, ClipResult]]:
        return {name: {clip.name: clip for clip in report.clips} for name, report in self.reports.items()}

    @cached_property
    def _all_clips(self) -> list[str]:
        return sorted({clip for results in self._results.values() for clip in results})

    def _get_final_metrics(self, name: str, clip: str) -> Metrics:
        return self._results[name][clip].final if clip in self._results[name] else {}

    def _get_conditions(self, name: str) -> dict[str, Any]:
        """Return the settings that must be equal for scores to be comparable."""
        report = self.reports[name]
        conditions = {"task": report.setting, "depth limit": report.run["protocol"].get("max_depth")}
        conditions["clamp after alignment"] = report.run["protocol"].get("clamp")
        conditions["alignment"] = report.options.align if report.options.task == "depth" else None
        for clip in self.common_clips:
            conditions[f"the frames of {clip}"] = self._results[name][clip].frames
            conditions[f"the resolution of {clip}"] = self._results[name][clip].resolution
        return conditions

    def _build_means_table(self) -> Table:
        rows = []
        for name, report in self.common_reports.items():
            heading, *body = report.build_summary_table()
            rows += [[name if len(body) == 1 else f"{name}: {row}", *cells] for row, *cells in body]
        return [heading, *rows]

    def _build_counts_table(self) -> Table:
        primary, wins = get_primary_metric(self._first_report.options), Counter[str]()
        for clip in self.common_clips:
            scores = {name: self._get_final_metrics(name, clip).get(primary, np.nan) for name in self.reports}
            errors = COLUMNS[primary].sign * np.array(list(scores.values()))
            wins.update(name for name, error in zip(scores, errors, strict=True) if error == errors.min())
        table = [["", *STATUSES, "not run", "best of the shared"]]
        for name, report in self.reports.items():
            not_run_count = len(self._all_clips) - len(report.clips)
            table.append([name, *map(str, (*report.counts.values(), not_run_count, wins[name]))])
        return table

    def _build_unscored_table(self) -> Table:
        table = [["", "clip", "status", "reason"]]
        for name, report in self.reports.items():
            table += [[name, clip.name, clip.status, str(clip.reason)] for clip in report.clips if not clip.rows]
        return table

    def _build_clip_table(self) -> Table:
        primary = get_primary_metric(self._first_report.options)
        rows = [
            [clip, *(format_metric(self._get_final_metrics(name, clip), primary) for name in self.reports)]
            for clip in self._all_clips
        ]
        return [["", *self.reports], *rows]

    def _build_sources_table(self) -> Table:
        rows = [
            [name, report.run["method"]["name"], report.run["data"]["root"], report.run["protocol"]["alignment"]]
            for name, report in self.reports.items()
        ]
        return [["", "method", "data", "alignment"], *rows]
