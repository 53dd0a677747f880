"""Prepare frames for texturing a mesh: visibility, blending weights, exposure gains and photo-consistency."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from ugg4d.fusion.contracted_grid import pack_cells
from ugg4d.fusion.mesh import Mesh
from ugg4d.fusion.point_cloud import read_rgbd_frame
from ugg4d.fusion.tsdf import MAX_MAP_PIXELS
from ugg4d.fusion.zbuffer import project_point, rasterise_faces
from ugg4d.geometry.poses import normalise_vectors
from ugg4d.geometry.projection import EDGE_RATIO
from ugg4d.geometry.viewport import downsample_image, limit_size
from ugg4d.runtime.array_types import Bool, Float, Image, Points
from ugg4d.runtime.kernels import inline_kernel, kernel
from ugg4d.runtime.threads import WORKER_COUNT, threaded_map
from ugg4d.scene_data import SceneData

_FEATHER_FRACTION = 0.02
"""A view's weight falls to 0 over this fraction of its long side, towards depth edges and excluded pixels."""
_MIN_WEIGHT_FRACTION = 1e-3
"""The fraction of its weight that a view keeps where it probably shows another surface."""
_OCCLUDED_WEIGHT = 1e-25
"""A view's weight at occluded points, which matters only where every view is occluded."""
_DEPTH_TOLERANCE = 2.0
"""In grid cells."""
_MAX_PROBES, _PROBE_PIXELS = 12_000, 1 << 16
_COLOUR_TOLERANCE = 25.0
"""The difference from the median colour, out of 255, that halves a view's weight."""


@dataclass(frozen=True)
class TextureView:
    """One frame, prepared for sampling at offsets from the grid's centre."""

    projection: Float[np.ndarray, "3 4"]
    maps: Float[np.ndarray, "h w 2"]
    """The maximum unoccluded depth, and the blending weight."""
    image: Image
    gain: Float[np.ndarray, " 3"]

    def accumulate_colours(self, sums: Float[np.ndarray, "N 4"], offsets: Points) -> None:
        """Add each point's weighted colour and its weight to `sums`."""
        chunks = zip(np.array_split(sums, WORKER_COUNT), np.array_split(offsets, WORKER_COUNT), strict=True)
        list(threaded_map(lambda c: _accumulate_colours(*c, self.projection, self.maps, self.image, self.gain), chunks))


