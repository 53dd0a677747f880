"""The `ugg4d` command: dispatches to a subcommand, and reports errors as one line."""

import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from ugg4d.runtime.errors import UserError, explain_full_disk

COMMANDS = {
    "reconstruct": "Depth, cameras and a point cloud from a video or photos.",
    "generate": "New views along a camera path, from photos, depth, cameras or text.",
    "view": "Open a result in the browser.",
    "export": "Write a result for COLMAP, nerfstudio, Blender or another tool.",
    "evaluate": "Score a model, or saved predictions, against ground truth.",
    "compare": "Compare evaluation reports.",
    "train": "Train or fine-tune a model.",
}
"""Each name is a module of this package, with a dataclass `Command` that has a `run` method."""

_EXIT_INTERRUPTED, _EXIT_BROKEN_PIPE = 130, 141
_EXTRA_BY_MODULE = {
    "viser": "view",
    "websockets": "view",
    "torchmetrics": "evaluate",
    "matplotlib": "evaluate",
    "cramjam": "train",
    "peft": "train",
    "tensorboard": "train",
}


def main(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    if not arguments or arguments[0] in ("-h", "--help"):
        listing = "\n".join(f"  {name:12} {summary}" for name, summary in COMMANDS.items())
        print(f"usage: ugg4d COMMAND [--help] ...\n\n{listing}")
        return 0 if arguments else 2
    name, *command_arguments = arguments
    if name not in COMMANDS:
        return _report_error(f"there is no command {name!r}; choose from {', '.join(COMMANDS)}", 2)
    try:
        from ugg4d.cli.parsing import parse_command

        command = parse_command(import_module(f"ugg4d.cli.{name}").Command, f"ugg4d {name}", command_arguments)
        with explain_full_disk(getattr(command, "output", None)):
            command.run()
    except UserError as error:
        return _report_error(str(error))
    except BrokenPipeError:
        raise
    except OSError as error:
        return _report_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except ModuleNotFoundError as error:
        if (extra := _EXTRA_BY_MODULE.get(str(error.name).partition(".")[0])) is None:
            raise
        return _report_error(f"this needs {error.name}: install ugg4d again with its [{extra}] extra")
    except KeyboardInterrupt:
        return _report_error("interrupted", _EXIT_INTERRUPTED)
    return 0


def run() -> None:
    """Run the console script, and exit the process."""
    # Pillow warns of large images, which ugg4d limits itself, and of corrupt metadata, which is harmless.
    warnings.filterwarnings("ignore", module="PIL")
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"  # type: ignore[assignment]
    # ugg4d's thread pool uses every core, so these libraries' threads would only contend with it.
    for variable in ("OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
        os.environ.setdefault(variable, "1")
    gc.set_threshold(200_000)  # imports make many objects and no garbage
    interrupts = []

    def handle_interrupt(signal_number: int, frame: object) -> None:
        interrupts.append(signal_number)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, handle_interrupt)
    try:
        status = main(sys.argv[1:])
    except SystemExit as exit_request:  # from tyro, after --help or a usage error
        status = int(exit_request.code or 0)
    except BrokenPipeError:  # the reader closed the pipe, as `head` does
        status = _EXIT_BROKEN_PIPE
    except BaseException:
        # A library that is interrupted during its import may replace KeyboardInterrupt with any error.
        if not interrupts:
            raise
        status = _report_error("interrupted", _EXIT_INTERRUPTED)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with suppress(BrokenPipeError):
        sys.stderr.flush()
        sys.stdout.flush()
    # Output files are closed. Skip teardown: torch's takes half a second, and a model may still be loading.
    os._exit(status)


def _report_error(message: str, status: int = 1) -> int:
    print(f"ugg4d: {' '.join(message.splitlines())}", file=sys.stderr)
    return status
