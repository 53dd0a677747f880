"""Intrinsics and rotations fitted to per-pixel ray directions."""

from typing import Literal

import numpy as np
from einops import rearrange

from ugg4d.geometry.poses import Rotations, normalise_vectors, project_to_rotation
from ugg4d.geometry.projection import compute_pixel_rays, make_intrinsics
from ugg4d.runtime.array_types import Float, Intrinsics, Pixels, Points, Series, Size

CameraModel = Literal["centred", "pinhole", "skewed"]
"""The free parameters: one focal length; two and the principal point; those and the skew."""

type Directions = Float[np.ndarray, "T N 3"]

_FOCAL_RANGE = (0.04, 10.0)  # in image sides
_OUTLIER_CHORD = 0.05
_SOFT_L1_SCALE = 0.035
_MAX_ITERATIONS, _TOLERANCE = 25, 1e-6
_MAX_STEP, _DAMPING, _DIFFERENCE_STEP = 0.5, 1e-6, 1e-7


def fit_rotations_and_intrinsics(
    directions: Directions, pixels: Pixels, size: Size, *, camera_model: CameraModel, shared: bool
) -> tuple[Rotations, Intrinsics]:
    """Fit camera-to-world rotations and intrinsics [T,3,3] that map `pixels` [N,2] to unit `directions`."""
    if camera_model == "centred":
        groups = [directions] if shared else directions[:, None]
        intrinsics = np.stack([make_intrinsics(_search_focal(group, pixels, size), size) for group in groups])
    else:
        intrinsics = _estimate_intrinsics_dlt(directions, pixels, size)
        if shared:
            start = np.median(intrinsics, axis=0)
            intrinsics = _refine_intrinsics(start, directions, pixels, size, skewed=camera_model == "skewed")[None]
        elif camera_model == "pinhole":
            intrinsics[:, 0, 1] = 0
    local = np.stack([_compute_unit_rays(pixels, matrix) for matrix in intrinsics])
    return _fit_rotations(local, directions), np.broadcast_to(intrinsics, (len(directions), 3, 3)).copy()


def _compute_unit_rays(pixels: Pixels, intrinsics: Intrinsics) -> Points:
    return normalise_vectors(compute_pixel_rays(pixels, intrinsics))


def _fit_rotations(local: Points, directions: Directions) -> Rotations:
    """Run iteratively reweighted Kabsch from the camera-frame rays `local` to `directions`."""
    weight = np.ones((*directions.shape[:2], 1))
    for _ in range(3):
        rotation, _, weight = _reweight_rotations(local, directions, weight)
    return rotation


def _reweight_rotations(
    local: Points, directions: Directions, weight: Float[np.ndarray, "T N 1"]
) -> tuple[Rotations, Directions, Float[np.ndarray, "T N 1"]]:
    """Run one round of weighted Kabsch. Return the rotations, the residuals and the next round's Huber weights."""
    rotation = project_to_rotation((directions * weight).swapaxes(1, 2) @ local)
    residual = local @ rotation.swapaxes(1, 2) - directions
    chord = np.sqrt(np.square(residual) @ np.ones((3, 1)))
    return rotation, residual, _OUTLIER_CHORD / chord.clip(_OUTLIER_CHORD)


def _search_focal(directions: Directions, pixels: Pixels, size: Size) -> float:
    """Run a coarse-to-fine grid search. The optimal rotation's score is a sum of singular values."""

    def compute_scores(focals: Series) -> Series:
        local = np.stack([_compute_unit_rays(pixels, make_intrinsics(focal, size)) for focal in focals])
        return np.linalg.svd(directions.swapaxes(1, 2) @ local[:, None], compute_uv=False).sum((1, 2))

    low, high = np.multiply(_FOCAL_RANGE, max(size))
    for _ in range(7):
        focals = np.geomspace(low, high, 13)
        best = int(compute_scores(focals).argmax())
        low, high = focals[max(best - 1, 0)], focals[min(best + 1, len(focals) - 1)]
    return float(focals[best])


