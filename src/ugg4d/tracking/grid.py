"""Track a grid of points on a shot's moving objects."""

from collections.abc import Sequence

import numpy as np

from ugg4d.imaging.morphology import dilate_mask
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Float
from ugg4d.scene_data import SceneData
from ugg4d.tracking.point_tracks import PointTracks, track_points

_SEED_SECONDS, _MAX_SEED_FRAMES, _POINTS_PER_SEED = 2.0, 8, 128


def track_moving_grid(scene: SceneData, shot: Sequence[int], progress: Progress | None = None) -> PointTracks:
    """Track a grid from each of a few frames of `shot`, so that objects that enter later have points too."""
    areas = np.array([scene.maps.motion[frame].sum() for frame in shot])
    frames, areas = np.asarray(shot)[areas > 0], areas[areas > 0]
    queries = [np.empty((0, 3))]
    if len(frames):
        count = int(np.clip(np.ptp(scene.timestamps[frames]) / _SEED_SECONDS, 1, min(_MAX_SEED_FRAMES, len(frames))))
        for interval in np.array_split(np.arange(len(frames)), count):
            queries.append(_sample_grid(scene, int(frames[interval[areas[interval].argmax()]])))
    return track_points(scene, np.concatenate(queries), progress)


def _sample_grid(scene: SceneData, frame: int) -> Float[np.ndarray, "N 3"]:
    mask = scene.motion[frame]
    step = max(round(np.sqrt(mask.sum() / _POINTS_PER_SEED)), 1)
    interior = ~dilate_mask(~mask, min(step // 3, 4))
    y, x = np.nonzero(interior[step // 2 :: step, step // 2 :: step])
    return np.column_stack([np.full(len(x), frame), x * step + step // 2 + 0.5, y * step + step // 2 + 0.5])
