"""Colour a mesh by blending the views that observe each surface point best."""

from dataclasses import dataclass

import numpy as np

from ugg4d.fusion.mesh import Faces, Mesh
from ugg4d.fusion.texture_views import TextureViews
from ugg4d.fusion.uv_atlas import Atlas, unwrap_mesh
from ugg4d.geometry.projection import find_nearest_known
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Bool, Float, Image, Points, UInt8

_TEXELS_PER_PIXEL = 1.4
"""Per axis. At 1, resampling twice (into the texture and out of it) would blur."""
_WEIGHT_EXPONENT = 3.0
"""High enough that the nearest, most frontal views dominate, and low enough to avoid seams between them."""
_TEXELS_PER_CHUNK = 1 << 18


@dataclass(frozen=True)
class TexturedMesh:
    vertices: Points
    normals: Points
    uv: Float[np.ndarray, "V 2"]
    """From 0 to 1, with the origin at the image's top left corner."""
    faces: Faces
    image: Image


def build_textured_mesh(views: TextureViews, map_pixels: int, progress: Progress) -> TexturedMesh:
    """Texture the mesh at the images' resolution, which may exceed the `map_pixels` of its depth maps."""
    mesh = views.mesh
    resolution_ratio = np.sqrt(views.scene.image_sizes[views.frames].prod(1).max() / map_pixels)
    with progress.stage("unwrapping"):
        atlas = unwrap_mesh(mesh, mesh.pixel_footprint / resolution_ratio / _TEXELS_PER_PIXEL)
        offsets = _compute_texel_offsets(mesh, atlas)
    max_pixels = int(map_pixels * max(1, mesh.pixel_footprint / atlas.texel_size) ** 2)
    colours, observed = blend_colours(offsets, views, max_pixels, progress)
    known = atlas.used_mask
    known[known] = observed
    # Texture filtering reads beyond a chart's border, so the gutters are filled with the nearest colour.
    image = colours[observed][find_nearest_known(known)] if observed.any() else np.zeros((*known.shape, 3), np.uint8)
    vertices, normals = mesh.vertices[atlas.vertex_indices], mesh.normals[atlas.vertex_indices]
    return TexturedMesh(vertices, normals, atlas.coordinates / atlas.size, atlas.faces, image)


def blend_colours(
    offsets: Points, views: TextureViews, max_pixels: int, progress: Progress
) -> tuple[UInt8[np.ndarray, "N 3"], Bool[np.ndarray, " N"]]:
    """Return the colours of the surface points at `offsets`, and a mask of the points that are in any view."""
    sums = np.zeros((len(offsets), 4), np.float32)
    for view in progress.track("colouring", views.read_views(max_pixels, _WEIGHT_EXPONENT), len(views.frames)):
        view.accumulate_colours(sums, offsets)
    observed = sums[:, 3] > 0
    sums /= np.maximum(sums[:, 3:], 1e-37)
    return np.clip(sums, 0, 255, out=sums).round(out=sums)[:, :3].astype(np.uint8), observed


def _compute_texel_offsets(mesh: Mesh, atlas: Atlas) -> Points:
    texels = np.flatnonzero(atlas.used_mask)
    offsets = np.empty((len(texels), 3), np.float32)
    for start in range(0, len(texels), _TEXELS_PER_CHUNK):
        rows = slice(start, start + _TEXELS_PER_CHUNK)
        offsets[rows] = atlas.interpolate_positions(mesh.offsets, atlas.face_map.take(texels[rows]), texels[rows])
    return offsets
