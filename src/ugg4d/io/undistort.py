"""Undistortion of an Observation to pinhole cameras."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from ugg4d.findings import Finding
from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.projection import resize_intrinsics
from ugg4d.geometry.viewport import limit_size, resize_image
from ugg4d.observation import Observation
from ugg4d.runtime.array_types import Image, Intrinsics, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import SparseStack, Stack
from ugg4d.scene_data import SceneData

_IMAGE_REMAP_OPTIONS = {"interpolation": cv2.INTER_LINEAR, "borderMode": cv2.BORDER_REPLICATE}
"""Pixels outside the distorted image replicate its border."""
_DEPTH_REMAP_OPTIONS = {"interpolation": cv2.INTER_NEAREST, "borderMode": cv2.BORDER_CONSTANT}
"""Depth and mask values are never interpolated or extrapolated."""
_COMPARISON_PIXELS = 640 * 480


def undistort_observation(
    observation: Observation,
    distortions: Sequence[Distortion | None],
    intrinsics: Intrinsics,
    source: str | None = None,
) -> Observation:
    """Remap frames, depth and masks from per-frame `distortions` to pinhole cameras with the same `intrinsics`.

    If `source` names the file that `distortions` came from, a "distortion-undone" finding is added.
    """
    if not any(distortions):
        return observation
    for distortion in filter(None, distortions):
        if not distortion.is_supported:
            advice = "undistort the images first, as `colmap image_undistorter` does"
            raise UserError(f"{source} uses the camera model {distortion.model}, which cannot be undistorted: {advice}")

    def undistort_maps(maps: SparseStack) -> SparseStack:
        frames = list(maps)

        def read(index: int) -> np.ndarray:
            frame = frames[index]
            return undistort_map(
                maps.stack[index], distortions[frame], intrinsics[frame], observation.get_frame_size(frame)
            )

        return SparseStack(frames, Stack(len(frames), read, maps.stack.get_size))

    name = Path(source or "").name or "the cameras"
    message = f"the lens distortion in {name} was undone: use the result with its own frames"
    return observation.replace(
        frames=undistort_maps(observation.frames),
        depth=observation.depth if observation.is_depth_undistorted else undistort_maps(observation.depth),
        masks=undistort_maps(observation.masks),
        distortion=[new or old for new, old in zip(distortions, observation.distortion or distortions, strict=True)],
        findings=(*observation.findings, Finding("distortion-undone", message)) if source else observation.findings,
    )


def undistort_map(values: np.ndarray, distortion: Distortion | None, intrinsics: Intrinsics, size: Size) -> np.ndarray:
    """Remap an image, a mask or a depth map, of any resolution. `intrinsics` are those of a frame of `size`."""
    if distortion is None:
        return values
    map_size = (values.shape[1], values.shape[0])
    remap = distortion.compute_undistortion_map(resize_intrinsics(intrinsics, size, map_size), map_size)
    options = _IMAGE_REMAP_OPTIONS if values.dtype == np.uint8 else _DEPTH_REMAP_OPTIONS
    return cv2.remap(values.view(np.uint8) if values.dtype == bool else values, *remap, **options).view(values.dtype)


def is_still_distorted(image: Image, result: SceneData, frame_index: int) -> bool:
    """Return whether `image` is the distorted original of frame `frame_index`, not the undistorted one in `result`."""
    distortion, camera = result.distortion and result.distortion[frame_index], result.camera(frame_index)
    if not distortion:
        return False
    size = limit_size(camera.size, _COMPARISON_PIXELS)
    resized, reference = resize_image(image, size), resize_image(result.frames[frame_index], size)
    undistorted = undistort_map(resized, distortion, camera.intrinsics, camera.size)
    return cv2.norm(undistorted, reference) < cv2.norm(resized, reference)
