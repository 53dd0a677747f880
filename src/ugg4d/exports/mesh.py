"""Export the static surface as a mesh: textured glTF or OBJ, or PLY with vertex colours."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ugg4d.exports.gltf import Buffer, pack_glb
from ugg4d.exports.summary import ExportSummary
from ugg4d.geometry.poses import OPENCV_TO_OPENGL, transform_points
from ugg4d.io.atomic import stage_file
from ugg4d.io.media.images import encode_jpeg
from ugg4d.io.ply import COLOUR, NORMAL, POSITION, write_elements
from ugg4d.progress import Progress
from ugg4d.registration.ground_plane import compute_levelling_transform
from ugg4d.runtime.errors import UserError
from ugg4d.scene_data import SceneData

if TYPE_CHECKING:
    from ugg4d.fusion.texturing import TexturedMesh

DEFAULT_FACE_COUNT, MIN_FACE_COUNT = 200_000, 100
_UNLIT, _CLAMP_TO_EDGE = "KHR_materials_unlit", 33071


def stage_mesh_files(path: Path, overwrite: bool) -> AbstractContextManager[Path]:
    """Stage `path` for an atomic write, together with an OBJ's material and texture files."""
    if path.suffix.lower() not in (".glb", ".obj", ".ply"):
        raise UserError(f"a mesh's file name must end in .glb, .obj or .ply, got {path.name}")
    sidecars = _get_sidecar_paths(path.resolve()) if path.suffix.lower() == ".obj" else ()
    return stage_file(path, overwrite, [sidecar.name for sidecar in sidecars])


def write_mesh(path: Path, scene: SceneData, shot: Sequence[int], faces: int, progress: Progress) -> ExportSummary:
    from ugg4d.exports.scan import Scan

    scan = Scan(scene, shot, progress)
    if path.suffix.lower() == ".ply":
        mesh, colours = scan.build_coloured_mesh(faces)
        write_elements(path, {POSITION: mesh.vertices, NORMAL: mesh.normals, COLOUR: colours}, mesh.faces)
        return ExportSummary(faces=len(mesh.faces))
    textured, levelling = scan.build_textured_mesh(faces), OPENCV_TO_OPENGL @ compute_levelling_transform(scene, shot)
    vertices = transform_points(levelling, textured.vertices)
    textured = replace(textured, vertices=vertices, normals=textured.normals @ levelling[:3, :3].T)
    if path.suffix.lower() == ".obj":
        _write_obj(path, textured)
    else:
        path.write_bytes(encode_mesh_glb(textured))
    return ExportSummary(faces=len(textured.faces))


def encode_mesh_glb(mesh: "TexturedMesh") -> bytes:
    """Encode `mesh` with an unlit material, since its texture already includes the scene's lighting."""
    buffer = Buffer()
    columns = {"POSITION": mesh.vertices, "NORMAL": mesh.normals, "TEXCOORD_0": mesh.uv}
    attributes = {name: buffer.add_accessor(values) for name, values in columns.items()}
    indices = buffer.add_accessor(mesh.faces.ravel(), indices=True)
    primitive = {"attributes": attributes, "indices": indices, "material": 0}
    pbr = {"baseColorTexture": {"index": 0}, "metallicFactor": 0}
    document = {
        "nodes": [{"name": "Scan", "mesh": 0}],
        "meshes": [{"name": "Scan", "primitives": [primitive]}],
        "materials": [{"pbrMetallicRoughness": pbr, "doubleSided": True, "extensions": {_UNLIT: {}}}],
        "textures": [{"source": 0, "sampler": 0}],
        "samplers": [{"wrapS": _CLAMP_TO_EDGE, "wrapT": _CLAMP_TO_EDGE}],
        "images": [{"bufferView": buffer.add_view(encode_jpeg(mesh.image)), "mimeType": "image/jpeg"}],
        "extensionsUsed": [_UNLIT],
    }
    return pack_glb(document, buffer)


def _get_sidecar_paths(path: Path) -> tuple[Path, Path]:
    """Return an OBJ's material and texture paths. OBJ readers split names at spaces and stop at a #."""
    stem = re.sub(r"[\s#]", "_", path.stem)
    return path.with_name(f"{stem}.mtl"), path.with_name(f"{stem}_texture.jpg")


def _write_obj(path: Path, mesh: "TexturedMesh") -> None:
    material, texture = _get_sidecar_paths(path)
    texture.write_bytes(encode_jpeg(mesh.image))
    material.write_text(f"newmtl scan\nKd 1 1 1\nKs 0 0 0\nillum 1\nmap_Kd {texture.name}\n", "utf-8")
    # OBJ indexes positions and texture coordinates separately, so the surface stays connected across UV seams.
    vertices, first_indices, position_indices = np.unique(mesh.vertices, axis=0, return_index=True, return_inverse=True)
    corners = np.stack([position_indices[mesh.faces], mesh.faces, position_indices[mesh.faces]], -1).reshape(-1, 9) + 1
    with path.open("w", encoding="utf-8") as file:
        file.write(f"mtllib {material.name}\nusemtl scan\n")
        np.savetxt(file, vertices, "v %.9g %.9g %.9g")
        np.savetxt(file, mesh.uv * [1, -1] + [0, 1], "vt %.6f %.6f")
        np.savetxt(file, mesh.normals[first_indices], "vn %.4f %.4f %.4f")
        np.savetxt(file, corners, "f" + " %d/%d/%d" * 3)
