"""Export a grid of point tracks on the moving objects, as NumPy arrays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ugg4d.exports.summary import ExportSummary
from ugg4d.progress import Progress
from ugg4d.runtime.errors import UserError
from ugg4d.scene_data import SceneData
from ugg4d.tracking.grid import track_moving_grid


def write_tracks(path: Path, scene: SceneData, shot: Sequence[int], progress: Progress) -> ExportSummary:
    tracks, frames = track_moving_grid(scene, shot, progress), list(shot)
    if not len(tracks.queries):
        raise UserError("nothing moves in this shot, so it has no tracks: `--to ply` exports its static points")
    with path.open("wb") as file:  # with a path, NumPy would append a suffix
        np.savez_compressed(
            file,
            frames=frames,
            timestamps=scene.timestamps[frames],
            queries=tracks.queries,
            xyz=tracks.xyz[frames],
            xy=tracks.xy[frames].astype(np.float32),
            visible=tracks.visible[frames],
        )
    return ExportSummary(frames=len(frames), points=len(tracks.queries))
