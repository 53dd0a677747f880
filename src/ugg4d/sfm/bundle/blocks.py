"""The block-sparse Hessian of the reduced camera system, and its dense solver."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ugg4d.runtime.array_types import Float, Indices
from ugg4d.sfm.bundle.schur import CAMERA_TERMS

type LinearSolver = Callable[[np.ndarray], np.ndarray]


class CooMatrix(NamedTuple):
    """A matrix over every unknown of every camera, in coordinate format. Duplicate entries are summed."""

    rows: Indices
    columns: Indices
    values: Float[np.ndarray, " N"]


class BlockHessian:
    """A sum of dense Hessians, each over a group of cameras. `rows` and `columns` are each block's camera indices."""

    def __init__(self, groups: Sequence[Indices]) -> None:
        self._count = len(groups)
        self._codes = np.unique(np.concatenate([self._encode_pairs(cameras) for cameras in groups]))
        self.rows, self.columns = np.divmod(self._codes, self._count)
        self.values = np.zeros((len(self._codes), CAMERA_TERMS, CAMERA_TERMS))

    def add(self, cameras: Indices, blocks: Float[np.ndarray, "N*N 13 13"]) -> None:
        self.values[self._codes.searchsorted(self._encode_pairs(cameras))] += blocks

    def _encode_pairs(self, cameras: Indices) -> Indices:
        return (cameras[:, None] * self._count + cameras).ravel()


def create_dense_solver(blocks: BlockHessian, entries: CooMatrix, columns: Indices) -> LinearSolver:
    """Solve with `blocks + entries`, over the free unknowns: those whose index in `columns` [K,13] is not -1."""
    size, indices = columns.max() + 2, columns + 1
    cells = size * indices[blocks.rows, :, None] + indices[blocks.columns, None, :]
    matrix = np.bincount(cells.ravel(), blocks.values.ravel(), size * size).reshape(size, size)
    np.add.at(matrix, (indices.ravel()[entries.rows], indices.ravel()[entries.columns]), entries.values)
    return partial(np.linalg.solve, matrix[1:, 1:])
