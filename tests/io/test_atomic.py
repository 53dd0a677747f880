import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from ugg4d.io.atomic import check_destination, stage_directory, stage_file
from ugg4d.io.manifest import MANIFEST_NAME
from ugg4d.runtime.errors import UserError


def write_directory(path, text, overwrite=False):
    with stage_directory(path, overwrite) as directory:
        (directory / "inner").mkdir()
        (directory / "inner" / f"{text}.txt").write_text(text)


def list_contents(directory):
    return sorted(
        p.relative_to(directory).as_posix()
        for p in directory.rglob("*")
        if p.is_dir() or not p.name.startswith(MANIFEST_NAME)
    )


@pytest.fixture
def out(tmp_path):
    write_directory(tmp_path / "out", "old")
    return tmp_path / "out"


UNTOUCHED = ["out", "out/inner", "out/inner/old.txt"]


def test_output_directory_is_replaced_only_with_overwrite(out):
    with pytest.raises(UserError, match="--overwrite"):
        write_directory(out, "new")
    (out / ".DS_Store").touch()
    write_directory(out, "new", overwrite=True)
    assert list_contents(out.parent) == ["out", "out/inner", "out/inner/new.txt"]


@pytest.mark.parametrize("name", ["notes.txt", "inner/notes.txt", ".hidden"])
def test_user_files_are_never_replaced(out, name):
    (out / name).write_text("mine")
    for directory in (out, out.parent):
        with pytest.raises(UserError, match="did not put there"):
            write_directory(directory, "new", overwrite=True)
    assert (out / name).read_text() == "mine"


def test_modified_file_is_detected_despite_same_size_and_mtime(out):
    file = out / "inner/old.txt"
    before = file.stat()
    file.write_text("new")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match=r"inner/old\.txt, which was changed"):
        write_directory(out, "new", overwrite=True)


def test_unchanged_copy_is_replaced(out, tmp_path):
    copy = shutil.copytree(out, tmp_path / "copy", copy_function=shutil.copyfile)
    write_directory(copy, "new", overwrite=True)
    assert list_contents(copy) == ["inner", "inner/new.txt"]


def test_manifest_without_hashes_falls_back_on_file_times(out):
    (out / MANIFEST_NAME).write_text(json.dumps(["inner/old.txt"]))
    check_destination(out, True)
    later = (out / MANIFEST_NAME).stat().st_mtime + 0.01
    os.utime(out / "inner/old.txt", (later, later))
    with pytest.raises(UserError, match="was changed or copied"):
        check_destination(out, True)


def write_file(path, text):
    with stage_file(path, True) as staging:
        staging.write_text(text)


def test_output_file_is_replaced_only_if_unmodified(out, tmp_path):
    output_path, user_path = tmp_path / f"{'long' * 62}.ply", tmp_path / "walk.mp4"
    write_file(output_path, "first")
    write_file(output_path, "second")
    assert output_path.read_text() == "second"
    for path in (output_path, user_path):
        path.write_text("mine")
    for path, cause in [
        (output_path, "was changed"),
        (user_path, "did not put"),
        (out / "inner/old.txt", "did not put"),
    ]:
        with pytest.raises(UserError, match=cause):
            write_file(path, "third")
        assert path.read_text() != "third"


def test_concurrent_user_file_keeps_both_old_and_new_output(out):
    with pytest.raises(UserError, match=r"notes\.txt.*out-new$"), stage_directory(out, True) as new:
        (new / "result.txt").touch()
        (out / "notes.txt").touch()
    assert (out / "notes.txt").exists() and list_contents(out.with_name("out-new")) == ["result.txt"]


def test_new_output_is_kept_when_target_is_open_on_windows(out, tmp_path, monkeypatch):
    def make_failing(move):
        def attempt(source, destination):
            if {source, destination} & {out, tmp_path / "a.ply"}:
                raise PermissionError(errno.EACCES, "Access is denied")
            return move(source, destination)

        return attempt

    write_file(tmp_path / "a.ply", "old")
    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, make_failing(getattr(Path, name)))
    for fallback in ("out-new", "out-new2"):
        with pytest.raises(UserError, match=f"Access is denied.*{fallback}$"):
            write_directory(out, "new", overwrite=True)
        assert list_contents(tmp_path / fallback) == ["inner", "inner/new.txt"]
    with pytest.raises(UserError, match=r"a-new\.ply$"):
        write_file(tmp_path / "a.ply", "new")
    files = ("out/inner/old.txt", "a.ply", "a-new.ply")
    assert [(tmp_path / name).read_text() for name in files] == ["old", "old", "new"]


