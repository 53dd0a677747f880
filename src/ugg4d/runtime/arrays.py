"""Helpers for code that accepts NumPy arrays and torch tensors, so that CPU inference need not import torch.

Such code uses only the functions and methods that have the same name in both libraries.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

type Array = Any
type Device = torch.device | str

HOST = "cpu"
"""The `device` of a NumPy array. A tensor's `device` is never a string."""


def get_device_namespace(device: Device) -> Any:
    return np if isinstance(device, str) else import_module("torch")


def get_namespace(array: Array) -> Any:
    return get_device_namespace(array.device)


def to_torch_device(device: Device) -> "torch.device":
    return import_module("torch").device(device)


def as_array(values: Any, device: Device) -> Array:
    """Copy `values` to `device` as float32."""
    return get_device_namespace(device).asarray(np.array(values, np.float32), device=device)


def to_numpy(array: Array) -> np.ndarray:
    return np.ascontiguousarray(array if isinstance(array, np.ndarray) else array.detach().cpu().numpy())
