"""Cached ONNX Runtime sessions, which start in a tenth of the time that importing torch takes."""

import gzip
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.runtime.caches import get_cache_directory
from ugg4d.runtime.errors import get_first_line
from ugg4d.runtime.threads import WORKER_COUNT

GRAPH_DIRECTORY = Path(__file__).with_name("graphs")

LEVELS_INITIALIZER = "levels"
"""An initialiser of every quantised graph: the largest absolute integer to which its large matrices are quantised."""

_MAX_CACHED_GRAPHS = 12

# ONNX Runtime sends telemetry to Microsoft unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@cache
def _get_cpu_features() -> dict[str, bool]:
    from llvmlite.binding import get_host_cpu_features

    try:
        return dict(sorted(get_host_cpu_features().items()))
    except RuntimeError:  # LLVM cannot detect them on some non-x86 platforms
        return {}


def _get_quantisation_levels() -> int:
    """An x86 CPU without VNNI sums pairs of products in 16 bits, which full 8-bit weights would overflow."""
    features = _get_cpu_features()
    return 63 if features.get("sse2") and not features.get("avx512vnni") else 127


class IncompatibleWeightsError(Exception):
    """The weights do not match the graph."""


class OnnxGraph:
    """A weightless graph, which is bound to the result of `read_weights`, quantised, optimised and cached."""

    def __init__(
        self,
        name: str,
        weights_path: Path,
        read_weights: Callable[[], dict[str, np.ndarray]],
        lazy: bool = False,
        is_quantised: bool = True,
    ) -> None:
        import onnxruntime

        self._runtime, self._read_weights, self._is_quantised = onnxruntime, read_weights, is_quantised
        self._compressed_graph, self._cache_path = (GRAPH_DIRECTORY / f"{name}.onnx.gz").read_bytes(), None
        if (directory := get_cache_directory("graphs")) and weights_path.is_file():
            stat = weights_path.stat()
            weights_identity = weights_path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            environment = onnxruntime.__version__, _get_cpu_features(), _get_quantisation_levels()
            key = self._compressed_graph + repr((weights_identity, environment)).encode()
            self._cache_path = directory / f"{name}-{hashlib.sha256(key).hexdigest()[:24]}.ort"
        # Cached weights were validated when they were cached, so their session can be created on first use.
        if not (lazy and self._cache_path and self._cache_path.is_file()):
            self._session  # noqa: B018

    def __call__(self, outputs: Sequence[str], **inputs: Any) -> list[np.ndarray]:
        return self._session.run(outputs, {name: np.asarray(x, np.float32, "C") for name, x in inputs.items()})

    @cached_property
    def _session(self) -> Any:
        if self._cache_path is None:
            return self._build_session(None)
        with suppress(Exception):  # missing or corrupt cache file. ONNX Runtime's errors have no common base class
            options = self._create_options()
            options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
            for setting in ("use_memory_mapped_ort_model", "use_ort_model_bytes_for_initializers"):
                options.add_session_config_entry(f"session.{setting}", "1")
            return self._runtime.InferenceSession(self._cache_path, options, ["CPUExecutionProvider"])
        temporary_path = self._cache_path.with_suffix(f".{os.getpid()}-{id(self)}.ort")
        try:
            session = self._build_session(temporary_path)
            temporary_path.replace(self._cache_path)
        except (IncompatibleWeightsError, OSError):  # possibly only a full disk, so retry without caching
            return self._build_session(None)
        finally:
            temporary_path.unlink(missing_ok=True)
        with suppress(OSError):
            for stale_path in sorted(self._cache_path.parent.iterdir(), key=os.path.getmtime)[:-_MAX_CACHED_GRAPHS]:
                stale_path.unlink()
        return session

    def _build_session(self, output_path: Path | None) -> Any:
        options, graph = self._create_options(), gzip.decompress(self._compressed_graph)
        if output_path:
            options.optimized_model_filepath = str(output_path)
        weights = {name: np.ascontiguousarray(x, np.float32) for name, x in self._read_weights().items()}
        if self._is_quantised:
            weights[LEVELS_INITIALIZER] = np.full(1, _get_quantisation_levels(), np.float32)
        values = [self._runtime.OrtValue.ortvalue_from_numpy(x) for x in weights.values()]
        options.add_external_initializers(list(weights), values)
        try:
            return self._runtime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise IncompatibleWeightsError(get_first_line(error)) from error

    def _create_options(self) -> Any:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = WORKER_COUNT, 4
        # Busy-waiting would take CPU time from other threads and processes.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options
