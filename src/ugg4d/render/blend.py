"""Weigh the layers of a view at each pixel, by their expected error and their visibility."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import EDGE_RATIO
from ugg4d.render.exposure import estimate_gains
from ugg4d.render.layer import Layer
from ugg4d.runtime.array_types import Float32, Float64, Image, Map, Mask, UInt8
from ugg4d.runtime.kernels import kernel

_FALLBACK_WEIGHT = 0.1
_MIN_RELATIVE_WEIGHT = 0.1
"""This fraction of a pixel's largest weight is subtracted from the others, so that most pixels sample one layer."""
_FEATHER_WIDTH = 0.025
"""In image sides."""
_LOG_DISPARITY_TOLERANCE = 0.15
_COLOUR_TOLERANCE = 40.0
"""In grey levels, summed over the channels."""


@dataclass(frozen=True)
class Blend:
    """The layers' weights, and their blend at the layers' resolution. All maps are 0 where no layer covers a pixel."""

    camera: Camera
    layers: Sequence[Layer]
    weights: Float32[np.ndarray, "N h w"]
    gains: Float32[np.ndarray, "N h2 w2 3"]
    colour: Image
    disparity: Map

    def blend_maps(self, maps: Sequence[Map]) -> Map:
        """Return the weighted mean of `maps`, which belong to the first layers."""
        return sum(map(np.multiply, self.weights, maps), np.zeros_like(self.disparity))

    @property
    def occluder_disparity(self) -> Map:
        """The disparity on the foreground side of the layers' cuts, and 0 elsewhere."""
        return self.disparity * (self.blend_maps([layer.is_occluder for layer in self.layers]) > 0.3)


def blend_layers(
    camera: Camera, primary: Sequence[Layer], fallback: Sequence[Layer] = (), occluded: Mask | None = None
) -> Blend:
    """Blend the `primary` layers, and use a `fallback` layer only where its error is several times lower.

    The primary layers set the exposure. Each layer fades out near its holes, except those in `occluded`.
    """
    layers = [*primary, *fallback]
    priors = np.array([layer.weight for layer in primary] + [_FALLBACK_WEIGHT * layer.weight for layer in fallback])
    gains = estimate_gains(layers, priors * (np.arange(len(layers)) < len(primary)))
    disparities, colours = np.stack([x.disparity for x in layers]), np.stack([x.colour for x in layers])
    qualities = np.stack([layer.quality for layer in layers])
    weights = qualities * np.stack([_compute_feather(layer, occluded) for layer in layers])
    weights *= priors.astype(np.float32)[:, None, None]
    for index, layer in enumerate(layers):
        transfer = camera.compute_transfer_matrix(layer.surface.mesh.camera)
        _weigh_by_visibility(index, disparities, qualities, transfer, layer.surface.view.disparity, weights[index])
    colour, disparity = np.zeros_like(colours[0]), np.zeros_like(disparities[0])
    _mix_layers(weights, disparities, colours, gains, len(primary), colour, disparity)
    return Blend(camera, layers, weights, gains, colour, disparity)


def _compute_feather(layer: Layer, occluded: Mask | None) -> Map:
    """Return a weight that falls towards the layer's holes, and less towards thin ones."""
    covered = layer.disparity > 0
    side = 2 * round(_FEATHER_WIDTH * np.sqrt(covered.size)) + 1
    coverage = cv2.boxFilter(
        (covered if occluded is None else covered | occluded).view(np.uint8), cv2.CV_32F, (side, side)
    )
    return np.square(np.maximum(2 * coverage - 1, 0.03))


