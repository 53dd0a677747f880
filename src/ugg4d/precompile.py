"""`python -m ugg4d.precompile` compiles the kernels that `reconstruct` and `generate` use by default."""

from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from typing import Any, get_args

from numba import types

from ugg4d.runtime.kernels import Kernel
from ugg4d.runtime.threads import WORKER_COUNT

MODULES = (
    "sfm.bundle.residuals",
    "matching.patch_tracking",
    "matching.sift",
    "sfm.bundle.schur",
    "render.raster",
    "render.texture_synthesis",
    "render.compositing",
    "render.blend",
    "imaging.filters",
    "matching.feature_matching",
    "depth.densification",
    "fusion.point_cloud",
    "sfm.track_export",
    "geometry.camera",
    "render.layer",
)
"""Ordered by compile time, slowest first. They may import only the packages in `build-system.requires`."""

_SCALARS = {int: types.int64, float: types.float64}


def find_typed_kernels(module: str) -> dict[Kernel, tuple[Any, ...]]:
    """Return the signature of each kernel in `module` whose annotations give every argument's exact type."""
    signatures = {
        kernel: tuple(_to_numba_type(hint) for name, hint in kernel.py_func.__annotations__.items() if name != "return")
        for kernel in vars(import_module(f"ugg4d.{module}")).values()
        if isinstance(kernel, Kernel)
    }
    return {kernel: signature for kernel, signature in signatures.items() if None not in signature}


def _to_numba_type(annotation: Any) -> Any:
    if not hasattr(annotation, "__metadata__"):
        return _SCALARS.get(annotation)
    _, dtype_name, axes = get_args(annotation)
    dtype = getattr(types, dtype_name, None)
    return None if dtype is None else types.Array(dtype, len(axes.split()), "C")


def _compile_module(module: str) -> None:
    for kernel, signature in find_typed_kernels(module).items():
        kernel.dispatcher.compile(signature)


if __name__ == "__main__":
    with ProcessPoolExecutor(min(WORKER_COUNT, len(MODULES))) as pool:
        list(pool.map(_compile_module, MODULES))
