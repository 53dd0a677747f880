import multiprocessing

import pytest

from tests.training.runs import TINY_RECIPE, run_training, write_datasets, write_recipe

# Data loaders and sharded runs share one fork server, and this has no effect once either has started it.
multiprocessing.set_forkserver_preload(
    [
        "ugg4d.training.run",
        "tests.training.runs",
        "torch._dynamo",
        "torch.utils.tensorboard",
        "diffusers.models.autoencoders.autoencoder_kl_wan",
    ]
)


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    return write_datasets(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory, datasets):
    return write_recipe(tmp_path_factory.mktemp("recipe"), TINY_RECIPE, [datasets / "full", datasets / "rgb_only"])


@pytest.fixture(scope="session")
def tiny_run(tiny_recipe):
    """The directory of an uninterrupted single-process run. Copy it before modifying it."""
    assert run_training(tiny_recipe, tiny_recipe.parent / "run") == 0
    return tiny_recipe.parent / "run"
