"""Parsing of column names in a trajectory header. A header that cannot be parsed is an error, never ignored."""

import re
from dataclasses import dataclass

import numpy as np

from ugg4d.io.table import Table, split_cells
from ugg4d.runtime.errors import UserError

_POSE_COLUMNS = ("tx", "ty", "tz", "qx", "qy", "qz", "qw")
_PREFIX_PATTERNS = {
    "q": r"[qro]|quat.*|rot.*|ori.*|att.*",
    "t": r"[tpc]|pos|posi.*|trans|transl.*|loc|location|cent(?:er|re)",
}
_IGNORED_WORDS = {"cam", "camera", "pose", "world", "m", "cm", "mm"}
_QUATERNION_ALIASES = dict(zip("0123rsijk", "wxyzwwxyz", strict=True))
"""Alternative component names. q1 to q4 are rejected for lack of a q0: their scalar can be first or last."""
_UNITS_PER_SECOND = {"ms|msecs?|milli.*": 1e3, "[u\N{MICRO SIGN}]s|usecs?|micro.*": 1e6, "ns|nsecs?|nano.*": 1e9}
_INDEX_COLUMN = re.compile(r"(?i)|.*(?:frame|image|index|idx|\bid\b|\bno\b|num|seq|unnamed).*")
_BRACKETS = r"\([^()]*\)|\[[^][]*\]"


@dataclass(frozen=True)
class PoseColumns:
    pose: list[int]
    """Column indices of tx ty tz qx qy qz qw."""
    time: int | None
    units_per_second: float | None = None
    """The time column's scale, if its name includes a unit."""


def parse_pose_columns(table: Table) -> PoseColumns | None:
    """Find the pose columns in the header. Return None if it names no columns, or names matrix entries."""
    unparsed_line = None
    for line in reversed(table.header):
        text = re.sub(r"^[#/%\s]*(?:[\w ]+:)?", "", line)
        names = _split_column_names(text, table)
        words = re.findall(rf"[\w.]+(?: ?(?:{_BRACKETS}))?", _expand_axis_runs(text))
        if columns := (names and _find_columns(dict(enumerate(names)), table)) or _find_columns_in_prose(words, table):
            return columns
        roles = [role for word in names or words if (role := _classify_column(word))]
        if len(table.numeric_indices) not in (7, 8):
            # Most other matrix layouts are rejected later, as non-rigid poses.
            entries = [entry for name in names or () for entry in re.findall(r"^\D+(\d)\D?(\d)\D*$", name)]
            is_column_major = len(table.numeric_indices) in (12, 16) and entries != sorted(entries)
            is_header = is_column_major or sum(role[0] == "q" for role in roles) > 2
        elif names:
            is_header = len(roles) > 2 or table.delimiter != " " or line[0] not in "#/"
        else:
            is_header = len(roles) > 3 and any(role[0] in "qw" for role in roles)
        unparsed_line = unparsed_line or (is_header and line)
    if unparsed_line:
        raise UserError(
            f"cannot parse the header of {table.path}, {unparsed_line[:120]!r}: name each of the columns "
            f"time {' '.join(_POSE_COLUMNS)} once, in file order, or remove the line if it is not a header"
        )
    return None


def _split_column_names(text: str, table: Table) -> list[str] | None:
    """Split `text` into one name per column. Return None if the counts differ."""
    compact = re.sub(_BRACKETS, lambda unit: unit[0].replace(" ", ""), re.sub(r" +(?=[(\[])", "", text))
    for delimiter in (table.delimiter, *",; "):
        names = split_cells(compact, delimiter)
        name_count = max((index + 1 for index, name in enumerate(names) if name), default=0)
        # An entirely empty column may still have a name.
        if name_count > table.numeric_indices[-1] and (name_count <= len(table.columns) or delimiter != " "):
            return names[: len(table.columns)]
    return None


def _expand_axis_runs(text: str) -> str:
    """Expand `(wxyz)` to `w x y z`."""
    runs = r"(?i)[(\[]?\b(w?[ ,]*x[ ,]*y[ ,]*z[ ,]*w?)\b[)\]]?"
    return re.sub(runs, lambda run: f" {' '.join(run[1])} ", text)


