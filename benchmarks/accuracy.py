"""Accuracy benchmarks. `python benchmarks/accuracy.py COMMAND --help` describes each."""

from suite.common import run_subcommand

COMMANDS = {
    "ablation": "ablation:compare_settings",
    "colmap": "colmap:compare_with_colmap",
    "dense": "dense:score_stereo",
    "drive": "long_clips:measure_scale_drift",
    "ground": "scenes:score_gravity_and_height",
    "held-out": "models:score_held_out",
    "interpolation": "generation:score_interpolation",
    "moving": "scenes:score_moving_objects",
    "orbit": "generation:score_orbit",
    "photos": "photos:score_photos",
    "presets": "models:compare_presets",
    "reshoot": "reshoot:score_reshoot",
    "search": "search:score_search",
    "sparse-views": "reshoot:score_sparse_views",
}

if __name__ == "__main__":
    run_subcommand(COMMANDS, __doc__)
