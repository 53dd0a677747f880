"""Distances between the views of a shot, view selection, and detection of unordered frames."""

from collections.abc import Sequence

import numpy as np

from ugg4d.geometry.projection import compute_median_depth
from ugg4d.runtime.array_types import Float
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.scene_data import SceneData

_JITTER_STEP = 0.05
"""A mean step below this, between consecutive view embeddings, counts as a path even if it is only jitter."""
_SHUFFLED_STEP_RATIO = 0.6
"""A mean step above this fraction of the mean pairwise distance indicates shuffled frames."""


def sample_depths(scene: SceneData, shot: Sequence[int]) -> Float[np.ndarray, " N"]:
    """Return a sample of the known depths from frames throughout `shot`."""
    depths = (scene.maps.depth[frame] for frame in sample_uniform_frames(shot, 8))
    return np.concatenate([sample_strided(depth[depth > 0]) for depth in depths])


def sample_strided(values: np.ndarray, max_count: int = 4096) -> np.ndarray:
    return values[:: len(values) // max_count + 1]


def estimate_scene_depth(scene: SceneData, shot: Sequence[int]) -> float:
    """Return the median depth of `shot`, its natural unit of length."""
    return compute_median_depth(sample_depths(scene, shot))


def embed_views(scene: SceneData, shot: Sequence[int]) -> Float[np.ndarray, "N 6"]:
    """Return a 6D point per view. Distances measure translation in scene depths and rotation in radians."""
    c2w = scene.c2w[shot]
    return np.hstack([c2w[:, :3, 3] / estimate_scene_depth(scene, shot), c2w[:, :3, 2]])


def sample_farthest_points(points: Float[np.ndarray, "N D"], spacing: float, max_count: int) -> list[int]:
    """Select index 0, then up to `max_count` in all, until every point is within `spacing` of a selected one."""
    selected, distances = [0], np.linalg.norm(points - points[0], axis=1)
    while len(selected) < max_count and distances.max() > spacing:
        selected.append(int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(points - points[selected[-1]], axis=1))
    return sorted(selected)


def is_continuous_path(scene: SceneData, shot: Sequence[int]) -> bool:
    """Whether the frames of `shot` are ordered along a camera path, unlike shuffled photos."""
    if len(shot) < 4:
        return True
    embeddings = embed_views(scene, shot)
    sample = sample_strided(embeddings, 128)
    mean_distance = np.linalg.norm(sample[:, None] - sample, axis=-1).sum() / (len(sample) * (len(sample) - 1))
    mean_step = np.linalg.norm(np.diff(embeddings, axis=0), axis=1).mean()
    return bool(mean_step < max(_JITTER_STEP, _SHUFFLED_STEP_RATIO * mean_distance))


def split_path_segments(scene: SceneData, shot: Sequence[int]) -> list[np.ndarray]:
    """Split `shot` into runs of consecutive frames on a continuous path. Each unordered photo is its own run."""
    connected = (np.diff(shot) == 1) & is_continuous_path(scene, shot)
    return np.split(np.asarray(shot), np.flatnonzero(~connected) + 1)
