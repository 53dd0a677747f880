"""Jobs and training on a device against the CPU in float32, and the denoiser's variants against float32.

Imports that only one check needs are local, so that a missing package fails only that check.
"""

import json
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from ugg4d import Observation, Pipeline
from ugg4d.model.devices import select_device
from ugg4d.model.torch_loading import open_model
from ugg4d.options import LoadOptions
from ugg4d.runtime.torch_compile import set_inductor_cache_directory

from . import denoiser
from .check_runner import MismatchError
from .common import Metrics
from .stubs import TINY_RELEASE, create_offline_nano, patch_device_noise, patch_downloads

ModelName = Literal["nano", "tiny release"]
Arrays = dict[str, np.ndarray]

# The maximum error, in percent. Training multiplies float32 matrices in TF32 on a GPU.
JOB_LIMITS = {"float32": 0.1, "bfloat16": 10.0}
TRAINING_LIMITS = {"float32": 2.0, "bfloat16": 10.0}
DENOISER_LIMITS = {"bfloat16": 5.0, "fp8": 10.0}

JOBS: dict[str, Callable[..., Any]] = {
    "reconstruct": lambda pipeline, clip, **options: pipeline.reconstruct(clip.rgb, refine=False, **options),
    "refined": lambda pipeline, clip, **options: pipeline.reconstruct(clip.rgb, **options),
    "one photo": lambda pipeline, clip, **options: pipeline.reconstruct(clip.rgb[:1], **options),
    "search": lambda pipeline, clip, **options: pipeline.reconstruct(clip.rgb[:3], samples=2, refine=False, **options),
    "generate": lambda pipeline, clip, **options: pipeline.generate(clip.rgb[0], path="orbit", frames=5, **options),
}


@dataclass(frozen=True)
class Setup:
    device: str
    scratch_directory: Path
    """Files that outlive a worker process: the copy of nano, and the denoiser's float32 outputs."""
    compile: bool

    @property
    def tiny(self) -> bool:
        return not self.device.startswith("cuda")

    def get_model_path(self, name: ModelName) -> Path:
        return create_offline_nano(self.scratch_directory) if name == "nano" else TINY_RELEASE


def run_isolated(check: Callable[..., Metrics], setup: Setup, *arguments: Any, **keywords: Any) -> Metrics:
    """Reset the global state of torch, and run `check`."""
    set_inductor_cache_directory()
    denoiser.reset_device(select_device(setup.device))
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "running uncompiled")
        return check(setup, *arguments, **keywords)


def check_device(setup: Setup) -> Metrics:
    compiled = "" if setup.compile else ", nothing compiled"
    return {"Found": denoiser.describe_device(select_device(setup.device)) + compiled}


def compare_arrays(actual: Arrays, expected: Arrays, limit: float, unstable: Sequence[str] = ()) -> Metrics:
    """Return each array's mean error in percent of its mean magnitude, which is robust to a few edge pixels.

    Raise `MismatchError` if one exceeds `limit`. The `unstable` arrays need only be finite.
    """
    shapes = [{name: values.shape for name, values in arrays.items()} for arrays in (actual, expected)]
    if shapes[0] != shapes[1]:
        raise MismatchError(f"the shapes are {shapes[0]}, but on the CPU {shapes[1]}", {})
    errors = {
        name: 100 * float(np.abs(actual[name] - values).sum() / np.abs(values).sum())
        for name, values in expected.items()
    }
    metrics: Metrics = {"Limit (%)": limit} | {f"{name} (%)": error for name, error in errors.items()}
    if failed := [name for name, error in errors.items() if not error < (np.inf if name in unstable else limit)]:
        raise MismatchError(f"errors over the limit against the CPU: {', '.join(failed)}", metrics)
    return metrics


def check_job(setup: Setup, model: ModelName, job: str, precision: str, **options: Any) -> Metrics:
    actual = _run_job(setup, model, job, setup.device, precision, **options)
    # A random model's rays fit no camera, so the fit amplifies bfloat16's rounding error about 50 times.
    unstable = ("c2w", "intrinsics", "scores") if model != "nano" and precision == "bfloat16" else ()
    return compare_arrays(actual, _run_on_cpu(_run_job, setup, model, job), JOB_LIMITS[precision], unstable)


def check_training(setup: Setup, model: ModelName, precision: str) -> Metrics:
    with patch_device_noise():
        actual, expected = (
            _run_training(setup, model, setup.device, precision),
            _run_on_cpu(_run_training, setup, model),
        )
    return compare_arrays(actual, expected, TRAINING_LIMITS[precision])


def check_preset(setup: Setup) -> Metrics:
    """Run nano's recipe with compilation, data loaders and the device's noise. The steps need only be finite."""
    _run_training(setup, "nano", setup.device, "auto", {"compile": setup.compile})
    return {}


