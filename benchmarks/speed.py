"""Time and memory benchmarks. `python benchmarks/speed.py COMMAND --help` describes each."""

from suite.common import run_subcommand

COMMANDS = {
    "concurrent": "commands:time_concurrent_jobs",
    "cores": "commands:time_core_scaling",
    "denoiser": "denoiser:time_variants",
    "dense": "dense:time_stereo",
    "evaluate": "commands:time_evaluate",
    "features": "commands:time_features",
    "first-run": "commands:time_first_run",
    "generate": "commands:time_generate",
    "inputs": "inputs:time_inputs",
    "large-photo": "generation:measure_large_photo",
    "length": "long_clips:time_clip_lengths",
    "masks": "scenes:time_masks",
    "procedural": "scenes:time_rendering",
    "reshoot": "reshoot:time_reshoot",
    "scan": "commands:time_scan",
    "training": "training:time_training",
}

if __name__ == "__main__":
    run_subcommand(COMMANDS, __doc__)
