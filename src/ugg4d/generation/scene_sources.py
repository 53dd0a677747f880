"""Select the frames of a solved scene from which each new view is drawn."""

from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

from ugg4d.fusion.view_selection import estimate_scene_depth
from ugg4d.generation.scene_path import ScenePath
from ugg4d.generation.scene_surfaces import (
    FrameGeometry,
    build_clean_surface,
    build_moving_surface,
    build_static_surface,
)
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.viewport import limit_size
from ugg4d.imaging.masks import resize_mask
from ugg4d.render.layer import Layer
from ugg4d.render.skyline import attach_skyline
from ugg4d.render.surface import MESH_CELLS, Surface
from ugg4d.runtime.array_types import Mask, Pose, Series
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.scene_data import SceneData

_BLENDED_PHOTOS, _PLATE_SOURCES = 3, 5
_NEAREST_CANDIDATES, _UNIFORM_CANDIDATES = 4, 10
_TIME_OFFSETS = np.unique((1.5 ** np.arange(18)).round().astype(int))
_COVERAGE_PIXELS = 1500
_HOLE_QUALITY = 0.01
"""The quality that an uncovered pixel is scored with, when sources are selected."""
_HALF_WEIGHT_SECONDS = 1.0


class SceneSources:
    """The `Sources` of `path`, which must lie within one shot. `overlay` marks the pixels that every frame masks."""

    def __init__(self, scene: SceneData, path: ScenePath, remove_moving: bool, overlay: Mask | None) -> None:
        self._scene, self._path, self._overlay = scene, path, overlay
        self._keeps_moving, self._instants = path.has_time and not remove_moving, path.instants
        shot = scene.shot(scene.frame_shots[self._instants[0]])
        self.scene_depth = estimate_scene_depth(scene, shot)
        self._frames = np.array(scene.select_trusted(shot) or shot)
        self._embeddings = self._embed_poses(scene.c2w[self._frames])
        self._load_view = lru_cache(_PLATE_SOURCES)(self._read_view)
        self._load_coarse_surface = lru_cache(256)(self._build_coarse_surface)

    def get_surfaces(self, frame: int) -> tuple[Sequence[tuple[Surface, float]], Surface | None]:
        surfaces, moving = [], None
        for source, weight in self._select_primary_frames(frame):
            view, geometry = self._load_view(source)
            baseline = self._compute_baseline(source, self._path.c2w[frame])
            draws_moving = self._keeps_moving and source == self._instants[frame]
            surfaces.append(
                ((build_static_surface if draws_moving else build_clean_surface)(view, geometry, baseline), weight)
            )
            if draws_moving and geometry.has_motion:
                moving = build_moving_surface(view, geometry, self._read_matte(source))
        return surfaces, moving

    def get_plate_layers(self, frame: int, camera: Camera) -> Sequence[Layer]:
        def build_layer(source: int) -> Layer:
            surface = build_clean_surface(*self._load_view(source), self._compute_baseline(source, camera.c2w))
            return Layer.from_surface(surface, camera, self._compute_time_weight(source, frame))

        return list(map(build_layer, self._select_plate_frames(frame, camera)))

    def get_prediction(self, frame: int) -> None:
        return None

    def _select_primary_frames(self, frame: int) -> list[tuple[int, float]]:
        """Return the frames to draw directly, with weights that change continuously along the path; the best first."""
        if self._path.has_time:
            instant, position = int(self._instants[frame]), float(self._path.positions[frame])
            other, fraction = instant + int(np.sign(position - instant)), abs(position - instant)
            is_blended = fraction > 1e-3 and self._scene.frame_shots[other] == self._scene.frame_shots[instant]
            return [(instant, 1 - fraction), (other, fraction)] if is_blended else [(instant, 1.0)]
        distances = self._compute_distances(self._path.c2w[frame]) + 1e-6
        nearest = np.argsort(distances)[: _BLENDED_PHOTOS + 1]
        # The weight falls to 0 as a photo is about to be replaced by the next nearest.
        weights = 1 / distances[nearest] - (1 / distances[nearest[-1]] if len(nearest) > _BLENDED_PHOTOS else 0) + 1e-9
        weights /= weights.sum()
        return [(int(self._frames[i]), w) for i, w in zip(nearest, weights.tolist(), strict=True) if w > 0.01]

    def _select_plate_frames(self, frame: int, camera: Camera) -> list[int]:
        """Greedily select the frames that most reduce the expected error over the view of `camera`."""
        coarse_camera = camera.resize(limit_size(camera.size, _COVERAGE_PIXELS))
        candidates = self._list_candidates(frame, camera.c2w)
        layers = [Layer.from_surface(self._load_coarse_surface(source), coarse_camera) for source in candidates]
        weights = np.array([self._compute_time_weight(source, frame) for source in candidates])
        qualities = np.array([layer.quality.ravel() for layer in layers]) * weights[:, None]
        total = np.full(qualities.shape[1], _HOLE_QUALITY)
        selected: list[int] = []
        for _ in range(min(_PLATE_SOURCES, len(candidates))):
            costs = ((total + qualities) ** -0.5).sum(1)
            costs[selected] = np.inf
            selected.append(int(costs.argmin()))
            total += qualities[selected[-1]]
        return [candidates[index] for index in selected]

    def _list_candidates(self, frame: int, c2w: Pose) -> list[int]:
        """Return a bounded number of frames: some with similar views, and some at growing offsets in time."""
        by_distance = self._frames[np.argsort(self._compute_distances(c2w))].tolist()
        similar = by_distance[: max(len(by_distance) // 2, _UNIFORM_CANDIDATES)]
        candidates = {*by_distance[:_NEAREST_CANDIDATES], *sample_uniform_frames(similar, _UNIFORM_CANDIDATES)}
        if self._path.has_time:
            indices = np.searchsorted(self._frames, self._instants[frame]) + np.r_[0, _TIME_OFFSETS, -_TIME_OFFSETS]
            candidates.update(self._frames[indices.clip(0, len(self._frames) - 1)].tolist())
        return sorted(candidates)

    def _compute_time_weight(self, source: int, frame: int) -> float:
        seconds = abs(self._scene.timestamps[source] - self._scene.timestamps[self._instants[frame]])
        return float(1 / (1 + np.log2(1 + seconds / _HALF_WEIGHT_SECONDS))) if self._path.has_time else 1.0

    def _embed_poses(self, c2w: np.ndarray) -> np.ndarray:
        return np.concatenate([c2w[..., :3, 3] / self.scene_depth, c2w[..., :3, 2] / 2], -1)

    def _compute_distances(self, c2w: Pose) -> Series:
        return np.linalg.norm(self._embeddings - self._embed_poses(c2w), axis=1)

    def _compute_baseline(self, source: int, c2w: Pose) -> float:
        return float(np.linalg.norm(self._scene.c2w[source, :3, 3] - c2w[:3, 3]))

    def _read_geometry(self, source: int, max_cells: int = MESH_CELLS) -> FrameGeometry:
        geometry = FrameGeometry.from_scene(self._scene, source, self.scene_depth, max_cells)
        if self._overlay is None:
            return geometry
        return geometry.mark_moving(~resize_mask(self._overlay, geometry.masked.shape[::-1]))

    def _read_view(self, source: int) -> tuple[PosedImage, FrameGeometry]:
        geometry, image = self._read_geometry(source), self._scene.frames[source]
        # The correction suits the wide baselines between photos. In a video, it would bend distant objects.
        disparity = geometry.disparity if self._path.has_time else attach_skyline(geometry.disparity, image)
        return PosedImage(self._scene.camera(source), image, disparity), geometry

    def _read_matte(self, source: int) -> np.ndarray:
        matte = self._scene.compute_matte(source, self._load_view(source)[0].image)
        if self._overlay is None or self._scene.masks is None:
            return matte
        masked = ~self._scene.masks[source]
        masked &= ~resize_mask(self._overlay, masked.shape[::-1])
        return np.maximum(matte, cv2.resize(masked.astype(np.float32), matte.shape[::-1]))

    def _build_coarse_surface(self, source: int) -> Surface:
        geometry = self._read_geometry(source, _COVERAGE_PIXELS)
        blank = np.zeros((*geometry.disparity.shape, 3), np.uint8)
        view = PosedImage(self._scene.camera(source), blank, geometry.disparity)
        return build_clean_surface(view, geometry, self.scene_depth / 10)
