"""One shot in the viewer: its static cloud, its cameras and the current frame's points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
import viser

from ugg4d.fusion.point_cloud import PointCloud, fuse_static_cloud, read_rgbd_frame
from ugg4d.fusion.view_selection import (
    estimate_scene_depth,
    sample_farthest_points,
    sample_strided,
    split_path_segments,
)
from ugg4d.geometry.viewport import downsample_image, limit_size
from ugg4d.io.preview import PATH_COLOUR, DepthColourMap, compute_panel_size, draw_panels
from ugg4d.observation import Units
from ugg4d.runtime.array_types import Image, Points
from ugg4d.scene import Scene
from ugg4d.viewer.drawing import (
    colour_by_confidence,
    compute_display_transform,
    draw_camera,
    draw_path,
    draw_points,
    to_viser_frustum,
    to_viser_pose,
)
from ugg4d.viewer.framing import View, fit_overview
from ugg4d.viewer.mesh_view import MeshView
from ugg4d.viewer.trails import TrailView

Layers = Literal["static and moving", "static only", "moving only", "this frame only"]
Colouring = Literal["image", "confidence"]

_FRAME_PIXELS, _THUMBNAIL_PIXELS = 320 * 240, 160 * 120
_MAX_THUMBNAILS = 24
_THUMBNAIL_SIZE = 0.035
_TRUSTED_COLOUR, _UNTRUSTED_COLOUR = (170, 170, 180), (255, 40, 40)


@dataclass(frozen=True)
class Filters:
    layers: Layers
    colouring: Colouring
    min_confidence: float
    point_size: float
    cameras: bool
    mesh: bool = False
    """Whether the mesh replaces the static points."""
    trails: bool = False

    @property
    def shows_static(self) -> bool:
        return self.layers in ("static and moving", "static only")

    def get_colours(self, cloud: PointCloud) -> np.ndarray:
        return cloud.colours if self.colouring == "image" else colour_by_confidence(cloud.confidence)


class ShotView:
    """A client holds one cloud and one frame at a time, so its memory does not grow with the clip's length."""

    def __init__(
        self, server: viser.ViserServer, scene: Scene, shot: Sequence[int], seek: Callable[[int], None]
    ) -> None:
        self.scene, self.shot, self.frame = scene, shot, shot[0]
        up = scene.up[scene.frame_shots[shot[0]]]
        self.to_display = compute_display_transform(scene.c2w[shot], estimate_scene_depth(scene, shot), up)
        self._server, self._c2w = server, self.to_display.transform_poses(scene.c2w)
        self._cloud = fuse_static_cloud(scene, shot)
        self._depth_colours = DepthColourMap(scene, shot)
        self._panel_size = compute_panel_size(scene, 2 * _THUMBNAIL_PIXELS)
        self._filters: Filters | None = None

        trusted, untrusted = scene.select_trusted(shot), [frame for frame in shot if not scene.trusted[frame]]
        thumbnails = {frame: self._make_thumbnail(frame) for frame in self._select_spaced_frames(trusted)}

        # All reads precede this point, so an unreadable result leaves the previous one displayed.
        api = server.scene
        api.remove_by_name("/shot")
        self.root = api.add_frame("/shot", show_axes=False)
        self.mesh = MeshView(api, scene, shot, self.to_display)
        self.trails = TrailView(api, scene, shot, self.to_display)
        empty = np.empty((0, 3), np.uint8)
        self._static = draw_points(api, "/shot/static", empty, empty, 1)
        self._moving = draw_points(api, "/shot/moving", empty, empty, 1)
        self._cameras = api.add_frame("/shot/cameras", show_axes=False)
        draw_path(api, "/shot/cameras/path", [self._c2w[run] for run in split_path_segments(scene, shot)], PATH_COLOUR)
        self._current = self._draw_camera("current", shot[0], 2 * _THUMBNAIL_SIZE, PATH_COLOUR)
        if untrusted:
            red = np.array(_UNTRUSTED_COLOUR, np.uint8)
            draw_points(api, "/shot/cameras/untrusted", self._c2w[untrusted, :3, 3], red, _THUMBNAIL_SIZE / 4)
        for frame in (*thumbnails, *self._select_spaced_frames(untrusted)):
            colour = _TRUSTED_COLOUR if scene.trusted[frame] else _UNTRUSTED_COLOUR
            handle = self._draw_camera(str(frame), frame, _THUMBNAIL_SIZE, colour, thumbnails.get(frame))
            handle.on_click(lambda _, frame=frame: seek(frame))  # type: ignore[misc]

    def show_frame(self, frame: int, filters: Filters) -> Image:
        """Draw `frame`, and return a panel of its image and depth."""
        self.frame = frame
        view = read_rgbd_frame(self.scene, frame, _FRAME_PIXELS)
        visible = view.valid_mask & (view.confidence >= filters.min_confidence)
        if filters.layers != "this frame only":
            visible &= view.motion_mask & (filters.layers != "static only")
        moving = view.to_point_cloud(visible)
        with self._server.atomic():
            if filters != self._filters:
                self._apply_filters(filters)
            self._moving.points = self.to_display.transform_points(moving.points).astype(np.float32)
            self._moving.colors = filters.get_colours(moving)
            self.trails.draw(frame, filters.trails)
            changes = to_viser_pose(self._c2w[frame]) | to_viser_frustum(self.scene.camera(frame))
            colour = PATH_COLOUR if self.scene.trusted[frame] else _UNTRUSTED_COLOUR
            for name, value in (changes | {"image": view.image, "color": colour}).items():
                setattr(self._current, name, value)
        return draw_panels(self.scene, frame, self._depth_colours, self._panel_size)

    def get_visible_points(self) -> tuple[Points, float]:
        """Return the points that are visible or replaced by the mesh, and their size, in display coordinates."""
        static = self._static.visible or (self._filters is not None and self._filters.mesh)
        clouds = [self._moving, self._static] if static else [self._moving]
        return np.concatenate([cloud.points for cloud in clouds], dtype=float), self._static.point_size

    @property
    def units(self) -> Units:
        """The scene's units, unless nothing measured this shot's scale."""
        return "relative" if self.scene.scale_borrowed[self.shot[0]] else self.scene.units

    def get_camera_view(self, frame: int) -> View:
        c2w, fov = self._c2w[frame], to_viser_frustum(self.scene.camera(frame))["fov"]
        return View(c2w[:3, 3], c2w[:3, 3] + c2w[:3, 2], -c2w[:3, 1], fov)

    def fit_overview(self, aspect: float) -> View:
        """Return a view from behind the first camera that contains the cloud and the cameras."""
        c2w = self._c2w[self.scene.select_trusted(self.shot) or self.shot]
        cloud = self.to_display.transform_points(sample_strided(self._cloud.points))
        # A frustum's apex, and a box that approximates its image plane.
        offsets = 2 * _THUMBNAIL_SIZE * np.array([[0, 0, 0], *product((-1, 1), (-1, 1), [1])])
        corners = (offsets @ c2w[:, :3, :3].mT + c2w[:, None, :3, 3]).reshape(-1, 3)
        return fit_overview(cloud if len(cloud) else c2w[:, :3, 3] + c2w[:, :3, 2], corners, c2w[0, :3, 2], aspect)

    def _apply_filters(self, filters: Filters) -> None:
        old = self._filters
        if old is None or (filters.min_confidence, filters.colouring) != (old.min_confidence, old.colouring):
            cloud = self._cloud.take(self._cloud.confidence >= filters.min_confidence)
            self._static.points = self.to_display.transform_points(cloud.points).astype(np.float32)
            self._static.colors = filters.get_colours(cloud)
        self._static.visible = filters.shows_static and not filters.mesh
        self._static.point_size = self._moving.point_size = filters.point_size
        self._cameras.visible = filters.cameras
        self._filters = filters

    def _select_spaced_frames(self, frames: list[int]) -> list[int]:
        """Select those of `frames` whose frustums do not overlap."""
        if not frames:
            return []
        indices = sample_farthest_points(self._c2w[frames, :3, 3], 2 * _THUMBNAIL_SIZE, _MAX_THUMBNAILS)
        return [frames[i] for i in indices]

    def _make_thumbnail(self, frame: int) -> Image:
        size = limit_size(self.scene.camera(frame).size, _THUMBNAIL_PIXELS)
        return downsample_image(self.scene.frames.get_reduced(size)[frame], size)

    def _draw_camera(
        self, name: str, frame: int, size: float, colour: tuple[int, int, int], image: Image | None = None
    ) -> viser.CameraFrustumHandle:
        camera = self.scene.camera(frame).replace_pose(self._c2w[frame])
        return draw_camera(self._server.scene, f"/shot/cameras/{name}", camera, scale=size, color=colour, image=image)
