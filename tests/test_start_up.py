"""A default job avoids slow imports and kernel compilation, each of which would take longer than the job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("onnxruntime")

EXAMPLES = Path(__file__).parents[1] / "examples"

SCRIPT = """
import json, os, sys
import ugg4d
from ugg4d.runtime.kernels import Kernel

called_kernels, call = set(), Kernel.__call__
Kernel.__call__ = lambda self, *args: (called_kernels.add(self), call(self, *args))[1]

pipeline = ugg4d.Pipeline.load("nano", device="cpu")
pipeline.reconstruct(sys.argv[1], end=0.5).save(sys.argv[3] + "/clip")
pipeline.generate(sys.argv[2], path="orbit", frames=3, size=(160, 120))
report = {"modules": list(sys.modules), "disable_telemetry": os.environ["ORT_DISABLE_TELEMETRY"]}

from ugg4d.precompile import MODULES, find_typed_kernels
signatures = {kernel: types for module in MODULES for kernel, types in find_typed_kernels(module).items()}
report["not_precompiled"] = [
    kernel.py_func.__name__ for kernel in called_kernels
    if kernel.dispatcher.signatures != [signatures.get(kernel)] or kernel.dispatcher.stats.cache_misses
]
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    subprocess.run([sys.executable, "-m", "ugg4d.precompile"], check=True)
    arguments = EXAMPLES / "walk.mp4", EXAMPLES / "photo.jpg", tmp_path_factory.mktemp("start")
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", SCRIPT, *arguments]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)


def test_default_job_imports_neither_torch_nor_scipy_spatial(report):
    assert not {"torch", "scipy.spatial"} & set(report["modules"])


def test_default_job_calls_only_precompiled_kernels(report):
    assert report["not_precompiled"] == []


def test_onnx_runtime_telemetry_is_disabled(report):
    assert report["disable_telemetry"] == "1"