class TextureViews:
    """Estimates gains and photo-consistency at a few thousand probe points, each representing the faces near it."""

    def __init__(self, mesh: Mesh, scene: SceneData, frames: Sequence[int]) -> None:
        self.mesh, self.scene, self.frames = mesh, scene, frames
        self._face_normals = normalise_vectors(mesh.incidence.T @ mesh.normals).astype(np.float32)
        self._face_corners = mesh.offsets[mesh.faces[:, 0]]
        side = 4.0
        while True:
            cells = pack_cells(np.floor(mesh.grid_vertices[mesh.faces[:, 0]] / side))
            _, probe_faces, self._face_probes = np.unique(cells, return_index=True, return_inverse=True)
            if len(probe_faces) <= _MAX_PROBES:
                break
            side *= 1.05 * np.sqrt(len(probe_faces) / _MAX_PROBES)
        self._gains, self._consistency = np.ones((len(frames), 3)), np.ones((len(frames), len(probe_faces)), np.float32)
        sums, probes = np.zeros((*self._consistency.shape, 4), np.float32), self._face_corners[probe_faces]
        for row, view in zip(sums, self.read_views(_PROBE_PIXELS, 0), strict=True):
            view.accumulate_colours(row, probes)
        colours, visible = sums[..., :3] / np.maximum(sums[..., 3:], 1e-37), sums[..., 3] > 1e3 * _OCCLUDED_WEIGHT
        self._gains = _estimate_gains(colours, visible & (colours.min(-1) > 10) & (colours.max(-1) < 250))
        self._consistency = _compute_photo_consistency(np.minimum(colours * self._gains[:, None], 255), visible)

    def read_views(self, max_pixels: int, weight_exponent: float) -> Iterator[TextureView]:
        """Read each view with at most about `max_pixels`. Weights are pixels per cell, raised to `weight_exponent`."""
        return threaded_map(partial(self._read_view, max_pixels, weight_exponent), range(len(self.frames)))

    def _read_view(self, max_pixels: int, weight_exponent: float, view_index: int) -> TextureView:
        frame, mesh, grid = self.frames[view_index], self.mesh, self.mesh.grid
        view = read_rgbd_frame(self.scene, frame, min(max_pixels, MAX_MAP_PIXELS))
        camera, full_camera = view.camera, self.scene.camera(frame)
        focal, projection = float(camera.intrinsics[0, 0]), grid.compute_projection(camera)
        face_map, disparity = rasterise_faces(
            mesh.offsets @ projection[:, :3].T + projection[:, 3], mesh.faces, camera.size
        )
        depth = (face_map >= 0) / np.maximum(disparity, 1e-20)
        rays = self._face_corners - (camera.c2w[:3, 3] - grid.centre).astype(np.float32)
        cosines = -np.einsum("ij,ij->i", self._face_normals, rays) / np.sqrt(np.einsum("ij,ij->i", rays, rays))
        cosine = cv2.blur(np.maximum(cosines, 0.05)[face_map], (5, 5))
        density = cosine * (float(full_camera.intrinsics[0, 0] * grid.voxel_size) * disparity) ** 2

        tolerance = _DEPTH_TOLERANCE * grid.voxel_size * np.maximum(depth / grid.radius, 1)
        tolerance = np.maximum(tolerance, depth * (2 / focal))
        depth_edges = cv2.morphologyEx(depth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 6 * tolerance
        # The frame may contain an occluder that is not in the mesh.
        unoccluded = view.motion_free_mask & (view.depth * EDGE_RATIO > depth) & (face_map >= 0) & ~depth_edges
        border_distance = cv2.distanceTransform(np.pad(unoccluded, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
        fade = np.minimum(border_distance / (_FEATHER_FRACTION * max(camera.size)), 1)
        side = 2 * round(_FEATHER_FRACTION / 2 * max(camera.size)) + 1
        log_consistency = cv2.blur(
            np.append(np.log(self._consistency[view_index])[self._face_probes], np.float32(0))[face_map], (side, side)
        )
        reliability = fade * np.exp(log_consistency) + _MIN_WEIGHT_FRACTION
        weight = np.clip(density, 1e-3, 1e3) ** weight_exponent * reliability * view.motion_free_mask

        size = limit_size(full_camera.size, max_pixels)
        image = (
            view.image if size == camera.size else downsample_image(self.scene.frames.get_reduced(size)[frame], size)
        )
        maps = cv2.merge([np.float32(depth + tolerance), np.float32(weight)])
        return TextureView(projection, maps, np.ascontiguousarray(image), self._gains[view_index])


def _estimate_gains(colours: Float[np.ndarray, "T N 3"], usable: Bool[np.ndarray, "T N"]) -> Float[np.ndarray, "T 3"]:
    """Return a gain per view and channel, by robust least squares on the points that the views have in common."""
    log_colours, weights = np.log(colours + 1), usable.astype(np.float32)
    for _ in range(3):
        normalised_weights = weights / np.maximum(weights.sum(0), 1e-9)
        # The point colours are eliminated by Schur complement. The small ridge term fixes the mean exposure.
        normal_matrix = np.diag(weights.sum(1, dtype=float) + 0.1) - normalised_weights.astype(float) @ weights.T
        deviations = log_colours - np.einsum("tn,tnc->nc", normalised_weights, log_colours)
        log_gains = np.linalg.solve(normal_matrix, -np.einsum("tn,tnc->tc", weights, deviations))
        residuals = deviations + log_gains[:, None] - normalised_weights.T @ log_gains
        weights = usable / (1 + (residuals**2).mean(-1) / 0.05**2)
    return np.exp(log_gains)


def _compute_photo_consistency(
    colours: Float[np.ndarray, "T N 3"], visible: Bool[np.ndarray, "T N"]
) -> Float[np.ndarray, "T N"]:
    """Return weights that are low where a view deviates from the median colour, as at occluders and reflections."""
    ordered, counts = np.sort(np.where(visible[..., None], colours, 255), 0), visible.sum(0)[None, :, None]
    low, high = (np.take_along_axis(ordered, np.maximum(counts - k, 0) // 2, 0) for k in (1, 0))
    errors = ((colours - (low + high) / 2) ** 2).mean(-1) * visible / _COLOUR_TOLERANCE**2
    return (1 / (1 + errors**3)).astype(np.float32)


@inline_kernel
def _sample_bilinear(image: np.ndarray, u: float, v: float, channel: int) -> float:
    """Sample `channel` at (`u`, `v`), which must be inside `image`."""
    u, v = max(u - 0.5, 0.0), max(v - 0.5, 0.0)
    left, top = int(u), int(v)
    right, bottom = min(left + 1, image.shape[1] - 1), min(top + 1, image.shape[0] - 1)
    u, v = u - left, v - top
    upper = image[top, left, channel] * (1 - u) + image[top, right, channel] * u
    return upper * (1 - v) + (image[bottom, left, channel] * (1 - u) + image[bottom, right, channel] * u) * v


@kernel
def _accumulate_colours(
    sums: np.ndarray, offsets: np.ndarray, projection: np.ndarray, maps: np.ndarray, image: np.ndarray, gain: np.ndarray
) -> None:
    height, width = maps.shape[:2]
    scale_x, scale_y = image.shape[1] / width, image.shape[0] / height
    for n in range(len(offsets)):
        u, v, depth = project_point(projection, offsets[n, 0], offsets[n, 1], offsets[n, 2], width, height)
        if depth == 0:
            continue
        weight = maps[int(v), int(u), 1]
        if depth > maps[int(v), int(u), 0]:
            weight = _OCCLUDED_WEIGHT * (weight > 0)
        if weight > 1e-3 * sums[n, 3]:
            for c in range(3):
                sums[n, c] += weight * gain[c] * _sample_bilinear(image, u * scale_x, v * scale_y, c)
            sums[n, 3] += weight
