"""Export the static surface as flat Gaussians, in the PLY layout of 3D Gaussian Splatting."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import logit

from ugg4d.exports.summary import ExportSummary
from ugg4d.io.ply import NORMAL, POSITION, write_elements
from ugg4d.progress import Progress
from ugg4d.scene_data import SceneData

_MAX_FACES = 120_000
"""Unsimplified, this face budget gives up to about a million vertices, and each becomes a Gaussian."""
_SIGMA_PER_SPACING, _NORMAL_SIGMA_RATIO = 0.75, 0.1
"""The tangential sigma divided by the vertex spacing, and the normal sigma divided by the tangential one."""
_OPACITY = 0.9
"""Opaque where a few Gaussians overlap, but below the range where the sigmoid's gradient vanishes in training."""
_SH_C0 = 0.5 / np.sqrt(np.pi)


def write_splat(path: Path, scene: SceneData, shot: Sequence[int], progress: Progress) -> ExportSummary:
    from ugg4d.exports.scan import Scan

    mesh, colours = Scan(scene, shot, progress).build_coloured_mesh(_MAX_FACES, simplify=False)
    count, normals = len(mesh.vertices), mesh.normals
    # The shortest rotation from z to the normal or its negation, which are equivalent for a disc.
    x, y, z = (normals * np.copysign(1, normals[:, 2:])).T
    wxyz = np.column_stack([1 + z, -y, x, np.zeros(count)]) / np.sqrt(2 + 2 * z)[:, None]
    sigmas = _SIGMA_PER_SPACING * np.outer(mesh.vertex_spacing, [1, 1, _NORMAL_SIGMA_RATIO])
    columns = {
        POSITION: mesh.vertices,
        NORMAL: normals,
        _join_property_names("f_dc", 3): (colours / 255 - 0.5) / _SH_C0,
        # Trainers require the spherical harmonics of degrees 1 to 3.
        _join_property_names("f_rest", 45): np.broadcast_to(np.float32(0), (count, 45)),
        "opacity": np.full(count, logit(_OPACITY)),
        _join_property_names("scale", 3): np.log(sigmas),
        _join_property_names("rot", 4): wxyz,
    }
    write_elements(path, columns)
    return ExportSummary(splats=count)


def _join_property_names(prefix: str, count: int) -> str:
    return " ".join(f"{prefix}_{index}" for index in range(count))
