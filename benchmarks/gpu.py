"""Check that ugg4d works on a GPU, and time it: `python benchmarks/gpu.py OUTPUT`.

It needs no download, diffusers, PyAV or tyro. A CPU runs tiny sizes, which shows only that the script works.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from suite import denoiser, gpu_checks
from suite.check_runner import Check, format_results, run_checks
from suite.gpu_checks import Setup

from ugg4d.options import LoadOptions

CHECK_TIMEOUT = 180.0
"""In seconds."""

# Uncompiled, so that they give results even where compiling fails.
FP8 = denoiser.Variant("FP8, plain", replace(denoiser.PLAIN, precision="fp8"))
STREAMED = denoiser.Variant("bfloat16, plain, 16 GB", replace(denoiser.PLAIN, gpu_memory=16))

TIMED_JOBS = {
    "default": LoadOptions(),
    "compiled": LoadOptions(compile="always"),
    "FP8, compiled": LoadOptions(precision="fp8", compile="always"),
    "FP8": LoadOptions(precision="fp8"),
}


def build_checks(setup: Setup) -> list[Check]:
    """Return all checks, the most important first."""
    isolated, repeats = partial(partial, gpu_checks.run_isolated), 2 if setup.tiny else 10

    def make_job_check(model: str, name: str, precision: str, label: str = "", **options: bool) -> Check:
        run = isolated(gpu_checks.check_job, setup, model, name, precision, **options)
        return Check("Job", f"{model}, {name}, {precision}{label}", run)

    def make_training_check(model: str, precision: str) -> Check:
        run = isolated(gpu_checks.check_training, setup, model, precision)
        return Check("Training", f"{model}, training, {precision}", run)

    def make_denoiser_check(variant: denoiser.Variant) -> Check:
        return Check(
            "Denoiser", f"release, {variant.name}", isolated(gpu_checks.check_variant, setup, variant, repeats)
        )

    checks = [Check("Device", setup.device, isolated(gpu_checks.check_device, setup))]
    for model, extra_jobs in (("nano", ("one photo", "refined")), ("tiny release", ())):
        for name in ("reconstruct", "search", "generate", *extra_jobs):
            checks += [make_job_check(model, name, precision) for precision in gpu_checks.JOB_LIMITS]
        checks += [make_training_check(model, precision) for precision in gpu_checks.TRAINING_LIMITS]
    checks.append(
        make_job_check("tiny release", "search", "bfloat16", ", cuDNN, graph", cuda_graphs=True, cudnn_attention=True)
    )
    reference, plain, *others = denoiser.VARIANTS
    checks += map(make_denoiser_check, (reference, plain, FP8, STREAMED, *others))
    wan_skip_reason = None if find_spec("diffusers") else "diffusers is not installed"
    return [
        *checks,
        *(
            Check("Job time", f"release, timed job, {name}", isolated(gpu_checks.check_job_time, setup, options))
            for name, options in TIMED_JOBS.items()
        ),
        Check("Training", "nano, training, its own recipe", isolated(gpu_checks.check_preset, setup)),
        Check("Denoiser", denoiser.WAN, isolated(gpu_checks.check_wan, setup, repeats), wan_skip_reason),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the directory for results.json and results.md")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=540, help="the time limit (default: 540)")
    parser.add_argument("--only", nargs="+", default=[""], metavar="TEXT", help="checks with this in the name")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="by default only on a GPU")
    options = parser.parse_args()
    compile = options.device != "cpu" if options.compile is None else options.compile
    with tempfile.TemporaryDirectory() as scratch:
        checks = build_checks(Setup(options.device, Path(scratch), compile))
        selected = [check for check in checks if any(text in check.name for text in options.only)]
        if not selected:
            parser.error(f"no check has {' or '.join(options.only)} in its name")
        results = run_checks(selected, options.output, time.time() + options.seconds, CHECK_TIMEOUT)
    statuses = [result.status for result in results]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped"))
    print(f"\n{format_results(results)}\n\n{counts}")
    return int("failed" in statuses or "passed" not in statuses)


if __name__ == "__main__":
    sys.exit(main())