@kernel
def _weigh_by_visibility(
    index: int,
    disparities: Float32[np.ndarray, "N h w"],
    qualities: Float32[np.ndarray, "N h w"],
    transfer: Float64[np.ndarray, "3 4"],
    source_disparity: Float32[np.ndarray, "h2 w2"],
    weight: Float32[np.ndarray, "h w"],
) -> None:
    """Reduce the `weight` of layer `index` where a comparably accurate layer lies in front of it.

    If its source frame observes free space at the occluder's position, the occluder has moved and hides nothing.
    """
    height, width = source_disparity.shape
    for other in range(len(disparities)):
        for y in range(weight.shape[0] * (other != index)):
            for x in range(weight.shape[1]):
                behind, front = disparities[index, y, x], disparities[other, y, x]
                if behind == 0 or front < np.float32(1.03) * behind:
                    continue
                z = transfer[2, 0] * (x + 0.5) + transfer[2, 1] * (y + 0.5) + transfer[2, 2] + transfer[2, 3] * front
                u = transfer[0, 0] * (x + 0.5) + transfer[0, 1] * (y + 0.5) + transfer[0, 2] + transfer[0, 3] * front
                v = transfer[1, 0] * (x + 0.5) + transfer[1, 1] * (y + 0.5) + transfer[1, 2] + transfer[1, 3] * front
                if 0 <= u < width * z and 0 <= v < height * z:
                    observed = source_disparity[min(int(v / z), height - 1), min(int(u / z), width - 1)]
                    if observed > 0 and front > EDGE_RATIO * observed * z:
                        continue
                gap = 2 * (front - behind) / (front + behind) / _LOG_DISPARITY_TOLERANCE
                reliability = min(1.0, 3 * qualities[other, y, x] / qualities[index, y, x])
                weight[y, x] *= 1.0001 - reliability * (1 - 1 / (1 + gap * gap) ** 2)


@kernel
def _mix_layers(
    weights: Float32[np.ndarray, "N h w"],
    disparities: Float32[np.ndarray, "N h w"],
    colours: UInt8[np.ndarray, "N h w 3"],
    gains: Float32[np.ndarray, "N h2 w2 3"],
    primary_count: int,
    colour: UInt8[np.ndarray, "h w 3"],
    disparity: Float32[np.ndarray, "h w"],
) -> None:
    """Normalise `weights` in place, and fill `colour` and `disparity`.

    Of three or more primary layers, those whose colour the others contradict lose weight: they show a moving object.
    """
    count, height, width = weights.shape
    samples = np.empty((count, 3), np.float32)
    columns = np.arange(width) * gains.shape[2] // width
    for y in range(height):
        row = y * gains.shape[1] // height
        for x in range(width):
            for i in range(count):
                for c in range(3):
                    samples[i, c] = colours[i, y, x, c] * gains[i, row, columns[x], c]
            for i in range(primary_count * (primary_count > 2)):
                support = total = np.float32(1e-6)
                for j in range(primary_count):
                    if disparities[j, y, x] > 0:
                        difference = abs(samples[i, 0] - samples[j, 0]) + abs(samples[i, 1] - samples[j, 1])
                        difference = (difference + abs(samples[i, 2] - samples[j, 2])) / np.float32(_COLOUR_TOLERANCE)
                        support, total = support + 1 / (1 + difference * difference), total + 1
                weights[i, y, x] *= (support / total) ** 5
            best = 0
            for i in range(1, count):
                best = i if weights[i, y, x] > weights[best, y, x] else best
            threshold, total = np.float32(_MIN_RELATIVE_WEIGHT) * weights[best, y, x], np.float32(0)
            if threshold == 0:
                continue
            for i in range(count):
                weights[i, y, x] = max(weights[i, y, x] - threshold, np.float32(0))
                total += weights[i, y, x]
            red = green = blue = weighted = similar = np.float32(0)
            for i in range(count):
                weight = weights[i, y, x] = weights[i, y, x] / total
                red, green = red + weight * samples[i, 0], green + weight * samples[i, 1]
                blue += weight * samples[i, 2]
                if abs(disparities[i, y, x] - disparities[best, y, x]) < np.float32(0.3) * disparities[best, y, x]:
                    weighted, similar = weighted + weight * disparities[i, y, x], similar + weight
            colour[y, x, 0], colour[y, x, 1] = min(red + 0.5, 255), min(green + 0.5, 255)
            colour[y, x, 2], disparity[y, x] = min(blue + 0.5, 255), weighted / similar
