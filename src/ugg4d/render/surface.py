"""An observed frame as a textured mesh, cut at occlusion edges."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.projection import fill_depth_holes, resize_depth
from ugg4d.geometry.viewport import downsample_image, limit_size, resize_image
from ugg4d.imaging.filters import blur_edge_aware, snap_to_edges
from ugg4d.imaging.morphology import dilate_mask, make_disc
from ugg4d.render.raster import DepthMesh
from ugg4d.runtime.array_types import Float32, Image, Map, Size

MESH_CELLS = 120_000
_MIN_GAP = 0.022
"""In image sides. A narrower disocclusion is better closed by stretching the background than by inpainting."""
_FOREGROUND_MARGIN = 1.5
"""Mesh cells by which the foreground is dilated, so that none of its colour remains on the background."""
_SMOOTHING_RADIUS, _MIN_EDGE_LENGTH = 0.05, 0.12
"""In image sides."""
_MIN_TEXTURE_SCALE = 0.75
"""A texture that is drawn at a smaller scale is downsampled first, or it would alias."""


@dataclass(frozen=True)
class Surface:
    view: PosedImage
    """Its disparity is 0 where there is no surface. A fourth channel of its image is opacity."""
    mesh: DepthMesh
    thumbnail: Image
    """The image at the mesh's resolution."""
    attributes: Float32[np.ndarray, "h w 3"]
    """For each cell: the sigma of log disparity, the base error, and 1 on the foreground side of a cut."""
    _textures: dict[Size, Image] = field(default_factory=dict)

    @staticmethod
    def from_view(view: PosedImage, cut_threshold: float | None = None, base_error: Map | float = 0.0) -> "Surface":
        """`base_error` is each cell's expected error from any viewpoint, in image sides."""
        disparity, size = view.disparity, view.disparity.shape[::-1]
        mesh = DepthMesh.from_disparity(disparity, view.camera, cut_threshold)
        farthest = cv2.erode(np.where(disparity > 0, disparity, np.inf), np.ones((5, 5)))
        attributes = np.empty((*disparity.shape, 3), np.float32)
        attributes[..., 0], attributes[..., 1] = cv2.resize(view.log_sigma, size), base_error
        attributes[..., 2] = (disparity / 1.06 > farthest) & dilate_mask(mesh.cut_mask, 1)
        return Surface(view, mesh, downsample_image(view.image, size), attributes)

    @staticmethod
    def from_monocular_view(view: PosedImage, max_baseline: float) -> "Surface":
        """Build a surface from predicted disparity, for rendering up to `max_baseline` away with no second view."""
        snapped = snap_disparity_edges(view.disparity, view.image)
        regularised = regularise_disparity(snapped, compute_shift_per_disparity(view, max_baseline))
        return Surface.from_view(replace(view, disparity=regularised), compute_cut_threshold(view, max_baseline))

    def get_texture(self, focal: float) -> Image:
        """Return the image at a resolution that suits a camera with this `focal` length, in pixels."""
        image, camera = self.view.image, self.view.camera.resize_like(self.view.image)
        scale = focal / camera.intrinsics[0, 0]
        if scale > _MIN_TEXTURE_SCALE:
            return image
        size = limit_size(camera.size, int(np.prod(camera.size) * 2 ** np.ceil(2 * np.log2(scale))))
        if size not in self._textures:
            self._textures[size] = resize_image(image, size)
        return self._textures[size]


def compute_shift_per_disparity(view: PosedImage, baseline: float) -> float:
    """Return the image motion per unit of disparity, in image sides, when the camera translates by `baseline`."""
    return max(baseline * view.camera.intrinsics[0, 0] / np.sqrt(np.prod(view.camera.size)), 1e-12)


def compute_cut_threshold(view: PosedImage, baseline: float) -> float:
    """Return the smallest disparity step that opens a gap worth filling when the camera translates by `baseline`."""
    return _MIN_GAP / 2 / compute_shift_per_disparity(view, baseline)


def to_mesh_disparity(depth: Map, image_size: Size) -> Map:
    """Return 1 / `depth` at the mesh resolution, with holes filled."""
    return 1 / resize_depth(fill_depth_holes(depth), limit_size(image_size, MESH_CELLS))


def regularise_disparity(disparity: Map, shift_per_disparity: float) -> Map:
    """Prepare predicted `disparity` for warping: smooth surfaces, and sharp steps just outside the foreground.

    `shift_per_disparity` is the largest image motion per unit of disparity, in image sides.
    """
    cell = np.sqrt(disparity.size / MESH_CELLS)
    sharpened = cv2.medianBlur(disparity, 3)
    for radius in (2, 4):
        near, far = cv2.dilate(sharpened, make_disc(radius * cell)), cv2.erode(sharpened, make_disc(radius * cell))
        # A slope continues outside the window, whereas a depth edge does not.
        wide_gradient = cv2.morphologyEx(sharpened, cv2.MORPH_GRADIENT, make_disc(3 * radius * cell))
        is_edge = (shift_per_disparity * (near - far) > _MIN_GAP) & (near - far > 0.5 * wide_gradient)
        snapped = np.where(sharpened > far + 0.4 * (near - far), near, far)
        sharpened = cv2.medianBlur(np.where(is_edge, snapped, sharpened), 3)
    sharpened = cv2.dilate(sharpened, make_disc(_FOREGROUND_MARGIN * cell))

    # Ripples in depth would bend every straight line that crosses them.
    distances = np.ones((2, *sharpened.shape), np.float32)
    for distance, axis in ((distances[0, :, 1:], 1), (distances[1, 1:], 0)):
        distance += 60 * (shift_per_disparity / _MIN_GAP * np.diff(sharpened, axis=axis)) ** 4
    # A short depth edge is more likely an artefact than an object, and would open a hole: smooth it too.
    _, labels, boxes, _ = cv2.connectedComponentsWithStats((distances.max(0) > 5).view(np.uint8))
    distances[:, (boxes[:, cv2.CC_STAT_AREA] < _MIN_EDGE_LENGTH * np.sqrt(sharpened.size))[labels]] = 1
    smoothing_radius = _SMOOTHING_RADIUS * np.sqrt(sharpened.size)
    smooth = blur_edge_aware(sharpened[..., None], distances, smoothing_radius)
    smooth += blur_edge_aware(sharpened[..., None] - smooth, distances, smoothing_radius)  # restores the ends of slopes
    return smooth[..., 0].clip(sharpened.min(), sharpened.max())


def snap_disparity_edges(disparity: Map, image: Image) -> Map:
    """Turn blurred edges of `disparity` into steps aligned with the edges of `image`."""
    return np.exp(snap_to_edges(np.log(disparity), resize_image(image, disparity.shape[::-1])))
