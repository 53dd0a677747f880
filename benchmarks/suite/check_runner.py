"""Run checks that may raise, crash or hang in a worker process, and write the results after each."""

import faulthandler
import json
import multiprocessing
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal

import psutil

from .common import Metrics, format_header, format_row

_GRACE_SECONDS = 1.0
"""The time that a check gets to dump its traceback after a timeout."""


class MismatchError(Exception):
    """A check completed with a wrong result."""

    def __init__(self, message: str, metrics: Metrics) -> None:
        super().__init__(message)
        self.metrics = metrics


@dataclass(frozen=True)
class Check:
    table: str
    name: str
    run: Callable[[], Metrics]
    """It is pickled, so it must be a module-level function or a `partial` of one."""
    skip_reason: str | None = None


@dataclass
class Result:
    table: str
    name: str
    status: Literal["passed", "failed", "skipped"] = "skipped"
    seconds: float | None = None
    figures: Metrics = field(default_factory=dict)
    note: str = "not reached"
    traceback: str = ""


def run_checks(checks: Sequence[Check], directory: Path, deadline: float, timeout: float) -> list[Result]:
    """Run `checks` in order until `time.time()` reaches `deadline`. A check fails after `timeout` seconds."""
    results = [Result(check.table, check.name) for check in checks]
    _write_results(results, directory)
    with tempfile.TemporaryDirectory() as scratch:
        worker = _Worker(Path(scratch, "traceback.txt"))
        try:
            for index, check in enumerate(checks):
                start = time.time()
                if check.skip_reason or start + _GRACE_SECONDS >= deadline:
                    results[index].note = check.skip_reason or "out of time"
                else:
                    result = results[index] = worker.run(check, min(start + timeout, deadline - _GRACE_SECONDS))
                    if result.status == "skipped" and start + timeout < deadline - _GRACE_SECONDS:
                        result.status, result.note = "failed", f"no result after {timeout:g} s"
                    result.seconds = time.time() - start
                    print(f"{result.status}: {check.name}\n{result.traceback}".strip(), flush=True)
                _write_results(results, directory)
        finally:
            worker.stop()
    return results


class _Worker:
    """A process that is replaced after any error, since a CUDA error invalidates its context."""

    def __init__(self, traceback_path: Path) -> None:
        self._traceback_path = traceback_path
        self._process: multiprocessing.process.BaseProcess | None = None

    def run(self, check: Check, deadline: float) -> Result:
        if self._process is None:
            self._traceback_path.write_text("")
            self._pipe, child_pipe = multiprocessing.Pipe()
            self._process = multiprocessing.get_context("spawn").Process(
                target=_serve, args=(child_pipe, self._traceback_path)
            )
            self._process.start()
            child_pipe.close()
        result = Result(check.table, check.name, note="out of time")
        with suppress(EOFError, ConnectionError):
            self._pipe.send((result, check.run, deadline))
            if self._pipe.poll(deadline + _GRACE_SECONDS - time.time()):
                result, reusable = self._pipe.recv()
                if not reusable:
                    self.stop()
                return result
        if time.time() < deadline:
            self._process.join(_GRACE_SECONDS)
            result.status, result.note = "failed", f"the worker process exited with code {self._process.exitcode}"
        self.stop()
        result.traceback = self._traceback_path.read_text()
        return result

    def stop(self) -> None:
        """Kill the process and its children, such as compilers and data loaders."""
        if self._process is None:
            return
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        self._process.kill()
        self._process.join(10)  # its GPU memory is freed only when it exits
        self._process = None


def _serve(pipe: Connection, traceback_path: Path) -> None:
    multiprocessing.set_start_method(None, force=True)  # data loaders use the platform's default
    with traceback_path.open("w") as file, suppress(EOFError):
        faulthandler.enable(file)
        while True:
            result, run, deadline = pipe.recv()
            faulthandler.dump_traceback_later(max(deadline - time.time(), 0.01), file=file)
            reusable = True
            try:
                result.status, result.note, result.figures = "passed", "", run()
            except MismatchError as error:
                result.status, result.note, result.figures = "failed", str(error), error.metrics
            except Exception as error:
                result.status, result.traceback, reusable = "failed", traceback.format_exc(), False
                result.note = f"{type(error).__name__}: {error}".splitlines()[0]
            faulthandler.cancel_dump_traceback_later()
            pipe.send((result, reusable))


def format_results(results: Sequence[Result]) -> str:
    tables = []
    for table in dict.fromkeys(result.table for result in results):
        rows = [result for result in results if result.table == table]
        columns = list(dict.fromkeys(name for row in rows for name in row.figures))
        lines = [format_header(table, "Result", "Seconds", *columns, "Note")]
        lines += [
            format_row([row.name, row.status, row.seconds, *map(row.figures.get, columns), row.note[:200]])
            for row in rows
        ]
        tables.append("\n".join(lines))
    return "\n\n".join(tables)


def _write_results(results: Sequence[Result], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    traces = [f"## {row.name}\n\n```\n{row.traceback}```" for row in results if row.traceback]
    (directory / "results.md").write_text("\n\n".join([format_results(results), *traces]) + "\n", "utf-8")
    (directory / "results.json").write_text(json.dumps([*map(asdict, results)], indent=2) + "\n")
