"""Similarity alignment between reconstructions."""

from dataclasses import dataclass, field

import numpy as np

from ugg4d.geometry.poses import make_poses, project_to_rotation
from ugg4d.runtime.array_types import Float, Points, Poses


@dataclass(frozen=True)
class Similarity:
    """x -> scale * rotation @ x + translation."""

    scale: float = 1.0
    rotation: Float[np.ndarray, "3 3"] = field(default_factory=lambda: np.eye(3))
    translation: Float[np.ndarray, "3"] = field(default_factory=lambda: np.zeros(3))

    def transform_points(self, points: Points) -> Points:
        return self.scale * points @ self.rotation.T + self.translation

    def transform_poses(self, c2w: Poses) -> Poses:
        return make_poses(self.rotation @ c2w[..., :3, :3], self.transform_points(c2w[..., :3, 3]))

    def invert(self) -> "Similarity":
        return Similarity(1 / self.scale, self.rotation.T, -self.rotation.T @ self.translation / self.scale)


def align_points(source: Points, target: Points) -> Similarity:
    """Fit the least-squares similarity (Umeyama 1991). Its scale is 0 if all `source` points coincide."""
    a, b = source - source.mean(0), target - target.mean(0)
    rotation = project_to_rotation(b.T @ a)
    sum_of_squares = np.square(a).sum()
    scale = float((b * (a @ rotation.T)).sum() / sum_of_squares) if sum_of_squares > 0 else 0.0
    return Similarity(scale, rotation, target.mean(0) - scale * rotation @ source.mean(0))


def align_poses(source_c2w: Poses, target_c2w: Poses, scale: float) -> Similarity:
    """Fit a similarity with the given `scale` between two pose sets of the same cameras.

    The rotation comes from the orientations, so a single camera, a static one or a straight path suffices.
    """
    rotation = project_to_rotation((target_c2w[:, :3, :3] @ source_c2w[:, :3, :3].swapaxes(1, 2)).sum(0))
    source, target = source_c2w[:, :3, 3].mean(0), target_c2w[:, :3, 3].mean(0)
    return Similarity(scale, rotation, target - scale * rotation @ source)


def compute_path_radius(c2w: Poses) -> float:
    """Return the RMS distance of the camera centres from their mean; exactly 0 if they coincide."""
    offsets = c2w[:, :3, 3] - c2w[0, :3, 3]
    return float(np.sqrt(offsets.var(0).sum()))


def compute_path_discrepancy(source_c2w: Poses, target_c2w: Poses) -> float:
    """Return the RMS distance between the two aligned camera paths, as a fraction of the target's radius."""
    if (radius := compute_path_radius(target_c2w)) < 1e-9 or len(source_c2w) < 3:
        return 0.0
    source, target = source_c2w[:, :3, 3], target_c2w[:, :3, 3]
    residuals = align_points(source, target).transform_points(source) - target
    return float(np.sqrt(np.square(residuals).sum(1).mean())) / radius


def compute_depth_ratio(source: np.ndarray, target: np.ndarray) -> float:
    """Return the median of `target` / `source` over the pixels valid in both; 1 if there are none."""
    valid = (source > 0) & (target > 0)
    return float(np.median(target[valid] / source[valid])) if valid.any() else 1.0
