"""What one frame's vanishing points say about up and the focal length, where matches cannot measure them."""

from ugg4d.geometry.gravity_alignment import Direction
from ugg4d.geometry.vanishing_points import ManhattanFit, detect_line_segments, fit_manhattan_frame
from ugg4d.geometry.viewport import limit_size, resize_image
from ugg4d.scene_data import SceneData

_PIXELS = 720 * 540
_FIXED_FOCAL_SIGMA = 0.01
_MIN_EVIDENCE = 15.0  # natural scenes reach about 10 by chance
_ALTERNATIVE_FOCAL_RATIO, _MIN_EVIDENCE_MARGIN = 1.3, 1.5


def refine_up_from_lines(scene: SceneData, frame: int, up: Direction) -> Direction | None:
    """Return the vertical of the frame's three vanishing points, in the world frame, or None if it has none."""
    (fit,) = _fit_lines(scene, frame, up, [1])
    return scene.c2w[frame, :3, :3] @ fit.up if fit.evidence > _MIN_EVIDENCE else None


def is_focal_confirmed_by_lines(scene: SceneData, frame: int, up: Direction) -> bool:
    """Return whether the lines fit the frame's focal length clearly better than a shorter and a longer one.

    They do not in one-point perspective, as when looking along a road.
    """
    fit, *alternatives = _fit_lines(scene, frame, up, [1, 1 / _ALTERNATIVE_FOCAL_RATIO, _ALTERNATIVE_FOCAL_RATIO])
    return fit.evidence > max(_MIN_EVIDENCE, *(other.evidence + _MIN_EVIDENCE_MARGIN for other in alternatives))


def _fit_lines(scene: SceneData, frame: int, up: Direction, focal_factors: list[float]) -> list[ManhattanFit]:
    camera = scene.camera(frame)
    camera = camera.resize(size := limit_size(camera.size, _PIXELS))
    segments = (detect_line_segments(resize_image(scene.frames[frame], size)) - camera.intrinsics[:2, 2]) / max(size)
    focal, local_up = camera.intrinsics[0, 0] / max(size), camera.c2w[:3, :3].T @ up
    return [fit_manhattan_frame(segments, factor * focal, local_up, _FIXED_FOCAL_SIGMA) for factor in focal_factors]
