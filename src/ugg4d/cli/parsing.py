"""Parse a command's flags, grouped in `--help` by purpose rather than by the options class that declares them."""

import ast
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import Field, field, fields, is_dataclass, make_dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import tyro

_GROUPS = {
    "geometry": (
        "How given cameras and depth are read.",
        "metric depth_unit camera_pixels scene_depth",
    ),
    "model": (
        "Which model runs, and how it is sampled.",
        "model samples steps seed preset prior",
    ),
    "hardware": (
        "Speed and memory.",
        "device precision gpu_memory compile cuda_graphs cudnn_attention",
    ),
    "research": (
        "For experiments, and for reproducing the paper.",
        "refine reproject verifier prune flow shift history_guidance text_guidance context_label ray_decoding "
        "depth_holes far_percentile whole_frame frame_size window vae text_encoder",
    ),
}
"""Each group's description and flags, in order. All other flags are listed before the groups."""


def parse_command(command_class: type, program: str, arguments: Sequence[str]) -> Any:
    """Build `command_class` from `arguments`. A field that is a dataclass contributes one flag for each of its fields.

    The names in the class's `unused_flags`, if it has any, are not offered and keep their defaults.
    """
    option_classes: dict[str, Any] = {item.name: item.type for item in fields(command_class) if is_dataclass(item.type)}
    own_flags = {name: flag for name, flag in _list_flags(command_class) if name not in option_classes}
    option_flags = dict(flag for option_class in option_classes.values() for flag in _list_flags(option_class))
    for name in getattr(command_class, "unused_flags", ()):
        del option_flags[name]

    groups = {}
    for title, (description, names) in _GROUPS.items():
        if flags := [option_flags.pop(name) for name in names.split() if name in option_flags]:
            groups[title] = _make_class(title, description, flags)
    group_fields = [(title, group, field(default_factory=group)) for title, group in groups.items()]
    all_fields = [*own_flags.values(), *option_flags.values(), *group_fields]
    parser_class = _make_class("Command", command_class.__doc__, all_fields)
    config = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
    values = dict(vars(tyro.cli(parser_class, prog=program, args=arguments, config=config)))
    for group_values in [values.pop(title) for title in groups]:
        values |= vars(group_values)

    options = {
        name: option_class(**{item.name: values[item.name] for item in fields(option_class) if item.name in values})
        for name, option_class in option_classes.items()
    }
    return command_class(**{name: values[name] for name in own_flags}, **options)


def _make_class(name: str, description: str | None, flags: list[tuple[str, Any, Field]]) -> type:
    return make_dataclass(name, flags, namespace={"__doc__": description}, kw_only=True)


def _list_flags(owner: type) -> Iterator[tuple[str, tuple[str, Any, Field]]]:
    """Yield each field's name and its `make_dataclass` specification, with its docstring as the help text."""
    docstrings = _read_field_docstrings(owner)
    for item in fields(owner):
        annotation = Annotated[item.type, tyro.conf.arg(help=docstrings.get(item.name))]  # type: ignore[name-defined]
        yield item.name, (item.name, annotation, field(default=item.default))


def _read_field_docstrings(owner: type) -> dict[str, str]:
    docstrings = {}
    for base in filter(is_dataclass, reversed(owner.__mro__)):
        for statements in pairwise(_parse_classes(inspect.getfile(base))[base.__name__].body):
            match statements:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = " ".join(text.split())
    return docstrings


@cache
def _parse_classes(path: str) -> dict[str, ast.ClassDef]:
    return {node.name: node for node in ast.parse(Path(path).read_bytes()).body if isinstance(node, ast.ClassDef)}
