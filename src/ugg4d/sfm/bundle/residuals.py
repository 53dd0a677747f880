"""The reprojection errors of one frame's points in several other frames, and their normal equations.

Points are processed in tiles, in single precision and with one row per quantity, so that every inner loop
vectorises. Only the Hessian is summed in double precision.
"""

from typing import NamedTuple

import numpy as np

from ugg4d.runtime.array_types import Float, Float32, Float64, Pixels, Poses
from ugg4d.runtime.kernels import kernel, scalar_kernel
from ugg4d.sfm.rolling_shutter import Shutter

OPTICS_TERMS = 6
"""Log focal length, principal point, readout time, distortion, and the log of fy alone."""
TARGET_FOCAL, TARGET_TERMS = 6, 6 + OPTICS_TERMS
EDGE_TERMS = TARGET_TERMS + OPTICS_TERMS
"""An edge's unknowns: the relative pose's translation and rotation, the target's optics and the source's."""

TOLERANCE = 3.0
"""The scale of the robust loss, in standard deviations: a match with a larger error is an outlier."""
PRIOR_STRENGTH = 0.1
"""Below 1, because the errors of the predicted depth are correlated between neighbouring points."""

type PerPoint = Float[np.ndarray, " P"]
type MatchRows = Float[np.ndarray, "E P 5"]
"""Each point's position in each target, and its three whitening coefficients."""

_F = np.float32
_MAX_PRIOR_OFFSET, _MIN_Z, _MAX_GAIN = _F(7), _F(0.05), _F(10)
_NO_BASIS, _NO_WEIGHTS = np.empty((0, 0), _F), np.empty(0, _F)

_TILE = 128
# Row indices of a tile. Source and target tiles both begin with the six outputs of `_undistort`.
_X, _Y, _DRIFT_X, _DRIFT_Y, _GAIN, _GAIN_SLOPE = range(6)
_VALUE, _INVERSE_DEPTH, _PRIOR, _SIGMA, _INFORMATION, _GRADIENT, _PRECISION, _CAUCHY = range(6, 14)
_STEP, _MIX_X, _MIX_Y, _JACOBIAN = range(14, 18)
_A, _B, _C, _WEIGHT, _ERROR_X, _ERROR_Y, _BY_DEPTH_X, _BY_DEPTH_Y, _TARGET_ROWS = range(6, 15)


class Edges(NamedTuple):
    """From one source frame to E targets."""

    points: Pixels
    matches: MatchRows
    source_to_targets: Poses
    optics: Float[np.ndarray, "1+E 7"]
    """The source's, then the targets': fx, fy, cx, cy, readout, distortion, and 1 / half the diagonal squared."""
    shutters: Shutter
    """In the same order."""
    sigma_scale: float = 1.0
    """The factor on every match's sigma."""


class Linearisation(NamedTuple):
    """The unknowns are each target's, then the source's optics, then the coefficients of the prior's basis."""

    hessian: Float[np.ndarray, "N N"]
    gradient: Float[np.ndarray, " N"]
    log_inverse_depth: PerPoint
    information: PerPoint
    """The matches' information (inverse variance) on each point's log inverse depth."""
    weights: Float[np.ndarray, "E P"]
    """Robust weights from 0 to 1: 0.5 for a match whose error equals the tolerance."""
    cost: Float[np.ndarray, "2"]
    """Of the matches, and of the prior."""


def fit_depths(
    edges: Edges, start: PerPoint, prior: PerPoint, sigma: PerPoint, tolerance: float, depth_steps: int
) -> Linearisation:
    """As `linearise`, but without the Hessian and the gradient."""
    return linearise(edges, start, prior, sigma, tolerance, depth_steps, _NO_WEIGHTS)


