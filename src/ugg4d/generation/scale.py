"""Select the scene's scale relative to the camera path. Every other length in a job derives from it."""

from dataclasses import dataclass

import numpy as np

from ugg4d.findings import Finding
from ugg4d.generation.input_geometry import InputGeometry
from ugg4d.geometry.camera_paths import compute_parallax_angle
from ugg4d.geometry.projection import compute_median_depth
from ugg4d.geometry.rays import compute_ray_origins
from ugg4d.observation import Observation, Units
from ugg4d.runtime.array_types import Poses

_DEFAULT_DEPTH_METRES = 3.0
"""The median depth of a casual photo."""
_MAX_BASELINE_RATIO = 0.4
"""The largest baseline assumed for a path of unknown scale, as a fraction of the scene depth."""


@dataclass(frozen=True)
class SceneScale:
    scene_depth: float | None = None
    """The first image's median depth in the result's units; None if the model predicts it."""
    units: Units = "relative"
    model_unit: float = 1.0
    """The length, in the result's units, that is passed to the model as 1."""
    findings: tuple[Finding, ...] = ()


def select_scale(observation: Observation, geometry: InputGeometry, requested_depth: float | None) -> SceneScale:
    """Select the scale. `requested_depth` is the caller's scene depth, used unless the images determine one."""
    units, estimated_depth = observation.units, geometry.scene_depth
    if units == "relative":
        depth = requested_depth or estimated_depth
        # A model may interpret lengths as metres, so a unitless path is rescaled to the default depth.
        return SceneScale(depth, "given" if requested_depth else units, depth / _DEFAULT_DEPTH_METRES if depth else 1.0)
    if estimated_depth and observation.take(list(observation.frames)).units != "relative":
        return SceneScale(estimated_depth, units)
    if requested_depth or observation.depth:
        return SceneScale(requested_depth or compute_median_depth(observation.depth.stack[0]), units)
    c2w = observation.c2w[observation.has_pose]
    min_depth = _DEFAULT_DEPTH_METRES if observation.metric else 1.0
    assumed_depth = _estimate_convergence_distance(c2w) or max(
        min_depth, compute_parallax_angle(c2w, 1.0) / _MAX_BASELINE_RATIO
    )
    message = (
        "one viewpoint cannot determine the cameras' scale, so the scene's median depth is assumed to be "
        f"{assumed_depth:.3g} of their units; --scene-depth sets it"
    )
    return SceneScale(assumed_depth, units, findings=(Finding("scale-guessed", message),) if estimated_depth else ())


def _estimate_convergence_distance(c2w: Poses) -> float | None:
    """Return the distance from the first camera to the point where all optical axes meet; None if they do not."""
    centres, axes = c2w[:, :3, 3], c2w[:, :3, 2]
    if (axes @ axes[0]).min() > np.cos(np.radians(2)):
        return None
    offsets = compute_ray_origins(axes[None], np.cross(centres, axes)[None])[0] - centres
    axial, lateral = (offsets * axes).sum(1), np.linalg.norm(np.cross(offsets, axes), axis=1)
    return float(axial[0]) if (axial > 0).all() and (lateral < 0.1 * compute_parallax_angle(c2w, 1.0)).all() else None
