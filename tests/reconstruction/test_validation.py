"""The findings and trusted keyframes that follow from hand-made cross-validation results."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tests.reconstruction.findings import get_finding_codes
from tests.sfm.synthetic import make_synthetic_problem
from ugg4d import Observation
from ugg4d.geometry.poses import make_poses
from ugg4d.options import ReconstructOptions
from ugg4d.progress import Progress
from ugg4d.reconstruction.config import SolverConfig, ValidationConfig
from ugg4d.reconstruction.job import reconstruct
from ugg4d.reconstruction.validation import compute_verdict, find_occluded_outliers, validate_keyframes
from ugg4d.sfm.bundle.adjust import NormalEquations
from ugg4d.sfm.cross_validation import CrossValidation
from ugg4d.sfm.reconstruction import Reconstruction

KEYFRAMES = np.arange(8)
CONSISTENT = CrossValidation(
    error=np.full(8, 0.2),
    inlier_ratio=np.full(8, 0.95),
    components=np.zeros(8, int),
    weakly_connected=np.zeros(8, bool),
    disputed=np.zeros(8, bool),
    rotation_discrepancy=np.full(8, 0.1),
    path_discrepancy=0.01,
    focal_discrepancy=0.01,
    scale_drift=0.01,
    contradicted_pairs=[],
    content_changed=np.zeros(8, bool),
)
TWO_MOTIONS = {"contradicted_pairs": [(2, 4)], "inlier_ratio": np.where(KEYFRAMES == 3, 0.6, 0.95)}
DISSOLVE = {"content_changed": np.isin(KEYFRAMES, [2, 3])}


@pytest.fixture(scope="module")
def exact():
    problem, truth, _ = make_synthetic_problem()
    solution = replace(NormalEquations.linearise(problem, truth).solution, focal_information=1e6)
    return Reconstruction(problem, solution, truth)


@pytest.fixture
def validate(exact, monkeypatch):
    def validate_changes(changes, is_sequential=True, reconstruction=exact):
        monkeypatch.setattr("ugg4d.reconstruction.validation.cross_validate", lambda *_: replace(CONSISTENT, **changes))
        return validate_keyframes(reconstruction, is_sequential, ValidationConfig())

    return validate_changes


@pytest.mark.parametrize(
    ("changes", "expected", "verdict"),
    [
        ({}, [], "good"),
        ({"error": np.full(8, 1.2)}, [("poor-fit", ())], "doubtful"),
        ({"inlier_ratio": np.full(8, 0.4)}, [("poor-fit", ())], "doubtful"),
        ({"path_discrepancy": 0.1, "scale_drift": 0.2}, [("path-uncertain", ())], "doubtful"),
        ({"rotation_discrepancy": np.ones(8)}, [("path-uncertain", ())], "doubtful"),
        ({"scale_drift": 0.2}, [("scale-drift", ())], "doubtful"),
        ({"focal_discrepancy": 0.2}, [("focal-uncertain", ())], "good"),
        (DISSOLVE, [("view-replaced", (3,))], "doubtful"),
        ({"content_changed": KEYFRAMES == 2}, [], "good"),
        (TWO_MOTIONS, [("cycle-contradicted", (2, 3, 4))], "doubtful"),
        ({"contradicted_pairs": [(2, 4)]}, [], "good"),
        ({"error": np.full(8, 2.0)}, [], "failed"),
    ],
)
def test_cross_validation_determines_findings_and_verdict(validate, changes, expected, verdict):
    validation = validate(changes)
    assert [(finding.code, finding.frames) for finding in validation.findings] == expected
    assert compute_verdict(validation.trusted, validation.findings) == verdict


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"rotation_discrepancy": np.ones(8), "path_discrepancy": 0.0},
            "changes the cameras' rotations by 1.0 degrees:",
        ),
        ({"path_discrepancy": 0.1}, "changes the path by 10% of its size:"),
    ],
)
def test_uncertain_path_message_names_only_the_exceeded_limit(validate, changes, expected):
    assert expected in validate(changes).findings[0].message


def test_sequential_findings_do_not_apply_to_unordered_images(validate):
    assert validate({"scale_drift": 0.2} | TWO_MOTIONS | DISSOLVE, is_sequential=False).findings == []


def test_per_frame_principal_points_are_reported(validate, exact):
    problem = replace(exact.problem, intrinsics_model=replace(exact.problem.intrinsics_model, reframed=True))
    assert get_finding_codes(validate({}, reconstruction=replace(exact, problem=problem))) == ["reframed"]


@pytest.mark.parametrize(("median_masked_fraction", "expected"), [(0.0, [4]), (0.9, [])])
def test_rotation_outlier_is_flagged_only_during_brief_occlusion(median_masked_fraction, expected):
    degrees, masked_fractions = 5.0 * np.arange(12), np.full(12, median_masked_fraction)
    degrees[[4, 9]] += 8
    masked_fractions[3:6] = 0.8
    c2w = make_poses(Rotation.from_euler("y", degrees[:, None], degrees=True).as_matrix(), np.zeros((12, 3)))
    outliers = find_occluded_outliers(np.arange(12), c2w, masked_fractions, ValidationConfig().max_rotation_discrepancy)
    assert np.flatnonzero(outliers).tolist() == expected


@pytest.mark.parametrize(
    ("config", "verdict"),
    [(SolverConfig(), "good"), (SolverConfig(validation=ValidationConfig(max_error=0)), "failed")],
)
def test_solver_config_changes_verdict(nano, orbit, config, verdict):
    scene = reconstruct(lambda: nano.model, Observation(orbit.rgb[:3]), ReconstructOptions(), Progress(), config=config)
    assert scene.verdict == verdict
