"""Reconstruct a result's surface: stereo, TSDF fusion and texturing. Importing this needs the `mesh` extra."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ugg4d.depth.mvs.pipeline import compute_dense_maps
from ugg4d.fusion.point_cloud import select_covering_views
from ugg4d.fusion.tsdf import MAX_MAP_PIXELS
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import UInt8
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.scene_data import SceneData

try:
    from ugg4d.fusion.mesh import Mesh, reconstruct_static_mesh, simplify_mesh
    from ugg4d.fusion.texture_views import TextureViews
    from ugg4d.fusion.texturing import TexturedMesh, blend_colours, build_textured_mesh
except ModuleNotFoundError as error:
    raise UserError(
        f"this needs {error.name}: install ugg4d again with its [mesh] extra, on Python 3.14 or earlier"
    ) from error

_MIN_VIEWS = 48
"""Views that add no new surface still reduce noise."""


class Scan:
    """The static surface visible in the frames `shot`, which belong to one shot."""

    def __init__(self, scene: SceneData, shot: Sequence[int], progress: Progress) -> None:
        if not scene.provenance.settings.get("dense"):
            # Stereo skips untrusted frames, so this restricts it to `shot`.
            single_shot = replace(scene, trusted=np.isin(np.arange(len(scene)), shot))
            scene = replace(scene, maps=compute_dense_maps(single_shot, progress))
        self._scene, self._progress = scene, progress
        self._frames = sorted({*select_covering_views(scene, shot), *sample_uniform_frames(shot, _MIN_VIEWS)})
        self._map_pixels = min(MAX_MAP_PIXELS, scene.maps.depth[shot[0]].size)

    def build_coloured_mesh(self, max_faces: int, *, simplify: bool = True) -> tuple[Mesh, UInt8[np.ndarray, "V 3"]]:
        """Return a mesh and its vertex colours. Without `simplify`, it has several times `max_faces` faces."""
        views = self._build_texture_views(max_faces, simplify)
        return views.mesh, blend_colours(views.mesh.offsets, views, self._map_pixels, self._progress)[0]

    def build_textured_mesh(self, max_faces: int) -> TexturedMesh:
        return build_textured_mesh(self._build_texture_views(max_faces, True), self._map_pixels, self._progress)

    def _build_texture_views(self, max_faces: int, simplify: bool) -> TextureViews:
        mesh = reconstruct_static_mesh(self._scene, self._frames, max_faces, self._progress)
        with self._progress.stage("simplifying"):
            mesh = simplify_mesh(mesh, max_faces) if simplify else mesh
        with self._progress.stage("comparing the frames"):
            return TextureViews(mesh, self._scene, self._frames)
