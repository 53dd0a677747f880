"""`ugg4d generate`."""

import time
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from ugg4d.cli.console import ModelFlags, display_progress, print_summary, save_result
from ugg4d.options import CameraMove, GenerateOptions, GeometryOptions, VideoPath


@dataclass(frozen=True)
class Command:
    """Generate new views with their depth and cameras, as a video and a result directory."""

    first: Annotated[tyro.conf.Positional[Path | None], tyro.conf.arg(metavar="FIRST")] = None
    """A video, a directory of photos or a result to render again, or the clip's first image."""
    last: Annotated[tyro.conf.Positional[Path | None], tyro.conf.arg(metavar="LAST")] = None
    """The clip's last image."""
    output: Annotated[Path, tyro.conf.arg(aliases=["-o"], metavar="DIR")] = Path("out")
    """The result directory."""
    path: Literal[CameraMove, VideoPath] | None = None
    """A camera move, scaled by the scene's depth. For a video, smooth stabilises and fixed locks the camera off."""
    cameras: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """A camera file or an earlier result: one frame per camera, or keyframes if --frames is given."""
    depth: Path | None = None
    """A depth video to follow, or one map that belongs to the first image."""
    prompt: Annotated[str | None, tyro.conf.arg(metavar="TEXT")] = None
    """A description of the clip, for a text-conditioned model."""
    frames: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """The clip's length: by default that of the cameras, the video or the depth video, or else 50."""
    start: float | None = None
    """Where to start in a video, in seconds."""
    end: float | None = None
    """Where to stop in a video, in seconds."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace an earlier result."""
    reading: GeometryOptions = field(default_factory=GeometryOptions)
    loading: ModelFlags = field(default_factory=ModelFlags)
    generating: GenerateOptions = field(default_factory=GenerateOptions)

    def run(self) -> None:
        start = time.perf_counter()
        from ugg4d.io.atomic import check_destination
        from ugg4d.io.files import is_result
        from ugg4d.pipeline import Pipeline

        check_destination(self.output, self.overwrite)
        inputs: dict[str, Any] = {"path": self.path, "cameras": self.cameras, "depth": self.depth}
        inputs |= {"start": self.start, "end": self.end}
        options = {"prompt": self.prompt, "frames": self.frames, **asdict(self.reading), **asdict(self.generating)}
        with display_progress() as progress:
            pipeline = (
                Pipeline(Future()) if is_result(self.first) else self.loading.start_loading()
            )  # it needs no model
            scene = pipeline.generate(self.first, self.last, progress=progress, **inputs, **options)
            save_result(scene, self.output, self.overwrite, progress)
        print_summary(scene, self.output, time.perf_counter() - start)
