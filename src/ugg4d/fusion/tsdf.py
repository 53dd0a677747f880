"""Fuse depth maps into a sparse truncated signed distance field (TSDF), stored only in blocks near a surface."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import cv2
import numpy as np

from ugg4d.fusion.contracted_grid import ContractedGrid, pack_cells, unpack_cells
from ugg4d.fusion.point_cloud import find_visible_points, read_rgbd_frame
from ugg4d.fusion.view_selection import sample_strided
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import invert_poses, transform_points
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Flags, Float, Int, Map, Points, Size
from ugg4d.runtime.kernels import kernel
from ugg4d.runtime.stack import DiskBackedStack
from ugg4d.runtime.threads import WORKER_COUNT, threaded_map
from ugg4d.scene_data import SceneData

BLOCK_SIDE = 8
"""In cells. A block stores all corners of its cells, so it is independent of its neighbours."""
MAX_MAP_PIXELS = 1 << 20
_PIXELS_PER_VOXEL = 1.5
_MIN_TRUNCATION = 3.0
"""In voxels. The truncation distance is larger if the views' depths disagree by more."""
_SUPPORT_BAND = 0.7
"""A view supports a surface within this fraction of the truncation distance."""
_GRAZING_COSINE, _MIN_COSINE = 0.3, 0.04
"""Cosines between ray and normal. A narrow strip at a grazing angle is a false surface across a depth edge,
whereas a floor is wide. Pixels below `_MIN_COSINE` are always rejected.
"""
_STRIP_FRACTION = 0.04
"""The maximum width of such a strip, as a fraction of the image's long side."""
_SLOPE_SPAN = 2
"""In pixels."""
_CONFIDENCE_EXPONENT = 3
"""A pixel's weight is its confidence to this power, so that many predictions do not outweigh one measurement."""
_CONFIDENT_WEIGHT = 0.3
_VIEWS_PER_BATCH = 8
_MIN_SUPPORT, _MIN_SUPPORT_PER_VIEW = 1.1, 0.25
"""A pixel's weight is at most 1. A surface needs more than that in total, or this much per view with few views."""


_ViewReader = Callable[[], Iterator["_DepthView"]]


@dataclass(frozen=True)
class TsdfVolume:
    grid: ContractedGrid
    blocks: Int[np.ndarray, "B 3"]
    sums: Float[np.ndarray, "B S S S 3"]
    """At each corner: weighted distance (positive outside, at most 1), weight, and support."""
    min_support: float
    pixel_footprint: float
    """The median footprint of a depth pixel, in cells."""


@dataclass(frozen=True)
class _DepthView:
    camera: Camera
    depth: Map
    weight: Map
    """0 on excluded pixels."""
    cosine: Map
    """Of the angle between the ray and the surface's normal."""

    def sample_points(
        self, step: int, min_weight: float
    ) -> tuple[Points, Float[np.ndarray, " N"], Float[np.ndarray, " N"]]:
        """Return the world points, depths and weights of every `step`-th pixel whose weight exceeds `min_weight`."""
        rows, columns = (step * index for index in np.nonzero(self.weight[::step, ::step] > min_weight))
        depth = self.depth[rows, columns]
        return self.camera.unproject(np.stack([columns, rows], -1) + 0.5, depth), depth, self.weight[rows, columns]


