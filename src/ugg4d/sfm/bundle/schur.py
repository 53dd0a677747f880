"""Each keyframe's normal equations, with its points' depths and its prior's shape eliminated (Schur complement)."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ugg4d.geometry.poses import compute_adjoint, compute_relative_pose
from ugg4d.runtime.array_types import Float, Float64, Indices
from ugg4d.runtime.kernels import inline_kernel, kernel
from ugg4d.runtime.threads import threaded_map
from ugg4d.sfm.bundle.problem import ALIGNMENT_TERMS, Problem, State
from ugg4d.sfm.bundle.residuals import EDGE_TERMS, OPTICS_TERMS, TARGET_TERMS, TOLERANCE, Edges, PerPoint, linearise

CAMERA_TERMS = 13
"""A camera's unknowns: translation, rotation, its optics, and the log scale of its depth prior."""
FOCAL, PRINCIPAL_POINT, READOUT, DISTORTION, ASPECT, SCALE = 6, slice(7, 9), 9, 10, 11, 12
OPTICS = slice(FOCAL, SCALE)

# With a short baseline, a free depth range trades off against translation (the bas-relief ambiguity).
ALIGNMENT_WEIGHTS = np.array([1.0, 2000.0, 2000.0, 2000.0])

# Damping the relative poses, and not the cameras, leaves smooth deformations of the whole path undamped.
EDGE_DAMPING = np.diag([10.0] * 6 + [0.0] * (EDGE_TERMS - 6))

_DEPTH_STEPS = 2


class KeyframeEquations(NamedTuple):
    cameras: Indices
    """The keyframe, then its targets."""
    hessian: Float[np.ndarray, "N*N 13 13"]
    gradient: Float[np.ndarray, "N 13"]
    alignment_update: np.ndarray
    """Maps the cameras' step, with a 1 appended, to the step of the alignment terms other than scale."""
    log_inverse_depth: PerPoint
    information: PerPoint
    cost: np.ndarray


def linearise_keyframes(problem: Problem, state: State, sigma_scale: float) -> Iterator[KeyframeEquations]:
    counts = [len(packed.targets) for packed in problem.packed_matches]
    starts = np.cumsum([0, *counts]).tolist()
    targets = np.concatenate([packed.targets for packed in problem.packed_matches])
    poses = compute_relative_pose(state.c2w.repeat(counts, 0), state.c2w[targets])
    adjoints, optics = compute_adjoint(poses), problem.pack_optics(state)
    poses, shutters, alignment = (array.astype(np.float32) for array in (poses, problem.shutters, state.alignment))

    def linearise_keyframe(keyframe: int) -> KeyframeEquations:
        packed, edge_slice = problem.packed_matches[keyframe], slice(starts[keyframe], starts[keyframe + 1])
        order, matches, points, priors = packed.order, packed.rows, packed.points, packed.priors
        cameras, matched_count = np.concatenate([[keyframe], packed.targets]), len(points)
        if problem.half is not None:
            matches = matches * problem.is_in_half(keyframe, points, problem.half)[:, None]
        # A point without matches takes its prior's value and contributes nothing.
        prior = priors[0] + alignment[keyframe] @ priors[2:]
        start = state.log_inverse_depth[keyframe][order[:matched_count]]
        edges = Edges(points, matches, poses[edge_slice], optics[cameras], shutters[cameras], sigma_scale)
        equations = linearise(
            edges, start, prior, priors[1], TOLERANCE, _DEPTH_STEPS, packed.sample_weights, priors[2:]
        )
        depths, information = np.zeros((2, len(order)), np.float32)
        prior[:matched_count] = equations.log_inverse_depth
        depths[order], information[order[:matched_count]] = prior, equations.information
        blocks, gradient, update = _reduce_to_cameras(
            equations.hessian, equations.gradient, adjoints[edge_slice], state.alignment[keyframe]
        )
        return KeyframeEquations(cameras, blocks, gradient, update, depths, information, equations.cost)

    return threaded_map(linearise_keyframe, range(len(problem)))


