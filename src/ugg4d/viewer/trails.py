"""The recent paths of points on a shot's moving objects. Tracking is slow, so it runs in a thread on first use."""

from collections.abc import Sequence
from threading import Thread

import cv2
import numpy as np
import viser

from ugg4d.geometry.alignment import Similarity
from ugg4d.progress import Progress
from ugg4d.runtime.errors import describe_error
from ugg4d.scene import Scene

_TRAIL_FRAMES = 15
_NAME = "/shot/trails"


class TrailView:
    def __init__(self, api: viser.SceneApi, scene: Scene, shot: Sequence[int], to_display: Similarity) -> None:
        self.status = ""
        self.thread = Thread(target=self._track_grid, args=(scene, shot, to_display), daemon=True)
        self._api = api
        self._points: np.ndarray | None = None

    def request(self, visible: bool) -> bool:
        """Start tracking if `visible`. Return whether trails can be drawn, which is False until it has finished."""
        if visible and self.thread.ident is None:
            self.thread.start()
        return visible and self._points is not None

    def draw(self, frame: int, visible: bool) -> None:
        """Draw the trails that end at `frame`, in place of the previous ones."""
        if not visible or self._points is None:
            self._api.remove_by_name(_NAME)
            return
        recent = self._points[max(frame - _TRAIL_FRAMES, 0) : frame + 1]
        segments = np.stack([recent[:-1], recent[1:]], 2)
        colours = np.broadcast_to(self._colours[:, None], segments.shape)
        is_known = np.isfinite(segments).all((2, 3))
        self._api.add_line_segments(
            _NAME, segments[is_known], colours[is_known], thickness=1.5, thickness_units="screen"
        )

    def _track_grid(self, scene: Scene, shot: Sequence[int], to_display: Similarity) -> None:
        try:
            from ugg4d.tracking.grid import track_moving_grid

            progress = Progress(lambda _, done, total: setattr(self, "status", f"Tracking: {done} of {total}"))
            tracks = track_moving_grid(scene, shot, progress)
            if not len(tracks.queries):
                self.status = "Nothing moves in this shot."
                return
            ranks = tracks.queries[:, 2].argsort().argsort() / len(tracks.queries)
            self._colours = cv2.applyColorMap(np.uint8(30 + 200 * ranks), cv2.COLORMAP_TURBO).reshape(-1, 3)
            points = to_display.transform_points(tracks.xyz).astype(np.float32)
            self._points, self.status = np.where(tracks.visible[..., None], points, np.nan), ""
        except Exception as error:
            self.status = f"There are no trails: {describe_error(error)}"
