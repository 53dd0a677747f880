import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest

from ugg4d.cli import reconstruct
from ugg4d.cli.console import ModelFlags
from ugg4d.cli.main import COMMANDS
from ugg4d.cli.parsing import _GROUPS, parse_command
from ugg4d.options import GenerateOptions, InputOptions, ReconstructOptions


def read_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_command(import_module(f"ugg4d.cli.{name}").Command, name, ["--help"])
    return capsys.readouterr().out


def list_flags(help_text):
    return re.findall(r"^\W (?:-\w[^,]*, )?--([\w-]+)", help_text, re.MULTILINE)


def test_flags_of_every_group_reach_their_options_class():
    arguments = "a.mp4 -o b --fps 5 --dense --no-refine --model c --device cpu --window 9 --samples 3"
    assert parse_command(reconstruct.Command, "", arguments.split()) == reconstruct.Command(
        (Path("a.mp4"),),
        Path("b"),
        reading=InputOptions(fps=5),
        loading=ModelFlags(model="c", device="cpu", window=9),
        solving=ReconstructOptions(dense=True, refine=False, samples=3),
    )


def test_help_lists_everyday_flags_first_and_research_flags_last(capsys):
    flags = list_flags(read_help("reconstruct", capsys))
    expected_order = ["output", "start", "camera-height", "depth-unit", "model", "device", "context-label"]
    assert [flag for flag in flags if flag in expected_order] == expected_order


def test_flags_that_only_affect_generation_are_not_offered_by_reconstruct(capsys):
    generation_flags = {"depth-holes", "text-guidance", "text-encoder"}
    assert generation_flags <= set(list_flags(read_help("generate", capsys)))
    assert not generation_flags & set(list_flags(read_help("reconstruct", capsys)))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_field_docstrings(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    assert not re.search(r"  \((default: .*|required)\)", read_help(name, capsys))


def test_groups_name_only_existing_options():
    option_classes = (InputOptions, ModelFlags, ReconstructOptions, GenerateOptions)
    existing = {field.name for option_class in option_classes for field in fields(option_class)}
    assert {name for _, names in _GROUPS.values() for name in names.split()} <= existing
