"""The first solution for each shot, from the model's prior and the global mapper."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ugg4d.matching.view_graph import MatchStore, StoredMatches, ViewGraph
from ugg4d.reconstruction.constraints import build_intrinsics_model, check_given_depth
from ugg4d.reconstruction.estimate import Estimate
from ugg4d.reconstruction.guided_matching import sample_static_probability
from ugg4d.reconstruction.prior_guided_matching import connect_gaps
from ugg4d.reconstruction.problem_builder import build_problem
from ugg4d.reconstruction.shot import Context, Shot
from ugg4d.reconstruction.view_graph_builder import MatchedFrames
from ugg4d.runtime.stack import Stack
from ugg4d.sfm.bundle.problem import IntrinsicsModel
from ugg4d.sfm.global_mapper import run_global_mapper
from ugg4d.sfm.reconstruction import Reconstruction


def map_shots(frames: MatchedFrames, context: Context) -> Iterator[Shot]:
    prior = context.predictor.predict_prior(frames)
    yield from map_components(connect_gaps(frames, prior, context.predictor, context.progress), prior, context)


def map_components(frames: MatchedFrames, full_prior: Estimate, context: Context) -> Iterator[Shot]:
    """Map one connected component at a time, so that memory does not grow with their number."""
    for keyframes in frames.split_components():
        prior = full_prior.take(keyframes)
        frame_indices = frames.expand_keyframes(prior.frame_indices)
        if len(frame_indices) == 1:
            prior = context.predictor.sharpen_photo(frames, prior)
        findings = check_given_depth(frames.observation, prior)
        intrinsics_model, intrinsics = build_intrinsics_model(frames, prior, context.options.zoom)
        prior, reconstruction = replace(prior, intrinsics=intrinsics), None
        if frames.graph is not None and len(keyframes) > 1:
            reconstruction, prior = _map_graph(frames, frames.graph.take(keyframes), prior, intrinsics_model, context)
        yield Shot(frames, frame_indices, prior, findings, reconstruction)


def remap_static_scene(shot: Shot, prior_depth: Stack, motion: Stack, context: Context) -> Reconstruction:
    """Map `shot` again without the matches on moving objects, which also bias relative poses and the lens model."""
    assert shot.reconstruction is not None
    problem, store = shot.reconstruction.problem, MatchStore()
    graph, model = problem.graph, problem.intrinsics_model

    def mask_matches(source: int, target: int) -> StoredMatches:
        matches = graph.get_matches(source, target)
        ends = (motion[source], matches.source), (motion[target], matches.target)
        return store.add(matches.mask_valid(np.minimum(*(sample_static_probability(*end) for end in ends)) > 0.5))

    edges = {
        pair: replace(edge, forward=mask_matches(*pair), backward=mask_matches(*pair[::-1]))
        for pair, edge in graph.edges.items()
    }
    model = IntrinsicsModel(model.groups, model.log_focal, model.focal_weight, model.known, context.options.zoom)
    return _map_graph(shot.frames, replace(graph, edges=edges), replace(shot.prior, depth=prior_depth), model, context)[
        0
    ]


def _map_graph(
    frames: MatchedFrames, graph: ViewGraph, prior: Estimate, model: IntrinsicsModel, context: Context
) -> tuple[Reconstruction, Estimate]:
    """Also return `prior` with given depth merged in."""
    lens_model = frames.get_lens_model(context.options.lens)
    model = replace(model, distorted=lens_model in ("radial", "fisheye"))
    problem, state, prior = build_problem(frames, graph, prior, model)
    with context.progress.stage("bundle adjustment"):
        return run_global_mapper(replace(problem, config=context.config.sfm), state, lens_model), prior
