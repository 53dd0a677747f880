"""Groups of keyframes, from hand-made counts of missing matches."""

import numpy as np
import pytest

from tests.sfm.synthetic import make_synthetic_problem
from ugg4d.sfm.missing_matches import MatchCounts, MissingMatchCounter
from ugg4d.sfm.repeated_structure import OverlapVerifier

SAME_GROUP, TWO_GROUPS = [0] * 6, [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("is_missing", "is_step_certain", "expected"),
    [
        pytest.param(lambda a, b: (a < 3) != (b < 3), False, TWO_GROUPS, id="two copies"),
        pytest.param(lambda a, b: (a < 3) != (b < 3), True, SAME_GROUP, id="video"),
        pytest.param(lambda a, b: b == 4, False, SAME_GROUP, id="blurred target"),
        pytest.param(lambda a, b: abs(a - b) > 1, False, SAME_GROUP, id="moving object"),
    ],
)
def test_only_mutually_missing_matches_in_closest_pair_separate_groups(
    is_missing, is_step_certain, expected, monkeypatch
):
    def count_solved_pairs(_, keyframe, selected):
        return {
            target: MatchCounts(1000 - 100 * abs(keyframe - target), 150 * is_missing(keyframe, target))
            for target in np.flatnonzero(selected).tolist()
        }

    monkeypatch.setattr(MissingMatchCounter, "count_solved_pairs", count_solved_pairs)
    verifier = OverlapVerifier(*make_synthetic_problem(6)[:2])
    assert verifier.group_keyframes(np.full(5, is_step_certain)).tolist() == expected