def _estimate_intrinsics_dlt(directions: Directions, pixels: Pixels, size: Size) -> Intrinsics:
    """Recover each frame's K by RQ decomposition of the homography K R^T from `directions` to `pixels`."""
    conditioner = make_intrinsics(max(size), size)
    points = compute_pixel_rays(pixels, conditioner)
    constraints = np.eye(3)[:2] - points[:, :2, None] * [0, 0, 1]
    # A pixel's two DLT rows are the Kronecker product of `constraints` and its direction.
    pixel_terms = (constraints.swapaxes(1, 2) @ constraints).reshape(-1, 9)
    direction_terms = (directions[..., None] * directions[..., None, :]).reshape(len(directions), -1, 9)
    normal = rearrange(pixel_terms.T @ direction_terms, "t (i j) (k l) -> t (i k) (j l)", i=3, k=3)
    homography = np.linalg.eigh(normal)[1][..., 0].reshape(-1, 3, 3)
    upper = np.linalg.qr(homography[:, ::-1].swapaxes(1, 2), mode="r").swapaxes(1, 2)[:, ::-1, ::-1]
    diagonal = np.diagonal(upper, axis1=1, axis2=2)
    is_singular = np.abs(diagonal).min(1) < 1e-6
    upper = np.where(is_singular[:, None, None], np.eye(3), upper * np.sign(diagonal)[:, None])
    return conditioner @ (upper / upper[:, 2:, 2:])


def _refine_intrinsics(start: Intrinsics, rays: Directions, pixels: Pixels, size: Size, skewed: bool) -> Intrinsics:
    """Return the shared K that minimises the soft-L1 error of `rays`, by Gauss-Newton with the rotations eliminated.

    The parameters are log fx, log fy, cx, cy and the skew, in image sides.
    """
    to_pixels, parameter_count = np.diag([*size, 1.0]), 5 if skewed else 4

    def unpack(values: Series) -> Intrinsics:
        skew = values[4] if skewed else 0
        return to_pixels @ [[np.exp(values[0]), skew, values[2]], [0, np.exp(values[1]), values[3]], [0, 0, 1]]

    relative = np.linalg.solve(to_pixels, start)
    low, high = np.array([np.log(_FOCAL_RANGE), np.log(_FOCAL_RANGE), (-1, 2), (-1, 2), (-1, 1)])[:parameter_count].T
    values = np.r_[np.log(np.diag(relative)[:2]), relative[:2, 2], relative[0, 1]][:parameter_count].clip(low, high)
    weight = np.ones((*rays.shape[:2], 1))
    for _ in range(_MAX_ITERATIONS):
        local, *shifted = (
            _compute_unit_rays(pixels, unpack(values + offset))
            for offset in _DIFFERENCE_STEP * np.eye(parameter_count + 1, parameter_count, -1)
        )
        rotation, residual, weight = _reweight_rotations(local, rays, weight)
        columns = [*np.cross(np.eye(3)[:, None], local), *(np.array(shifted) - local) / _DIFFERENCE_STEP]
        influence = (residual / np.sqrt(1 + np.square(residual / _SOFT_L1_SCALE))) @ rotation
        step = _solve_reduced_step(np.stack(columns, -1), influence, weight)
        previous, values = values, (values + step.clip(-_MAX_STEP, _MAX_STEP)).clip(low, high)
        if np.abs(values - previous).max() < _TOLERANCE:
            break
    return unpack(values)


def _solve_reduced_step(
    jacobian: Float[np.ndarray, "N 3 3+P"], influence: Directions, weight: Float[np.ndarray, "T N 1"]
) -> Float[np.ndarray, " P"]:
    """Return the step of the P shared parameters, by the Schur complement of each frame's three rotation angles.

    `jacobian` and `influence`, the loss's derivative, are in the camera's frame, where all frames share one Jacobian.
    """
    column_count = jacobian.shape[2]
    products = (jacobian.swapaxes(1, 2) @ jacobian).reshape(len(jacobian), -1)
    hessian = (weight[..., 0] @ products).reshape(-1, column_count, column_count) + _DAMPING * np.eye(column_count)
    gradient = influence.reshape(len(influence), -1) @ jacobian.reshape(-1, column_count)
    system = np.concatenate([hessian, gradient[..., None]], 2)
    reduced = (system[:, 3:, 3:] - system[:, 3:, :3] @ np.linalg.solve(system[:, :3, :3], system[:, :3, 3:])).sum(0)
    return -np.linalg.solve(reduced[:, :-1], reduced[:, -1])
