"""Cancellable background jobs with progress reporting."""

from collections.abc import Callable
from threading import Thread
from time import monotonic

from ugg4d.progress import Progress
from ugg4d.runtime.errors import describe_error


class CancelledError(Exception):
    """Raised inside a job to end it."""


class Task:
    """Runs one job at a time. A job takes a `Progress`, and returns its final status message."""

    def __init__(self, name: str) -> None:
        self.running, self.percent, self.cancelled = False, 0.0, False
        self._name, self._message, self._start_time = name, "", 0.0

    @property
    def status(self) -> str:
        if not self.running:
            return self._message
        text = "Cancelling when this step ends" if self.cancelled else self._message
        return f"{text} ({monotonic() - self._start_time:.0f} s)"

    def start(self, job: Callable[[Progress], str]) -> Thread:
        self.running, self.percent, self.cancelled, self._start_time = True, 0.0, False, monotonic()
        self._message = self._name
        thread = Thread(target=self._run, args=(job,), daemon=True)
        thread.start()
        return thread

    def cancel(self) -> None:
        self.cancelled = True

    def _run(self, job: Callable[[Progress], str]) -> None:
        try:
            self._message = job(Progress(self._on_progress))
        except CancelledError:
            self._message = "Cancelled. Nothing was saved."
        except Exception as error:
            self._message = f"{self._name} failed: {describe_error(error)}"
        finally:
            self.running = False

    def _on_progress(self, stage: str, done: int, total: int | None) -> None:
        if self.cancelled:
            raise CancelledError
        self._message = stage.capitalize() + (f": {done} of {total}" if total else "")
        self.percent = 100 * done / total if total else 0.0
