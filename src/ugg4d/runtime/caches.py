"""The user's cache directory."""

import os
from contextlib import suppress
from pathlib import Path


def get_cache_directory(name: str) -> Path | None:
    """Create the cache subdirectory `name`. Return None if it is not writable, as in a container without a home."""
    with suppress(OSError, RuntimeError):
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ugg4d", name)
        directory.mkdir(parents=True, exist_ok=True)
        if os.access(directory, os.W_OK):
            return directory
    return None
