"""Fuse a shot's depth maps into a static point cloud, without duplicate, moving, sky or unreliable points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from ugg4d.fusion.view_selection import embed_views, sample_farthest_points, sample_strided
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import compute_relative_pose, transform_points
from ugg4d.geometry.projection import (
    EDGE_RATIO,
    compute_depth_normals,
    compute_pixel_rays,
    find_depth_edges,
    resize_depth,
)
from ugg4d.geometry.viewport import downsample_image, limit_size
from ugg4d.runtime.array_types import Bool, Float, Float32, Float64, Int, Intrinsics, Map, Mask, Points, Size, UInt8
from ugg4d.runtime.kernels import strict_kernel
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene_data import SceneData

MAX_POINTS = 500_000
_MIN_VIEWS, _MAX_VIEWS = 6, 200
_VIEW_SPACING = 0.09
"""The maximum distance from a frame to a selected view: rotation in radians, or translation in scene depths."""
_MAX_OBSERVATIONS = 6
"""Views averaged per point. More would cost time and change little."""
_MIN_POINTS_TO_PROBE = 5000
"""Above this many points, it is faster to test the visibility of a sample first."""
_SKY_DEPTH_RATIO = 20
"""Depth beyond this multiple of a frame's lower quartile has too little parallax to be reliable."""
_MIN_CONFIDENCE_RATIO = 0.5
"""Pixels below this fraction of a frame's 90th-percentile confidence are excluded."""
_MOTION_MARGIN = 0.02
"""Motion masks miss an object's border, so they are dilated by this fraction of the image's long side."""


@dataclass(frozen=True)
class PointCloud:
    points: Float[np.ndarray, "N 3"]
    """In the shot's world frame."""
    normals: Float[np.ndarray, "N 3"]
    """Unit vectors that face the observing camera."""
    colours: UInt8[np.ndarray, "N 3"]
    confidence: Float[np.ndarray, " N"]
    frames: Int[np.ndarray, " N"]
    """The source frame of each point."""

    def __len__(self) -> int:
        return len(self.points)

    def take(self, selection: np.ndarray | slice) -> "PointCloud":
        return PointCloud(**{name: values[selection] for name, values in vars(self).items()})

    def subsample(self, max_points: int) -> "PointCloud":
        """Return at most `max_points` points, selected at random with a fixed seed."""
        if len(self) <= max_points:
            return self
        return self.take(np.sort(np.random.default_rng(0).choice(len(self), max_points, replace=False)))


@dataclass(frozen=True)
class RgbdFrame:
    """A frame's image and maps at a common resolution."""

    frame: int
    camera: Camera
    image: UInt8[np.ndarray, "H W 3"]
    depth: Map
    confidence: Map
    motion_mask: Mask
    valid_mask: Mask
    """Pixels with known depth that are not on a depth edge, not masked and not sky."""

    @property
    def static_mask(self) -> Mask:
        """Valid, confident pixels outside the dilated motion mask."""
        if not self.valid_mask.any():
            return self.valid_mask
        min_confidence = _MIN_CONFIDENCE_RATIO * np.quantile(sample_strided(self.confidence[self.valid_mask]), 0.9)
        return self.valid_mask & (self.confidence >= min_confidence) & self.motion_free_mask

    @property
    def motion_free_mask(self) -> Mask:
        """Pixels with non-zero confidence outside the dilated motion mask."""
        side = 2 * round(_MOTION_MARGIN * max(self.motion_mask.shape)) + 1
        near_motion = cv2.dilate(self.motion_mask.view(np.uint8), np.ones((side, side), np.uint8))
        return (self.confidence > 0) & (near_motion == 0)

    def unproject_to_camera(self, mask: Mask) -> Points:
        rows, columns = np.nonzero(mask)
        pixels = np.stack([columns, rows], -1).astype(np.float32) + 0.5
        return compute_pixel_rays(pixels, self.camera.intrinsics) * self.depth[mask][:, None]

    def to_point_cloud(self, mask: Mask) -> PointCloud:
        points = transform_points(self.camera.c2w, self.unproject_to_camera(mask).astype(float))
        pixels = np.flatnonzero(mask)
        normals = compute_depth_normals(self.depth, self.camera.intrinsics).reshape(-1, 3).take(pixels, 0)
        normals = normals @ self.camera.c2w[:3, :3].T.astype(np.float32)
        colours = self.image.reshape(-1, 3).take(pixels, 0)
        frames = np.full(len(points), self.frame, np.int32)
        return PointCloud(points, normals, colours, self.confidence.take(pixels), frames)


