"""Depth, cameras and new views from a video, a few photos or one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ugg4d.observation import Observation
    from ugg4d.pipeline import Pipeline
    from ugg4d.runtime.errors import UserError
    from ugg4d.scene import Scene

__all__ = ["Observation", "Pipeline", "Scene", "UserError"]

_MODULES = {"Observation": "observation", "Pipeline": "pipeline", "Scene": "scene", "UserError": "runtime.errors"}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `ugg4d --help` imports nothing heavy.
    if name not in _MODULES:
        raise AttributeError(f"module 'ugg4d' has no attribute {name!r}")
    return getattr(import_module(f"ugg4d.{_MODULES[name]}"), name)