def linearise(
    edges: Edges,
    start: PerPoint,
    prior: PerPoint,
    sigma: PerPoint,
    tolerance: float,
    depth_steps: int,
    sample_weights: Float[np.ndarray, " S"] | None = None,
    basis: Float[np.ndarray, "terms P"] = _NO_BASIS,
) -> Linearisation:
    """Take `depth_steps` on each point's log inverse depth, then linearise, with the depths eliminated.

    Robust losses downweight errors beyond `tolerance` standard deviations, and depths beyond `sigma` from `prior`.
    The gradient always uses all points. With `sample_weights`, the Hessian is estimated from the first S points,
    which affects convergence but not the minimum.
    """
    weights = np.ones(len(start), _F) if sample_weights is None else sample_weights
    geometry = edges.points, edges.matches, edges.source_to_targets, edges.optics, edges.shutters
    arrays = [np.ascontiguousarray(array, _F) for array in (*geometry, start, prior, sigma, weights, basis)]
    return Linearisation(*_linearise(*arrays, float(edges.sigma_scale), float(tolerance), depth_steps))


@kernel
def _linearise(
    points: Float32[np.ndarray, "P 2"],
    matches: Float32[np.ndarray, "E P 5"],
    poses: Float32[np.ndarray, "E 4 4"],
    optics: Float32[np.ndarray, "1+E 7"],
    shutters: Float32[np.ndarray, "1+E 3 3"],
    start: Float32[np.ndarray, " P"],
    prior: Float32[np.ndarray, " P"],
    sigma: Float32[np.ndarray, " P"],
    weights: Float32[np.ndarray, " S"],
    basis: Float32[np.ndarray, "terms P"],
    sigma_scale: float,
    tolerance: float,
    depth_steps: int,
) -> tuple[np.ndarray, ...]:
    count, edge_count = len(points), len(poses)
    unknowns = edge_count * TARGET_TERMS + OPTICS_TERMS + len(basis) if len(weights) else 0
    hessian, gradient, cost = np.zeros((unknowns, unknowns)), np.zeros(unknowns), np.zeros(2)
    depths, information, match_weights = np.empty(count, _F), np.empty(count, _F), np.empty((edge_count, count), _F)
    tile = np.empty((_JACOBIAN + EDGE_TERMS) * _TILE, _F)
    targets = np.empty((edge_count, _TARGET_ROWS * _TILE), _F)
    for first in range(0, count, _TILE):
        n = min(_TILE, count - first)
        for p in range(n):
            at = np.uint64(first + p)
            tile[_X * _TILE + p], tile[_Y * _TILE + p] = points[at, 0], points[at, 1]
            tile[_PRIOR * _TILE + p], tile[_SIGMA * _TILE + p] = prior[at], sigma[at]
            tile[_VALUE * _TILE + p] = start[at]
        _undistort(tile, n, optics[0], shutters[0])
        for e in range(edge_count):
            _load_matches(matches[e, first : first + n].reshape(-1), n, targets[e])
            _undistort(targets[e], n, optics[e + 1], shutters[e + 1])
            _undistort_whiteners(targets[e], n, optics[e + 1])

        for step in range(depth_steps + 1):
            _update_depths(tile, n, step > 0)
            total = 0.0
            for e in range(edge_count):
                inv_sigma = _F(1 / sigma_scale)
                total += _reproject(tile, targets[e], n, poses[e], optics[0], optics[e + 1], inv_sigma, tolerance)
        cost[0] += total
        cauchy_product = 1.0
        for p in range(n):
            at = np.uint64(first + p)
            depths[at], information[at] = tile[_VALUE * _TILE + p], tile[_INFORMATION * _TILE + p]
            cauchy_product *= tile[_CAUCHY * _TILE + p]
            if p % 16 == 15 or p == n - 1:  # one logarithm per point would dominate the run time
                cost[1], cauchy_product = cost[1] + PRIOR_STRENGTH * np.log(cauchy_product), 1.0
        for e in range(edge_count):
            for p in range(n):
                match_weights[e, np.uint64(first + p)] = targets[e, _WEIGHT * _TILE + p]

        if unknowns:
            _add_gradient(tile, targets, n, poses, optics, basis, first, _F(1 / sigma_scale), gradient)
        if first < len(weights):
            sampled = weights[first : first + n]
            _add_hessian(tile, targets, sampled, poses, optics, basis, first, _F(1 / sigma_scale), hessian)
    for i in range(unknowns):
        for j in range(i):
            hessian[j, i] = hessian[i, j]
    return hessian, gradient, depths, information, match_weights, cost


