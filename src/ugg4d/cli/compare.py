"""`ugg4d compare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from ugg4d.runtime.errors import UserError


@dataclass(frozen=True)
class Command:
    """Compare reports of `ugg4d evaluate` on the clips that all of them scored."""

    reports: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="REPORT...")]
    """Two or more report directories."""
    names: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME...")] = ()
    """A label for each report. By default, its path."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o"], metavar="DIR")] = Path("comparison")
    """The directory for comparison.json, comparison.md and comparison.html."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace an earlier comparison."""

    def run(self) -> None:
        from ugg4d.evaluation import Comparison, Report
        from ugg4d.evaluation.report_rendering import format_table, write_comparison

        names = self.names or self.reports
        if len(names) != len(self.reports):
            raise UserError(f"give one name for each of the {len(self.reports)} reports, not {len(names)}")
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise UserError(f"two reports are called {duplicates[0]}")
        comparison = Comparison(dict(zip(names, map(Report.load, self.reports), strict=True)))
        write_comparison(self.output, comparison, self.overwrite)
        means, counts, *_ = map(format_table, comparison.tables.values())
        print(comparison.title, means, counts, f"comparison: {self.output / 'comparison.html'}", sep="\n\n")
