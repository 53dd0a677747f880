"""Image gradient energy over a clip, split into a static and a transient part."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from ugg4d.imaging.masks import resize_mask
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.runtime.array_types import Float, Indices, Map, Mask, UInt8

_MAX_SAMPLES = 12
_HALF_SATURATION = 24  # Sobel response to a gradient of 3 grey levels per pixel
_NOISE = 2.5  # grey levels


@dataclass(frozen=True)
class TemporalGradients:
    """Statistics at map size. Gradients are normalised, so that lighting changes have little effect."""

    greys: UInt8[np.ndarray, "N H W"]
    static_energy: Map
    """The gradient energy common to all frames, from 0 to 1."""
    transient_energy: Map
    """The remaining gradient energy."""
    edges: Mask
    """Pixels where static energy dominates."""
    structure_tensor: Float[np.ndarray, "H W 3"]
    """xx, xy and yy of the gradients that have almost no transient energy."""

    @staticmethod
    def from_frames(views: ResizedFrames, frames: Indices) -> "TemporalGradients":
        """Analyse two or more frames of equal size. Gradients are computed at working size, where text is sharp."""
        x, y, energy = np.zeros((3, *views.get_size(frames[0])[::-1]), np.float32)
        for frame in frames:
            dx, dy = (gradient.astype(np.float32) for gradient in cv2.spatialGradient(views.grey[frame]))
            magnitude = cv2.magnitude(dx, dy)
            gain = 1 / (magnitude + _HALF_SATURATION) / len(frames)
            x, y, energy = x + dx * gain, y + dy * gain, energy + np.square(magnitude * gain)
        static = (x * x + y * y - energy) * len(frames) / (len(frames) - 1)
        transient, size = energy * len(frames) - static, views.get_map_size(frames[0])
        edges, sharp = ((static > 0.15) & (static > margin * transient) for margin in (1.5, 4))
        sharp[[0, -1]] = sharp[:, [0, -1]] = False  # border reflection would create false corners
        full_size = static, transient, cv2.merge([x * x * sharp, x * y * sharp, y * y * sharp])
        static, transient, structure = (cv2.resize(values, size, interpolation=cv2.INTER_AREA) for values in full_size)
        greys = np.stack([views.get_map_grey(frame) for frame in frames])
        return TemporalGradients(greys, static, transient, resize_mask(edges, size), structure)

    @cached_property
    def corners(self) -> Mask:
        """Static corners. A single edge is no evidence: it also appears static when parallel to the motion."""
        return compute_min_eigenvalue(cv2.blur(self.structure_tensor, (5, 5))) > 0.04

    @cached_property
    def transient_mask(self) -> Mask:
        """Pixels where transient energy dominates."""
        return cv2.blur(self.transient_energy - self.static_energy, (5, 5)) > 0.03

    def find_dynamic_pixels(self, static_mask: Mask) -> Mask:
        """Return `transient_mask` plus the pixels whose intensity varies more than noise and lighting explain.

        The variation within `static_mask` sets that threshold.
        """
        deviation = np.median(np.abs(self.greys - np.median(self.greys, 0)), 0)
        noise = 2 * np.median(deviation[static_mask]) if static_mask.any() else 0
        return self.transient_mask | (deviation > max(_NOISE, noise))


def compute_min_eigenvalue(structure: Float[np.ndarray, "*N 3"]) -> Float[np.ndarray, " *N"]:
    """Return the smaller eigenvalue of each symmetric 2x2 tensor (xx, xy, yy)."""
    xx, xy, yy = np.moveaxis(structure, -1, 0)
    return (xx + yy) / 2 - np.sqrt(np.square((xx - yy) / 2) + xy * xy)


def select_diverse_frames(views: ResizedFrames, frames: Indices) -> Indices:
    """Select dissimilar, non-blank frames by farthest-point sampling, so that a long pause counts once."""
    thumbnails = views.thumbnails[frames].astype(np.float32)
    similarity, selected = np.where(thumbnails.any(1), -1.0, 2.0), []
    for _ in range(min(_MAX_SAMPLES, len(frames), max(int((similarity < 0).sum()), 2))):
        selected.append(int(similarity.argmin()))
        similarity = np.maximum(similarity, thumbnails @ thumbnails[selected[-1]])
        similarity[selected[-1]] = 3
    return frames[np.sort(selected)]
