"""The release architecture through the command line, in one process and in two."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.tiny_release import TINY_CHECKPOINT
from ugg4d import Scene
from ugg4d.cli.main import main
from ugg4d.data.procedural import procedural_clip


@pytest.fixture(scope="module")
def frames_root(tmp_path_factory):
    """Two directories of frames, wider than the model's crop."""
    root = tmp_path_factory.mktemp("frames_root")
    for seed, name in enumerate(("hall", "yard")):
        (root / name).mkdir()
        for index, frame in enumerate(procedural_clip(seed, frames=7, size=(192, 96)).rgb):
            Image.fromarray(frame).save(root / name / f"{index}.png")
    return root


def test_release_checkpoint_reconstructs_clip_longer_than_window(frames_root, tmp_path, capsys):
    size_flags = ["--frame-size", "96", "64", "--window", "6", "--steps", "2"]
    command = ["reconstruct", str(frames_root / "hall"), "-o", str(tmp_path), "--model", str(TINY_CHECKPOINT)]

    assert main([*command, *size_flags]) == 0

    assert "[centre-crop]" in capsys.readouterr().out
    scene, depth = Scene.load(tmp_path), np.load(tmp_path / "depth.npy")
    assert len(scene) == 7
    assert np.isfinite(scene.c2w).all()
    assert (depth[:, :, depth.shape[2] // 2] > 0).all()
    assert not depth[:, :, [0, -1]].any()


# torchrun's launcher, but with ranks forked after the imports, which take longer than the commands.
TWO_RANKS = """
import json, sys
from diffusers import AutoencoderKLWan
from torch.distributed.launcher import LaunchConfig, elastic_launch
from ugg4d.cli.main import main

def run_commands():
    sys.stdout.reconfigure(line_buffering=True)
    return max(main(command) for command in json.loads(sys.argv[1]))

rendezvous = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1", "run_id": "test"}
config = LaunchConfig(1, 1, 2, start_method="fork", max_restarts=0, **rendezvous)
sys.exit(max(elastic_launch(config, run_commands)().values()))
"""


def test_two_ranks_shard_scenes_and_candidates_and_match_one_rank(frames_root, tiny_release, tmp_path):
    def build_commands(output):
        common = ["--model", str(tiny_release), "--device", "cpu", "--precision", "float32", "--no-refine"]
        scenes = [str(frames_root / "hall"), str(frames_root / "yard"), "-o", str(output)]
        pair = [str(frames_root / "hall/0.png"), str(frames_root / "hall/6.png"), "-o", str(output / "pair")]
        return [["reconstruct", *scenes, *common], ["reconstruct", *pair, "--samples", "3", *common]]

    process = subprocess.run(
        [sys.executable, "-c", TWO_RANKS, json.dumps(build_commands(tmp_path / "two"))],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    assert [main(command) for command in build_commands(tmp_path / "one")] == [0, 0]

    for name in ("hall", "yard", "pair"):
        assert process.stdout.count(f"{tmp_path / 'two' / name}:") == 1
        single_rank, two_ranks = (Scene.load(tmp_path / run / name) for run in ("one", "two"))
        np.testing.assert_allclose(two_ranks.c2w, single_rank.c2w, atol=1e-2)
        assert [candidate.index for candidate in two_ranks.candidates] == [
            candidate.index for candidate in single_rank.candidates
        ]
        for actual, expected in zip(two_ranks.candidates, single_rank.candidates, strict=True):
            np.testing.assert_allclose(actual.depth[0], expected.depth[0], rtol=1e-2)
    assert len(two_ranks.candidates) == 3
