"""Two views determine a shared focal length, unless their axes meet at equal distances (Sturm 2001)."""

from dataclasses import replace

import numpy as np
import pytest

from tests.sfm.synthetic import make_synthetic_problem, replace_matches
from ugg4d.geometry.poses import make_poses, to_rotation_matrix
from ugg4d.matching.matches import Matches
from ugg4d.reconstruction.config import ValidationConfig
from ugg4d.reconstruction.validation import compute_verdict, validate_keyframes
from ugg4d.sfm.bundle.adjust import NormalEquations
from ugg4d.sfm.bundle.problem import HINT_FOCAL_WEIGHT
from ugg4d.sfm.reconstruction import Reconstruction


@pytest.mark.parametrize(
    ("axis_offset", "focal_weight", "verdict"), [(0, 10, "doubtful"), (0.4, 10, "good"), (0, HINT_FOCAL_WEIGHT, "good")]
)
def test_pair_is_doubtful_if_its_rotation_depends_on_predicted_focal_length(axis_offset, focal_weight, verdict):
    problem, truth, _ = make_synthetic_problem(2, point_count=400)
    rotations = np.stack([np.eye(3), to_rotation_matrix([0, 0.3, 0])])
    centres = (0, 0, 1.3) - 1.3 * rotations[:, :, 2] + np.outer([0, axis_offset], [0, 1, 0])
    truth = replace(truth, c2w=make_poses(rotations, centres))

    def project_matches(keyframe, other, matches):
        depth = np.exp(-truth.log_inverse_depth[keyframe])
        points = problem.get_camera(truth, keyframe).unproject(matches.source, depth)
        return Matches.from_points(matches.source, problem.get_camera(truth, other).project(points)[0], 0.2)

    model = replace(problem.intrinsics_model, log_focal=np.log([350, 350]), focal_weight=np.full(2, focal_weight))
    problem = replace_matches(replace(problem, intrinsics_model=model), project_matches, [(0, 1)])
    reconstruction = Reconstruction(problem, NormalEquations.linearise(problem, truth).solution, truth)
    validation = validate_keyframes(reconstruction, False, ValidationConfig())
    assert compute_verdict(validation.trusted, validation.findings) == verdict
    assert all("focal length is uncertain" in finding.message for finding in validation.findings)