def _find_columns_in_prose(words: list[str], table: Table) -> PoseColumns | None:
    """Parse a header like `time, position (x y z), quaternion (w x y z)`, whose words are not one per column."""
    names = [word for word in words if _classify_column(word)]
    if sorted(names) == sorted("wxyz"):
        names = [*_POSE_COLUMNS[:3], *names]
    if len(names) == len(table.numeric_indices) - 1 and "time" not in map(_classify_column, names):
        names = ["time", *names]
    if len(names) != len(table.numeric_indices):
        return None
    return _find_columns(dict(zip(table.numeric_indices, names, strict=True)), table)


def _find_columns(names: dict[int, str], table: Table) -> PoseColumns | None:
    roles = {index: _classify_column(name) for index, name in names.items()}
    axis_only = [index for index, role in roles.items() if role in tuple("xyzw")]
    if len(axis_only) == len(_POSE_COLUMNS):
        # In `x y z w x y z` the quaternion is first or last, and only its unit norm identifies it.
        groups = [group for group in (axis_only[3:], axis_only[:4]) if {roles[i] for i in group} == set("xyzw")]
        quaternion = min(groups, key=lambda group: _compute_unit_norm_error(table, group), default=[])
    else:
        quaternion = axis_only if "tx" in roles.values() else [index for index in axis_only if roles[index] == "w"]
    roles |= {index: f"{'q' if index in quaternion else 't'}{roles[index]}" for index in axis_only}
    role_indices = {role: [index for index in roles if roles[index] == role] for role in (*_POSE_COLUMNS, "time")}
    times = role_indices.pop("time")
    times = [index for index in times if index in table.numeric_indices] or times
    if len(times) > 1 or any(len(indices) != 1 for indices in role_indices.values()):
        return None
    pose, first = [indices[0] for indices in role_indices.values()], table.numeric_indices[0]
    # The first of TUM's 8 columns is the time, even if it is named in another language.
    is_tum_layout = len(table.numeric_indices) == 8 and first not in pose
    if not times and is_tum_layout and not _INDEX_COLUMN.fullmatch(names[first]):
        times = [first]
    if not times:
        return PoseColumns(pose, None)
    words = _split_words(names[times[0]])
    units = (unit for pattern, unit in _UNITS_PER_SECOND.items() if any(re.fullmatch(pattern, word) for word in words))
    return PoseColumns(pose, times[0], next(units, None))


def _compute_unit_norm_error(table: Table, indices: list[int]) -> float:
    return float(np.nansum(np.abs(np.linalg.norm(table.get_values(indices), axis=1) - 1)))


def _classify_column(name: str) -> str | None:
    """Return "time", one of `_POSE_COLUMNS`, or a bare axis if `name` has no position or rotation prefix."""
    words = _split_words(re.sub(_BRACKETS, "", name))
    if words in (["t"], ["ts"], ["sec"], ["secs"], ["seconds"]) or any(re.match("time|stamp", w) for w in words):
        return "time"
    words = [word for word in words if word not in _IGNORED_WORDS]
    if len(words) == 1:
        words = [part for part in (words[0][:-1], words[0][-1]) if part]
    if len(words) == 2 and re.fullmatch(r"q(uat)?.|quaternion\d", "".join(words)):
        words[1] = _QUATERNION_ALIASES.get(words[1], words[1])
    if words and words[-1] not in tuple("xyzw"):
        words = [*words[1:], words[0]]
    if not words or words[-1] not in tuple("xyzw"):
        return None
    *rest, axis = words
    # A single letter is significant only at the start: p_RS_R_x is a position, and v_RS_R_x is not.
    prefixes = rest[:1] + [word for word in rest[1:] if len(word) > 2]
    for word in reversed(prefixes):
        for prefix, pattern in _PREFIX_PATTERNS.items():
            if re.fullmatch(pattern, word):
                return prefix + axis
    return None if rest else axis


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
