"""Candidate overlays: regions that are static throughout a clip, whether fixed to the camera or part of the scene."""

from itertools import pairwise

import cv2
import numpy as np

from ugg4d.imaging.morphology import close_mask, compute_distance_to, dilate_mask
from ugg4d.runtime.array_types import Indices, Map, Mask
from ugg4d.segmentation.letterbox import BLACK_LEVEL
from ugg4d.segmentation.temporal_gradients import TemporalGradients, compute_min_eigenvalue

# Lengths are in pixels at map size.
_GAP = 6  # half of the widest gap within an overlay, such as a clock's changing digits
_MAX_SPECK_AREA = 24  # pixels
_MAX_LOGO_AREA = 0.04  # fraction of the frame
_MIN_BONNET_TOP = 0.55  # fraction of the height, from the top
_MIN_RIDGE_STRENGTH = 0.1


def find_textured_shapes(gradients: TemporalGradients, search_mask: Mask) -> Mask:
    """Find static corners, with the adjacent edges and the unchanging gaps between them."""
    shapes = np.zeros_like(search_mask)
    if (corners := gradients.corners & gradients.edges & search_mask).any():
        for component in split_components(close_mask(gradients.edges & search_mask & dilate_mask(corners, _GAP), _GAP)):
            if (component & corners).any():
                shapes |= component | (close_mask(component, compute_inradius(component)) & ~gradients.transient_mask)
    return shapes


def find_plain_shapes(gradients: TemporalGradients, search_mask: Mask) -> Mask:
    """Find unchanging regions inside a curved static outline: a logo, or the black vignette of a lens."""
    inside, shapes = ~close_mask(gradients.edges, 2) & search_mask, np.zeros_like(search_mask)
    transient = gradients.transient_energy
    for component in split_components(inside):
        outline, others = dilate_mask(component, 2) & gradients.edges, inside & ~component
        if not others.any() or transient[component].mean() > 0.5 * transient[others].mean():
            continue
        structure = gradients.structure_tensor[outline].sum(0)
        is_curved = compute_min_eigenvalue(structure) > 0.015 * (structure[0] + structure[2])
        if is_curved and (
            component.mean() < _MAX_LOGO_AREA or np.percentile(gradients.greys[:, component], 90) < BLACK_LEVEL
        ):
            shapes |= component | outline
    return shapes


def find_bonnet(gradients: TemporalGradients, search_mask: Mask) -> Mask:
    """Find an unchanging region under an arch-shaped edge that every frame has, with either contrast polarity."""
    search_rows = np.flatnonzero(search_mask.any(1))
    if len(search_rows) < 20:
        return np.zeros_like(search_mask)
    top, bottom = int(np.interp(_MIN_BONNET_TOP, (0, 1), search_rows[[0, -1]])), search_rows[-1] + 1
    energy = gradients.static_energy + gradients.transient_energy
    blurred = cv2.blur(energy, (5, 3))
    ridges = (energy - np.maximum(np.roll(blurred, 4, axis=0), np.roll(blurred, -4, axis=0))) * search_mask
    outline = top + _find_best_path(ridges[top:bottom] - _MIN_RIDGE_STRENGTH)
    columns, rows = np.flatnonzero(outline < bottom), np.arange(len(search_mask))[:, None]
    if len(columns) < 0.6 * len(outline) or not _is_arch(columns, outline[columns]):
        return np.zeros_like(search_mask)
    below, above = ((sign * (rows - outline) > 2) & (rows >= top) & search_mask for sign in (1, -1))
    is_continuous = (ridges[outline[columns], columns] > _MIN_RIDGE_STRENGTH).mean() > 0.8
    transient = gradients.transient_energy
    is_static = below.any() and above.any() and transient[below].mean() < 0.6 * transient[above].mean()
    return (rows >= outline) & search_mask & bool(is_continuous and is_static)


def split_components(mask: Mask) -> list[Mask]:
    """Return one mask for each connected component larger than `_MAX_SPECK_AREA`."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return [labels == label for label in np.flatnonzero(statistics[:, cv2.CC_STAT_AREA] > _MAX_SPECK_AREA) if label]


def compute_inradius(mask: Mask) -> float:
    """Return the radius of the largest disc inside `mask`."""
    return min(float(compute_distance_to(~mask).max()), max(mask.shape))


def _is_arch(x: Indices, y: Indices) -> bool:
    """Return whether y(x) is a shallow parabola that falls on both sides, unlike a table edge or converging lanes."""
    parabola = np.polyfit(x, y, 2)
    rise, offsets = parabola[0] * (np.ptp(x) / 2) ** 2, x + parabola[1] / (2 * parabola[0] + 1e-12)
    side = len(x) // 8
    drop = min(np.median(y[:side]), np.median(y[-side:])) - np.median(y[3 * side : -3 * side])
    if drop < 1 or not 0 < rise < 0.2 * np.ptp(x):
        return False
    wedge = np.polyval(np.polyfit(abs(offsets), y, 1), abs(offsets))
    return bool(np.std(np.polyval(parabola, x) - y) < np.std(wedge - y))


def _find_best_path(gains: Map) -> Indices:
    """Find the row per column, in steps of at most 1, that maximises `gains`. Row `len(gains)` has zero gain."""
    totals = np.pad(gains, ((0, 1), (0, 0))).T.copy()
    for previous, column in pairwise(totals):
        column += cv2.dilate(previous[:, None], np.ones((3, 1), np.uint8)).ravel()
    path = [int(totals[-1].argmax())]
    for column in totals[-2::-1]:
        first = max(path[-1] - 1, 0)
        path.append(first + int(column[first : path[-1] + 2].argmax()))
    return np.array(path[::-1])
