"""The preview video: each frame, its depth map, and its camera in an overview of the scene."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from ugg4d.fusion.point_cloud import PointCloud, fuse_static_cloud
from ugg4d.fusion.view_selection import estimate_scene_depth, is_continuous_path, sample_depths, split_path_segments
from ugg4d.geometry.poses import make_poses, to_rotation_matrix, transform_points
from ugg4d.geometry.projection import compute_pixel_rays, resize_depth
from ugg4d.geometry.viewport import downsample_image
from ugg4d.io.media.mp4 import compute_frame_rate, write_mp4
from ugg4d.registration.ground_plane import compute_levelling_transform
from ugg4d.runtime.array_types import Image, Map, Mask, Points, Size
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene_data import SceneData

BACKGROUND = (22, 24, 30)
PATH_COLOUR = (255, 176, 32)
MOTION_COLOUR = (255, 48, 120)
_PANEL_AREA = 360 * 270
_OVERVIEW_POINTS = 40_000
_SUBPIXEL_BITS = 4
_SLIDESHOW_RATE = 3


def write_preview(path: Path, scene: SceneData, clouds: dict[int, PointCloud], step: int = 1) -> None:
    """Write every `step`th frame. `clouds` maps shot indices to point clouds that are already computed."""
    images = threaded_map(lambda job: job[0].draw(job[1]), _iterate_previews(scene, clouds, step))
    write_mp4(path, images, compute_playback_rate(scene), crf=25, preset="ultrafast")


def compute_playback_rate(scene: SceneData) -> float:
    """Return the source frame rate, capped so that short or unordered image sets remain viewable."""
    max_rate = max(2, len(scene) / 1.5) if is_continuous_path(scene, scene.shot()) else _SLIDESHOW_RATE
    return min(compute_frame_rate(scene.timestamps), max_rate)


class _ShotPreview:
    """Draws the frames of one shot."""

    def __init__(self, scene: SceneData, shot: Sequence[int], cloud: PointCloud | None, size: Size) -> None:
        self._scene, self._size = scene, size
        self._colour_map = DepthColourMap(scene, shot)
        cloud = fuse_static_cloud(scene, shot, _OVERVIEW_POINTS) if cloud is None else cloud
        self._overview = _SceneOverview(scene, shot, cloud, (max(size[1], 320), size[1]))

    def draw(self, frame_index: int) -> Image:
        panels = draw_panels(self._scene, frame_index, self._colour_map, self._size)
        return cv2.hconcat([panels, self._overview.draw(frame_index)])


def _iterate_previews(scene: SceneData, clouds: dict[int, PointCloud], step: int) -> Iterator[tuple[_ShotPreview, int]]:
    """Yield (shot preview, frame index) in frame order. A preview is cached until its shot's last frame."""
    size = compute_panel_size(scene, _PANEL_AREA)
    previews: dict[int, _ShotPreview] = {}
    for frame_index in range(0, len(scene), step):
        shot_index = int(scene.frame_shots[frame_index])
        if shot_index not in previews:
            previews = {n: preview for n, preview in previews.items() if scene.shot_ranges[n][-1] > frame_index}
            previews[shot_index] = _ShotPreview(scene, scene.shot_ranges[shot_index], clouds.get(shot_index), size)
        yield previews[shot_index], frame_index


def compute_panel_size(scene: SceneData, area: int) -> Size:
    """Return an even width and height with about `area` pixels and the frames' mean aspect ratio."""
    aspect = np.clip(np.exp(np.log(np.divide(*scene.image_sizes.T)).mean()), 1 / 8, 8)
    height = 2 * round(np.sqrt(area / aspect) / 2)
    return 2 * round(height * aspect / 2), height


def draw_panels(scene: SceneData, frame_index: int, colour_map: "DepthColourMap", size: Size) -> Image:
    """Draw a frame and its depth map side by side, each centred in a panel of `size`."""
    frame_size = scene.image_sizes[frame_index]
    # Round up, so that the panel's rounding to even sides leaves no border.
    width, height = np.minimum(np.ceil(frame_size * (size / frame_size).min()).astype(int) + 1, size).tolist()
    image = downsample_image(scene.frames.get_reduced((width, height))[frame_index], (width, height))
    _draw_motion_overlay(image, scene.maps.motion[frame_index])
    panels = np.full((2, size[1], size[0], 3), BACKGROUND, np.uint8)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    depth = colour_map.apply(resize_depth(scene.maps.depth[frame_index], (width, height)))
    panels[:, top : top + height, left : left + width] = image, depth
    return np.hstack(list(panels))


class DepthColourMap:
    """One log-depth colour scale per shot, so that flicker and drift are visible. Near is warm, far is cold."""

    def __init__(self, scene: SceneData, shot: Sequence[int]) -> None:
        depths = sample_depths(scene, shot)
        near, far = np.log(np.quantile(depths, [0.01, 0.97])) if depths.size else (0.0, 0.0)
        # Clamp the range, so that neither the sky nor noise on a flat wall spans the whole scale.
        self._far = near + np.clip(far - near, 0.3, 3.5)
        self._gain = 255 / (self._far - near)
        levels = np.linspace(8, 235, 256).astype(np.uint8)[:, None]
        self._table = np.ascontiguousarray(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO)[..., ::-1])
        self._table[0] = BACKGROUND

    def apply(self, depth: Map) -> Image:
        levels = (float(self._far) - np.log(np.maximum(depth, 1e-20))) * float(self._gain)
        return cv2.applyColorMap(levels.clip(1, 255).astype(np.uint8) * (depth > 0), self._table)


