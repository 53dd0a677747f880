"""Type-check TOML tables and apply them as overrides to frozen dataclasses."""

import math
from dataclasses import MISSING, fields, is_dataclass, replace
from types import UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ugg4d.runtime.errors import UserError, suggest_name

type Table = dict[str, Any]

_TYPE_DESCRIPTIONS = {int: "an integer", float: "a finite number", bool: "true or false", str: "a quoted string"}


def apply_overrides[Config](config: Config, table: Any, prefix: str = "") -> Config:
    """Return `config` with the values of `table`. Nested dataclasses are merged; lists and dicts are replaced."""
    return replace(config, **_convert_table(type(config), table, prefix, config))  # type: ignore[type-var]


def _convert_table(annotation: type, table: Any, prefix: str, current: Any = None) -> Table:
    """Convert the values of `table` to the field types of `annotation`, merging nested dataclasses into `current`."""
    if not isinstance(table, dict):
        raise UserError(f"{prefix.rstrip('.')} must be a table, not {table!r}")
    annotations, values = get_type_hints(annotation), {}
    for key, value in table.items():
        if key not in annotations:
            raise UserError(f"there is no setting {prefix}{key}; {suggest_name(key, list(annotations))}")
        if is_dataclass(annotations[key]):
            values[key] = apply_overrides(getattr(current, key), value, f"{prefix}{key}.")
        else:
            values[key] = _convert_value(value, annotations[key], prefix + key)
    return values


def _convert_value(value: Any, annotation: Any, name: str) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return _convert_value(value, arguments[0], name)  # X | None; TOML has no null
    if origin is Literal:
        _check_value(value in arguments, name, f"one of {', '.join(arguments)}", value)
        return value
    if origin is dict:
        _check_value(isinstance(value, dict), name, "a table", value)
        return {key: _convert_value(item, arguments[1], f"{name}.{key}") for key, item in value.items()}
    if origin is tuple:
        _check_value(isinstance(value, list), name, "a list", value)
        _check_value(arguments[-1] is ... or len(value) == len(arguments), name, f"a list of {len(arguments)}", value)
        return tuple(_convert_value(item, arguments[0], name) for item in value)
    if isinstance(annotation, type) and is_dataclass(annotation):
        values = _convert_table(annotation, value, f"{name}.")
        for field in fields(annotation):
            if field.default is MISSING and field.name not in values:
                raise UserError(f"every [[{name}]] table needs a {field.name}")
        return annotation(**values)
    if annotation is float:
        _check_value(type(value) in (int, float) and math.isfinite(value), name, _TYPE_DESCRIPTIONS[float], value)
        return float(value)
    _check_value(type(value) is annotation, name, _TYPE_DESCRIPTIONS[annotation], value)
    return value


def _check_value(is_valid: bool, name: str, expected: str, value: Any) -> None:
    if not is_valid:
        raise UserError(f"{name} must be {expected}, not {value!r}")
