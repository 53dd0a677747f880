"""Device and precision selection."""

import os
import shutil
import warnings

import torch

from ugg4d.runtime import distributed
from ugg4d.runtime.errors import UserError, get_first_line


def select_device(name: str | None) -> torch.device:
    """Return the device `name`. The default is this process's GPU if it works, otherwise the CPU."""
    if name is None and torch.cuda.is_available() and distributed.get_world_size() > 1:
        name = f"cuda:{distributed.get_local_rank()}"  # no CPU fallback: all ranks must use GPUs
    if name is None:
        name = "cuda:0" if _has_gpu() else "cpu"
        if problem := diagnose_device(name):
            warnings.warn(f"running on the CPU, as the GPU cannot be used: {problem}", stacklevel=1)
            name = "cpu"
    elif problem := diagnose_device(name):
        raise UserError(f"the device {name!r} is not available here: {problem}; try --device cpu")
    return torch.empty(0, device=name).device


def diagnose_device(name: str) -> str | None:
    """Return why device `name` is unusable, or None. Runs a kernel, as allocation succeeds on an unsupported GPU."""
    try:
        torch.ones(2, device=name).exp().sum().item()
    except (RuntimeError, AssertionError, ImportError) as error:
        if name.startswith("cuda") and not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} was built without CUDA (see Installing in docs/gpu.md)"
        if "no kernel image" in str(error):
            return f"torch {torch.__version__} has no kernels for this GPU (see Installing in docs/gpu.md)"
        return get_first_line(error)
    return None


def _has_gpu() -> bool:
    """Also check `nvidia-smi`, which reveals a GPU that torch cannot use, unless CUDA_VISIBLE_DEVICES hides it."""
    is_disabled = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return torch.cuda.is_available() or (shutil.which("nvidia-smi") is not None and not is_disabled)


def select_fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the hardware supports it natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if native else torch.float32


def get_free_gpu_bytes(device: torch.device) -> int | None:
    """Return None for a device that uses host memory."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