def read_rgbd_frame(scene: SceneData, frame: int, max_pixels: int) -> RgbdFrame:
    """Read `frame` at a resolution of at most about `max_pixels`."""
    camera = scene.camera(frame)
    size = limit_size(camera.size, max_pixels)
    stored_depth = np.ascontiguousarray(scene.maps.depth[frame], np.float32)
    depth = resize_depth(stored_depth, size)
    # Detect edges at both sizes: upsampling hides an edge's mixed pixels, and downsampling exposes a gradual edge.
    valid = (depth > 0) & ~find_depth_edges(depth) & ~_resize_mask_nearest(find_depth_edges(stored_depth), size)
    if valid.any():
        valid &= depth < _SKY_DEPTH_RATIO * np.quantile(sample_strided(depth[valid]), 0.25)
    confidence = cv2.resize(scene.maps.confidence[frame].astype(np.float32), size)
    motion = _resize_mask_nearest(scene.maps.motion[frame], size)
    return RgbdFrame(
        frame=frame,
        camera=camera.resize(size),
        image=downsample_image(scene.frames.get_reduced(size)[frame], size),
        depth=depth,
        confidence=confidence,
        motion_mask=motion,
        valid_mask=valid & (motion | (confidence > 0)),
    )


class _ViewPoints:
    """The points that one view contributes. Each moves along its ray to the weighted mean of the consistent views."""

    def __init__(self, view: RgbdFrame, mask: Mask) -> None:
        self._c2w = view.camera.c2w
        self._points, self._cloud = view.unproject_to_camera(mask), view.to_point_cloud(mask)
        self._sums = np.zeros((len(self._cloud), 3), np.float32)  # weighted depth change, weight, view count
        self._sums[:, 1], self._sums[:, 2] = self._cloud.confidence, 1

    def add_view(self, view: RgbdFrame, weights: Map, covered_mask: UInt8[np.ndarray, "H W"]) -> None:
        """Accumulate the depth of a later `view`, and set `covered_mask` on its pixels that show these points."""
        transform, intrinsics = compute_relative_pose(self._c2w, view.camera.c2w), view.camera.intrinsics
        if len(self._points) > _MIN_POINTS_TO_PROBE:
            probes = transform_points(transform, sample_strided(self._points, 256))
            if not find_visible_points(probes, intrinsics, view.depth)[0].any():
                return
        _accumulate_depth(self._points, transform, intrinsics, view.depth, weights, covered_mask, self._sums)

    def compute_averaged_cloud(self) -> PointCloud:
        shifts = (self._cloud.points - self._c2w[:3, 3]) * (self._sums[:, :1] / self._sums[:, 1:2])
        return replace(self._cloud, points=self._cloud.points + shifts)


def fuse_static_cloud(scene: SceneData, shot: Sequence[int], max_points: int = MAX_POINTS) -> PointCloud:
    """Fuse the trusted frames of `shot`. Each selected view refines the existing points and adds the missing ones."""
    if not (trusted := scene.select_trusted(shot)):
        view = read_rgbd_frame(scene, shot[0], 4096)
        return view.to_point_cloud(np.zeros_like(view.valid_mask))
    frames = select_covering_views(scene, trusted)
    # Many views overlap, so each may exceed an equal fraction of `max_points`.
    max_pixels = max_points // min(len(frames), 8 + len(frames) // 16)
    point_sets: list[_ViewPoints] = []
    for view in threaded_map(lambda frame: read_rgbd_frame(scene, frame, max_pixels), frames):
        static, covered_mask = view.static_mask, np.zeros(view.depth.shape, np.uint8)
        # The outermost pixels have no neighbours to interpolate with.
        weights = np.pad((view.confidence * static)[1:-1, 1:-1], 1)
        for point_set in point_sets:
            point_set.add_view(view, weights, covered_mask)
        # Close the one-pixel gaps that rounding leaves. A much closer view has wider gaps, and adds detail.
        footprint = np.ones((2, 2), np.uint8)
        covered = cv2.erode(cv2.dilate(covered_mask, footprint), footprint, anchor=(0, 0)).view(bool)
        point_sets.append(_ViewPoints(view, static & ~covered))
    clouds = [vars(point_set.compute_averaged_cloud()) for point_set in point_sets]
    cloud = PointCloud(**{name: np.concatenate([fields[name] for fields in clouds]) for name in clouds[0]})
    finite = np.isfinite(cloud.points)
    return (cloud if finite.all() else cloud.take(finite.all(1))).subsample(max_points)


