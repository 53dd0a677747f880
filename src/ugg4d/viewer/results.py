"""A result that is open in the viewer, with its directory."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path

from ugg4d.scene import Scene
from ugg4d.viewer.path_editor import KeyframePath
from ugg4d.viewer.player import Video

type Version = tuple[int, int] | None


def get_version(directory: Path) -> Version:
    """Return the inode and mtime of the result in `directory`, which change on overwrite, or None if missing."""
    try:
        status = (directory / "scene.json").stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


@dataclass
class Result:
    directory: Path
    scene: Scene
    version: Version
    keyframe_paths: dict[int, KeyframePath] = field(default_factory=dict)
    """By shot index, as each shot has its own world frame."""
    latest_views: "Result | None" = None
    """The last result that was generated from this one."""

    @cached_property
    def video(self) -> Video:
        return Video.from_scene(self.scene, self.directory.name)

    @staticmethod
    def load(directory: Path) -> "Result":
        version = get_version(directory)
        return Result(directory, Scene.load(directory), version)

    def save_sibling(self, scene: Scene, suffix: str) -> Path:
        """Save `scene` as `{directory}-{suffix}-N`, with the lowest unused N."""
        directories = (Path(f"{self.directory}-{suffix}-{index}") for index in count(1))
        return scene.save(next(directory for directory in directories if not directory.exists()))