def test_interrupt_leaves_previous_output_intact(out):
    with pytest.raises(KeyboardInterrupt), stage_directory(out, True) as path:
        (path / "part").write_text("new")
        raise KeyboardInterrupt
    assert list_contents(out.parent) == UNTOUCHED


@pytest.mark.skipif(sys.platform == "win32", reason="Windows ends a process without a signal")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_staging_directory_of_killed_process_is_removed(out, name):
    script = f"""
import signal, ugg4d.io.atomic
with ugg4d.io.atomic.stage_directory({str(out)!r}, True):
    signal.raise_signal(signal.{name})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -getattr(signal, name)
    if name == "SIGKILL":
        assert list_contents(out.parent) != UNTOUCHED
        write_directory(out, "old", overwrite=True)
    assert list_contents(out.parent) == UNTOUCHED
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a second disk")
@pytest.mark.parametrize("output_is_full", [True, False])
def test_full_disk_error_names_the_disk(out, monkeypatch, output_is_full):
    full = out.parent if output_is_full else Path("/dev/shm")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=path != full))
    with pytest.raises(UserError, match=f"no room left in .*{full}") as raised, stage_directory(out, True):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert ("TMPDIR" in str(raised.value)) != output_is_full
    assert list_contents(out.parent) == UNTOUCHED


def test_tilde_expands_to_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    write_directory("~/x", "new")
    write_file("~/a.ply", "new")
    assert list_contents(tmp_path) == ["home", "home/a.ply", "home/x", "home/x/inner", "home/x/inner/new.txt"]
    with pytest.raises(UserError, match="already exists"):
        check_destination("~/x", False)


def test_interrupt_between_moves_restores_previous_output(out, monkeypatch):
    rename = Path.rename

    def rename_with_interrupt(source, destination):
        if source.name == "new":
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", rename_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_directory(out, "new", overwrite=True)
    assert list_contents(out.parent) == UNTOUCHED


def test_working_directory_is_written_without_renaming_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_directory(Path(), "old")
    write_directory(Path(), "new", overwrite=True)
    assert list_contents(Path()) == ["inner", "inner/new.txt"]


def test_symlink_is_followed_and_missing_parents_are_created(out, tmp_path):
    (tmp_path / "link").symlink_to(out)
    write_directory(tmp_path / "link", "new", overwrite=True)
    assert (tmp_path / "link").is_symlink() and list_contents(out) == ["inner", "inner/new.txt"]
    write_directory(tmp_path / "a b" / "ü", "new")
    assert list_contents(tmp_path / "a b" / "ü") == list_contents(out)


def test_file_and_directory_do_not_replace_each_other(out):
    file = out / "inner" / "old.txt"
    for path, directory, message in [
        (file, True, "not a directory"),
        (file / "x", False, "not a directory"),
        (out, False, "not a file"),
    ]:
        with pytest.raises(UserError, match=message):
            check_destination(path, True, is_directory=directory)
    write_file(out / "a.ply", "old")
    with pytest.raises(UserError, match="--overwrite"):
        check_destination(out / "a.ply", False, is_directory=False)


def write_file_group(path, text, overwrite=False, during_write=lambda: None):
    with stage_file(path, overwrite, ["a.mtl", "a.jpg"]) as staging:
        for name in (path.name, "a.mtl", "a.jpg"):
            staging.with_name(name).write_text(text)
        during_write()


def test_concurrent_file_groups_are_both_kept_whole(tmp_path):
    path = tmp_path / "a.obj"
    with pytest.raises(UserError, match=r"already exists.*a\.obj-new$"):
        write_file_group(path, "second", during_write=lambda: write_file_group(path, "first"))
    for directory, expected in ((tmp_path, "first"), (tmp_path / "a.obj-new", "second")):
        assert [(directory / f"a.{suffix}").read_text() for suffix in ("obj", "mtl", "jpg")] == [expected] * 3
    write_file_group(path, "third", overwrite=True)
    assert [(tmp_path / f"a.{suffix}").read_text() for suffix in ("obj", "mtl", "jpg")] == ["third"] * 3


def test_staging_directories_have_default_permissions(tmp_path):
    """On Windows, mode 0o700 sets an owner-only ACL, which files inherit and keep when they are moved."""
    (tmp_path / "default").mkdir()
    for stage in (stage_directory, stage_file):
        with stage(tmp_path / stage.__name__, False) as staging:
            staging.touch()
            modes = {path.stat().st_mode for path in staging.parents if tmp_path in path.parents}
        assert modes == {(tmp_path / "default").stat().st_mode}
