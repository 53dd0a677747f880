"""Lenient readers of text files: lines, numbers and JSON, with encoding detection."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ugg4d.io.files import wrap_read_errors
from ugg4d.io.limits import MAX_CAMERA_BYTES
from ugg4d.runtime.errors import UserError

_MAX_LINE_LENGTH = 16_000_000
_JSON_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_JSON_COMMENT = re.compile(_JSON_STRING + r"|(?://|#)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_JSON_TRAILING_COMMA = re.compile(_JSON_STRING + r"|,(?=\s*+[\]}])")


def read_text(path: Path) -> str:
    with wrap_read_errors(path, "text"), _open_text(path) as file:
        if path.stat().st_size > MAX_CAMERA_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_CAMERA_BYTES // 10**6} MB")
        return file.read()


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Stream (1-based line number, stripped text) for each non-blank line."""
    with wrap_read_errors(path, "text"), _open_text(path) as file:
        for line_number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH), ""), 1):
            if "\0" in line or len(line) == _MAX_LINE_LENGTH:
                raise UserError(f"{path} is not a text file")
            if line := line.strip():
                yield line_number, line


def read_json(path: Path) -> Any:
    """Parse JSON, allowing comments and trailing commas."""
    text = _JSON_COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), read_text(path))
    with wrap_read_errors(path, "JSON"):
        return json.loads(_JSON_TRAILING_COMMA.sub(lambda match: match[1] or "", text))


def parse_numbers(fields: list[str], location: str) -> list[float]:
    try:
        return [float(field) for field in fields]
    except ValueError:
        raise make_number_error(next(field for field in fields if not is_number(field)), location) from None


def make_number_error(field: str, location: str) -> UserError:
    advice = ": write decimals with a point, and no thousands separators" if "," in field else ""
    return UserError(f"{location}: {field[:40]!r} is not a number{advice}")


def _open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="replace")


def is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True
