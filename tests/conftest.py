import os
import signal
from unittest.mock import patch

# Test processes use every core, so OpenMP threads would only contend with them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pytest

import ugg4d
from tests.tiny_release import write_tiny_release
from ugg4d.data.procedural import procedural_clip
from ugg4d.model.onnx_session import OnnxGraph

# A background job ignores SIGINT, and the subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def graph_output_cache():
    """Cache the most recent ONNX graph outputs, as many tests run the model on the same image."""
    run, cache = OnnxGraph.__call__, {}

    def run_cached(graph, outputs, **inputs):
        arrays = ((name, np.shape(x), hash(np.asarray(x).tobytes())) for name, x in inputs.items())
        key = graph, *outputs, *arrays
        cache[key] = result = cache.pop(key, None) or run(graph, outputs, **inputs)
        if len(cache) > 64:
            cache.pop(next(iter(cache.copy())), None)
        return [array.copy() for array in result]

    with patch.object(OnnxGraph, "__call__", run_cached):
        yield


@pytest.fixture(scope="session")
def nano():
    return ugg4d.Pipeline.load("nano", device="cpu")


@pytest.fixture(scope="session")
def torch_nano():
    return ugg4d.Pipeline.load("nano", device="cpu", precision="float32")


@pytest.fixture(scope="session")
def tiny_release(tmp_path_factory):
    """The path of a model directory: see `write_tiny_release`."""
    return write_tiny_release(tmp_path_factory.mktemp("tiny_release"))


@pytest.fixture(scope="session")
def room():
    """Five views of a room, from a camera that translates sideways by a third of the subject's distance."""
    return procedural_clip(3, frames=5, size=(192, 128), camera="orbit", moving=0, amount=0.3, supersample=2)


@pytest.fixture(scope="session")
def psnr():
    return lambda first, second: 10 * np.log10(255**2 / np.square(first.astype(float) - second).mean())
