"""Diagnostics attached to a result. docs/verdict.md lists the codes."""

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["good", "doubtful", "failed"]


@dataclass(frozen=True)
class Finding:
    code: str
    """A stable, machine-readable identifier."""
    message: str
    """A human-readable description of the problem and its remedy."""
    frames: tuple[int, ...] = ()
    """The indices of the affected frames. Empty means all frames."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "frames", tuple(sorted(map(int, self.frames))))
