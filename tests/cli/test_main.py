import os
import subprocess
import sys

import pytest

from ugg4d.cli.main import COMMANDS


def test_commands_import_neither_numpy_nor_torch():
    imports = "; ".join(f"import ugg4d.cli.{name}" for name in ("main", *COMMANDS))
    script = f"{imports}; import sys; print([name for name in ('numpy', 'torch') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


@pytest.mark.parametrize("buffering", [[], ["-u"]])
@pytest.mark.parametrize("arguments", [["--help"], ["export", "--help"]])
def test_broken_pipe_writes_nothing_to_stderr(buffering, arguments):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, *buffering, "-m", "ugg4d", *arguments]
    with os.fdopen(writer) as closed:
        assert subprocess.run(command, stdout=closed, stderr=subprocess.PIPE).stderr == b""


@pytest.mark.parametrize("module", ["tyro", "numpy"])
@pytest.mark.parametrize("reraised", ["KeyboardInterrupt", "ImportError"])
def test_sigint_during_import_gives_one_line_error(module, reraised):
    script = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

class Interrupter:
    def find_spec(name, *_):
        try:
            name == {module!r} and signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise {reraised} from None

sys.meta_path.insert(0, Interrupter)
import ugg4d.__main__
"""
    process = subprocess.run([sys.executable, "-c", script, "reconstruct", "a.mp4"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (130, "ugg4d: interrupted\n")