@kernel
def _load_matches(flat: np.ndarray, n: int, target: np.ndarray) -> None:
    for p in range(n):
        target[_X * _TILE + p], target[_Y * _TILE + p] = flat[5 * p], flat[5 * p + 1]
        target[_A * _TILE + p], target[_B * _TILE + p] = flat[5 * p + 2], flat[5 * p + 3]
        target[_C * _TILE + p] = flat[5 * p + 4]


@kernel
def _undistort(tile: np.ndarray, n: int, optics: np.ndarray, shutter: np.ndarray) -> None:
    """Convert pixels in place to offsets from the principal point of a global-shutter pinhole camera.

    Also store their derivatives by readout time (drift), the magnification (gain), and minus the derivative of its
    logarithm by distortion (gain slope).
    """
    centre_x, centre_y, readout, distortion, radius_scale = optics[2], optics[3], optics[4], optics[5], optics[6]
    a, b, c, d, e, f = shutter[0, 0], shutter[0, 1], shutter[0, 2], shutter[1, 0], shutter[1, 1], shutter[1, 2]
    delay_x, delay_y = shutter[2, 0], shutter[2, 1]
    for p in range(n):
        x, y = tile[_X * _TILE + p] - centre_x, tile[_Y * _TILE + p] - centre_y
        delay, squared_radius = delay_x * x + delay_y * y, (x * x + y * y) * radius_scale
        drift_x, drift_y = delay * (a * x + b * y + c), delay * (d * x + e * y + f)
        gain = min(_F(1) / max(_F(1) + distortion * squared_radius, _F(1e-6)), _MAX_GAIN)
        tile[_X * _TILE + p], tile[_Y * _TILE + p] = gain * (x - readout * drift_x), gain * (y - readout * drift_y)
        tile[_DRIFT_X * _TILE + p], tile[_DRIFT_Y * _TILE + p] = -gain * drift_x, -gain * drift_y
        tile[_GAIN * _TILE + p] = gain
        tile[_GAIN_SLOPE * _TILE + p] = gain * squared_radius if gain < _MAX_GAIN else _F(0)


@scalar_kernel
def _compute_radial_slope(gain: np.float32, radius_scale: np.float32) -> np.float32:
    """Return how much more distortion scales a radial error than a tangential one, per squared undistorted radius."""
    return _F(2) * radius_scale / max(_F(2) * gain - _F(1), _F(0.1)) if gain < _MAX_GAIN else _F(0)


@kernel
def _undistort_whiteners(target: np.ndarray, n: int, optics: np.ndarray) -> None:
    """Multiply each whitener by the distortion's Jacobian, so that errors are measured in the original image.

    Otherwise a coefficient that shrinks the undistorted image would lower the cost of any matches.
    """
    distortion, radius_scale = optics[5], optics[6]
    for p in range(n):
        x, y, gain = target[_X * _TILE + p], target[_Y * _TILE + p], target[_GAIN * _TILE + p]
        inv_gain = _F(1) / gain
        a, b = inv_gain * target[_A * _TILE + p], inv_gain * target[_B * _TILE + p]
        c, radial = inv_gain * target[_C * _TILE + p], distortion * inv_gain * _compute_radial_slope(gain, radius_scale)
        first, second = radial * (a * x + b * y), radial * c * y
        a, b, lower, c = a + first * x, b + first * y, second * x, c + second * y
        # A Givens rotation makes the product upper triangular again.
        norm = np.sqrt(a * a + lower * lower)
        inv_norm = _F(1) / max(norm, _F(1e-12))
        target[_A * _TILE + p], target[_B * _TILE + p] = norm, (a * b + lower * c) * inv_norm
        target[_C * _TILE + p] = (a * c - b * lower) * inv_norm


