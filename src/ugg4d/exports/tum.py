"""Export a TUM RGB-D trajectory: one camera-to-world pose per line."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from ugg4d.exports.summary import ExportSummary
from ugg4d.scene_data import SceneData


def write_tum(path: Path, scene: SceneData, shot: Sequence[int]) -> ExportSummary:
    c2w = scene.c2w[shot]
    xyzw = Rotation.from_matrix(c2w[:, :3, :3]).as_quat()
    rows = np.column_stack([scene.timestamps[shot], c2w[:, :3, 3], xyzw])
    # Given a name that ends in .gz, NumPy would compress.
    with path.open("w") as file:
        np.savetxt(file, rows, ["%.6f"] + 7 * ["%.12g"], header="timestamp tx ty tz qx qy qz qw")
    return ExportSummary(cameras=len(shot))
