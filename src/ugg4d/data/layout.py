"""The interface of a dataset reader, with its training defaults."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path

from ugg4d.data.clip import Clip

PROCEDURAL = "procedural"
PATTERNS = ("P0", "P1", "P2", "P3", "P4")
"""The paper's conditioning patterns: docs/training.md."""

type Openers = dict[str, Callable[[], Clip]]
"""Maps a clip's name within a directory to a function that opens it; "" names the directory itself."""


@dataclass(frozen=True)
class Layout:
    name: str
    find_clips: Callable[[Path, Set[str]], Openers]
    """Finds the clips of a directory from its entry names. Must read little: datasets have many directories."""
    patterns: tuple[str, ...] = PATTERNS
    """The conditioning patterns to train, for clips that have the required data."""
    fps: float | None = None
    """The frame rate of training windows; None for consecutive frames."""
    reversible: bool = False
    """Whether training windows are reversed with probability 0.5."""
    nested: bool = False
    """Whether to search the subdirectories of a directory that contains clips."""
