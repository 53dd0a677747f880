"""The clients' view cameras, fitted to the aspect ratio of each canvas."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import viser

from ugg4d.runtime.array_types import Points
from ugg4d.viewer.drawing import UP

_DEFAULT_ASPECT = 1.2
"""The canvas of a 1280 x 800 window. It applies until a client reports its own."""
_OVERVIEW_FOV, _ELEVATION = np.radians(50), np.radians(15)
_FILL_FRACTION = 0.88
"""The fraction of the canvas's width or height that an overview fills."""
_INLIER_QUANTILE = 0.995


class View(NamedTuple):
    position: Points
    target: Points
    up: Points
    fov: float
    """Vertical, in radians."""


class Framing:
    """Applies a view to connected and future clients. A resized canvas is fitted again, unless its camera was moved."""

    def __init__(self, server: viser.ViserServer) -> None:
        self._server = server
        self._applied: dict[int, tuple[float, View]] = {}
        """The aspect ratio and the view that was fitted to it, by client id."""

    def set_view(self, fit_view: Callable[[float], View]) -> None:
        """`fit_view` takes a canvas's width divided by its height."""
        self._fit_view, self._applied = fit_view, {}
        initial = self._server.initial_camera
        initial.position, initial.look_at, initial.up, initial.fov = fit_view(_DEFAULT_ASPECT)
        self.update_clients()

    def update_clients(self) -> None:
        for client_id, client in self._server.get_clients().items():
            camera = client.camera
            if not camera.image_width * camera.image_height:
                continue
            if previous := self._applied.get(client_id):
                aspect, view = previous
                if aspect == camera.aspect or not np.allclose(camera.position, view.position, atol=1e-3):
                    continue
            self._applied[client_id] = camera.aspect, (view := self._fit_view(camera.aspect))
            with client.atomic():
                camera.position, camera.look_at, camera.up_direction, camera.fov = view


def fit_overview(cloud: Points, frustum_corners: Points, heading: Points, aspect: float) -> View:
    """Return the closest level view along `heading`, from slightly above, that contains and centres its points.

    It contains all of `frustum_corners`, and `cloud` apart from outliers.
    """
    heading = heading * [1, 0, 1] + [0, 0, 1e-3]
    forward = np.cos(_ELEVATION) * heading / np.linalg.norm(heading) - np.sin(_ELEVATION) * UP
    right = np.cross(forward, UP) / np.cos(_ELEVATION)
    axes = np.stack([right, np.cross(forward, right), forward])
    cloud, frustum_corners = cloud @ axes.T, frustum_corners @ axes.T

    # For each image axis and each slope, two planes bound the points. The eye is on or behind their intersection.
    slopes = np.linspace(0.05, 1, 20)[:, None] * _FILL_FRACTION * np.tan(_OVERVIEW_FOV / 2) * [aspect, 1]

    def compute_plane_offsets(sign: int) -> np.ndarray:
        inliers, corners = (sign * p[:, None, :2] - p[:, None, 2:] * slopes for p in (cloud, frustum_corners))
        return np.maximum(np.quantile(inliers, _INLIER_QUANTILE, axis=0), corners.max(0))

    upper, lower = compute_plane_offsets(1), compute_plane_offsets(-1)
    eye_depths = -(upper + lower) / (2 * slopes)
    eye_depth = eye_depths[-1].min()
    tightest = (eye_depths >= eye_depth).argmax(0)
    eye = np.append((upper - lower)[tightest, [0, 1]] / 2, eye_depth)
    distance = max(np.median(cloud[:, 2]) - eye_depth, 0.1)
    return View(eye @ axes, eye @ axes + distance * forward, UP, _OVERVIEW_FOV)
