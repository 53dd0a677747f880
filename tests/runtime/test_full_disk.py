import errno
import io
import tempfile

import numpy as np
import pytest

from ugg4d import UserError
from ugg4d.runtime.stack import DiskBackedStack, _MemoryBudget


class FullDisk(io.BytesIO):
    def write(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("size", [4, 100_000])
def test_full_disk_error_names_temporary_directory(monkeypatch, size):
    file = io.BufferedRandom(FullDisk())
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: file)
    monkeypatch.setattr("ugg4d.runtime.stack._memory_budget", _MemoryBudget(0))
    with pytest.raises(UserError, match="set TMPDIR") as raised:
        DiskBackedStack(np.uint8).append(np.zeros((size, 1)))
    assert f"No space left on device in {tempfile.gettempdir()}" in str(raised.value)
    file.close()  # must not raise: at exit, that would print a traceback
