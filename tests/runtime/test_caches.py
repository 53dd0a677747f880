"""Compiled code is cached if a directory is writable, and still runs if none is, as in a read-only container."""

import os
import runpy
import tempfile

import numba
import pytest

from ugg4d.runtime.torch_compile import set_inductor_cache_directory

MODULE = """
from ugg4d.runtime.kernels import kernel

@kernel
def double(x):
    return 2 * x
"""


@pytest.fixture(params=[True, False], ids=["writable", "unwritable"])
def writable(request, tmp_path, monkeypatch):
    """Root ignores permissions, so the unwritable case puts a file at each directory's path."""
    environment = {key: value for key, value in os.environ.items() if key != "TORCHINDUCTOR_CACHE_DIR"}
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(tmp_path / "home"))
    monkeypatch.setattr(os, "environ", environment | home)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    if not request.param:
        (tmp_path / "home").touch()
        (tmp_path / "__pycache__").touch()
    return request.param


@pytest.mark.skipif(os.name == "nt", reason="on Windows, Numba's cache location ignores the environment")
def test_kernel_runs_with_or_without_cache(tmp_path, writable):
    (tmp_path / "module.py").write_text(MODULE)
    double = runpy.run_path(str(tmp_path / "module.py"), run_name=__name__ + "_kernel")["double"]
    assert double(21) == 42
    assert any(tmp_path.rglob("*.nbi")) == writable


def test_inductor_cache_directory_is_set_only_if_writable(writable):
    set_inductor_cache_directory()
    assert ("TORCHINDUCTOR_CACHE_DIR" in os.environ) == writable


def test_kernel_is_loaded_from_read_only_package_directory(tmp_path, monkeypatch):
    def run_kernel():
        double = runpy.run_path(str(tmp_path / "module.py"), run_name=__name__ + "_shipped")["double"]
        assert double(21) == 42
        return double.dispatcher.stats

    def deny_write(**_):
        raise PermissionError

    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "module.py").write_text(MODULE)
    assert run_kernel().cache_misses
    monkeypatch.setattr(tempfile, "TemporaryFile", deny_write)  # Numba's check for write access
    statistics = run_kernel()
    assert statistics.cache_hits and not statistics.cache_misses
