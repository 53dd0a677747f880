"""Small datasets and recipes for the training tests, and readers for a run's output."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from ugg4d.cli.main import main
from ugg4d.data import Clip, write_clip
from ugg4d.data.procedural import procedural_clip
from ugg4d.runtime.stack import Stack

TINY_RECIPE = """
preset = "tiny"
steps = 4
batch = 4
frames = [1, 2, 3]
architecture = { width = 24, ffn_width = 30, layers = 2, guide_width = 9 }
optimizer = { rate = 1e-3, warmup = 1 }
"""
RELEASE_RECIPE = """
preset = "finetune"
steps = 2
batch = 2
frames = [6]
size = [32, 32]
optimizer = { rate = 1e-4, warmup = 1 }
"""


def write_datasets(root):
    """Write `full` (frames, depth, cameras, caption), `posed` (frames, cameras) and `rgb_only`."""
    rendered = procedural_clip(1, frames=6, size=(112, 84), moving=0, amount=0.2)
    rgb, depth = Stack.wrap(rendered.rgb), Stack.wrap(rendered.depth)
    full = Clip("", rgb, depth, rendered.c2w, rendered.intrinsics, caption="a red room")
    write_clip(root / "full/clip", full)
    write_clip(root / "posed/clip", replace(full, depth=None, caption=None))
    write_clip(root / "rgb_only/clip", Clip("", full.frames))
    return root


def write_recipe(directory, text, data=(), **runtime):
    runtime = {"checkpoint_every": 2, "check_data": False, "label_videos": False} | runtime
    lines = [text, *(f"runtime.{name} = {json.dumps(value)}" for name, value in runtime.items())]
    lines += [f"[[data]]\npath = {json.dumps(str(path))}" for path in data]
    (directory / "recipe.toml").write_text("\n".join(lines))
    return directory / "recipe.toml"


def build_arguments(recipe, output, *flags):
    return ["train", str(recipe), "-o", str(output), "--device", "cpu", *map(str, flags)]


def run_training(recipe, output, *flags):
    return main(build_arguments(recipe, output, *flags))


def read_log(directory):
    return [json.loads(line) for line in Path(directory, "log.jsonl").read_text().splitlines()]


def read_weights(directory):
    return load_file(Path(directory, "weights.safetensors"))


def assert_same_run(actual, expected, exact=False):
    """Compare weights by their mean difference: Adam amplifies rounding in a near-zero gradient to a full step."""
    curves = [[[row["loss"], row["gradient_norm"]] for row in read_log(run)] for run in (actual, expected)]
    torch.testing.assert_close(*map(torch.tensor, curves), rtol=0 if exact else 1e-3, atol=0)
    first, second = read_weights(actual), read_weights(expected)
    mean_difference = torch.cat([(first[name] - second[name]).flatten() for name in second]).abs().mean()
    assert mean_difference <= (0 if exact else 1e-6)


def run_as_rank(arguments, environment, kill_at_step):
    """Run one rank of a sharded run. At `kill_at_step`, truncate a checkpoint shard and kill the process."""
    from ugg4d.training.checkpoints import Checkpoints

    commit = Checkpoints._commit

    def commit_or_kill(self, step):
        if step == kill_at_step:
            shard = min(self._staging.iterdir())
            os.truncate(shard, shard.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        commit(self, step)

    Checkpoints._commit = commit_or_kill
    os.environ.update(environment)
    torch.set_num_threads(1)
    os._exit(main(arguments))
