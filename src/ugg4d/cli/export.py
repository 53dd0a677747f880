"""`ugg4d export`."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from ugg4d.cli.console import display_progress

_DEFAULT_SUFFIXES = {
    "colmap": "-colmap",
    "nerfstudio": "-nerfstudio",
    "ply": ".ply",
    "glb": ".glb",
    "mesh": "-mesh.glb",
    "splat": "-splat.ply",
    "blender": "-blender",
    "exr": "-exr",
    "tracks": "-tracks.npz",
    "tum": ".tum",
}


@dataclass(frozen=True)
class Command:
    """Write a result for COLMAP, nerfstudio, Blender or another tool."""

    result: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A result directory, from `reconstruct` or `generate`."""
    to: Literal["colmap", "nerfstudio", "ply", "glb", "mesh", "splat", "blender", "exr", "tracks", "tum"]
    """colmap and nerfstudio are directories for splat and NeRF trainers, ply is the static cloud, glb adds an animated
    camera, mesh is a surface (.glb, .obj or .ply, by the suffix), splat is Gaussians, blender is a match-move over the
    video, exr is depth and masks for compositors, tracks is a grid of points on what moves, and tum is the trajectory.
    """
    output: Annotated[Path | None, tyro.conf.arg(aliases=["-o"])] = None
    """The output path. By default a sibling of DIR, named after it."""
    shot: int | None = None
    """The index of the shot to export, from 0, if the video has cuts. By default the longest."""
    faces: int | None = None
    """The maximum face count of a mesh. By default 200,000. With blender, it adds a mesh."""
    tracks: tyro.conf.FlagCreatePairsOff[bool] = False
    """With blender, add empties that follow points on the moving objects."""
    keep_untrusted: tyro.conf.FlagCreatePairsOff[bool] = False
    """Also export the frames whose cameras the images do not support."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace an earlier export, unless it has been changed since."""

    def run(self) -> None:
        from ugg4d.io.files import expand_home
        from ugg4d.scene import Scene

        scene = Scene.load(self.result)
        output = self.output or Path(f"{expand_home(self.result).resolve()}{_DEFAULT_SUFFIXES[self.to]}")
        options: dict[str, Any] = {"shot": self.shot, "keep_untrusted": self.keep_untrusted, "faces": self.faces}
        with display_progress() as progress:
            report = scene.export(
                self.to, output, overwrite=self.overwrite, tracks=self.tracks, progress=progress, **options
            )
        print(f"{output}: {report}")
        for warning in report.warnings:
            print(f"warning: {warning}", file=sys.stderr)
