"""`torch.compile` with a fallback to eager execution."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ugg4d.runtime.caches import get_cache_directory
from ugg4d.runtime.errors import get_first_line


def set_inductor_cache_directory() -> None:
    """Move Inductor's cache out of the temporary directory, which reboots clear. Call before Inductor is imported."""
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ and (directory := get_cache_directory("compiled")):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory)


def compile_if_possible(function: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """Compile `function`. If that fails (no C compiler, or no Triton on a GPU), warn once and run it eagerly."""
    active_function = torch.compile(function, dynamic=dynamic)

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal active_function
        try:
            return active_function(*args, **kwargs)
        except torch._dynamo.exc.TorchDynamoException as error:  # torch has no public name for this class
            warnings.warn(f"running uncompiled: {get_first_line(error)}", stacklevel=1)
            active_function = function
        return function(*args, **kwargs)

    return run
