"""A shot's textured mesh. Meshing is slow, so it runs in a thread on first use."""

from collections.abc import Sequence
from dataclasses import replace
from threading import Thread

import viser

from ugg4d.exports.mesh import DEFAULT_FACE_COUNT, encode_mesh_glb
from ugg4d.geometry.alignment import Similarity
from ugg4d.progress import Progress
from ugg4d.runtime.errors import UserError, describe_error
from ugg4d.scene import Scene


class MeshView:
    def __init__(self, api: viser.SceneApi, scene: Scene, shot: Sequence[int], to_display: Similarity) -> None:
        self.status = ""
        self.thread = Thread(target=self._build_mesh, args=(scene, shot, to_display), daemon=True)
        self._api = api
        self._glb: bytes | None = None
        self._handle: viser.GlbHandle | None = None

    def set_visible(self, visible: bool) -> bool:
        """Show or hide the mesh. Return whether it is displayed, which is False until it is built."""
        if visible and self.thread.ident is None:
            self.thread.start()
        if self._handle is None and self._glb is not None:
            self._handle = self._api.add_glb("/shot/mesh", self._glb, cast_shadow=False, receive_shadow=False)
        if self._handle is not None:
            self._handle.visible = visible
        return visible and self._handle is not None

    def _build_mesh(self, scene: Scene, shot: Sequence[int], to_display: Similarity) -> None:
        try:
            from ugg4d.exports.scan import Scan

            if not (frames := scene.select_trusted(shot)):
                raise UserError("no frame of this shot is trusted")
            progress = Progress(lambda stage, *_: setattr(self, "status", f"Making the mesh: {stage}..."))
            mesh = Scan(scene, frames, progress).build_textured_mesh(DEFAULT_FACE_COUNT)
            vertices, normals = to_display.transform_points(mesh.vertices), mesh.normals @ to_display.rotation.T
            self._glb, self.status = encode_mesh_glb(replace(mesh, vertices=vertices, normals=normals)), ""
        except Exception as error:
            self.status = f"There is no mesh: {describe_error(error)}"