@scalar_kernel
def _compute_exp(x: np.float32) -> np.float32:
    """Unlike `np.exp`, this vectorises. It is accurate to 1e-6 for `x` between -8 and 8."""
    x *= _F(1 / 16)
    rest = _F(1 / 24) + x * (_F(1 / 120) + x * (_F(1 / 720) + x * _F(1 / 5040)))
    expm1 = x * (_F(1) + x * (_F(1 / 2) + x * (_F(1 / 6) + x * rest)))
    for _ in range(2):
        expm1 *= _F(2) + expm1
    root = (_F(1) + expm1) * (_F(1) + expm1)
    return root * root


@kernel
def _update_depths(tile: np.ndarray, n: int, take_step: bool) -> None:
    """Step each log inverse depth if `take_step`, then reset its equation to the prior's contribution."""
    for p in range(n * take_step):
        # Pixels move in proportion to inverse depth, not its logarithm, so the step is taken there.
        step = tile[_GRADIENT * _TILE + p] / (tile[_INFORMATION * _TILE + p] + tile[_PRECISION * _TILE + p])
        factor, prior = min(max(_F(1) - step, _F(0.3)), _F(4)), tile[_PRIOR * _TILE + p]
        ratio = (factor - _F(1)) / (factor + _F(1))
        logarithm = ratio * (_F(2) + ratio * ratio * (_F(2 / 3) + ratio * ratio * _F(2 / 5)))
        value = tile[_VALUE * _TILE + p] + logarithm
        tile[_VALUE * _TILE + p] = min(max(value, prior - _MAX_PRIOR_OFFSET), prior + _MAX_PRIOR_OFFSET)
    for p in range(n):
        value, inv_sigma = tile[_VALUE * _TILE + p], _F(1) / tile[_SIGMA * _TILE + p]
        error = value - tile[_PRIOR * _TILE + p]
        # Cauchy loss: a wrong prior is downweighted, but never to 0.
        cauchy = _F(1) + error * inv_sigma * error * inv_sigma
        precision = _F(PRIOR_STRENGTH) * inv_sigma * inv_sigma / cauchy
        tile[_INVERSE_DEPTH * _TILE + p] = _compute_exp(min(max(value, _F(-16)), _F(16)))
        tile[_CAUCHY * _TILE + p], tile[_PRECISION * _TILE + p] = cauchy, precision
        tile[_INFORMATION * _TILE + p], tile[_GRADIENT * _TILE + p] = _F(0), precision * error


@scalar_kernel
def _apply_row(row: tuple[np.float32, ...], x: np.float32, y: np.float32, rho: np.float32) -> np.float32:
    return row[0] * x + row[1] * y + row[2] + row[3] * rho


@kernel
def _get_pixel_row(pose: np.ndarray, row: int, source: np.ndarray) -> tuple[np.float32, ...]:
    """Return a row of `pose`, divided by the `source` focal lengths so that it applies to pixel offsets."""
    return pose[row, 0] / source[0], pose[row, 1] / source[1], pose[row, 2], pose[row, 3]


