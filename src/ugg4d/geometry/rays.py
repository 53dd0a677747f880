"""Conversion between cameras and Plücker ray maps."""

import numpy as np
from einops import rearrange

from ugg4d.geometry.intrinsics_fit import CameraModel, fit_rotations_and_intrinsics
from ugg4d.geometry.poses import make_poses, normalise_vectors
from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.runtime.array_types import Float, Intrinsics, Points, Poses, Size
from ugg4d.runtime.arrays import Array, get_namespace, to_numpy

_INTRINSICS_RAY_COUNT = 600


def compute_ray_maps(
    c2w: Float[Array, "*T 4 4"], intrinsics: Float[Array, "*T 3 3"], size: Size, grid: Size
) -> Float[Array, "*T 6 h w"]:
    """Return unit directions, then moments, at the centres of `grid` cells over an image of `size`."""
    xp, k = get_namespace(c2w), intrinsics[..., None, None]
    x, y = ((xp.arange(grid[i], dtype=c2w.dtype, device=c2w.device) + 0.5) * size[i] / grid[i] for i in (0, 1))
    x = (x - k[..., 0, 2, :, :]) / k[..., 0, 0, :, :]
    y = (y[:, None] - k[..., 1, 2, :, :]) / k[..., 1, 1, :, :]
    inverse_norm = (x * x + y * y + 1) ** -0.5
    local = xp.stack([x * inverse_norm, y * inverse_norm, inverse_norm], -3)
    direction = xp.einsum("...ij,...jhw->...ihw", c2w[..., :3, :3], local)
    moment = xp.linalg.cross(c2w[..., :3, 3, None, None], direction, axis=-3)
    return xp.concatenate([direction, moment], -3)


def fit_cameras_to_rays(
    rays: Float[np.ndarray, "T 6 h w"], size: Size, *, camera_model: CameraModel = "pinhole", shared: bool = True
) -> tuple[Poses, Intrinsics]:
    """Fit cameras to noisy ray maps, with `shared` or per-frame intrinsics."""
    grid = (rays.shape[3], rays.shape[2])
    pixels = make_pixel_centres(grid).reshape(-1, 2).astype(float) * np.divide(size, grid)
    direction, moment = _split_rays(rays)
    rotation, k = fit_rotations_and_intrinsics(direction, pixels, size, camera_model=camera_model, shared=shared)
    return make_poses(rotation, compute_ray_origins(direction, moment)), k


def fit_cameras_to_dense_rays(rays: Float[Array, "T 6 H W"], *, shared: bool = True) -> tuple[Poses, Intrinsics]:
    """Fit per-pixel rays as the paper's code does: centres from all rays, skewed intrinsics from a subset."""
    height, width = rays.shape[2:]
    rows = max(2, round((_INTRINSICS_RAY_COUNT * height / width) ** 0.5))
    y = np.linspace(0, height - 1, rows).round().astype(int)
    x = np.linspace(0, width - 1, max(2, _INTRINSICS_RAY_COUNT // rows)).round().astype(int)
    subset = (y[:, None] * width + x).ravel()
    centres, directions = [], []
    for frame in rays:
        direction, moment = _split_rays(to_numpy(frame[None]))
        centres.append(compute_ray_origins(direction, moment)[0])
        directions.append(direction[0, subset])
    size = (width, height)
    pixels = make_pixel_centres(size).reshape(-1, 2)[subset].astype(float)
    rotation, k = fit_rotations_and_intrinsics(np.stack(directions), pixels, size, camera_model="skewed", shared=shared)
    return make_poses(rotation, np.stack(centres)), k


def compute_ray_origins(direction: Float[np.ndarray, "T N 3"], moment: Float[np.ndarray, "T N 3"]) -> Points:
    """Return the least-squares intersection of each frame's rays. `direction` must have unit length."""
    normal = direction.shape[1] * np.eye(3) - direction.swapaxes(1, 2) @ direction
    return (np.linalg.pinv(normal) @ np.cross(direction, moment).sum(1)[..., None])[..., 0]


def _split_rays(rays: Float[np.ndarray, "T 6 h w"]) -> tuple[Points, Points]:
    """Return unit directions and moments, each [T,N,3]."""
    direction, moment = rearrange(rays.astype(float), "t (part xyz) h w -> part t (h w) xyz", part=2)
    return normalise_vectors(direction), moment
