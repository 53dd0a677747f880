"""The effect of the solver's thresholds and switches."""

import tomllib
from pathlib import Path

import numpy as np

from ugg4d import Observation, Pipeline
from ugg4d.data import open_dataset
from ugg4d.options import ReconstructOptions
from ugg4d.progress import Progress
from ugg4d.reconstruction.config import SolverConfig
from ugg4d.reconstruction.job import reconstruct
from ugg4d.training.config_overrides import apply_overrides

from .colmap import compute_camera_errors, compute_depth_errors
from .common import format_header, make_temporary_path, print_row


def compare_settings(clips: Path, settings: list[str], /) -> None:
    """Score each of CLIPS by default, and with each of SETTINGS that changes its result.

    A setting is a line of TOML for `SolverConfig`, such as sfm.pair_voting=false.
    """
    model, configs = Pipeline.load().model, {"default": SolverConfig()}
    configs |= {setting: apply_overrides(SolverConfig(), tomllib.loads(setting)) for setting in settings}
    print(format_header("Clip", "Setting", "ATE %", "Rotation °", "Focal %", "AbsRel", "Verdict"))
    for clip in open_dataset(clips):
        default_depth = None
        for name, config in configs.items():
            scene = reconstruct(
                lambda: model, Observation(clip.frames), ReconstructOptions(), Progress(), config=config
            )
            if not np.array_equal(depth := np.asarray(scene.maps.depth), default_depth):
                np.savez(file := make_temporary_path(".npz"), c2w=scene.c2w, intrinsics=scene.intrinsics)
                errors = *compute_camera_errors(file, clip), compute_depth_errors(scene, clip)[0]
                print_row(clip.name, name, *errors, scene.verdict)
            default_depth = depth if default_depth is None else default_depth
