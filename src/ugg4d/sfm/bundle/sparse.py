"""Sparse solvers for the reduced camera system: LU factorisation and preconditioned conjugate gradients."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg, splu

from ugg4d.geometry.poses import compute_adjoint, invert_poses
from ugg4d.runtime.array_types import Indices, Poses
from ugg4d.sfm.bundle.blocks import BlockHessian, CooMatrix, LinearSolver
from ugg4d.sfm.bundle.schur import CAMERA_TERMS, SCALE

_CLUSTER_SIZE = 32  # cameras
_MAX_DIRECT_CAMERAS, _MAX_DIRECT_BLOCKS = 250, 40  # in total; per camera. Within either limit, LU is faster.
_TOLERANCE, _MAX_ITERATIONS = 1e-5, 300


def create_sparse_solver(blocks: BlockHessian, entries: CooMatrix, columns: Indices, c2w: Poses) -> LinearSolver:
    count, shape = columns.max() + 1, (columns.size,) * 2
    selection = sparse.eye_array(count + 1, count, format="csr")[columns.ravel()]  # row -1 is empty
    starts = np.searchsorted(blocks.rows, np.arange(len(c2w) + 1))
    hessian = sparse.bsr_array((blocks.values, blocks.columns, starts), shape)
    priors = sparse.csr_array((entries.values, (entries.rows, entries.columns)), shape)
    if len(c2w) <= _MAX_DIRECT_CAMERAS or len(hessian.data) <= _MAX_DIRECT_BLOCKS * len(c2w):
        return create_lu_solver(selection.T @ (hessian.tocsr() + priors) @ selection)
    return create_cg_solver(hessian, priors, selection, c2w)


def create_lu_solver(matrix: sparse.sparray) -> LinearSolver:
    return splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).solve


def create_cg_solver(
    hessian: sparse.bsr_array, priors: sparse.csr_array, selection: sparse.csr_array, c2w: Poses
) -> LinearSolver:
    """Solve by conjugate gradients, because the LU factors of a well-connected graph fill in.

    The two-level preconditioner solves exactly within clusters of cameras, and for each cluster's similarity.
    """
    clusters, rows = np.arange(len(c2w)) // _CLUSTER_SIZE, np.repeat(np.arange(len(c2w)), np.diff(hessian.indptr))
    inside = clusters[rows] == clusters[hessian.indices]
    starts = np.searchsorted(rows[inside], np.arange(len(c2w) + 1))
    blocks = sparse.bsr_array((hessian.data[inside], hessian.indices[inside], starts), hessian.shape)
    solve_fine = create_lu_solver(selection.T @ (blocks.tocsr() + priors) @ selection)

    motions = _build_cluster_basis(c2w, clusters, np.asarray(selection.sum(1)).reshape(len(c2w), -1, 1))
    coarse = (motions.T @ (hessian @ motions)).tocsr() + motions.T.tocsr() @ priors @ motions.tocsr()
    solve_coarse = create_lu_solver(coarse + sparse.diags_array(1e-9 * coarse.diagonal() + 1e-9))
    basis, shape = selection.T @ motions.tocsr(), (selection.shape[1],) * 2

    def multiply(step: np.ndarray) -> np.ndarray:
        full_step = selection @ step
        return selection.T @ (hessian @ full_step + priors @ full_step)

    matrix = LinearOperator(shape, multiply, dtype=float)
    preconditioner = LinearOperator(
        shape, lambda residual: solve_fine(residual) + basis @ solve_coarse(basis.T @ residual), dtype=float
    )
    return lambda right_side: cg(matrix, right_side, rtol=_TOLERANCE, maxiter=_MAX_ITERATIONS, M=preconditioner)[0]


def _build_cluster_basis(c2w: Poses, clusters: Indices, free: np.ndarray) -> sparse.bsr_array:
    """Return the camera steps that translate, rotate or scale each cluster about its first camera."""
    local = invert_poses(c2w) @ c2w[clusters * _CLUSTER_SIZE]
    blocks = np.zeros((len(c2w), CAMERA_TERMS, 7))
    blocks[:, :6, :6], blocks[:, :3, 6], blocks[:, SCALE, 6] = compute_adjoint(local), local[:, :3, 3], -1
    shape = len(c2w) * CAMERA_TERMS, 7 * (clusters[-1] + 1)
    return sparse.bsr_array((blocks * free, clusters, np.arange(len(c2w) + 1)), shape)
