"""Subcommand dispatch, timing, subprocesses and Markdown tables. Only the standard library is required."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

Cell = float | str | None
Metrics = dict[str, float | str]

RSS_PER_MB = 1024**2 if sys.platform == "darwin" else 1024
"""`ru_maxrss` is in bytes on macOS, and in kilobytes on Linux."""

_get_temporary_root = cache(tempfile.TemporaryDirectory)


def run_subcommand(commands: dict[str, str], description: str) -> None:
    """Import only the selected `module:function`, so that other imports do not count in its peak memory."""
    import tyro

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("command", choices=commands)
    name = parser.parse_args(sys.argv[1:2]).command
    function = resolve_name(f"{__package__}.{commands[name]}")
    tyro.cli(function, prog=f"{parser.prog} {name}", args=sys.argv[2:], config=(tyro.conf.OmitArgPrefixes,))


def make_temporary_path(suffix: str = "") -> Path:
    """Return an unused path, which is deleted at exit."""
    return Path(tempfile.mkdtemp(dir=_get_temporary_root().name), f"out{suffix}")


def time_call(function: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> tuple[Any, float]:
    """Return the result of `function`, and its duration in seconds by `clock`."""
    start = clock()
    return function(), clock() - start


def start_ugg4d(*arguments: object, **popen_options: Any) -> subprocess.Popen:
    command = [sys.executable, "-m", "ugg4d", *map(str, arguments)]
    return subprocess.Popen(command, **{"stdout": subprocess.DEVNULL} | popen_options)


def wait_for_success(*processes: subprocess.Popen) -> None:
    for process in processes:
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, process.args)


def time_ugg4d(*arguments: object, **popen_options: Any) -> float:
    """Return the wall time of a whole command, including start-up."""
    return time_call(lambda: wait_for_success(start_ugg4d(*arguments, **popen_options)))[1]


def profile_ugg4d(*arguments: object) -> str:
    """Run a command, and describe its wall time, CPU time and peak memory. Unix only."""
    start, process = time.perf_counter(), start_ugg4d(*arguments)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    wait_for_success(process)
    seconds, cpu_seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.1f} s, {cpu_seconds:.0f} CPU s, {usage.ru_maxrss / RSS_PER_MB:.0f} MB"


def get_peak_megabytes(children: bool = False) -> float:
    import resource  # Unix only

    return resource.getrusage(resource.RUSAGE_CHILDREN if children else resource.RUSAGE_SELF).ru_maxrss / RSS_PER_MB


def format_row(cells: Iterable[Cell]) -> str:
    def format_cell(cell: Cell) -> str:
        if cell is None or isinstance(cell, str):
            return (cell or "").replace("|", "/")
        return f"{cell:.0f}" if cell >= 100 else f"{cell:.3g}"

    return f"| {' | '.join(map(format_cell, cells))} |"


def format_header(*columns: str) -> str:
    return f"{format_row(columns)}\n{'|---' * len(columns)}|"


def print_row(*cells: Cell) -> None:
    print(format_row(cells), flush=True)
