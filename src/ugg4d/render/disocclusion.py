"""Invent colour and depth for the parts of a view that no frame shows."""

import cv2
import numpy as np

from ugg4d.geometry.alignment import compute_depth_ratio
from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.projection import EDGE_RATIO, fill_depth_holes
from ugg4d.geometry.viewport import limit_size, resize_image
from ugg4d.imaging.masks import resize_mask
from ugg4d.imaging.morphology import compute_distance_to, dilate_mask, interpolate_push_pull
from ugg4d.render.blend import Blend
from ugg4d.render.texture_synthesis import inpaint_by_patches
from ugg4d.runtime.array_types import Image, Map, Mask, Size

_FILL_PIXELS, _SMOOTH_FILL_PIXELS = 60_000, 15_000
_TEXTURE_FADE_RANGE = (0.1, 0.3)
"""The distances from known pixels, in image sides, over which synthesised texture fades into smooth colour."""
_OCCLUDER_MARGIN, _BOUNDARY_SIGMA, _TEXTURE_SIGMA = 4, 7.0, 5.0
"""In pixels at `_FILL_PIXELS`."""
_BACKGROUND_PASSES = 3
_OBJECT_RELIEF = 0.12


def fill_smoothly(blend: Blend) -> tuple[Image, Map]:
    """Return the colour and disparity of `blend`, with its holes interpolated. It suits thin holes."""
    holes, size = blend.disparity == 0, blend.camera.size
    if holes.all() or not holes.any():
        return blend.colour, np.where(holes, np.float32(1e-9), blend.disparity)
    small_size = limit_size(size, _SMOOTH_FILL_PIXELS)
    values = np.dstack([_resize_nearest(blend.colour, small_size), _resize_nearest(blend.disparity, small_size)])
    filled = interpolate_push_pull(values, values[..., 3] > 0)
    colour = cv2.copyTo(cv2.resize(filled[..., :3].astype(np.uint8), size), holes.view(np.uint8), blend.colour.copy())
    return colour, np.where(holes, cv2.resize(filled[..., 3].clip(1e-9), size), blend.disparity)


def inpaint_view(
    blend: Blend, image: Image, prediction: PosedImage | None = None, use_predicted_colour: bool = False
) -> tuple[Image, Map]:
    """Return `image`, which shows `blend`, and the disparity of `blend`, with the background continued in its holes.

    `prediction` is the model's version of the view: copied if `use_predicted_colour`, and otherwise used, blurred,
    far from the observed pixels.
    """
    size, image_size = limit_size(blend.camera.size, _FILL_PIXELS), image.shape[1::-1]
    hole, observed = resize_mask(blend.disparity == 0, size), _resize_nearest(blend.disparity, size)
    # A disocclusion continues the background, so the foreground beside it is excluded.
    occluders = cv2.dilate(_resize_nearest(blend.occluder_disparity, size), np.ones((2 * _OCCLUDER_MARGIN + 1,) * 2))
    background = ~hole & ~((occluders > 0) & (observed > 0.94 * occluders))
    if not (boundary := background & dilate_mask(hole, 1)).any():
        if prediction is None:
            return image, fill_smoothly(blend)[1]
        return resize_image(prediction.image, image_size), cv2.resize(prediction.disparity, blend.camera.size)

    for _ in range(_BACKGROUND_PASSES):
        # Remove the foreground that has no cut, such as thin parts: it is nearer than the boundary around it.
        total, count = cv2.split(cv2.GaussianBlur(np.dstack([observed * boundary, boundary]), (0, 0), _BOUNDARY_SIGMA))
        boundary &= observed * count <= EDGE_RATIO * total
    filled = interpolate_push_pull(observed, boundary)
    known = background & ((observed < EDGE_RATIO * filled) | boundary)
    smooth = interpolate_push_pull(resize_image(image, size), known)
    distance = compute_distance_to(boundary) / np.sqrt(hole.size)
    fade = np.interp(distance, _TEXTURE_FADE_RANGE, (0, 1)).astype(np.float32) * hole
    if prediction is not None:
        predicted = cv2.resize(prediction.disparity, size)
        filled += fade * (predicted * compute_depth_ratio(predicted * background, observed) - filled)
        # The blur hides the model's block artefacts.
        predicted_colour = cv2.GaussianBlur(resize_image(prediction.image, size), (0, 0), max(size) / 40)
        smooth += fade[..., None] * (predicted_colour - smooth)

    if prediction is not None and use_predicted_colour:
        inpainted = _match_boundary(resize_image(prediction.image, image_size), image, boundary, 1 - fade)
    else:
        inpainted = cv2.resize(smooth.round().astype(np.uint8), image_size)
        is_blurred = any(layer.known_error.any() for layer in blend.layers)  # so texture would be wasted
        source = background & ~_find_foreground(observed, occluders * ~background * dilate_mask(hole, 2), boundary)
        disparity = np.where(hole, filled, observed).clip(1e-12)
        if not is_blurred and (textured := inpaint_by_patches(image, disparity, hole, known, source)) is not None:
            inpainted = _mix_images(_match_brightness(textured, smooth, hole, known), inpainted, fade)
    image = _mix_images(image, inpainted, hole.astype(np.float32))
    return image, np.where(blend.disparity > 0, blend.disparity, cv2.resize(filled, blend.camera.size))


def _find_foreground(disparity: Map, occluders: Map, boundary: Mask) -> Mask:
    """Return the objects that cause the holes: near `occluders` rather than `boundary`, and at their depth."""
    if not occluders.any():
        return occluders > 0
    is_nearer = compute_distance_to(occluders > 0) < 2 * compute_distance_to(boundary)
    return is_nearer & (np.abs(disparity / fill_depth_holes(occluders) - 1) < _OBJECT_RELIEF)


def _match_brightness(textured: Image, smooth: np.ndarray, hole: Mask, known: Mask) -> Image:
    """Scale `textured` so that its low frequencies are as bright as `smooth`, or copied patches show as blotches."""
    greys = [image.mean(-1, np.float32) for image in (smooth, resize_image(textured, hole.shape[::-1]))]
    expected, actual = (cv2.GaussianBlur((grey + 10) * hole, (0, 0), _TEXTURE_SIGMA) + 1e-3 for grey in greys)
    gain = (expected / actual) ** (2 * compute_distance_to(known) / _TEXTURE_SIGMA).clip(0, 1)
    return cv2.multiply(textured, cv2.merge([cv2.resize(gain, textured.shape[1::-1])] * 3), dtype=cv2.CV_8U)


def _match_boundary(texture: Image, image: Image, boundary: Mask, weight: Map) -> Image:
    """Offset `texture` by `weight` times the smooth difference that makes it equal `image` on `boundary`."""
    size = boundary.shape[::-1]
    difference = resize_image(image, size) - resize_image(texture, size).astype(np.float32)
    shift = interpolate_push_pull(difference, boundary) * weight[..., None]
    return cv2.add(texture, cv2.resize(shift, texture.shape[1::-1]), dtype=cv2.CV_8U)


def _mix_images(first: Image, second: Image, second_weight: Map) -> Image:
    weight = cv2.resize(second_weight, first.shape[1::-1])
    return cv2.blendLinear(first, second, 1 - weight, weight)


def _resize_nearest(array: np.ndarray, size: Size) -> np.ndarray:
    return cv2.resize(array, size, interpolation=cv2.INTER_NEAREST_EXACT)