def check_variant(setup: Setup, variant: denoiser.Variant, repeats: int) -> Metrics:
    file = setup.scratch_directory / f"float32-{variant.prompt}.safetensors"
    reference = load_file(file)["outputs"] if file.exists() else None
    values, metrics = denoiser.measure_variant(variant, select_device(setup.device), repeats, setup.compile, reference)
    if not (values.isfinite().all() and values.any()):
        raise MismatchError("the outputs are not finite, or all zero", metrics)
    if variant.options.precision == "float32":
        save_file({"outputs": values}, file)
    elif metrics.get(denoiser.ERROR, 0) > (limit := DENOISER_LIMITS[variant.options.precision]):
        raise MismatchError(f"over {limit:g}% from float32", metrics)
    return metrics


def check_job_time(setup: Setup, options: LoadOptions) -> Metrics:
    from ugg4d.data.procedural import procedural_clip

    from . import jobs

    options = options if setup.compile else replace(options, compile="never")
    model = jobs.build_random_release(select_device(setup.device), options, setup.scratch_directory)
    codec = model.config.codec
    image = procedural_clip(4, frames=1, size=codec.size, moving=0).rgb[0]
    return jobs.time_jobs(model, Observation([np.roll(image, frame, axis=1) for frame in range(codec.window)]))


def check_wan(setup: Setup, repeats: int) -> Metrics:
    return denoiser.measure_wan(select_device(setup.device), repeats)


@cache
def _run_on_cpu(run: Callable[..., Arrays], *arguments: Any) -> Arrays:
    return run(*arguments, "cpu", "float32")


@cache
def _render_clip(tiny: bool) -> Any:
    from ugg4d.data.procedural import procedural_clip

    frames, size = (7, (128, 96)) if tiny else (12, (320, 240))
    return procedural_clip(4, frames=frames, size=size, camera="orbit", moving=0, amount=0.3)


def _run_job(setup: Setup, model: ModelName, job: str, device: str, precision: str, **options: Any) -> Arrays:
    """Run `job` with windows shorter than the clip, so that they are stitched."""
    if model == "nano":
        sizes, sampling = {"frame_size": (112, 56), "window": 5} if setup.tiny else {}, {}
    else:
        sizes, sampling = {"frame_size": (96, 64), "window": 6, "flow": "dis"}, {"steps": 2}
    with patch_downloads(setup.scratch_directory):
        pipeline = Pipeline.load(setup.get_model_path(model), device=device, precision=precision, **sizes, **options)
        scene = JOBS[job](pipeline, _render_clip(setup.tiny), **sampling)
    # Rounding may change the winner of a near tie, so a search is compared by its candidates.
    results = scene.candidates or [scene]
    arrays = {name: [getattr(result, name) for result in results] for name in ("depth", "c2w", "intrinsics")}
    if scores := [score for candidate in scene.candidates for score in candidate.scores.values()]:
        arrays["scores"] = scores
    if scene.provenance.generated:
        arrays["frames"] = [scene.frames]
    return {name: np.array([np.asarray(x) for x in values], float) for name, values in arrays.items()}


def _run_training(
    setup: Setup, model: ModelName, device: str, precision: str, runtime: dict[str, Any] | None = None
) -> Arrays:
    """Return each step's loss and gradient norm, and the norm of the total weight update."""
    from ugg4d.training.config_loading import load_recipe
    from ugg4d.training.run import train

    source, is_nano = setup.get_model_path(model), model == "nano"
    runtime = runtime or {"compile": False, "workers": 0}
    settings = {
        "model": str(source),
        "data": [{"path": "procedural"}],
        "steps": 3,
        "batch": 1 if setup.tiny else 2,
        "frames": [2 if is_nano else 6],
        "size": ([56, 56] if setup.tiny else [224, 168]) if is_nano else [96, 64],
        "optimizer": {"rate": 1e-4, "warmup": 1},
        "runtime": runtime | {"precision": precision, "export_dtype": "float32", "snapshots": False},
    }
    with (
        patch_downloads(setup.scratch_directory),
        tempfile.TemporaryDirectory(dir=setup.scratch_directory) as directory,
    ):
        run = Path(directory, "run")
        train(load_recipe("nano" if is_nano else "paper", settings), run, device)
        log = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
        before = dict(open_model(source)[1])
        squared_update = sum(float((after - before[name]).square().sum()) for name, after in open_model(run)[1])
    if any(row["skipped"] for row in log) or not squared_update > 0:
        raise MismatchError(f"on {device}, a step was not finite or the weights did not move", {})
    columns = {name: np.array([row[name] for row in log]) for name in ("loss", "gradient_norm")}
    return columns | {"update_norm": np.sqrt([squared_update])}
