"""Atomic writes of output files and directories, which never overwrite user data."""

import os
import platform
import secrets
import shutil
import signal
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import NoReturn

from ugg4d.io.files import expand_home
from ugg4d.io.manifest import MANIFEST_NAME, check_unchanged, walk_files, write_manifest
from ugg4d.options import coerce_type
from ugg4d.runtime.errors import UserError, explain_full_disk


def check_destination(path: str | Path, overwrite: bool, *, is_directory: bool = True) -> None:
    """Raise UserError if a new directory (or file) cannot be written at `path`. Call it before costly work."""
    path, overwrite = expand_home(path), coerce_type("overwrite", overwrite, bool)
    existing = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
    expects_directory = is_directory or existing != path
    if existing.is_dir() != expects_directory:
        raise UserError(f"{existing} is {'not a directory' if expects_directory else 'a directory, not a file'}")
    if not os.access(existing, os.W_OK):
        raise UserError(f"no permission to write to {existing}")
    if not path.exists():
        return
    if not is_directory and not path.is_file():
        raise UserError(f"{path} is not a regular file")
    check_unchanged(path.resolve() if path.is_symlink() else path)
    if not overwrite and (not is_directory or any(walk_files(path))):
        raise UserError(f"{path} already exists: choose another name, or replace it with --overwrite")


@contextmanager
def stage_directory(path: str | Path, overwrite: bool) -> Iterator[Path]:
    """Yield an empty directory, and move it to `path` if the block succeeds."""
    check_destination(path, overwrite)
    target = expand_home(path).resolve()
    with _create_staging_directory(target) as staging:
        new, old = staging / "new", staging / "old"
        new.mkdir()
        yield new
        write_manifest(new)
        with _keep_output_on_failure(new, target):
            check_destination(path, overwrite)
            if _is_mount_or_cwd(target):
                old.mkdir()
                moves = [(entry, old / entry.name) for entry in target.iterdir() if entry != staging]
                moves += [(entry, target / entry.name) for entry in new.iterdir()]
            else:
                moves = [(target, old), (new, target)] if target.exists() else [(new, target)]
            _move_all(moves)


@contextmanager
def stage_file(path: str | Path, overwrite: bool, sidecar_names: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a temporary file path, and move the file to `path` if the block succeeds.

    The block also writes the files `sidecar_names` beside it. They are moved with it, all or none.
    """
    target = expand_home(path).resolve()
    sidecars = [target.with_name(name) for name in sidecar_names]

    def check_destinations() -> None:
        for destination in (path, *sidecars):
            check_destination(destination, overwrite, is_directory=False)

    check_destinations()
    with _create_staging_directory(target) as staging:
        new = staging / "new"
        new.mkdir()
        yield new / target.name
        # The files refer to each other by name, so a group is kept as a directory.
        with _keep_output_on_failure(new if sidecars else new / target.name, target):
            check_destinations()
            if sidecars:
                moves = [(old, staging / str(index)) for index, old in enumerate((target, *sidecars)) if old.exists()]
                _move_all(moves + [(new / file.name, file) for file in (*sidecars, target)])
            else:
                (new / target.name).replace(target)
        for file in (target, *sidecars):
            write_manifest(file)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Like `stage_file` without its checks, for cache or resume files in a directory that ugg4d owns."""
    with _create_staging_directory(path) as staging:
        yield staging / path.name
        (staging / path.name).replace(path)


def replace_files(target: Path, source: Path, patterns: Sequence[str]) -> None:
    """Replace the files in `target` that match `patterns` with those in `source`, all or none. Keep the others."""
    with _create_staging_directory(source) as staging:
        old, new = ([path for pattern in patterns for path in root.glob(pattern)] for root in (target, source))
        moves = [(path, staging / str(index)) for index, path in enumerate(old)]
        moves += [(path, target / path.relative_to(source)) for path in new]
        for _, destination in moves:
            destination.parent.mkdir(exist_ok=True)
        _move_all(moves)


def find_unused_path(path: str | Path, *, is_directory: bool = True) -> Path:
    """Return an unused path near `path`, for finished output that cannot be written there."""
    target = expand_home(path).resolve()
    stem, suffix = (target.name, "") if is_directory else (target.stem, target.suffix)
    names = (_get_staging_parent(target) / f"{stem}-new{number if number > 1 else ''}{suffix}" for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


@contextmanager
def _keep_output_on_failure(new: Path, target: Path) -> Iterator[None]:
    """Save `new` under another name if the block fails: `target` may have changed, or be open on Windows."""
    try:
        yield
    except (OSError, UserError) as error:
        fallback = new.rename(find_unused_path(target, is_directory=new.is_dir()))
        cause = f"{target} cannot be replaced ({error.strerror})" if isinstance(error, OSError) else error
        raise UserError(f"{cause}; the new output is in {fallback}") from error


def _is_mount_or_cwd(target: Path) -> bool:
    """A mount point cannot be renamed, and renaming the working directory invalidates the user's shell."""
    return target.is_dir() and (os.path.ismount(target) or target == Path.cwd())


def _get_staging_parent(target: Path) -> Path:
    return target if _is_mount_or_cwd(target) else target.parent


@contextmanager
def _create_staging_directory(target: Path) -> Iterator[Path]:
    """Yield a temporary directory on the file system of `target`, so that a move is a rename."""
    import psutil

    parent = _get_staging_parent(target)
    prefix = f"{MANIFEST_NAME}-{zlib.crc32(os.fsencode(platform.node() + target.name)):08x}-"
    staging = parent / f"{prefix}{os.getpid()}-{secrets.token_hex(4)}"
    with _handle_termination_signals():
        try:
            # The full disk must be identified before removing the staging directory frees its space.
            with explain_full_disk(parent):
                # Not `tempfile`: on Windows, the output would inherit and keep its directory's owner-only ACL.
                staging.mkdir(parents=True)
                yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    # Remove staging directories that killed processes on this host left for the same target.
    for stale in parent.glob(f"{prefix}[0-9]*-*"):
        if not psutil.pid_exists(int(stale.name.split("-")[2])):
            shutil.rmtree(stale, ignore_errors=True)


@contextmanager
def _handle_termination_signals() -> Iterator[None]:
    """Unwind the block on SIGTERM or SIGHUP, then raise the signal again."""
    received = []

    def raise_exit(signum: int, frame: object) -> NoReturn:
        received.append(signum)
        raise SystemExit(128 + signum)

    fatal = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    in_main_thread = threading.current_thread() is threading.main_thread()
    intercepted = [signum for signum in fatal if in_main_thread and signal.getsignal(signum) == signal.SIG_DFL]
    try:
        for signum in intercepted:
            signal.signal(signum, raise_exit)
        yield
    finally:
        for signum in intercepted:
            signal.signal(signum, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Perform every (source, destination) move, or roll all of them back."""
    started = []
    try:
        for source, destination in moves:
            started.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(started):
            if not source.exists():
                destination.rename(source)
        raise
