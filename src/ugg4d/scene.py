"""The public `Scene`: `SceneData` with saving, export and notebook display."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ugg4d.io.files import expand_home
from ugg4d.io.notebook import render_scene_html
from ugg4d.io.result import load_scene, save_scene
from ugg4d.progress import Progress
from ugg4d.scene_data import SceneData

if TYPE_CHECKING:
    from ugg4d.exports.summary import ExportSummary
    from ugg4d.tracking.point_tracks import PointTracks


class Scene(SceneData):
    """Cameras, depth and frames, with their provenance."""

    def save(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write a result directory atomically."""
        return save_scene(self, expand_home(folder), overwrite=overwrite)

    @staticmethod
    def load(folder: str | Path) -> "Scene":
        data = load_scene(expand_home(folder))
        return Scene(**{field.name: getattr(data, field.name) for field in fields(data)})

    def export(
        self,
        to: str,
        path: str | Path,
        *,
        shot: int | None = None,
        overwrite: bool = False,
        keep_untrusted: bool = False,
        faces: int | None = None,
        tracks: bool = False,
        progress: Progress | None = None,
    ) -> "ExportSummary":
        """Write one shot, by default the longest, in any format of `ugg4d export --to`."""
        from ugg4d.exports import export_scene  # imports SciPy, which `save` does not need

        return export_scene(
            self,
            to,
            expand_home(path),
            shot=shot,
            overwrite=overwrite,
            keep_untrusted=keep_untrusted,
            faces=faces,
            tracks=tracks,
            progress=progress,
        )

    def track_points(self, queries: Any, *, progress: Progress | None = None) -> "PointTracks":
        """Follow pixels through the clip. `queries` is [N,3]: frame index, x and y, with pixel centres at +0.5."""
        from ugg4d.tracking.point_tracks import track_points

        return track_points(self, queries, progress)

    def _repr_html_(self) -> str:
        return render_scene_html(self)