class _SceneOverview:
    """Renders the point cloud and the camera path, viewed from above and behind."""

    def __init__(self, scene: SceneData, shot: Sequence[int], cloud: PointCloud, size: Size) -> None:
        self._scene = scene
        centres = scene.c2w[shot, :3, 3]
        pitch, yaw = to_rotation_matrix(np.radians([50, 0, 0])), to_rotation_matrix(np.radians([0, 15, 0]))
        rotation = pitch @ yaw @ compute_levelling_transform(scene, shot)[:3, :3]
        self._world_to_view = make_poses(rotation, -rotation @ centres[0])
        cloud = cloud.take(slice(None, None, len(cloud) // _OVERVIEW_POINTS + 1))
        points, path = (transform_points(self._world_to_view, p) for p in (cloud.points, centres))

        median_depth = estimate_scene_depth(scene, shot)
        near = np.linalg.norm(cloud.points - scene.c2w[cloud.frames, :3, 3], axis=1) < 2.5 * median_depth
        bounds = np.quantile(points[near, :2], [0.02, 0.98], axis=0) if near.any() else path[:, :2]
        extent = np.concatenate([bounds, path[:, :2] - 0.1 * median_depth, path[:, :2] + 0.1 * median_depth])
        low, high = extent.min(0), extent.max(0)
        self._zoom = 0.88 * (size / (high - low)).min()
        self._offset = np.array(size) / 2 - self._zoom * (low + high) / 2

        self._image = self._draw_points(points, cloud.colours, size)
        segments = split_path_segments(scene, shot)
        self._segments = [(segment[0], self._project_to_fixed_point(scene.c2w[segment, :3, 3])) for segment in segments]
        _draw_path(self._image, [line for _, line in self._segments], (150, 150, 160), 1)
        if len(scene.shot_ranges) > 1:
            label = f"shot {scene.frame_shots[shot[0]]}"
            cv2.putText(self._image, label, (8, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (230,) * 3, 1, cv2.LINE_AA)

    def draw(self, frame_index: int) -> Image:
        image = self._image.copy()
        traversed = [line[: frame_index - start + 1] for start, line in self._segments if start <= frame_index]
        _draw_path(image, traversed, PATH_COLOUR, 2)
        width, height = self._scene.image_sizes[frame_index]
        corners = np.array([[0, 0], [width, 0], [width, height], [0, height], [0, 0]], float)
        rays = compute_pixel_rays(corners, self._scene.intrinsics[frame_index])
        rays *= 34 / self._zoom / np.linalg.norm(rays[0])
        image_corners = self._project_to_fixed_point(transform_points(self._scene.c2w[frame_index], rays))
        apex = traversed[-1][-1]
        edges = [image_corners, *(np.stack([apex, corner]) for corner in image_corners[:4])]
        _draw_lines(image, edges, BACKGROUND, 2)
        _draw_lines(image, edges, (255, 255, 255), 1)
        return image

    def _draw_points(self, points: Points, colours: np.ndarray, size: Size) -> Image:
        pixels = points[:, :2] * self._zoom + self._offset
        inside = np.flatnonzero(((pixels >= 0) & (pixels < size)).all(1))
        far_first = inside[np.argsort(-points[inside, 2])]
        x, y = pixels[far_first].astype(int).T
        image, coverage = np.zeros((size[1], size[0], 3), np.float32), np.zeros(size[::-1], np.float32)
        image[y, x], coverage[y, x] = colours[far_first], 1
        # Normalised convolution fills the gaps between points.
        image, coverage = cv2.GaussianBlur(image, (3, 3), 0.6), cv2.GaussianBlur(coverage, (3, 3), 0.6)[..., None]
        return ((image + 0.06 * np.array(BACKGROUND)) / (coverage + 0.06)).astype(np.uint8)

    def _project_to_fixed_point(self, points: Points) -> np.ndarray:
        pixels = transform_points(self._world_to_view, points)[:, :2] * self._zoom + self._offset
        return (pixels * 2**_SUBPIXEL_BITS).round().astype(np.int32)


def _draw_motion_overlay(image: Image, motion: Mask) -> None:
    """Tint and outline the `motion` mask on `image`, in place."""
    if not motion.any():
        return
    mask = (cv2.resize(motion * np.uint8(255), image.shape[1::-1]) > 127).view(np.uint8)
    tint = np.column_stack([0.7 * np.eye(3), 0.3 * np.array(MOTION_COLOUR)])
    cv2.copyTo(cv2.transform(image, tint), mask, image)
    outlines = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    cv2.drawContours(image, outlines, -1, MOTION_COLOUR, 1, cv2.LINE_AA)


def _draw_path(image: Image, segments: list[np.ndarray], colour: tuple[int, ...], thickness: int) -> None:
    """Draw each segment as a polyline, or as a dot if it has one camera."""
    _draw_lines(image, [segment for segment in segments if len(segment) > 1], colour, thickness)
    _draw_lines(image, [segment[[0, 0]] for segment in segments if len(segment) == 1], colour, 4)


def _draw_lines(image: Image, lines: list[np.ndarray], colour: tuple[int, ...], thickness: int) -> None:
    cv2.polylines(image, lines, False, colour, thickness, cv2.LINE_AA, _SUBPIXEL_BITS)