@kernel
def _reproject(
    tile: np.ndarray,
    target: np.ndarray,
    n: int,
    pose: np.ndarray,
    source: np.ndarray,
    optics: np.ndarray,
    inv_sigma: np.float32,
    tolerance: float,
) -> np.float32:
    """Store the weighted errors in one target and their derivatives by log inverse depth, and return their cost."""
    to_x, to_y, to_z = _get_pixel_row(pose, 0, source), _get_pixel_row(pose, 1, source), _get_pixel_row(pose, 2, source)
    fx, fy, max_cost, cost = optics[0], optics[1], _F(tolerance * tolerance), _F(0)
    for p in range(n):
        x, y, rho = tile[_X * _TILE + p], tile[_Y * _TILE + p], tile[_INVERSE_DEPTH * _TILE + p]
        z = _apply_row(to_z, x, y, rho)
        inv_z = _F(1) / max(z, _MIN_Z)
        u, v = _apply_row(to_x, x, y, rho) * inv_z, _apply_row(to_y, x, y, rho) * inv_z
        a, b = inv_sigma * target[_A * _TILE + p], inv_sigma * target[_B * _TILE + p]
        c = inv_sigma * target[_C * _TILE + p]
        delta_x, delta_y = fx * u - target[_X * _TILE + p], fy * v - target[_Y * _TILE + p]
        error_x, error_y = a * delta_x + b * delta_y, c * delta_y
        # Geman-McClure loss, which is bounded by `max_cost`.
        squared = error_x * error_x + error_y * error_y
        weight = max_cost / (max_cost + squared) if (a != 0) & (z >= _MIN_Z) else _F(0)
        cost += max_cost if (a != 0) & (z < _MIN_Z) else squared * weight
        shift_x = fx * rho * inv_z * weight * (to_x[3] - u * to_z[3])
        shift_y = fy * rho * inv_z * weight * (to_y[3] - v * to_z[3])
        by_depth_x, by_depth_y = a * shift_x + b * shift_y, c * shift_y
        target[_WEIGHT * _TILE + p] = weight
        target[_ERROR_X * _TILE + p], target[_ERROR_Y * _TILE + p] = weight * error_x, weight * error_y
        target[_BY_DEPTH_X * _TILE + p], target[_BY_DEPTH_Y * _TILE + p] = by_depth_x, by_depth_y
        tile[_INFORMATION * _TILE + p] += by_depth_x * by_depth_x + by_depth_y * by_depth_y
        tile[_GRADIENT * _TILE + p] += weight * (by_depth_x * error_x + by_depth_y * error_y)
    return cost


