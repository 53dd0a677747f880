"""Bundle-adjustment problems whose matches are projections of known points. They need no images."""

from dataclasses import replace

import numpy as np

from ugg4d.geometry.camera import Camera
from ugg4d.geometry.division_model import distort_pixels, undistort_pixels
from ugg4d.geometry.poses import compute_se3_exp
from ugg4d.geometry.projection import make_intrinsics
from ugg4d.matching.matches import Matches
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.matching.view_graph import Edge, MatchStore, ViewGraph
from ugg4d.runtime.stack import Stack
from ugg4d.sfm.bundle.problem import IntrinsicsModel, Problem, State

SIZE = (400, 300)


def make_synthetic_problem(
    keyframe_count=8,
    readout=0.0,
    outliers=0.0,
    noise=0.0,
    distortion=0.0,
    zoom=1.0,
    shift=(0, 0),
    aspect=1,
    point_count=150,
):
    """Return the problem, its true state and a perturbed initial state."""
    rng = np.random.default_rng(0)
    c2w = compute_se3_exp(np.cumsum(rng.normal([0.05, 0, 0.02, 0, -0.03, 0], 0.025, (keyframe_count, 6)), 0))
    intrinsics = np.stack([make_intrinsics(focal, SIZE) for focal in np.geomspace(350, 350 * zoom, keyframe_count)])
    intrinsics[:, :2, 2] += shift
    intrinsics[:, 1, 1] *= aspect
    cameras = [Camera(*item, SIZE) for item in zip(c2w, intrinsics, strict=True)]
    shutters = np.zeros((keyframe_count, 3, 3))
    shutters[:, 0, 2], shutters[:, 2, 1] = rng.normal(0, 10, keyframe_count), 1 / SIZE[1]

    def apply_sensor(pixels, keyframe):
        shutter_shift = readout * np.outer(pixels[:, 1] / SIZE[1] - 0.5, shutters[keyframe, :2, 2])
        return distort_pixels(pixels, cameras[keyframe], distortion) + shutter_shift

    ideal = [undistort_pixels(rng.uniform(0, SIZE, (point_count, 2)), item, distortion) for item in cameras]
    depth, store = rng.uniform(0.6, 2, (keyframe_count, point_count)), MatchStore()
    points = [apply_sensor(pixels, keyframe) for keyframe, pixels in enumerate(ideal)]

    def make_matches(keyframe, other):
        projected = apply_sensor(
            cameras[other].project(cameras[keyframe].unproject(ideal[keyframe], depth[keyframe]))[0], other
        )
        projected += rng.normal(0, 1, projected.shape) * np.where(rng.random((point_count, 1)) < outliers, 30, noise)
        return store.add(Matches.from_points(points[keyframe], projected, 0.2))

    image_pairs = [(a, b) for a in range(keyframe_count) for b in (a + 1, a + 2) if b < keyframe_count]
    pairs = {(a, b): Edge(make_matches(a, b), make_matches(b, a)) for a, b in image_pairs}
    graph = ViewGraph(
        np.arange(keyframe_count),
        ResizedFrames(None, None, np.tile(SIZE, (keyframe_count, 1)), None),
        Stack.wrap(points),
        pairs,
    )
    prior, free = -np.log(depth) + rng.normal(0, 0.1, depth.shape), np.zeros(keyframe_count, bool)
    problem = Problem(
        graph,
        [],
        Stack.wrap(np.stack([prior, np.full_like(prior, 0.15)], 1)),
        np.median(prior, 1),
        shutters,
        IntrinsicsModel(
            np.zeros(keyframe_count, int), np.full(keyframe_count, np.log(400)), np.full(keyframe_count, 10.0), free
        ),
        np.array([pair for pair in image_pairs if pair[1] == pair[0] + 1]),
        free,
        free,
    )
    truth = State(
        c2w, intrinsics, -np.log(depth), np.zeros((keyframe_count, 4)), np.full(keyframe_count, distortion), readout
    )
    perturbed = c2w @ compute_se3_exp(rng.normal(0, 0.02, (keyframe_count, 6)))
    start = State.from_pinhole(perturbed, np.tile(make_intrinsics(400, SIZE), (keyframe_count, 1, 1)), prior)
    return problem.select_pairs(image_pairs), truth, start


def replace_matches(problem, transform, image_pairs):
    """Keep only `image_pairs`, as feature-matched edges with the matches `transform(keyframe, other, matches)`."""
    store = MatchStore()

    def transform_pair(keyframe, other):
        return store.add(transform(keyframe, other, problem.graph.get_matches(keyframe, other)))

    pairs = {(a, b): Edge(transform_pair(a, b), transform_pair(b, a), feature_match_count=100) for a, b in image_pairs}
    return replace(problem, graph=replace(problem.graph, edges=pairs)).select_pairs(pairs)
