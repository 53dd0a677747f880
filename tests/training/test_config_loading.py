from pathlib import Path

import pytest

from ugg4d import UserError
from ugg4d.training.config import Objective, OptimizerConfig
from ugg4d.training.config_loading import load_recipe

DATA_FLAGS = {"data": [{"path": "procedural"}]}
RECIPE = """preset = "nano"
steps = 7
[objective.weights]
edges = 3
[objective.patterns]
"all+cameras" = 1
[[data]]
path = "clips"
weight = 2
"""


def test_recipe_overrides_preset_and_flags_override_recipe(tmp_path):
    (tmp_path / "a.toml").write_text(RECIPE)
    config, nano = load_recipe(tmp_path / "a.toml", {"batch": 3}), load_recipe("nano")
    assert (config.steps, config.batch, config.optimizer) == (7, 3, nano.optimizer)
    assert config.objective.weights.edges == 3
    assert config.objective.weights.depth == nano.objective.weights.depth
    assert config.objective.patterns == {"all+cameras": 1}
    assert [(source.path, source.weight) for source in config.data] == [(str(tmp_path / "clips"), 2)]
    assert load_recipe(tmp_path / "a.toml", {"steps": 9}).steps == 9


def test_recipe_with_bom_and_crlf_loads_identically(tmp_path):
    (tmp_path / "a.toml").write_text(RECIPE)
    (tmp_path / "b.toml").write_text(RECIPE, "utf-8-sig", newline="\r\n")
    assert load_recipe(tmp_path / "a.toml") == load_recipe(tmp_path / "b.toml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz = 3", "no setting stepz; did you mean steps?"),
        ("optimizer.lr = 1", "no setting optimizer.lr; choose from kind, rate"),
        ("[[data]]\nwieght = 1", "no setting data.wieght; did you mean weight?"),
        ('steps = "3"', "steps must be an integer"),
        ("steps = true", "steps must be an integer"),
        ("steps = 0", "steps must be at least 1"),
        ("optimizer.rate = nan", "optimizer.rate must be a finite number"),
        ("optimizer = 3", "optimizer must be a table"),
        ("size = [56]", "size must be a list of 2"),
        ('freeze = ["rays"]', "freeze must be one of rgb, ray, depth"),
        ("objective.patterns.video = 1", "there is no pattern video"),
        ("[[data]]\nweight = 2", "every [[data]] table needs a path"),
        ('[[data]]\npath = "clips"\n[[data]]', "every [[data]] table needs a path"),
        ('[[data]]\npath = ""', "path is empty"),
        ('[[data]]\npath = "clips"\npatterns = ["all"]', "data.patterns must be among P0"),
        ("lora = 4", "need a trained model"),
        ("data = []", "needs data"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_invalid_recipe_error_names_the_setting(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(f'preset = "tiny"\n{text}\n')
    with pytest.raises(UserError) as error:
        load_recipe(tmp_path / "a.toml")
    assert message in str(error.value)


def test_unknown_preset_is_rejected():
    with pytest.raises(UserError, match=r"neither a config file nor a preset \(tiny, "):
        load_recipe("small")


def test_paper_preset_equals_config_defaults():
    config = load_recipe("paper", DATA_FLAGS)
    assert (config.objective, config.optimizer) == (Objective(), OptimizerConfig())


def test_finetune_preset_inherits_objective_of_base_model():
    assert load_recipe("finetune", DATA_FLAGS).objective == load_recipe("nano").objective
    assert load_recipe("finetune", DATA_FLAGS | {"model": "release"}).objective.weights == Objective().weights


def test_example_recipes_load():
    recipes = list((Path(__file__).parents[2] / "examples").glob("*.toml"))
    assert recipes and all(getattr(config, "data", None) or config.stills for config in map(load_recipe, recipes))
