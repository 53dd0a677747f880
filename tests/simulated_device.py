"""A simulated GPU: tensors compute on the CPU, but report another device and are checked against its rules."""

import functools
import threading
import traceback
from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ugg4d.runtime import threads

DEVICE = torch.device("mps", 0)
"""The torch device type that needs the least from a driver. It does not support float64."""

_CROSS_DEVICE_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
_Generator = torch.Generator


def is_on_device(tensor):
    # The label is set on the storage, so that views and parameters share it.
    return not tensor.is_meta and hasattr(tensor.untyped_storage(), "label")


def _is_simulated(device):
    return device is not None and torch.device(device).type == DEVICE.type


def _find_tensors(*values):
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors += () if value.is_meta else (value,)
        elif isinstance(value, (list, tuple, dict)):
            tensors += _find_tensors(*(value.values() if isinstance(value, dict) else value))
    return tensors


class Generator(_Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_simulated = _is_simulated(device)
        return generator


class SimulatedDeviceMode(TorchFunctionMode):
    """Records faults instead of raising them, because the code under test may catch exceptions."""

    def __init__(self):
        super().__init__()
        self.faults, self.functions = set(), set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        inputs = _find_tensors(args, kwargs)
        input_on_device = any(map(is_on_device, inputs))
        if name == "__get__" and input_on_device and function.__self__.__name__ in ("device", "is_cpu"):
            return DEVICE if function.__self__.__name__ == "device" else False
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)

        target = kwargs.get("device")
        if target is not None and _is_simulated(target):
            kwargs["device"] = "cpu"
        if name == "cpu":
            target = "cpu"
        elif name == "to" and len(args) > 1 and not isinstance(args[1], torch.dtype):
            tensor, target, *rest = args
            if isinstance(target, Tensor):
                target = DEVICE if is_on_device(target) else target.device
            elif _is_simulated(target):
                args = (tensor, "cpu", *rest)
        elif target is None and input_on_device:
            self._check_inputs(name, args, inputs, kwargs)
        output_on_device = input_on_device if target is None else _is_simulated(target)
        if (generator := kwargs.get("generator")) and getattr(generator, "is_simulated", False) != output_on_device:
            self._record_fault(f"{name} with another device's generator")

        result = function(*args, **kwargs)

        if target is not None and isinstance(result, Tensor) and not result.is_meta:
            result = result if is_on_device(result) == output_on_device else result.clone()
        if output_on_device and name != "copy_":
            self.functions.add(name)
            for tensor in _find_tensors(result):
                tensor.untyped_storage().label = DEVICE
                if tensor.dtype == torch.float64:
                    self._record_fault(f"{name} makes float64")
        return result

    def _check_inputs(self, name, args, inputs, kwargs):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            self._record_fault("numpy() off the CPU")
        if name in ("__getitem__", "__setitem__") and is_on_device(args[0]):
            inputs = _find_tensors(args[2:])  # the index may be on the CPU
        # Zero-dimensional tensors may also be on the CPU.
        if name not in _CROSS_DEVICE_FUNCTIONS and any(x.ndim and not is_on_device(x) for x in inputs):
            self._record_fault(f"{name} mixes devices")

    def _record_fault(self, fault):
        frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        location = next((frame for frame in reversed(frames) if "ugg4d" in frame.filename), frames[-1])
        self.faults.add(f"{fault} at {location.filename}:{location.lineno}")


@contextmanager
def simulate_device():
    """Simulate `DEVICE` in this thread, and in threads started inside the context."""
    mode, run = SimulatedDeviceMode(), threading.Thread.run

    def run_in_mode(thread):
        with mode:
            run(thread)

    with pytest.MonkeyPatch.context() as patch, mode:
        patch.setattr(threading.Thread, "run", run_in_mode)
        # The threads of an existing pool were started without the mode.
        patch.setattr(threads, "_get_pool", functools.cache(threads._get_pool.__wrapped__))
        patch.setattr(torch, "Generator", Generator)
        yield mode
