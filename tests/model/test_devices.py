"""An unusable GPU falls back to the CPU, with a message that gives the cause."""

import shutil
from types import SimpleNamespace

import psutil
import pytest
import torch

from ugg4d import Pipeline, UserError
from ugg4d.model.devices import select_device
from ugg4d.model.fp8 import diagnose_fp8

CPU = torch.device("cpu")
GPU_FAILURES = {
    "old GPU": (True, True, "CUDA error: no kernel image is available\nMore.", "no kernels for this GPU"),
    "old driver": (True, False, "The NVIDIA driver on your system is too old\nMore.", "driver .* too old"),
    "torch without CUDA": (False, False, "Torch not compiled with CUDA enabled", "built without CUDA"),
}


@pytest.fixture(params=GPU_FAILURES.values(), ids=GPU_FAILURES)
def expected_cause(request, monkeypatch):
    """Simulate a GPU on which kernels fail, and return the expected pattern in the message."""
    built, available, message, expected_cause = request.param
    ones = torch.ones

    def fail_on_cuda(*sizes, device=None, **kwargs):
        if str(device).startswith("cuda"):
            raise RuntimeError(message)
        return ones(*sizes, device=device, **kwargs)

    monkeypatch.setattr(torch, "ones", fail_on_cuda)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return expected_cause


def test_unusable_gpu_falls_back_to_cpu_unless_requested(expected_cause):
    with pytest.warns(UserWarning, match=f"running on the CPU.*{expected_cause}"):
        assert select_device(None) == CPU
    with pytest.raises(UserError, match=f"'cuda' is not available.*{expected_cause}.*--device cpu$"):
        select_device("cuda")


@pytest.mark.filterwarnings("ignore:running on the CPU")
def test_host_memory_error_includes_gpu_failure(expected_cause, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8e9))
    with pytest.raises(UserError, match=f"8.0 GB is free.*No GPU is in use: .*{expected_cause}"):
        Pipeline.load("release")


@pytest.mark.filterwarnings("error")
def test_machine_without_gpu_selects_cpu_without_warning(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert select_device(None) == CPU


def test_diagnose_fp8_runs_kernel(monkeypatch):
    def raise_unsupported(*args, **kwargs):
        raise RuntimeError("Rowwise scaling is not currently supported on your device")

    assert diagnose_fp8(CPU) is None
    monkeypatch.setattr("ugg4d.model.fp8.scaled_mm", raise_unsupported)
    assert diagnose_fp8(CPU).startswith("Rowwise scaling")
