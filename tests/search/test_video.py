import numpy as np

from ugg4d.matching.flow_estimators import DisEstimator
from ugg4d.search.video import score_video


def test_ground_truth_scores_better_than_frozen_video_or_wrong_depth(room):
    def compute_scores(rgb=room.rgb, depth=room.depth):
        return score_video(rgb[:3], depth[:3], room.c2w[:3], room.intrinsics[:3], DisEstimator())

    truth, frozen = compute_scores(), compute_scores(rgb=room.rgb[[0, 0, 0]])
    flickering = compute_scores(depth=room.depth * np.array([1, 1.2, 1, 1, 1])[:, None, None])
    assert frozen["path"] > 3 * truth["path"]
    assert frozen["colour"] > 2 * truth["colour"]
    assert flickering["depth"] > 0.15 > 0.01 > truth["depth"]
    assert truth["video"] < min(frozen["video"], flickering["video"])
