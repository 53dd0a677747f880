"""Select the keyframes of a shot for multi-view stereo, and the source views of each."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from ugg4d.fusion.view_selection import embed_views, sample_farthest_points
from ugg4d.geometry.projection import make_pixel_centres, resize_depth
from ugg4d.scene_data import SceneData

_KEYFRAME_SPACING = 0.07
"""In median depths of translation, or radians of rotation."""
_MIN_KEYFRAMES = 12
_MAX_CANDIDATES = 20
_MAX_SOURCES = 4
_GRID = (32, 24)
_BEST_ANGLE, _HALF_WEIGHT_ANGLE = np.radians(5), np.radians(25)
_MIN_ANGLE = np.radians(0.3)
_MIN_GAIN = 0.01


class ViewSelector:
    """Samples keyframes that cover the viewpoints of `frames`, and finds their neighbours and sources."""

    def __init__(self, scene: SceneData, frames: Sequence[int]) -> None:
        self._scene, descriptors = scene, embed_views(scene, frames)
        chosen = {
            *sample_farthest_points(descriptors, _KEYFRAME_SPACING, len(descriptors)),
            *sample_farthest_points(descriptors, 0, _MIN_KEYFRAMES),
        }
        self.all_frames, self.keyframes = frames, np.asarray(frames)[sorted(chosen)]
        self._descriptors, self._tree = dict(zip(frames, descriptors, strict=True)), KDTree(descriptors[sorted(chosen)])
        self._depths = {frame: resize_depth(scene.maps.depth[frame], _GRID) for frame in self.keyframes.tolist()}
        self._tracks = None
        if tracks := scene.tracks:
            entries = (np.ones(len(tracks.frames), np.float32), (tracks.frames, tracks.track_indices))
            self._tracks = csr_array(entries, (len(scene), len(tracks)))
            self._keyframe_tracks = self._tracks[self.keyframes].T.tocsr()

    def find_nearest(self, frame: int, count: int) -> list[tuple[int, float]]:
        """Return up to `count` keyframes and their distances from `frame`, nearest first."""
        distances, indices = self._tree.query(self._descriptors[frame], range(1, min(count, len(self.keyframes)) + 1))
        return list(zip(self.keyframes[indices].tolist(), distances.tolist(), strict=True))

    def select_sources(self, keyframe: int) -> list[int]:
        """Greedily select keyframes that cover `keyframe` from different sides, at good triangulation angles.

        The list is empty if no view adds parallax.
        """
        others = [other for other in self._find_candidates(keyframe) if other != keyframe]
        camera, depth = self._scene.camera(keyframe).resize(_GRID), self._depths[keyframe]
        if not others or not depth.any():
            return []
        points = camera.unproject(make_pixel_centres(_GRID)[depth > 0], depth[depth > 0])
        scored = (self._score_source(points, keyframe, other) for other in others)
        scores, directions = map(np.array, zip(*scored, strict=True))
        chosen: list[int] = []
        covered = np.zeros_like(scores)
        while len(chosen) < _MAX_SOURCES:
            gains = (scores / (1 + 2 * covered)).mean(1)
            if gains[best := int(gains.argmax())] < _MIN_GAIN:
                break
            chosen.append(others[best])
            # A second view from the same side has the same occlusions.
            covered += scores[best] * (1 + 0.7 * (directions * directions[best]).sum(-1))
            scores[best] = 0
        return chosen

    def _find_candidates(self, keyframe: int) -> list[int]:
        candidates = {other for other, _ in self.find_nearest(keyframe, _MAX_CANDIDATES)}
        if self._tracks is not None:
            shared = self._tracks[[keyframe]] @ self._keyframe_tracks
            candidates.update(self.keyframes[shared.indices[np.argsort(-shared.data)[:_MAX_CANDIDATES]]].tolist())
        return sorted(candidates)

    def _score_source(self, points: np.ndarray, keyframe: int, other: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the score of `other` for each of `points`, from 0 to 1, and the direction of its parallax."""
        camera, pair = self._scene.camera(other).resize(_GRID), [keyframe, other]
        pixels, depth = camera.project(points)
        columns, rows = pixels.clip(0, np.subtract(_GRID, 1)).astype(int).T
        visible = camera.contains(pixels) * np.where(depth < 1.2 * self._depths[other][rows, columns], 1, 0.3)
        rays = points - self._scene.c2w[pair, None, :3, 3]
        lengths = np.linalg.norm(rays, axis=-1)
        direction = rays[1] / lengths[1, :, None] - rays[0] / lengths[0, :, None]
        angle = np.linalg.norm(direction, axis=-1) + 1e-12
        score = ((angle - _MIN_ANGLE) / _BEST_ANGLE).clip(0, 1) ** 0.5 / (1 + (angle / _HALF_WEIGHT_ANGLE) ** 2)
        resolution = self._scene.intrinsics[pair, :1, 0] / self._scene.image_sizes[pair, :1] / lengths
        log_magnification = np.log(resolution[1] / resolution[0])
        return visible * score / (1 + np.square(log_magnification / 0.5)), direction / angle[:, None]
