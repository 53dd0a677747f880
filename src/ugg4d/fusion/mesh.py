"""Extract the static surface from the TSDF as a triangle mesh, then clean and simplify it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

import fast_simplification
import numpy as np
from scipy import sparse
from skimage.measure import marching_cubes

from ugg4d.fusion.contracted_grid import ContractedGrid, pack_cells
from ugg4d.fusion.tsdf import BLOCK_SIDE, TsdfVolume, fuse_depth
from ugg4d.geometry.poses import normalise_vectors
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Bool, Float, Int, Points
from ugg4d.runtime.components import find_connected_components
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene_data import SceneData

type Faces = Int[np.ndarray, "F 3"]

_MIN_BLOCKS, _MAX_BLOCKS, _FACES_PER_BLOCK = 4_000, 50_000, 6
"""The TSDF's resolution follows the face budget, up to about 450 MB."""
_BLOCKS_PER_BATCH = 256
_MIN_COMPONENT_FRACTION = 0.002
"""A connected component with less than this fraction of all faces is removed."""
_MAX_HOLE_EDGES = 32
"""A hole with at most this many boundary edges is filled."""


@dataclass(frozen=True)
class Mesh:
    grid: ContractedGrid
    grid_vertices: Points
    """In grid coordinates, where a unit length covers about as many pixels near the cameras as far from them."""
    faces: Faces
    """Anticlockwise as seen from outside."""
    pixel_footprint: float
    """The median footprint of a depth pixel, in grid units."""

    @cached_property
    def vertices(self) -> Points:
        return self.grid.to_world(self.grid_vertices)

    @cached_property
    def offsets(self) -> Points:
        """The vertices relative to the grid's centre."""
        return (self.vertices - self.grid.centre).astype(np.float32)

    @cached_property
    def normals(self) -> Points:
        """World-frame vertex normals; +z where the face normals cancel, since file formats need a unit vector."""
        normals = normalise_vectors(self.incidence @ compute_area_vectors(self.vertices, self.faces))
        return np.where(normals.any(1, keepdims=True), normals, [0, 0, 1])

    @property
    def vertex_spacing(self) -> Float[np.ndarray, " V"]:
        """The square root of each vertex's surface area, in world units."""
        areas = self.incidence @ np.linalg.norm(compute_area_vectors(self.vertices, self.faces), axis=1) / 3
        return np.maximum(np.sqrt(areas), 0.1 * self.grid.voxel_size)

    @cached_property
    def incidence(self) -> sparse.csr_array:
        """[V,F], with a 1 where a vertex is a corner of a face."""
        indices = (self.faces.ravel(), np.arange(self.faces.size) // 3)
        return sparse.csr_array((np.ones(self.faces.size, "f4"), indices), (len(self.grid_vertices), len(self.faces)))

    def select_faces(self, face_mask: Bool[np.ndarray, " F"]) -> "Mesh":
        used, faces = np.unique(self.faces[face_mask], return_inverse=True)
        return replace(self, grid_vertices=self.grid_vertices[used], faces=faces.reshape(-1, 3).astype(np.int32))


def reconstruct_static_mesh(scene: SceneData, frames: Sequence[int], max_faces: int, progress: Progress) -> Mesh:
    """Return an unsimplified mesh, at a resolution that suits later simplification to `max_faces`."""
    max_blocks = int(np.clip(max_faces // _FACES_PER_BLOCK, _MIN_BLOCKS, _MAX_BLOCKS))
    volume = fuse_depth(scene, frames, max_blocks, progress)
    with progress.stage("meshing"):
        mesh = None if volume is None else _extract_isosurface(volume)
        del volume
        if mesh is None:
            reason = "all pixels have unknown depth, low confidence or motion"
            raise UserError(f"this shot has no surface to export: {reason}")
        return _fill_small_holes(_remove_small_components(mesh))


def compute_area_vectors(points: Points, faces: Faces) -> Float[np.ndarray, "F 3"]:
    """Return each face's normal, scaled by its area."""
    a, b, c = (points[corner] for corner in faces.T)
    return np.cross(b - a, c - a) / 2


def list_edges(faces: Faces) -> tuple[Int[np.ndarray, "3F 2"], Int[np.ndarray, " 3F"]]:
    """Return each face's three directed edges, and for each a key that does not depend on its direction."""
    edges = faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    return edges, np.minimum(*edges.T).astype(np.int64) << 32 | np.maximum(*edges.T)


def _extract_isosurface(volume: TsdfVolume) -> Mesh | None:
    batches = threaded_map(partial(_run_marching_cubes, volume), range(0, len(volume.blocks), _BLOCKS_PER_BATCH))
    if not (parts := [part for part in batches if part]):
        return None
    starts = np.cumsum([0, *(len(vertices) for vertices, _ in parts[:-1])])
    vertices = np.concatenate([vertices for vertices, _ in parts])
    faces = np.concatenate([faces + start for (_, faces), start in zip(parts, starts, strict=True)])
    # Adjacent blocks duplicate their boundary vertices. Weld them by the cell edge that each lies on.
    keys = pack_cells(np.floor(vertices) + np.ceil(vertices))
    _, first_indices, welded = np.unique(keys, return_index=True, return_inverse=True)
    return Mesh(volume.grid, vertices[first_indices], welded.astype(np.int32)[faces], volume.pixel_footprint)


def _run_marching_cubes(volume: TsdfVolume, start: int) -> tuple[Points, Faces] | None:
    """Run marching cubes on the batch of blocks from index `start`, stacked along x into one volume."""
    weighted_distance, weight, support = np.moveaxis(volume.sums[start : start + _BLOCKS_PER_BATCH], -1, 0)
    distance = weighted_distance / np.maximum(weight, 1e-20)
    # Clamp away from zero, so that no vertex falls on a cell corner, which belongs to several edges.
    distance = np.copysign(np.maximum(np.abs(distance), 2e-3), distance)
    spans = slice(0, BLOCK_SIDE), slice(1, BLOCK_SIDE + 1)
    corners = [np.s_[:, x, y, z] for x, y, z in product(spans, repeat=3)]
    low, high = (f.reduce([distance[corner] for corner in corners]) for f in (np.minimum, np.maximum))
    supported = np.minimum.reduce([support[corner] for corner in corners]) >= volume.min_support
    # scikit-image looks a cell's mask up at its last corner.
    mask = np.zeros(distance.shape, bool)
    mask[corners[-1]] = supported & (low < 0) & (high > 0)
    if not mask.any():
        return None
    stacked_shape = (-1, BLOCK_SIDE + 1, BLOCK_SIDE + 1)
    vertices, faces, *_ = marching_cubes(distance.reshape(stacked_shape), 0, mask=mask.reshape(stacked_shape))
    block_offset, vertices[:, 0] = np.divmod(vertices[:, 0], BLOCK_SIDE + 1)
    return vertices + BLOCK_SIDE * volume.blocks[start + block_offset.astype(int)], faces


def _remove_small_components(mesh: Mesh) -> Mesh:
    labels = find_connected_components(len(mesh.grid_vertices), list_edges(mesh.faces)[0])[mesh.faces[:, 0]]
    sizes = np.bincount(labels)
    return mesh.select_faces(sizes[labels] >= min(_MIN_COMPONENT_FRACTION * len(labels), sizes.max()))


def _fill_small_holes(mesh: Mesh) -> Mesh:
    """Fill each small hole with a triangle fan around its centroid."""
    edges, keys = list_edges(mesh.faces)
    _, first_indices, counts = np.unique(keys, return_index=True, return_counts=True)
    border = edges[first_indices[counts == 1]]
    loop = find_connected_components(len(mesh.grid_vertices), border)[border[:, 0]]
    small = np.bincount(loop)[loop] <= _MAX_HOLE_EDGES
    _, hole, edge_counts = np.unique(loop[small], return_inverse=True, return_counts=True)
    centroids = np.zeros((len(edge_counts), 3))
    np.add.at(centroids, hole, mesh.grid_vertices[border[small, 0]] / edge_counts[hole, None])
    fans = np.column_stack([border[small, ::-1], len(mesh.grid_vertices) + hole]).astype(np.int32)
    return replace(mesh, grid_vertices=np.vstack([mesh.grid_vertices, centroids]), faces=np.vstack([mesh.faces, fans]))


def simplify_mesh(mesh: Mesh, max_faces: int) -> Mesh:
    # Simplification erodes open borders, so they are preserved if `max_faces` allows.
    edges, keys = list_edges(mesh.faces)
    edge_count = 1 + int(np.count_nonzero(np.diff(np.sort(keys))))  # np.unique hashes, which is 30 times slower
    preserve_border = 3 * (2 * edge_count - len(edges)) < max_faces
    for options in ({"agg": 6, "preserve_border": preserve_border}, {"agg": 9}):
        if len(mesh.faces) > max_faces:
            vertices, faces = fast_simplification.simplify(
                mesh.grid_vertices, mesh.faces, target_count=max_faces, **options
            )
            mesh = replace(mesh, grid_vertices=vertices, faces=faces)
    # If edge collapses cannot reach a very small `max_faces`, remove the smallest faces.
    areas = np.linalg.norm(compute_area_vectors(mesh.grid_vertices, mesh.faces), axis=1)
    return mesh.select_faces((areas > 0) & ((-areas).argsort().argsort() < max_faces))
