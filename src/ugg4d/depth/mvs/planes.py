"""Fit planes to textureless regions, from the depth measured inside them and along their borders."""

import cv2
import numpy as np

from ugg4d.depth.mvs.depth_fusion import blend_depths
from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.runtime.array_types import Float, Image, Int, Map
from ugg4d.runtime.kernels import inline_kernel, kernel

_SEGMENT_SCALE = 150.0
_NO_EDGE = 255.0
_BASE_WEIGHT = 0.015
_TOLERANCE = 0.03
"""The relative disparity error of a plane's inliers."""
_MIN_REGION_PIXELS, _SAMPLES, _TRIALS = 60, 128, 60
_HALF_WEIGHT_QUALITY = 0.7
"""The quality at which a pixel's disparity and its plane have equal weight."""


def flatten_textureless_regions(disparity: Map, quality: Map, image: Image) -> Map:
    """Replace `disparity`, where `quality` is low, by the plane of its colour segment, if one fits."""
    colour = cv2.GaussianBlur(image.astype(np.float32), (0, 0), 0.8)
    edge_weights = np.full((2, *disparity.shape), _NO_EDGE, np.float32)
    edge_weights[0, :, 1:], edge_weights[1, 1:] = (np.linalg.norm(np.diff(colour, axis=a), axis=-1) for a in (1, 0))
    order = np.argsort((edge_weights * 16).astype(np.uint16), axis=None, kind="stable")
    regions = _segment_image(edge_weights.ravel(), order, disparity.shape[1])

    members, sizes = np.argsort(regions, kind="stable"), np.bincount(regions)
    stops, large = sizes.cumsum(), np.flatnonzero(sizes >= _MIN_REGION_PIXELS)
    cumulative = np.cumsum(np.append(0.0, np.square(quality).ravel()[members] + _BASE_WEIGHT))
    levels = np.linspace(cumulative[(stops - sizes)[large]], cumulative[stops[large]], _SAMPLES + 2, axis=1)[:, 1:-1]
    samples = members[np.searchsorted(cumulative, levels) - 1]
    pixels = make_pixel_centres(disparity.shape[::-1]).reshape(-1, 2)
    planes = np.zeros((len(sizes), 3))
    planes[large] = _fit_planes(pixels[samples], disparity.ravel()[samples].astype(float))
    planar = (planes[regions, :2] * pixels).sum(1) + planes[regions, 2]
    planar = np.where(planar > disparity.ravel() / 4, planar, disparity.ravel()).reshape(disparity.shape)

    local = np.square(cv2.blur(quality, (5, 5)))
    return blend_depths(planar.astype(np.float32), disparity, local / (local + _HALF_WEIGHT_QUALITY**2))


def _fit_planes(pixels: Float[np.ndarray, "R N 2"], values: Float[np.ndarray, "R N"]) -> np.ndarray:
    """Return [R,3]: each region's RANSAC plane, or zeros if fewer than half of its samples are inliers."""
    design = np.concatenate([pixels, np.ones_like(values)[..., None]], -1)
    tolerance = _TOLERANCE * values.mean(1)[:, None, None]

    def score_inliers(planes: np.ndarray) -> np.ndarray:
        return np.maximum(1 - np.square((planes @ design.swapaxes(1, 2) - values[:, None]) / tolerance), 0)

    def solve(rows: np.ndarray, weights: np.ndarray | float, targets: np.ndarray) -> np.ndarray:
        weighted = rows.swapaxes(-1, -2) * weights
        return np.linalg.solve(weighted @ rows + 1e-6 * np.eye(3), weighted @ targets[..., None])[..., 0]

    triples = np.random.default_rng(0).integers(_SAMPLES, size=(_TRIALS, 3))
    trials = solve(design[:, triples], 1.0, values[:, triples])
    scores = score_inliers(trials).mean(-1)
    planes = trials[np.arange(len(trials)), scores.argmax(1)]
    for _ in range(2):
        planes = solve(design, score_inliers(planes[:, None]), values)
    return planes * (scores.max(1, keepdims=True) > 0.5)


@inline_kernel
def _find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def _segment_image(edge_weights: np.ndarray, order: np.ndarray, width: int) -> Int[np.ndarray, " N"]:
    """Segment as Felzenszwalb and Huttenlocher (2004). `edge_weights` are to the left, then to the upper neighbours."""
    count = len(edge_weights) // 2
    parents, sizes = np.arange(count).astype(np.int32), np.ones(count, np.int32)
    limits = np.full(count, _SEGMENT_SCALE, np.float32)
    for edge in order:
        pixel = edge - count if edge >= count else edge
        if edge_weights[edge] >= _NO_EDGE:
            break
        a, b = _find_root(parents, pixel), _find_root(parents, pixel - (width if edge >= count else 1))
        if a != b and edge_weights[edge] <= min(limits[a], limits[b]):
            if sizes[a] < sizes[b]:
                a, b = b, a
            parents[b] = a
            sizes[a] += sizes[b]
            limits[a] = edge_weights[edge] + _SEGMENT_SCALE / sizes[a]
    for pixel in range(count):
        parents[pixel] = _find_root(parents, pixel)
    return parents
