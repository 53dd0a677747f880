"""UV unwrapping: group faces into charts by their dominant axis, project along it, and pack the charts."""

from dataclasses import dataclass

import numpy as np

from ugg4d.fusion.mesh import Faces, Mesh, compute_area_vectors, list_edges
from ugg4d.fusion.zbuffer import rasterise_faces
from ugg4d.geometry.poses import normalise_vectors
from ugg4d.runtime.array_types import Bool, Float, Indices, Int, Mask, Points, Size
from ugg4d.runtime.components import find_connected_components

_MAX_SIDE = 4096
"""The texture size that every mobile GPU supports."""
_GUTTER = 2
_DIRECTIONS = np.vstack([np.eye(3), -np.eye(3)])
_MIN_COSINE = 0.3
"""Between a face's normal and its chart's direction. A more oblique face would get too few texels."""
_SMOOTHING_ITERATIONS, _MAX_LAYERS = 6, 4


@dataclass(frozen=True)
class Atlas:
    size: Size
    texel_size: float
    """In grid units."""
    vertex_indices: Int[np.ndarray, " U"]
    """The mesh vertex of each atlas vertex. A mesh vertex is duplicated in every chart that it touches."""
    coordinates: Float[np.ndarray, "U 2"]
    """In texels from the top left corner."""
    faces: Faces
    face_map: Int[np.ndarray, "H W"]
    """The face index of each texel, or -1."""

    def interpolate_positions(self, points: Points, faces: Indices, texels: Indices) -> Points:
        """Return the 3D positions on `faces` of the centres of `texels` (flat indices). `points` are the vertices."""
        first, second, third = self.faces[faces].T
        start = self.coordinates[first]
        rows, columns = np.divmod(texels, self.size[0])
        x, y = columns + 0.5 - start[:, 0], rows + 0.5 - start[:, 1]
        (bx, by), (cx, cy) = (self.coordinates[second] - start).T, (self.coordinates[third] - start).T
        area = bx * cy - by * cx
        s, t = ((x * cy - y * cx) / area)[:, None], ((y * bx - x * by) / area)[:, None]
        a, b, c = (points[self.vertex_indices[corner]] for corner in (first, second, third))
        return a + s * (b - a) + t * (c - a)

    def to_texel_indices(self, coordinates: Float[np.ndarray, "N 2"]) -> Int[np.ndarray, " N"]:
        return coordinates.astype(int) @ [1, self.size[0]]

    @property
    def used_mask(self) -> Mask:
        return self.face_map >= 0


def unwrap_mesh(mesh: Mesh, texel_size: float) -> Atlas:
    """Build the atlas. `texel_size`, in grid units, is increased if the image would exceed the maximum size."""
    normals = smoothed = normalise_vectors(compute_area_vectors(mesh.grid_vertices, mesh.faces))
    for _ in range(_SMOOTHING_ITERATIONS):
        smoothed = normalise_vectors(mesh.incidence.T @ (mesh.incidence @ smoothed))
    labels = np.where(normals @ _DIRECTIONS.T > _MIN_COSINE, smoothed @ _DIRECTIONS.T, -2).argmax(1)
    edge_keys = list_edges(mesh.faces)[1]
    order = edge_keys.argsort()
    neighbours = np.stack([order[:-1], order[1:]], 1)[np.diff(edge_keys[order]) == 0] // 3
    for _ in range(_MAX_LAYERS):
        charts = find_connected_components(len(labels), neighbours[np.equal(*labels[neighbours].T)])
        atlas = _pack_charts(mesh, charts, labels % 3, texel_size)
        # Where a chart overlaps itself in projection, the overlapped faces move to a new chart.
        if not (overlapped := _find_overlapped_faces(mesh, atlas)).any():
            break
        labels[overlapped] += len(_DIRECTIONS)
    # A sliver may cover no texel centre, so each face is assigned the free texels at its corners.
    corner_texels = atlas.to_texel_indices(atlas.coordinates)[atlas.faces]
    free = atlas.face_map.take(corner_texels) < 0
    atlas.face_map.put(corner_texels[free], np.nonzero(free)[0])
    return atlas


def _pack_charts(mesh: Mesh, charts: Int[np.ndarray, " F"], axes: Int[np.ndarray, " F"], texel_size: float) -> Atlas:
    copies = charts[:, None].astype(np.int64) << 32 | mesh.faces
    copies, first_indices, faces = np.unique(copies, return_index=True, return_inverse=True)
    chart, vertex_indices, faces = copies >> 32, copies & 0xFFFFFFFF, faces.reshape(-1, 3)
    axis_order = (axes[first_indices // 3, None] + [1, 2, 0]) % 3
    projected = np.take_along_axis(mesh.grid_vertices[vertex_indices], axis_order, 1)
    starts = np.flatnonzero(np.diff(chart, prepend=-1))
    projected -= np.minimum.reduceat(projected, starts)[chart]
    extents = np.maximum.reduceat(projected[:, :2], starts)
    max_side = max(_MAX_SIDE, 2 * (2 * _GUTTER + 1) * np.sqrt(len(extents)))
    while True:
        corners, size = _pack_shelves((extents / texel_size).astype(int) + 1 + 2 * _GUTTER)
        if max(size) <= max_side:
            break
        texel_size *= 1.02 * max(size) / max_side
    coordinates = projected[:, :2] / texel_size + corners[chart] + _GUTTER
    # A constant depth per face avoids perspective interpolation, and still resolves overlaps by height.
    depths = 1 + projected[faces, 2].mean(1) / (np.ptp(projected[:, 2]) + 1)
    homogeneous = np.column_stack([coordinates, np.ones(len(vertex_indices))])[faces] * depths[:, None, None]
    face_map = rasterise_faces(homogeneous.reshape(-1, 3), np.arange(faces.size).reshape(-1, 3), size)[0]
    return Atlas(size, texel_size, vertex_indices, coordinates, faces, face_map)


def _pack_shelves(boxes: Int[np.ndarray, "N 2"]) -> tuple[Int[np.ndarray, "N 2"], Size]:
    """Return each box's top left corner and a nearly square image size. Each shelf holds columns of boxes."""
    width = max(int(1.08 * np.sqrt(boxes.prod(1).sum())), int(boxes[:, 0].max()))
    corners = np.empty_like(boxes)
    top = bottom = left = right = y = 0
    for box in np.argsort(-boxes[:, 1]):
        box_width, box_height = boxes[box].tolist()
        if y + box_height > bottom or left + box_width > width:
            left, y = right, top
        if y + box_height > bottom or left + box_width > width:
            top, bottom, left, right, y = bottom, bottom + box_height, 0, 0, bottom
        corners[box] = left, y
        y, right = y + box_height, max(right, left + box_width)
    return corners, (width, bottom)


def _find_overlapped_faces(mesh: Mesh, atlas: Atlas) -> Bool[np.ndarray, " F"]:
    """Return a mask of the faces whose centre texel maps to a different part of the surface."""
    texels = atlas.to_texel_indices(atlas.coordinates[atlas.faces].mean(1))
    texel_faces = atlas.face_map.take(texels)
    positions = atlas.interpolate_positions(mesh.grid_vertices, texel_faces, texels)
    distances = np.linalg.norm(positions - mesh.grid_vertices[mesh.faces].mean(1), axis=1)
    return (texel_faces >= 0) & (distances > atlas.texel_size / _MIN_COSINE)
