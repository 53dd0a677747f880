"""Write a report or a comparison as JSON, Markdown and HTML."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from ugg4d.evaluation.columns import COLUMNS, get_primary_metric
from ugg4d.evaluation.comparison import Comparison
from ugg4d.evaluation.figures import draw_search_curves
from ugg4d.evaluation.report import Report, Table
from ugg4d.evaluation.resume_state import write_json, write_text
from ugg4d.io.atomic import replace_atomically, stage_directory

_DISCLAIMER = "Published in the UGG paper, not measured here. Its clips and frames may differ from these."


def write_report(directory: Path, report: Report) -> None:
    if curves := report.curves:
        with replace_atomically(directory / "search.png") as path:
            draw_search_curves(curves, COLUMNS[get_primary_metric(report.options)].label).savefig(path, dpi=100)
    _write_html(directory / "report.html", title=report.title, report=report, published_disclaimer=_DISCLAIMER)
    write_text(directory / "report.md", render_markdown(report))
    write_json(directory / "report.json", report.as_json())


def write_comparison(output: Path, comparison: Comparison, overwrite: bool) -> None:
    title, tables = comparison.title, comparison.tables
    sections = [f"# {title}"]
    for heading, table in tables.items():
        sections += [f"## {heading}", format_table([list(map(_escape_markdown, row)) for row in table])]
    with stage_directory(output, overwrite) as directory:
        _write_html(directory / "comparison.html", title=title, tables=tables)
        write_text(directory / "comparison.md", "\n\n".join(sections) + "\n")
        write_json(directory / "comparison.json", comparison.as_json())


def _write_html(path: Path, **content: Any) -> None:
    templates = Environment(loader=PackageLoader("ugg4d.evaluation"), autoescape=True)
    write_text(path, templates.get_template(path.name).render(content))


def render_markdown(report: Report) -> str:
    sections = [f"# {_escape_markdown(report.title)}", format_table(report.build_summary_table())]
    sections.append("\n".join(f"- {line}" for line in report.summary_lines))
    if report.curves:
        sections.append("![Error against the number of candidates](search.png)")
    if published := report.published:
        sections += [f"## Published\n\n{_DISCLAIMER}", format_table(report.build_table(published))]
    if unscored := [clip for clip in report.sort_worst_first() if clip.reason]:
        lines = (f"- {_escape_markdown(c.name)} ({c.status}): {_escape_markdown(str(c.reason))}" for c in unscored)
        sections += ["## Clips without a full score", "\n".join(lines)]
    return "\n\n".join(sections) + "\n"


def format_table(table: Table) -> str:
    """Format `table` as Markdown with padded columns, so that it is also aligned in a terminal."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    rule = ["-" * max(first, 1), *("-" * (width - 1) + ":" for width in widths)]
    rows = ([name.ljust(first), *map(str.rjust, cells, widths)] for name, *cells in [table[0], rule, *table[1:]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&|~$])", r"\\\1", " ".join(text.split()))