def fuse_depth(scene: SceneData, frames: Sequence[int], max_blocks: int, progress: Progress) -> TsdfVolume | None:
    """Fuse `frames` at the finest resolution that their pixels and `max_blocks` allow. None if no pixel is usable."""
    with progress.stage("placing the surface"):
        views = _cache_depth_views(scene, frames)
        if (fit := _fit_grid(views, scene.c2w[frames][:, :3, 3])) is None:
            return None
        grid, depth_error = fit
        pixel_footprint = grid.voxel_size / _PIXELS_PER_VOXEL
        min_support = min(_MIN_SUPPORT, _MIN_SUPPORT_PER_VIEW * len(frames))
        while len(keys := _find_supported_blocks(views, grid, min_support)) > max_blocks:
            grid = replace(grid, voxel_size=1.05 * grid.voxel_size * np.sqrt(len(keys) / max_blocks))
    blocks, sums = unpack_cells(keys), np.zeros((len(keys), *[BLOCK_SIDE + 1] * 3, 3), np.float32)
    centres = grid.to_world((blocks + 0.5) * BLOCK_SIDE)
    radii = BLOCK_SIDE * grid.voxel_size * 1.2 * grid.compute_cell_scale(centres)

    def intersect_frustum(projection: np.ndarray, size: Size) -> Flags:
        (row_x, row_y, row_z), (width, height) = projection, size
        planes = np.stack([row_x, row_y, width * row_z - row_x, height * row_z - row_y])
        margins = ((centres - grid.centre) @ planes[:, :3].T + planes[:, 3]) / np.linalg.norm(planes[:, :3], axis=1)
        return margins.min(1) > -radii

    pending = progress.track("fusing depth", views(), len(frames))
    while batch := list(islice(pending, _VIEWS_PER_BATCH)):
        projections = np.array([grid.compute_projection(view.camera) for view in batch], np.float32)
        sizes = np.array([view.camera.size for view in batch])
        maps = np.concatenate([cv2.merge([view.depth, view.weight, view.cosine]).reshape(-1, 3) for view in batch])
        in_frustum = np.column_stack(list(map(intersect_frustum, projections, sizes)))
        integrate = partial(
            _integrate, sums, blocks, grid.voxel_size, grid.radius, projections, sizes, maps, in_frustum, depth_error
        )
        list(threaded_map(integrate, np.array_split(np.flatnonzero(in_frustum.any(1)), 4 * WORKER_COUNT)))
    return TsdfVolume(grid, blocks, sums, min_support, pixel_footprint / grid.voxel_size)


def _cache_depth_views(scene: SceneData, frames: Sequence[int]) -> _ViewReader:
    confidences = (scene.maps.confidence[frame] for frame in frames)
    positive = np.concatenate([sample_strided(confidence[confidence > 0]) for confidence in confidences])
    reference_confidence = float(np.quantile(positive.astype(float), 0.9)) if len(positive) else 1.0
    stored = DiskBackedStack.from_iterable(
        threaded_map(partial(_compute_view_maps, scene, reference_confidence), frames)
    )
    return lambda: (
        _DepthView(scene.camera(f).resize_like(maps[0]), *maps) for f, maps in zip(frames, stored, strict=True)
    )