@kernel
def _differentiate(
    tile: np.ndarray,
    target: np.ndarray,
    n: int,
    pose: np.ndarray,
    source: np.ndarray,
    optics: np.ndarray,
    inv_sigma: np.float32,
) -> None:
    """Store the Jacobian, by an edge's unknowns, of the `_MIX_*` combination of each match's two weighted errors."""
    to_x, to_y, to_z = _get_pixel_row(pose, 0, source), _get_pixel_row(pose, 1, source), _get_pixel_row(pose, 2, source)
    fx, fy, radius_scale = optics[0], optics[1], optics[6]
    target_slope, source_slope = _F(2) * optics[5] * radius_scale, _F(2) * source[5] * source[6]
    for p in range(n):
        mix_x, mix_y, gain = tile[_MIX_X * _TILE + p], tile[_MIX_Y * _TILE + p], target[_GAIN * _TILE + p]
        scale = target[_WEIGHT * _TILE + p] * inv_sigma
        along_x = scale * mix_x * target[_A * _TILE + p]
        along_y = scale * (mix_x * target[_B * _TILE + p] + mix_y * target[_C * _TILE + p])
        error = mix_x * target[_ERROR_X * _TILE + p] + mix_y * target[_ERROR_Y * _TILE + p]
        source_x, source_y, rho = tile[_X * _TILE + p], tile[_Y * _TILE + p], tile[_INVERSE_DEPTH * _TILE + p]
        x, y = _apply_row(to_x, source_x, source_y, rho), _apply_row(to_y, source_x, source_y, rho)
        z = max(_apply_row(to_z, source_x, source_y, rho), _MIN_Z)
        # Derivatives by the point in the target camera, then by its pixel in the source.
        dx, dy = along_x * fx / z, along_y * fy / z
        dz = -(dx * x + dy * y) / z
        by_x, by_y = dx * to_x[0] + dy * to_y[0] + dz * to_z[0], dx * to_x[1] + dy * to_y[1] + dz * to_z[1]
        radial, source_gain = by_x * source_x + by_y * source_y, tile[_GAIN * _TILE + p]
        target_x, target_y = target[_X * _TILE + p], target[_Y * _TILE + p]
        target_radial = along_x * target_x + along_y * target_y
        radial_error = (fx * x / z - target_x) * target_x + (fy * y / z - target_y) * target_y
        by_whitener = target_radial * radial_error * _compute_radial_slope(gain, radius_scale)
        at = _JACOBIAN * _TILE + p
        tile[at], tile[at + _TILE], tile[at + 2 * _TILE] = rho * dx, rho * dy, rho * dz
        tile[at + 3 * _TILE], tile[at + 4 * _TILE] = y * dz - z * dy, z * dx - x * dz
        tile[at + 5 * _TILE], tile[at + 6 * _TILE] = x * dy - y * dx, dx * x + dy * y
        # Moving the principal point also changes each pixel's distorted radius.
        target_shift, source_shift = target_slope * target_radial, source_slope * radial
        tile[at + 7 * _TILE] = along_x * gain - target_shift * target_x
        tile[at + 8 * _TILE] = along_y * gain - target_shift * target_y
        tile[at + 9 * _TILE] = -along_x * target[_DRIFT_X * _TILE + p] - along_y * target[_DRIFT_Y * _TILE + p]
        tile[at + 10 * _TILE] = (error + target_radial) * target[_GAIN_SLOPE * _TILE + p] + by_whitener
        tile[at + 11 * _TILE], tile[at + 12 * _TILE] = dy * y, -radial
        tile[at + 13 * _TILE] = source_shift * source_x - by_x * source_gain
        tile[at + 14 * _TILE] = source_shift * source_y - by_y * source_gain
        tile[at + 15 * _TILE] = by_x * tile[_DRIFT_X * _TILE + p] + by_y * tile[_DRIFT_Y * _TILE + p]
        tile[at + 16 * _TILE], tile[at + 17 * _TILE] = -radial * tile[_GAIN_SLOPE * _TILE + p], -by_y * source_y


@scalar_kernel
def _get_unknown_index(term: int, edge: int, edge_count: int) -> int:
    return edge * TARGET_TERMS + term if term < TARGET_TERMS else (edge_count - 1) * TARGET_TERMS + term


@kernel
def _add_gradient(
    tile: np.ndarray,
    targets: np.ndarray,
    n: int,
    poses: np.ndarray,
    optics: np.ndarray,
    basis: np.ndarray,
    first: int,
    inv_sigma: np.float32,
    gradient: np.ndarray,
) -> None:
    """Accumulate `gradient` from the errors predicted after one more depth step, which eliminates the depths."""
    edge_count = len(poses)
    for p in range(n):
        tile[_STEP * _TILE + p] = tile[_GRADIENT * _TILE + p] / (
            tile[_INFORMATION * _TILE + p] + tile[_PRECISION * _TILE + p]
        )
    for e in range(edge_count):
        target = targets[e]
        for p in range(n):
            step = tile[_STEP * _TILE + p]
            tile[_MIX_X * _TILE + p] = target[_ERROR_X * _TILE + p] - step * target[_BY_DEPTH_X * _TILE + p]
            tile[_MIX_Y * _TILE + p] = target[_ERROR_Y * _TILE + p] - step * target[_BY_DEPTH_Y * _TILE + p]
        _differentiate(tile, target, n, poses[e], optics[0], optics[e + 1], inv_sigma)
        for term in range(EDGE_TERMS):
            total = _F(0)
            for p in range(n):
                total += tile[np.uint64((_JACOBIAN + term) * _TILE + p)]
            gradient[_get_unknown_index(term, e, edge_count)] += total
    for term in range(len(basis)):
        total = _F(0)
        for p in range(n):
            error = tile[_VALUE * _TILE + p] - tile[_PRIOR * _TILE + p] - tile[_STEP * _TILE + p]
            total += tile[_PRECISION * _TILE + p] * error * basis[term, np.uint64(first + p)]
        gradient[len(gradient) - len(basis) + term] -= total


