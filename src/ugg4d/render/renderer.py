"""Render a camera path from observed pixels: the source frames' static surfaces, the plates, and the moving layer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import EDGE_RATIO
from ugg4d.render.blend import blend_layers
from ugg4d.render.compositing import TextureLayer, composite_blend
from ugg4d.render.disocclusion import fill_smoothly
from ugg4d.render.error_blur import blur_by_level, estimate_blur_level
from ugg4d.render.layer import Layer, get_map_size
from ugg4d.render.plates import INVENTED_ERROR, Plates
from ugg4d.render.sources import Sources
from ugg4d.runtime.array_types import Image, Map, Size

SYNTHESISED_CONFIDENCE = 0.25
"""The confidence of a pixel that no input image shows."""


@dataclass(frozen=True)
class RenderedFrame:
    """Its maps have one size, which may differ from the image's."""

    image: Image
    depth: Map
    confidence: Map
    matte: Map | None = None
    """The opacity of moving objects, if there are any."""


@dataclass(frozen=True)
class Renderer:
    sources: Sources
    cameras: Sequence[Camera]
    plates: Plates

    def render_frame(self, frame: int, size: Size) -> RenderedFrame:
        camera = self.cameras[frame].resize(size)
        small_camera = camera.resize(get_map_size(self.cameras[frame].size))
        surfaces, moving_surface = self.sources.get_surfaces(frame)
        primary = [Layer.from_surface(surface, small_camera, weight) for surface, weight in surfaces]
        moving = None if moving_surface is None else Layer.from_surface(moving_surface, small_camera)
        occluded = None if moving is None else moving.disparity > 0
        blend = blend_layers(small_camera, primary, self.plates.get_layers(frame, small_camera), occluded)

        filler, disparity = fill_smoothly(blend)
        filler_weight = (blend.disparity == 0).astype(np.float32)
        is_invented = (
            filler_weight + blend.blend_maps([layer.error > INVENTED_ERROR / 2 for layer in blend.layers]) > 0.5
        )
        if any(surface.view.log_sigma.any() for surface, _ in surfaces):
            level = estimate_blur_level(blend, primary)
            filler, filler_weight = blur_by_level(filler, level), np.maximum(filler_weight, level.clip(0, 1))

        overlays, matte = [], None
        if moving is not None:
            # Only the frame's own static surface is consistent enough with a moving object to occlude it.
            visible = ((moving.disparity > 0) & (primary[0].disparity < EDGE_RATIO * moving.disparity)).astype(
                np.float32
            )
            overlays.append(TextureLayer.from_layer(moving, camera, visible))
            matte = visible * moving.colour[..., 3] / np.float32(255)
            disparity, is_invented = np.where(matte > 0.5, moving.disparity, disparity), is_invented & (matte <= 0.5)
        image = composite_blend(blend, camera, filler, filler_weight, *overlays)
        return RenderedFrame(image, 1 / disparity, np.where(is_invented, np.float32(SYNTHESISED_CONFIDENCE), 1), matte)
