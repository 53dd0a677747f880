"""The search's candidates for one window, side by side."""

import math

import numpy as np
import viser

from ugg4d.geometry.alignment import Similarity
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.gravity_alignment import compute_level_rotation
from ugg4d.geometry.poses import to_rotation_matrix, transform_points
from ugg4d.geometry.projection import compute_median_depth, find_depth_edges, resize_depth, unproject_depth
from ugg4d.geometry.viewport import downsample_image, limit_size
from ugg4d.io.preview import PATH_COLOUR
from ugg4d.runtime.array_types import Points
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.scene import Scene
from ugg4d.scene_data import Candidate
from ugg4d.viewer.drawing import UP, draw_camera, draw_path, draw_points
from ugg4d.viewer.framing import Framing, View

_MAX_CANDIDATES = 16
_FRAME_PIXELS = 96 * 72
_CELL_FRACTION = 0.75
"""The fraction of its grid cell, a unit square, that a candidate fills."""
_FOV = np.radians(15)
"""Narrow, so that all candidates are viewed from nearly the same direction."""
_WINNER_COLOUR = (80, 220, 120)
_SCORE_LABELS = {"pose": "cameras"}


def draw_candidates(api: viser.SceneApi, framing: Framing, scene: Scene, window: int) -> None:
    """Draw the candidates of `window` in a grid, best first, each scaled to its cell."""
    ranked = sorted((c for c in scene.candidates if c.window == window), key=_get_sort_key)[:_MAX_CANDIDATES]
    column_count = math.ceil(math.sqrt(len(ranked)))
    row_count = math.ceil(len(ranked) / column_count)
    for rank, candidate in enumerate(ranked):
        row, column = divmod(rank, column_count)
        name = f"/candidates/{candidate.index}"
        position = (column - (column_count - 1) / 2, row - (row_count - 1) / 2, 0)
        api.add_frame(name, show_axes=False, position=position)
        _draw_candidate(api, name, scene, candidate)

    def fit_view(aspect: float) -> View:
        distance = 1.1 * max(row_count, column_count / aspect) / _FOV
        return View(np.array([0, 0, -distance]), np.zeros(3), UP, _FOV)

    framing.set_view(fit_view)


def _get_sort_key(candidate: Candidate) -> tuple[bool, list[float]]:
    return not candidate.won, list(candidate.scores.values())


def _draw_candidate(api: viser.SceneApi, name: str, scene: Scene, candidate: Candidate) -> None:
    # Overlaying several frames shows inconsistent cameras and depth as duplicated surfaces.
    indices = sample_uniform_frames(range(len(candidate.frames)), 3)
    points, colours = map(np.concatenate, zip(*(_unproject_frame(scene, candidate, i) for i in indices), strict=True))
    to_cell = _fit_to_cell(candidate, points)
    point_size = 0.012 * to_cell.scale * compute_median_depth(candidate.depth[0])
    draw_points(api, f"{name}/points", to_cell.transform_points(points), colours, point_size)

    c2w, colour = to_cell.transform_poses(candidate.c2w), _WINNER_COLOUR if candidate.won else PATH_COLOUR
    draw_path(api, f"{name}/path", [c2w], colour)
    for i in indices:
        camera = _get_camera(scene, candidate, i).replace_pose(c2w[i])
        draw_camera(api, f"{name}/camera{i}", camera, scale=0.03, color=colour)
    scores = (f"{_SCORE_LABELS.get(key, key)} {value:.3g}" for key, value in candidate.scores.items())
    text = f"{candidate.index}: {', '.join(scores) or 'not scored'}"
    api.add_label(f"{name}/label", text, position=(0, 0.42, 0), anchor="top-center", font_screen_scale=0.8)
    if candidate.won:
        text = "chosen for " + " and ".join(_SCORE_LABELS.get(key, key) for key in candidate.won)
        api.add_label(f"{name}/chosen", text, position=(0, -0.3, 0), anchor="bottom-center")


def _get_camera(scene: Scene, candidate: Candidate, i: int) -> Camera:
    return Camera(candidate.c2w[i], candidate.intrinsics[i], scene.camera(candidate.frames[i]).size)


def _unproject_frame(scene: Scene, candidate: Candidate, i: int) -> tuple[Points, np.ndarray]:
    """Return the world points and colours of the candidate's `i`th frame, up to three median depths."""
    camera = _get_camera(scene, candidate, i)
    size = limit_size(camera.size, _FRAME_PIXELS)
    depth = resize_depth(candidate.depth[i], size)
    valid = (depth > 0) & (depth < 3 * compute_median_depth(depth)) & ~find_depth_edges(depth, 1.3)
    points = unproject_depth(depth, camera.resize(size).intrinsics)[valid]
    colours = downsample_image(scene.frames[candidate.frames[i]], size)[valid]
    return transform_points(candidate.c2w[i], points), colours


def _fit_to_cell(candidate: Candidate, points: Points) -> Similarity:
    """Return the transform that tilts, centres and scales the candidate to fit a cell."""
    rotation = to_rotation_matrix(np.radians([25, 0, 0])) @ compute_level_rotation(candidate.c2w)
    rotated = np.concatenate([points, candidate.c2w[:, :3, 3]]) @ rotation.T
    low, high = rotated.min(0), rotated.max(0)
    scale = _CELL_FRACTION / (float((high - low)[:2].max()) or 1)
    return Similarity(scale, rotation, -scale * (low + high) / 2)