@kernel
def _add_hessian(
    tile: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    poses: np.ndarray,
    optics: np.ndarray,
    basis: np.ndarray,
    first: int,
    inv_sigma: np.float32,
    hessian: np.ndarray,
) -> None:
    """Accumulate the lower triangle of `hessian`, with the depths eliminated by the Schur complement."""
    edge_count, n, unknowns = len(poses), len(weights), len(hessian)
    rows, block = np.empty((EDGE_TERMS, 2 * _TILE)), np.empty((EDGE_TERMS, EDGE_TERMS))
    coupling, roots, diagonal = np.zeros((unknowns, _TILE)), np.empty(n), np.empty(n)
    for p in range(n):
        roots[p], diagonal[p] = np.sqrt(weights[p]), tile[_PRECISION * _TILE + p]
    for e in range(edge_count):
        for axis in range(2):
            by_depth = targets[e, (_BY_DEPTH_X + axis) * _TILE :]
            for p in range(n):
                tile[_MIX_X * _TILE + p], tile[_MIX_Y * _TILE + p] = 1 - axis, axis
                diagonal[p] += np.float64(by_depth[p]) * by_depth[p]
            _differentiate(tile, targets[e], n, poses[e], optics[0], optics[e + 1], inv_sigma)
            for term in range(EDGE_TERMS):
                coupled = np.uint64(_get_unknown_index(term, e, edge_count))
                for p in range(n):
                    slope = roots[p] * tile[np.uint64((_JACOBIAN + term) * _TILE + p)]
                    rows[term, np.uint64(axis * n + p)] = slope
                    coupling[coupled, p] += slope * by_depth[p]
        for i in range(EDGE_TERMS):
            for j in range(EDGE_TERMS):
                block[i, j] = 0
        _add_products(rows, 2 * n, 1.0, block)
        for i in range(EDGE_TERMS):
            for j in range(i + 1):
                hessian[_get_unknown_index(i, e, edge_count), _get_unknown_index(j, e, edge_count)] += block[i, j]
    for term in range(len(basis)):
        unknown = unknowns - len(basis) + term
        for p in range(n):
            coupling[unknown, p] = -roots[p] * tile[_PRECISION * _TILE + p] * basis[term, np.uint64(first + p)]
        for other in range(term + 1):
            total = 0.0
            for p in range(n):
                total += coupling[unknown, p] * roots[p] * basis[other, np.uint64(first + p)]
            hessian[unknown, unknown - term + other] -= total
    for p in range(n):
        diagonal[p] = 1 / np.sqrt(diagonal[p])
    for row in range(unknowns):
        for p in range(n):
            coupling[row, p] *= diagonal[p]
    _add_products(coupling, n, -1.0, hessian)


@kernel
def _add_products(rows: Float64[np.ndarray, "even N"], n: int, sign: float, total: np.ndarray) -> None:
    """Add `sign * rows @ rows.T` to the lower triangle of `total`, in 2x2 blocks because loads dominate."""
    for i in range(len(rows) // 2):
        for j in range(i + 1):
            a = b = c = d = 0.0
            for p in range(n):
                a += rows[2 * i, p] * rows[2 * j, p]
                b += rows[2 * i, p] * rows[2 * j + 1, p]
                c += rows[2 * i + 1, p] * rows[2 * j, p]
                d += rows[2 * i + 1, p] * rows[2 * j + 1, p]
            total[2 * i, 2 * j] += sign * a
            total[2 * i, 2 * j + 1] += sign * b
            total[2 * i + 1, 2 * j] += sign * c
            total[2 * i + 1, 2 * j + 1] += sign * d
