"""The distance between two points that are clicked in the cloud."""

import numpy as np
import viser

from ugg4d.geometry.poses import compute_angle_between
from ugg4d.runtime.array_types import Points
from ugg4d.viewer.drawing import draw_lines, draw_points
from ugg4d.viewer.shot_view import ShotView

_COLOUR = (255, 255, 0)
_MAX_PICK_ANGLE = np.radians(1.5)
"""A click further than this from every point is ignored."""


class Ruler:
    def __init__(self, api: viser.SceneApi, shot_view: ShotView) -> None:
        self._api, self._shot_view = api, shot_view
        self._endpoints: list[Points] = []

    @property
    def length(self) -> float:
        """The distance in scene units, or 0 until there are two distinct endpoints."""
        if len(self._endpoints) < 2:
            return 0.0
        return float(np.linalg.norm(self._endpoints[1] - self._endpoints[0]) / self._shot_view.to_display.scale)

    @property
    def label(self) -> str:
        if not self.length:
            return "Click a second point." if self._endpoints else "Click a point of the cloud."
        units = self._shot_view.units
        return f"Distance: {self.length:.4g} {'m' if units == 'metric' else f'in {units} units'}"

    def add_endpoint(self, origin: Points, direction: Points) -> None:
        """Add the point that a ray, in display coordinates, hits. A third endpoint starts a new measurement."""
        point = pick_point(*self._shot_view.get_visible_points(), origin, direction)
        if point is None:
            return
        self._endpoints = [*self._endpoints, point] if self._endpoints and not self.length else [point]
        del self._endpoints[1:-1]
        self._api.remove_by_name("/shot/ruler")
        draw_points(self._api, "/shot/ruler", np.array(self._endpoints), np.array(_COLOUR, np.uint8), 0.015)
        if self.length:
            draw_lines(self._api, "/shot/ruler/line", np.array([self._endpoints]), _COLOUR)

    def clear(self) -> None:
        self._endpoints = []
        self._api.remove_by_name("/shot/ruler")


def pick_point(points: Points, point_size: float, origin: Points, direction: Points) -> Points | None:
    """Return the point that a ray hits on the nearest surface, ignoring those visible through its gaps."""
    angles = np.radians(compute_angle_between(points - origin, direction))
    distances = np.linalg.norm(points - origin, axis=1)
    if angles.min(initial=np.inf) > _MAX_PICK_ANGLE:
        return None
    hits = angles * distances <= point_size
    hits[angles.argmin()] = True
    nearest = np.flatnonzero(hits & (distances <= distances[hits].min() + 4 * point_size))
    return points[nearest[angles[nearest].argmin()]]
