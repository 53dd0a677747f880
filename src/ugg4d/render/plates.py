"""Plates: complete views of the static scene at a few cameras of a path, which fill the holes of the frames between.

A plate inherits the invented pixels of its neighbour, and is kept as a mesh, so that they cannot flicker.
"""

from bisect import bisect
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from threading import Lock

import cv2
import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.viewport import limit_size
from ugg4d.render.blend import blend_layers
from ugg4d.render.compositing import composite_blend
from ugg4d.render.disocclusion import fill_smoothly, inpaint_view
from ugg4d.render.layer import Layer, get_map_size
from ugg4d.render.sources import Sources
from ugg4d.render.surface import Surface
from ugg4d.runtime.stack import DiskBackedStack

INVENTED_ERROR = 1.0
"""The error of an invented pixel, in image sides."""
PLATE_PIXELS = 2_100_000
_MIN_HOLE_FRACTION = 3e-4
"""Holes that cover a smaller fraction of a plate are only interpolated."""
_MAX_MARGIN = 0.12
"""As a fraction of the frame, on each side."""
_RESAMPLING_ERROR = 0.001
"""In image sides: the error that being stored in a plate adds to a pixel."""
_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], float)


class Plates:
    def __init__(
        self,
        sources: Sources,
        cameras: Sequence[Camera],
        frames: Sequence[int],
        scene_depth: float,
        use_predicted_colour: bool = False,
    ) -> None:
        """There is a plate at each of the sorted `frames`, which index `cameras`. It is built when first needed."""
        self._sources, self._frames, self._use_predicted_colour = sources, frames, use_predicted_colour
        self._cameras = _add_margins(cameras, frames, scene_depth)
        self._images, self._maps = DiskBackedStack(np.uint8), DiskBackedStack(np.float32)
        self._get_surface = lru_cache(6)(self._load_surface)
        self._lock, self._built_count = Lock(), 0

    def get_layers(self, frame: int, camera: Camera) -> list[Layer]:
        """Return the plates before and after `frame` as `camera` observes them, weighted to cross-fade."""
        position = float(np.interp(frame, self._frames, range(len(self._frames))))
        after = bisect(self._frames, frame)
        weights = {plate: 1 - abs(plate - position) for plate in (after - 1, after) if 0 <= plate < len(self._frames)}
        self._build_through(after, blocking=True)
        # One thread builds ahead while the others render.
        self._build_through(after + 1, blocking=False)
        return [Layer.from_surface(self._get_surface(plate), camera, w) for plate, w in weights.items() if w > 0]

    def _build_through(self, plate: int, blocking: bool) -> None:
        """Build the plates in order, but the last first: it usually has the largest holes, best filled in one pass."""
        last = len(self._frames) - 1
        count = min(plate + 2, last + 1)
        while self._built_count < count and self._lock.acquire(blocking):
            try:
                if (index := self._built_count - 1) < count - 1:
                    self._build_plate(last if index < 0 else index)
                    self._built_count += 1
            finally:
                self._lock.release()

    def _build_plate(self, plate: int) -> None:
        last = len(self._frames) - 1
        neighbours = [] if plate == last else [other for other in (plate - 1, last) if other >= 0]
        frame, camera = self._frames[plate], self._cameras[plate]
        small_camera = camera.resize(get_map_size(camera.size))
        inherited = [Layer.from_surface(self._get_surface(other), small_camera) for other in neighbours]
        blend = blend_layers(small_camera, self._sources.get_plate_layers(frame, small_camera), inherited)
        holes = (blend.disparity == 0).astype(np.float32)
        filler, disparity = fill_smoothly(blend)
        image = composite_blend(blend, camera.resize(limit_size(camera.size, PLATE_PIXELS)), filler, holes)
        if holes.mean() > _MIN_HOLE_FRACTION:
            prediction = self._sources.get_prediction(frame)
            prediction = prediction and _pad_to_camera(prediction, camera)
            image, disparity = inpaint_view(blend, image, prediction, self._use_predicted_colour)
        error = blend.blend_maps([layer.error for layer in blend.layers]) + INVENTED_ERROR * holes + _RESAMPLING_ERROR
        self._images[plate], self._maps[plate] = image, np.stack([disparity, error.clip(0, INVENTED_ERROR)])

    def _load_surface(self, plate: int) -> Surface:
        disparity, error = self._maps[plate]
        return Surface.from_view(PosedImage(self._cameras[plate], self._images[plate], disparity), base_error=error)


def _add_margins(cameras: Sequence[Camera], frames: Sequence[int], scene_depth: float) -> list[Camera]:
    """Return the cameras of `frames`, widened until each two in succession cover the frames between them."""
    margins = np.zeros(len(frames))
    for plate, pair in enumerate(pairwise(frames)):
        for camera in cameras[pair[0] + 1 : pair[1]]:
            corners = camera.unproject(_CORNERS * camera.size, np.full(4, scene_depth))
            overflow = [np.abs(cameras[end].project(corners)[0] / cameras[end].size - 0.5).max(1) for end in pair]
            margins[plate : plate + 2] = margins[plate : plate + 2].clip(np.min(overflow, 0).max() - 0.5)
    pixels = np.ceil(margins.clip(0, _MAX_MARGIN)[:, None] * cameras[0].size - 1e-6).astype(int).tolist()
    return [cameras[frame].pad(x, y) for frame, (x, y) in zip(frames, pixels, strict=True)]


def _pad_to_camera(view: PosedImage, camera: Camera) -> PosedImage:
    """Pad `view` to the wider field of `camera`, which has the same pose."""

    def pad(values: np.ndarray) -> np.ndarray:
        x, y = ((np.divide(camera.size, view.camera.size) - 1) / 2 * values.shape[1::-1]).round().astype(int).tolist()
        return cv2.copyMakeBorder(values, y, y, x, x, cv2.BORDER_REPLICATE)

    return PosedImage(camera, pad(view.image), pad(view.disparity))
