"""Two-process runs against single-process runs."""

import multiprocessing
import shutil
import socket
from multiprocessing.connection import wait

import pytest

from tests.training.runs import (
    RELEASE_RECIPE,
    TINY_RECIPE,
    assert_same_run,
    build_arguments,
    run_as_rank,
    run_training,
    write_recipe,
)
from ugg4d.data import Mixture
from ugg4d.training.config_loading import load_recipe


def train_sharded(recipe, output, *flags, node_count=1, kill_at_step=None):
    """Emulate torchrun: set its environment variables, and kill all ranks if one fails."""
    context = multiprocessing.get_context("forkserver")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        common_variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "WORLD_SIZE": 2}
    processes = []
    for rank in range(2):
        rank_variables = {"RANK": rank, "LOCAL_RANK": rank // node_count, "LOCAL_WORLD_SIZE": 2 // node_count}
        environment = {name: str(value) for name, value in (common_variables | rank_variables).items()}
        arguments = build_arguments(recipe, output, *flags), environment, kill_at_step
        processes.append(context.Process(target=run_as_rank, args=arguments))
        processes[-1].start()
    wait([process.sentinel for process in processes], timeout=600)
    for process in processes:
        process.join(0 if kill_at_step else 60)
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


@pytest.fixture(scope="module")
def sharded_run(tiny_recipe, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    assert train_sharded(tiny_recipe, directory) == [0, 0]
    return directory


def test_sharded_run_matches_single_process(sharded_run, tiny_run):
    assert_same_run(sharded_run, tiny_run)
    assert len(list(sharded_run.glob("checkpoints/*4/*.safetensors"))) == 2


def test_run_killed_during_checkpoint_resumes_at_any_world_size(tiny_recipe, sharded_run, tmp_path):
    sharded_directory, single_directory = tmp_path / "two", tmp_path / "one"
    assert train_sharded(tiny_recipe, sharded_directory, kill_at_step=4)[0] == -9
    shutil.copytree(sharded_directory, single_directory)

    assert train_sharded(tiny_recipe, sharded_directory) == [0, 0]
    assert run_training(tiny_recipe, single_directory) == 0

    assert_same_run(sharded_directory, sharded_run, exact=True)
    assert_same_run(single_directory, sharded_run)


def test_single_process_run_resumes_on_two_nodes_with_accumulation(tiny_run, datasets, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/step-0000004")
    recipe = write_recipe(tmp_path, TINY_RECIPE, [datasets / "full", datasets / "rgb_only"], micro_batch=1)
    assert train_sharded(recipe, run, node_count=2) == [0, 0]
    assert_same_run(run, tiny_run)


def test_rank_without_depth_cameras_or_caption_stays_synchronised(tiny_release, datasets, tmp_path):
    text = RELEASE_RECIPE + 'seed = 1\nfreeze = ["ray"]'
    recipe = write_recipe(tmp_path, text, [datasets / "full", datasets / "rgb_only"], cache="cache")
    config = load_recipe(recipe)
    assert {Mixture(config.data, config.seed).draw(index, 1, (8, 8)).source for index in (0, 1)} == {0, 1}

    assert run_training(recipe, tmp_path / "one", "--model", tiny_release) == 0
    assert train_sharded(recipe, tmp_path / "two", "--model", tiny_release) == [0, 0]

    assert_same_run(tmp_path / "two", tmp_path / "one")
