"""Detection of overlays, regions that are fixed to the camera: letterbox bars, logos, burnt-in text, a car's bonnet.

An overlay has static edges while the scene right beside it moves. This tells it from a tripod's background, which
has no moving scene beside it, and from distant scenery, whose motion falls off gradually.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from ugg4d.imaging.masks import resize_mask
from ugg4d.imaging.morphology import dilate_mask
from ugg4d.matching.feature_matching import MIN_VERIFIED_MATCHES
from ugg4d.matching.geometric_verification import match_and_verify
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.matching.sift import Features, detect_features
from ugg4d.runtime.array_types import Indices, Mask
from ugg4d.runtime.subsampling import sample_uniform_indices
from ugg4d.runtime.threads import threaded_map
from ugg4d.segmentation.field_stop import find_field_stop_mask
from ugg4d.segmentation.letterbox import BLACK_LEVEL, find_letterbox_mask
from ugg4d.segmentation.overlay_shapes import (
    compute_inradius,
    find_bonnet,
    find_plain_shapes,
    find_textured_shapes,
    split_components,
)
from ugg4d.segmentation.temporal_gradients import TemporalGradients, select_diverse_frames

# Lengths are in pixels at map size, and areas are fractions of the frame.
_MIN_FRAMES = 4
_BORDER = 2
_MAX_TEXT_RADIUS = 0.09  # times sqrt(frame area): half the height of a few lines of text
_MAX_AREA, _MAX_SIDE_AREA, _MAX_REJECTED_AREA = 0.45, 0.12, 0.2
_MIN_DYNAMIC_FRACTION = 0.45
_CAPTION_FRAMES, _MIN_CAPTION_EDGE_STRENGTH = 24, 0.75


@dataclass(frozen=True)
class _Region:
    """A connected static region: a candidate overlay."""

    mask: Mask
    edge_strength: float
    """The 90th percentile of static gradient energy on its edges, from 0 to 1."""
    dynamic_surround: float
    """The fraction of the surrounding pixels that change."""
    static_surround: float
    """The fraction of the surrounding gradient energy that is static."""
    is_black: bool

    @property
    def is_thin(self) -> bool:
        return _is_thin(self.mask)

    @property
    def is_overlay(self) -> bool:
        """Overlays avoid the image centre, and only text or black regions may be detached from the border."""
        mask, (height, width) = self.mask, self.mask.shape
        centre = mask[int(0.3 * height) : int(0.6 * height), width // 4 : -width // 4]
        if centre.sum() > 0.05 * mask.sum() or mask.mean() > _MAX_AREA:
            return False
        # Distant scenery is never at the bottom, so a wide region there may border a slowly moving scene.
        if not self.is_thin and not mask[: int(0.45 * height)].any() and mask.any(0).mean() > 0.4:
            return self.dynamic_surround > 0.7 and self.static_surround < 0.35
        touches_border = mask[[0, -1]].any() or mask[:, [0, -1]].any()
        is_plausible = self.is_thin or self.is_black or (touches_border and mask.mean() < _MAX_SIDE_AREA)
        is_distinct = self.static_surround < 0.4 * self.edge_strength**3
        return bool(is_plausible and is_distinct and max(self.dynamic_surround, self.edge_strength) > 0.5)


def find_overlays(views: ResizedFrames) -> dict[int, Mask]:
    """Return a map-size mask for each frame that has an overlay. Frames of equal size are analysed together."""
    size_labels = np.unique(views.sizes, axis=0, return_inverse=True)[1].ravel()
    overlays: dict[int, Mask] = {}
    for frames in np.split(size_labels.argsort(kind="stable"), np.bincount(size_labels).cumsum()[:-1]):
        samples = select_diverse_frames(views, frames)
        greys = np.stack([views.get_map_grey(frame) for frame in samples])
        overlay_mask = find_letterbox_mask(greys)
        overlay_mask |= find_field_stop_mask(greys, overlay_mask)
        masked = reduce(np.logical_and, map(views.get_mask, samples))
        if len(samples) >= _MIN_FRAMES:
            detected = _segment_overlays(TemporalGradients.from_frames(views, samples), overlay_mask | masked)
            overlay_mask |= (
                detected if detected.any() and _has_rigid_motion(views, frames, detected | overlay_mask) else False
            )
        if overlay_mask.any():
            overlays |= dict.fromkeys(frames.tolist(), overlay_mask)
        for segment, captions in _find_captions(views, frames, overlay_mask | masked):
            overlays |= dict.fromkeys(segment.tolist(), overlay_mask | captions)
    return overlays


def find_text_mask(overlay_mask: Mask) -> Mask:
    """Select the thin components of `overlay_mask` that, unlike a bar, do not span the frame."""
    parts = (part for part in split_components(overlay_mask) if not (part.any(0).all() or part.any(1).all()))
    return np.any([np.zeros_like(overlay_mask), *filter(_is_thin, parts)], 0)


def _is_thin(mask: Mask) -> bool:
    return compute_inradius(mask) < _MAX_TEXT_RADIUS * mask.size**0.5


def _find_captions(views: ResizedFrames, frames: Indices, excluded: Mask) -> list[tuple[Indices, Mask]]:
    """Find temporary text in each segment of `frames`. Masks extend to adjacent segments, where it starts and ends."""
    if len(frames) < 2 * _CAPTION_FRAMES:
        return []
    segments = np.array_split(frames, len(frames) // _CAPTION_FRAMES)

    def find_text(segment: Indices) -> Mask | None:
        samples = segment[sample_uniform_indices(len(segment), _MIN_FRAMES)]
        text_mask = _segment_overlays(TemporalGradients.from_frames(views, samples), excluded, True)
        return text_mask if text_mask.any() else None

    text_masks = list(threaded_map(find_text, segments))
    adjacent_masks = (
        [mask for mask in text_masks[max(i - 1, 0) : i + 2] if mask is not None] for i in range(len(text_masks))
    )
    return [(segment, np.any(masks, 0)) for segment, masks in zip(segments, adjacent_masks, strict=True) if masks]


def _segment_overlays(gradients: TemporalGradients, excluded: Mask, text_only: bool = False) -> Mask:
    search_mask, empty = ~dilate_mask(excluded, _BORDER + 1), np.zeros_like(excluded)
    candidates = find_textured_shapes(gradients, search_mask)
    if not text_only:
        candidates |= find_plain_shapes(gradients, search_mask) | find_bonnet(gradients, search_mask)
    if not (masks := split_components(candidates)):
        return empty
    dynamic = gradients.find_dynamic_pixels(candidates & gradients.edges)
    scene = search_mask & ~dilate_mask(candidates, _BORDER)
    if (dynamic & scene).sum() <= _MIN_DYNAMIC_FRACTION * scene.sum():
        return empty

    def measure_region(mask: Mask) -> _Region:
        ring, edges = dilate_mask(mask, 4 * _BORDER) & scene, gradients.static_energy[mask & gradients.edges]
        static, transient = gradients.static_energy[ring].sum(), gradients.transient_energy[ring].sum()
        static_surround = static / (static + transient + 0.02 * ring.sum()) if ring.any() else 1
        is_black = np.percentile(gradients.greys[:, mask], 75) < BLACK_LEVEL
        edge_strength = np.percentile(edges, 90) if len(edges) else 0
        return _Region(mask, edge_strength, dynamic[ring].sum() / max(ring.sum(), 1), static_surround, is_black)

    regions = list(map(measure_region, masks))
    overlays = [region for region in regions if region.is_overlay]
    if text_only:
        overlays = [
            region for region in overlays if region.is_thin and region.edge_strength > _MIN_CAPTION_EDGE_STRENGTH
        ]
    overlay_mask = np.any([empty, *(region.mask for region in overlays)], 0)
    is_background = (candidates & ~overlay_mask).mean() > _MAX_REJECTED_AREA or _is_static_background(regions)
    borders_motion = any(region.dynamic_surround > 0.5 for region in overlays)
    return dilate_mask(overlay_mask, _BORDER) if borders_motion and not is_background else empty


def _is_static_background(regions: list[_Region]) -> bool:
    """Return whether large regions flank the image centre, as the background of a dancer or a turntable does."""
    solid = [region.mask for region in regions if not region.is_black and region.mask.mean() > 0.03]
    if not solid:
        return False
    height, width = solid[0].shape
    band = np.any(solid, 0)[int(0.3 * height) : int(0.55 * height)]
    return bool(band[:, : width // 6].any() and band[:, -width // 6 :].any())


def _has_rigid_motion(views: ResizedFrames, frames: Indices, overlay_mask: Mask) -> bool:
    """Return whether the scene outside `overlay_mask` moves rigidly, unlike water or smoke in front of a tripod."""
    masked = resize_mask(dilate_mask(overlay_mask, _BORDER), views.get_size(frames[0]))
    thumbnails = views.thumbnails[frames].astype(np.float32)

    def detect_unmasked(index: int) -> Features:
        features = detect_features(views.grey[frames[index]] * ~masked, 1000)
        x, y = features.points.astype(int).T
        return Features(*(values[~masked[y, x]] for values in features))

    for index in (len(frames) // 2, len(frames) // 5, len(frames) * 4 // 5):
        source, most_similar = detect_unmasked(index), np.argsort(thumbnails @ thumbnails[index])[-2]
        later = [(index + gap) % len(frames) for gap in (3, 1, 9, 27, 81) if gap < len(frames)]
        for target in map(detect_unmasked, dict.fromkeys([*later, most_similar])):
            a, b = match_and_verify(source, target, masked.size).T
            if (np.linalg.norm(source.points[a] - target.points[b], axis=1) > 4).sum() > 2 * MIN_VERIFIED_MATCHES:
                return True
    return False
