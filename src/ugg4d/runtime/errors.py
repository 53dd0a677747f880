"""The user-facing exception, and shared error messages."""

import errno
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path


class UserError(Exception):
    """An error that the caller can fix. The message is one line that names the cause."""


def suggest_name(name: str, valid_names: Sequence[str]) -> str:
    """Return a hint for an invalid `name`: the closest of `valid_names`, or all of them."""
    matches = get_close_matches(name, valid_names, 1, cutoff=0.7)
    return f"did you mean {matches[0]}?" if matches else f"choose from {', '.join(valid_names)}"


def get_first_line(error: BaseException) -> str:
    """Return the first line of `error`'s message, or its type's name if the message is empty."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def describe_error(error: Exception) -> str:
    """Format any exception as one line."""
    cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return " ".join(cause.split())


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def explain_full_disk(output: Path | None = None) -> Iterator[None]:
    """Convert ENOSPC and EDQUOT, which omit the path, to a `UserError` that names `output` or TMPDIR."""
    try:
        yield
    except OSError as error:
        if not is_full_disk(error):
            raise
        temporary = Path(tempfile.gettempdir())
        labels = {temporary: f"the temporary directory {temporary} (set TMPDIR to use another)"}
        if output is not None:
            labels = {output: str(output)} | labels
        existing = {
            label: next(filter(Path.exists, (path, *path.absolute().parents))) for path, label in labels.items()
        }
        full_device = min(existing.values(), key=lambda path: shutil.disk_usage(path).free).stat().st_dev
        # Free space does not show which quota was exceeded, so EDQUOT names every directory.
        full = [
            label
            for label, path in existing.items()
            if error.errno == errno.EDQUOT or path.stat().st_dev == full_device
        ]
        raise UserError(f"there is no room left in {' or in '.join(full)}: {error.strerror}") from error


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise
        raise UserError(
            "the GPU ran out of memory: set --gpu-memory to a few GB less than it has free, "
            "which keeps more of the model in host memory, or use --precision fp8"
        ) from error


def create_stereo_error(name: object, layout: str) -> UserError:
    crop = "iw:ih/2:0:0" if layout == "top-and-bottom" else "iw/2:ih:0:0"
    advice = f"keep one eye's view, for example with FFmpeg's `-vf crop={crop}`"
    return UserError(f"{name} is {layout} stereo, which is not supported: {advice}")


def create_panorama_error(name: object, projection: str) -> UserError:
    advice = "export a perspective view with the camera's app or FFmpeg's v360 filter"
    return UserError(f"{name} is 360-degree ({projection}), which is not supported: {advice}")
