"""Matching from the flow that the prior predicts, for a pair that neither features nor unguided flow connect."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ugg4d import Observation
from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.poses import compute_se3_exp, make_identity_poses
from ugg4d.geometry.projection import resize_intrinsics
from ugg4d.matching.view_graph import NO_MATCHES, Edge
from ugg4d.progress import Progress
from ugg4d.reconstruction.config import ViewGraphConfig
from ugg4d.reconstruction.estimate import Estimate
from ugg4d.reconstruction.prior_guided_matching import connect_gaps
from ugg4d.reconstruction.view_graph_builder import match_frames
from ugg4d.runtime.stack import Stack

SIZE = (320, 240)


@pytest.fixture(scope="module")
def rolled_pair():
    """The matched frames and true geometry of two views that differ by a roll of 52 degrees."""
    clip = procedural_clip(11, size=SIZE, c2w=compute_se3_exp(np.outer([0, 1], [0.5, 0, 0, 0, -0.1, 0.9])), moving=0)
    frames = match_frames(Observation(clip.rgb), ViewGraphConfig(), Progress())
    order, intrinsics = frames.input_indices, resize_intrinsics(clip.intrinsics, SIZE, frames.chain.views.get_size(0))
    return frames, Estimate(np.arange(2), clip.c2w[order], intrinsics, Stack.wrap(clip.depth[order]))


def connect_pair(frames, edges, is_sequential, prior=None, sample=None):
    frames = replace(frames, graph=replace(frames.graph, edges=edges), is_sequential=is_sequential)
    return connect_gaps(frames, prior, SimpleNamespace(sample_window=lambda *_, **__: sample), Progress()).graph


def test_lost_tracking_is_replaced_by_accurate_guided_matches(rolled_pair):
    frames, truth = rolled_pair
    graph = connect_pair(frames, {(0, 1): Edge(NO_MATCHES, NO_MATCHES, tracking_lost=True)}, True, prior=truth)
    assert graph.get_flow_neighbours(0) == [1]
    matches, size = graph.get_matches(0, 1), graph.views.get_size(0)
    matches = matches[matches.valid]
    source, target = (Camera(truth.c2w[i], truth.intrinsics[i], size) for i in (0, 1))
    columns, rows = (matches.source * SIZE / size).astype(int).T
    expected = target.project(source.unproject(matches.source, truth.depth[0][rows, columns]))[0]
    assert len(matches) > 100 and np.median(np.linalg.norm(matches.target - expected, axis=1)) < 0.5


def test_photos_are_connected_only_by_correct_geometry(rolled_pair):
    frames, truth = rolled_pair
    assert list(connect_pair(frames, {}, False, sample=truth).edges) == [(0, 1)]
    assert not connect_pair(frames, {}, False, sample=replace(truth, c2w=make_identity_poses(2))).edges


def test_video_cut_is_not_connected(rolled_pair):
    frames, truth = rolled_pair
    assert not connect_pair(frames, {}, True, prior=truth, sample=truth).edges