def _compute_view_maps(scene: SceneData, reference_confidence: float, frame: int) -> Float[np.ndarray, "3 h w"]:
    view = read_rgbd_frame(scene, frame, min(MAX_MAP_PIXELS, scene.maps.depth[frame].size))
    # The smaller of the two one-sided slopes: zero at a sharp step, but large on a ramp across a depth edge.
    padded = np.pad(cv2.medianBlur(view.depth, 3), _SLOPE_SPAN, "reflect")
    rows, columns = padded[_SLOPE_SPAN:-_SLOPE_SPAN], padded[:, _SLOPE_SPAN:-_SLOPE_SPAN]
    dx = np.abs(rows[:, _SLOPE_SPAN:] - rows[:, :-_SLOPE_SPAN])
    dy = np.abs(columns[_SLOPE_SPAN:] - columns[:-_SLOPE_SPAN])
    dx, dy = np.minimum(dx[:, _SLOPE_SPAN:], dx[:, :-_SLOPE_SPAN]), np.minimum(dy[_SLOPE_SPAN:], dy[:-_SLOPE_SPAN])
    slope = np.hypot(dx, dy)
    slope *= view.camera.intrinsics[0, 0] / _SLOPE_SPAN
    cosine = cv2.blur(view.depth / np.maximum(np.hypot(view.depth, slope), 1e-20), (3, 3))
    side = 2 * round(_STRIP_FRACTION / 2 * max(cosine.shape)) + 1
    closed = cv2.morphologyEx(cosine, cv2.MORPH_CLOSE, np.ones((side, side), np.uint8))
    grazing = (cosine < _MIN_COSINE) | (cosine < np.minimum(_GRAZING_COSINE, closed / 2))
    dilated_valid = cv2.dilate(view.valid_mask.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    usable = dilated_valid & view.motion_free_mask & ~grazing
    weights = np.minimum(view.confidence / reference_confidence, 1) ** _CONFIDENCE_EXPONENT * usable
    return np.stack([view.depth, weights, cosine]).astype(np.float32)


def _fit_grid(views: _ViewReader, camera_centres: Points) -> tuple[ContractedGrid, float] | None:
    """Return a grid that fits the confident pixels, and the median relative depth difference between views."""
    clouds: list[Points] = []
    footprints, errors = [], [np.zeros(1)]
    for view in views():
        if clouds:
            local = transform_points(invert_poses(view.camera.c2w), sample_strided(np.concatenate(clouds), 1 << 14))
            visible, pixels = find_visible_points(
                local, view.camera.intrinsics, view.depth * (view.weight > _CONFIDENT_WEIGHT)
            )
            errors.append(np.abs(local[visible, 2] / view.depth.take(pixels) - 1))
        points, depth, _ = view.sample_points(max(view.depth.shape) // 64 + 1, _CONFIDENT_WEIGHT)
        clouds.append(points)
        footprints.append(depth / view.camera.intrinsics[0, 0])
    if not len(points := np.concatenate(clouds)):
        return None
    centre = (camera_centres.min(0) + camera_centres.max(0)) / 2
    point_radius = np.quantile(np.linalg.norm(points - centre, axis=1), 0.75)
    radius = max(point_radius, np.linalg.norm(camera_centres - centre, axis=1).max())
    grid = ContractedGrid(centre, float(radius), _PIXELS_PER_VOXEL * float(np.median(np.concatenate(footprints))))
    return grid, float(np.median(np.concatenate(errors)))


def _find_supported_blocks(views: _ViewReader, grid: ContractedGrid, min_support: float) -> Int[np.ndarray, " B"]:
    def find_view_blocks(view: _DepthView) -> tuple[np.ndarray, np.ndarray]:
        points, _, weights = view.sample_points(2, 0.01)
        # Shift by one cell in both directions, so that a surface along a block boundary is in both blocks.
        grid_points = grid.from_world(points)
        keys = np.concatenate([pack_cells(np.floor((grid_points + shift) / BLOCK_SIDE)) for shift in (-1, 1)])
        keys, inverse = np.unique(keys, return_inverse=True)
        max_weights = np.zeros(len(keys), np.float32)
        np.maximum.at(max_weights, inverse, np.tile(weights, 2))
        return keys, max_weights

    keys = np.empty(0, np.int64)
    support: np.ndarray = np.empty(0)
    for view_keys, weights in threaded_map(find_view_blocks, views()):
        keys, inverse = np.unique(np.append(keys, view_keys), return_inverse=True)
        support = np.bincount(inverse, np.append(support, weights))
    return keys[support >= min_support]


_F = np.float32
_CORNERS = (BLOCK_SIDE + 1) ** 3
# Offsets of the per-corner fields of a block, kept in one array so that the compiler can vectorise the loops.
_OFFSETS = range(0, 12 * _CORNERS, _CORNERS)
_X, _Y, _Z, _TRUNCATION, _CORNER_DEPTH, _PIXEL_DEPTH, _PIXEL_WEIGHT, _PIXEL_COSINE = _OFFSETS[:8]
_DISTANCES, _WEIGHTS, _SUPPORT, _END = _OFFSETS[8:]


@kernel
def _integrate(
    sums: np.ndarray,
    blocks: np.ndarray,
    voxel_size: float,
    radius: float,
    projections: np.ndarray,
    sizes: np.ndarray,
    maps: np.ndarray,
    in_frustum: np.ndarray,
    depth_error: float,
    block_indices: np.ndarray,
) -> None:
    """Integrate a batch of views into `block_indices`. `maps` is concatenated, and `in_frustum` is [blocks, views]."""
    work, pixels = np.empty(_END, _F), np.empty(_CORNERS, np.int32)
    for block in block_indices:
        for corner in range(_CORNERS):
            x = (blocks[block, 0] * BLOCK_SIDE + corner // (BLOCK_SIDE + 1) ** 2) * voxel_size
            y = (blocks[block, 1] * BLOCK_SIDE + corner // (BLOCK_SIDE + 1) % (BLOCK_SIDE + 1)) * voxel_size
            z = (blocks[block, 2] * BLOCK_SIDE + corner % (BLOCK_SIDE + 1)) * voxel_size
            radius_ratio = max(np.sqrt(x * x + y * y + z * z) / radius, 1.0)
            cell_scale = np.exp(radius_ratio - 1) if radius_ratio > 1 else 1.0
            work[_X + corner] = x * cell_scale / radius_ratio
            work[_Y + corner] = y * cell_scale / radius_ratio
            work[_Z + corner] = z * cell_scale / radius_ratio
            work[_TRUNCATION + corner] = _MIN_TRUNCATION * voxel_size * cell_scale
            work[_DISTANCES + corner] = work[_WEIGHTS + corner] = work[_SUPPORT + corner] = 0
        start = 0
        for view in range(len(sizes)):
            if in_frustum[block, view]:
                _project_corners(work, pixels, projections[view], sizes[view], maps[start:])
                _accumulate_distances(work, _F(3 * depth_error))
            start += sizes[view, 0] * sizes[view, 1]
        totals = sums[block].reshape(_CORNERS, 3)
        for corner in range(_CORNERS):
            for term in range(3):
                totals[corner, term] += work[_DISTANCES + term * _CORNERS + corner]


@kernel
def _project_corners(
    work: np.ndarray, pixels: np.ndarray, projection: np.ndarray, size: np.ndarray, maps: np.ndarray
) -> None:
    """Store in `work` each corner's depth in a view (0 outside the frustum) and the map values at its pixel."""
    to_u = projection[0, 0], projection[0, 1], projection[0, 2], projection[0, 3]
    to_v = projection[1, 0], projection[1, 1], projection[1, 2], projection[1, 3]
    to_depth = projection[2, 0], projection[2, 1], projection[2, 2], projection[2, 3]
    width, height = np.int32(size[0]), np.int32(size[1])
    for corner in range(_CORNERS):
        x, y, z = work[_X + corner], work[_Y + corner], work[_Z + corner]
        depth = to_depth[0] * x + to_depth[1] * y + to_depth[2] * z + to_depth[3]
        scale = _F(1) / max(depth, _F(1e-20))
        u = (to_u[0] * x + to_u[1] * y + to_u[2] * z + to_u[3]) * scale
        v = (to_v[0] * x + to_v[1] * y + to_v[2] * z + to_v[3]) * scale
        inside = (depth > 0) & (u >= 0) & (u < _F(width)) & (v >= 0) & (v < _F(height))
        work[_CORNER_DEPTH + corner] = depth if inside else _F(0)
        pixels[corner] = np.int32(v if inside else _F(0)) * width + np.int32(u if inside else _F(0))
    for corner in range(_CORNERS):
        pixel = np.uint32(pixels[corner])
        work[_PIXEL_DEPTH + corner], work[_PIXEL_WEIGHT + corner] = maps[pixel, 0], maps[pixel, 1]
        work[_PIXEL_COSINE + corner] = maps[pixel, 2]


@kernel
def _accumulate_distances(work: np.ndarray, relative_truncation: np.float32) -> None:
    for corner in range(_CORNERS):
        depth, cosine = work[_CORNER_DEPTH + corner], max(work[_PIXEL_COSINE + corner], _F(0.2))
        truncation = max(work[_TRUNCATION + corner] / cosine, relative_truncation * depth)
        distance = (work[_PIXEL_DEPTH + corner] - depth) / truncation
        pixel_weight = work[_PIXEL_WEIGHT + corner] * _F((depth > 0) & (distance >= _F(-1)))
        # The weight decreases with distance behind the surface.
        weight = pixel_weight * cosine * min(_F(1), _F(2.05) + _F(2) * distance)
        work[_DISTANCES + corner] += weight * min(distance, _F(1))
        work[_WEIGHTS + corner] += weight
        work[_SUPPORT + corner] += pixel_weight if abs(distance) < _F(_SUPPORT_BAND) else _F(0)