@kernel
def _reduce_to_cameras(
    hessian: Float64[np.ndarray, "N N"],
    gradient: Float64[np.ndarray, " N"],
    adjoints: Float64[np.ndarray, "E 6 6"],
    alignment: Float64[np.ndarray, " 4"],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Change variables from the edges' unknowns to the cameras', and eliminate the alignment terms but scale."""
    edge_count, input_size = len(adjoints), len(hessian)
    camera_count, shape_terms = edge_count + 1, ALIGNMENT_TERMS - 1
    reduced_size = camera_count * CAMERA_TERMS
    # A keyframe without matches has an empty `hessian`. The gradient is stored as the last row and column.
    size = edge_count * TARGET_TERMS + OPTICS_TERMS + ALIGNMENT_TERMS
    system, to_edges = np.zeros((size + 1, size + 1)), np.zeros((size + 1, reduced_size + 1 + shape_terms))
    for i in range(input_size):
        system[i, size] = system[size, i] = gradient[i]
        for j in range(input_size):
            system[i, j] = hessian[i, j]
    for term in range(ALIGNMENT_TERMS):
        index = size - ALIGNMENT_TERMS + term
        system[index, index] += ALIGNMENT_WEIGHTS[term]
        system[index, size] = system[size, index] = system[index, size] + ALIGNMENT_WEIGHTS[term] * alignment[term]
        to_edges[index, reduced_size + term if term else SCALE] = 1
    for term in range(OPTICS_TERMS):
        to_edges[edge_count * TARGET_TERMS + term, FOCAL + term] = 1
    for edge in range(edge_count):
        for term in range(TARGET_TERMS):
            index = edge * TARGET_TERMS + term
            system[index, index] += EDGE_DAMPING[term, term]
            to_edges[index, (edge + 1) * CAMERA_TERMS + term] = 1
            for other in range(6 if term < 6 else 0):
                to_edges[index, other] = -adjoints[edge, term, other]
    to_edges[size, reduced_size] = 1
    system = _multiply_transposed(to_edges, _multiply_transposed(to_edges, system))

    for pivot in range(reduced_size + 1, len(system)):  # Gauss-Jordan
        for row in range(len(system)):
            if row != pivot:
                _add_scaled(system[row], system[pivot], -system[row, pivot] / system[pivot, pivot])
    blocks = np.empty((camera_count * camera_count, CAMERA_TERMS, CAMERA_TERMS))
    camera_gradient, update = np.empty((camera_count, CAMERA_TERMS)), np.empty((shape_terms, reduced_size + 1))
    for row_camera in range(camera_count):
        for i in range(CAMERA_TERMS):
            row = row_camera * CAMERA_TERMS + i
            camera_gradient[row_camera, i] = system[row, reduced_size]
            for other in range(camera_count):
                for j in range(CAMERA_TERMS):
                    blocks[row_camera * camera_count + other, i, j] = system[row, other * CAMERA_TERMS + j]
    for shape_term in range(shape_terms):
        pivot = reduced_size + 1 + shape_term
        for column in range(reduced_size + 1):
            update[shape_term, column] = -system[pivot, column] / system[pivot, pivot]
    return blocks, camera_gradient, update


@kernel
def _multiply_transposed(sparse: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `matrix.T @ sparse`."""
    product = np.zeros((sparse.shape[1], matrix.shape[1]))
    for i in range(sparse.shape[0]):
        for j in range(sparse.shape[1]):
            if sparse[i, j]:
                _add_scaled(product[j], matrix[i], sparse[i, j])
    transposed = np.empty(product.shape[::-1])
    for i in range(product.shape[0]):
        for j in range(product.shape[1]):
            transposed[j, i] = product[i, j]
    return transposed


@inline_kernel
def _add_scaled(total: np.ndarray, values: np.ndarray, factor: float) -> None:
    for i in range(len(total)):
        total[i] += factor * values[i]