def find_visible_points(
    points: Points, intrinsics: Intrinsics, depth: Map
) -> tuple[Bool[np.ndarray, " N"], Int[np.ndarray, " M"]]:
    """Return a mask of the camera-frame `points` that agree with `depth`, and the flat pixel indices of those."""
    height, width = depth.shape
    x, y, z = intrinsics.astype(points.dtype) @ points.T
    inside = (x >= 0) & (x < width * z) & (y >= 0) & (y < height * z)
    x, y, z = x[inside], y[inside], z[inside]
    pixels = np.minimum((y / z).astype(int), height - 1) * width + np.minimum((x / z).astype(int), width - 1)
    surface_depth = depth.ravel()[pixels]
    consistent = (z < EDGE_RATIO * surface_depth) & (surface_depth < EDGE_RATIO * z)
    inside[inside] = consistent
    return inside, pixels[consistent]


def select_covering_views(scene: SceneData, shot: Sequence[int]) -> list[int]:
    """Select frames that together cover `shot`."""
    selected = [shot[index] for index in sample_farthest_points(embed_views(scene, shot), _VIEW_SPACING, _MAX_VIEWS)]
    # Even a static camera gets several views, which fill in the background behind moving objects.
    return sorted({*selected, *sample_uniform_frames(shot, max(0, _MIN_VIEWS + 1 - len(selected)))})


@strict_kernel
def _accumulate_depth(
    points: Float32[np.ndarray, "N 3"],
    transform: Float64[np.ndarray, "4 4"],
    intrinsics: Float64[np.ndarray, "3 3"],
    depth: Float32[np.ndarray, "H W"],
    weights: Float32[np.ndarray, "H W"],
    covered_mask: UInt8[np.ndarray, "H W"],
    sums: Float32[np.ndarray, "N 3"],
) -> None:
    for i in range(len(points)):
        ray_x = transform[0, 0] * points[i, 0] + transform[0, 1] * points[i, 1] + transform[0, 2] * points[i, 2]
        ray_y = transform[1, 0] * points[i, 0] + transform[1, 1] * points[i, 1] + transform[1, 2] * points[i, 2]
        ray_z = transform[2, 0] * points[i, 0] + transform[2, 1] * points[i, 1] + transform[2, 2] * points[i, 2]
        x, y, z = ray_x + transform[0, 3], ray_y + transform[1, 3], ray_z + transform[2, 3]
        u = (intrinsics[0, 0] * x + intrinsics[0, 1] * y) / z + intrinsics[0, 2]
        v = intrinsics[1, 1] * y / z + intrinsics[1, 2]
        if not (0 <= u < depth.shape[1] and 0 <= v < depth.shape[0]):
            continue
        row, column = int(v), int(u)
        if not (z < EDGE_RATIO * depth[row, column] and depth[row, column] < EDGE_RATIO * z):
            continue
        covered_mask[row, column] = 1
        if weights[row, column] > 0 and sums[i, 2] < _MAX_OBSERVATIONS:
            # Disparity is interpolated, which is exact on a plane.
            top, left = int(v - 0.5), int(u - 0.5)
            dy, dx = v - 0.5 - top, u - 0.5 - left
            disparity = (1 - dy) * ((1 - dx) / depth[top, left] + dx / depth[top, left + 1])
            disparity += dy * ((1 - dx) / depth[top + 1, left] + dx / depth[top + 1, left + 1])
            # The other view measures depth along its own ray: project that correction onto the source ray.
            ray_projection = (x * ray_x + y * ray_y + z * ray_z) / (ray_x**2 + ray_y**2 + ray_z**2)
            sums[i, 0] += weights[row, column] * ray_projection * (1 / (z * disparity) - 1)
            sums[i, 1] += weights[row, column]
            sums[i, 2] += 1


def _resize_mask_nearest(mask: Mask, size: Size) -> Mask:
    """Resize without growing the mask, unlike `resize_mask`, which keeps every pixel that a true one overlaps."""
    return cv2.resize(mask.astype(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT).view(bool)
