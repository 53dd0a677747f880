"""Comparison of given poses and depth with the estimate from the images alone.

The estimate may be the wrong one, so disagreement is only a finding. Input is refused when a common convention error
explains the estimate better than chance or the known ambiguities of images could.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ugg4d.findings import Finding
from ugg4d.geometry.convention_errors import iterate_pose_corrections, select_likeliest_error
from ugg4d.geometry.poses import compute_relative_pose
from ugg4d.runtime.array_types import Float, Indices, Map, Points, Poses, Series
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.subsampling import sample_uniform_frames

_MAX_FRAMES = 64
_MIN_FRAMES = 4
"""With fewer, one of the hundred candidate conventions can fit by chance."""
_SIGNIFICANCE = 3.0
"""The ratio at which one error counts as significantly smaller than another."""
_NOISE = np.radians(0.1)
"""Motion too small to distinguish conventions, as an angle at the camera."""
_MIN_ERROR = np.radians(2)

_GRID_SIZE = 16
"""Depth is compared on a grid with this many cells per side, so that dense and sparse maps weigh the same."""
_MIN_WARNING_CELLS, _MIN_REFUSAL_CELLS = 8, 48
"""A single scan line across the image is too few for a refusal."""
_MAX_SAMPLES = 20_000
_MIN_LOG_DEPTH_SIGMA = 0.08
"""The model cannot rank depths whose logarithms have a smaller standard deviation."""
_MAX_REVERSED_CORRELATION = -0.5
"""A rank correlation."""
_MIN_DETAIL = 0.3
"""A slope or a single corner has less, and the model may predict either with its depth reversed."""
_MIN_NEAR_RANGE = np.log(8)
"""Detail is not needed if a region is this much nearer than the median, as in disparity normalised from 0."""


def check_poses(given_c2w: Poses, solved_c2w: Poses, scene_depth: float) -> list[Finding]:
    """Return findings about `given_c2w` [N,4,4], or raise `UserError` if the images prove a convention error.

    `solved_c2w` [N,4,4] comes from the images alone, in a world whose median depth is `scene_depth`.
    """
    known = np.flatnonzero(np.isfinite(given_c2w + solved_c2w).all((1, 2)))
    if len(known) < 2:
        return []
    frames = known[sample_uniform_frames(range(len(known)), _MAX_FRAMES)]
    given_c2w, solved_c2w = given_c2w[frames], solved_c2w[frames]
    pairs = _select_pairs(solved_c2w)
    if not len(pairs):
        return []
    solved, given = _Motion.from_poses(solved_c2w, pairs, scene_depth), _Motion.from_poses(given_c2w, pairs)
    candidates = {
        convention_error: _Motion.from_poses(c2w, pairs)
        for convention_error, c2w in iterate_pose_corrections(given_c2w)
    }
    errors = {convention_error: solved.compute_error(candidate) for convention_error, candidate in candidates.items()}
    convention_error = select_likeliest_error(
        errors, min(solved.magnitude, solved.compute_error(given)) / _SIGNIFICANCE, _NOISE / 10
    )
    if convention_error and len(frames) >= _MIN_FRAMES and _is_conclusive(solved, given, candidates[convention_error]):
        raise UserError(f"the images contradict the given poses, and fit them if {convention_error}")
    if convention_error and solved.compute_error(given) > _MIN_ERROR / 2:
        message = f"the given poses were kept, but check them: the images would fit them better if {convention_error}"
        return [Finding("poses-misread", message)]
    if solved.compute_image_error(given) > max(solved.magnitude / 2, _MIN_ERROR):
        message = "the given poses were kept, but the images seem to move otherwise: check their order and axes"
        return [Finding("poses-contradicted", message)]
    return []


def check_depth(given: Sequence[Map], estimated: Sequence[Map]) -> list[Finding]:
    """Return findings about `given` depth maps [H,W], or raise `UserError` if they clearly hold disparity.

    `estimated` has the model's map for each, at any size and scale. 0 is unknown in both.
    """
    compared = [_compare_depth(*maps) for maps in zip(given, estimated, strict=True)]
    frames = [frame for frame in compared if frame is not None]
    if not frames:
        return []
    cause = "disparity or inverse depth"
    if 2 * sum(frame.reversed_in_detail for frame in frames) > len(frames):
        raise UserError(
            f"the given depth is largest where the images show the scene to be nearest, as {cause} is: "
            "give the distance along the optical axis"
        )
    if np.median([frame.correlation for frame in frames]) < 0:
        message = f"the given depth was kept, but the images suggest otherwise: check that it is not {cause}"
        return [Finding("depth-contradicted", message)]
    return []


@dataclass(frozen=True)
class _Motion:
    """The relative poses of camera pairs, which do not depend on the world frame."""

    rotations: Points
    """Rotation vectors."""
    translations: Points
    axes: Points
    """The second camera's optical axis."""

    @staticmethod
    def from_poses(c2w: Poses, pairs: Indices, unit: float = 1.0) -> "_Motion":
        from scipy.spatial.transform import Rotation

        relative = compute_relative_pose(c2w[pairs[:, 1]], c2w[pairs[:, 0]])
        return _Motion(
            Rotation.from_matrix(relative[:, :3, :3]).as_rotvec(), relative[:, :3, 3] / unit, relative[:, :3, 2]
        )

    @property
    def magnitude(self) -> float:
        return _compute_mean_norm(np.hstack([self.rotations, self._weights * self.translations]))

    def compute_error(self, other: "_Motion") -> float:
        """Return the mean residual against `other`, at the best-fitting scale."""
        return _compute_mean_norm(
            np.hstack([self.rotations - other.rotations, self._compute_translation_residual(self.translations, other)])
        )

    def compute_image_error(self, other: "_Motion") -> float:
        """As `compute_error`, for the image's shift, zoom and roll alone.

        A planar or distant scene determines no more: rotation resembles translation, and an orbit its mirror image.
        """
        residual = self._compute_translation_residual(self.translations + self.axes - other.axes, other)
        return _compute_mean_norm(np.hstack([(self.rotations - other.rotations)[:, 2:], residual]))

    @property
    def _weights(self) -> Float[np.ndarray, "N 1"]:
        """A translation longer than the scene depth counts only by its direction, so that drift does not dominate."""
        return 1 / np.linalg.norm(self.translations, axis=1, keepdims=True).clip(1)

    def _compute_translation_residual(self, expected: Points, other: "_Motion") -> Points:
        expected, translations = self._weights * expected, self._weights * other.translations
        scale = max((expected * translations).sum(), 0) / max(np.square(translations).sum(), 1e-300)
        return expected - scale * translations


def _select_pairs(c2w: Poses) -> Indices:
    """Return [P,2]: frames 1, 2, 4... apart, except near 180 degrees, where a rotation vector flips."""
    gaps = 2 ** np.arange((len(c2w) - 1).bit_length())
    pairs = np.array([(first, first + gap) for gap in gaps for first in range(len(c2w) - gap)])
    return pairs[np.linalg.norm(_Motion.from_poses(c2w, pairs).rotations, axis=1) < 2.5]


def _is_conclusive(solved: _Motion, given: _Motion, corrected: _Motion) -> bool:
    """Whether only a convention error can explain that `corrected` fits.

    Translations prove nothing, since a receding subject reverses them. Some permutation of the axes roughly fits any
    rotation about one axis, so the fit must be very close, or hold about the other two axes as well.
    """
    residual = solved.rotations - corrected.rotations
    rotation, before, after = (
        _compute_mean_norm(v) for v in (solved.rotations, solved.rotations - given.rotations, residual)
    )
    close = rotation > max(
        _SIGNIFICANCE**2 * after, _MIN_ERROR
    ) and solved.magnitude > _SIGNIFICANCE**2 * solved.compute_error(corrected)
    minor_axes = np.linalg.svd(solved.rotations, full_matrices=False)[2][1:].T
    minor_rotation, minor_residual = (
        _compute_mean_norm(solved.rotations @ minor_axes),
        _compute_mean_norm(residual @ minor_axes),
    )
    return (
        before > _SIGNIFICANCE * max(after, _NOISE)
        and solved.compute_image_error(given) > _SIGNIFICANCE * solved.compute_image_error(corrected) + _NOISE
        and (close or minor_rotation > max(_SIGNIFICANCE * minor_residual, _NOISE))
    )


def _compute_mean_norm(vectors: np.ndarray) -> float:
    return float(np.linalg.norm(vectors, axis=1).mean())


@dataclass(frozen=True)
class _DepthAgreement:
    correlation: float
    """Of the ranks, which are invariant to scale, shift and normalisation."""
    reversed_in_detail: bool
    """Whether near and far are swapped both overall and in the residual of a quadratic surface."""


def _compare_depth(given: Map, estimated: Map) -> _DepthAgreement | None:
    """Return None if the maps share too few cells, or have too little relief, to compare."""
    from scipy.stats import rankdata

    x, y, *depths = _compute_cell_means(given, estimated)
    if len(x) < _MIN_WARNING_CELLS or np.std(depths, axis=1).min() < _MIN_LOG_DEPTH_SIGMA:
        return None
    ranks = rankdata(depths, axis=1).T
    smooth = np.column_stack([np.ones_like(x), x, y, x * x, x * y, y * y])
    detail = ranks - smooth @ np.linalg.lstsq(smooth, ranks)[0]
    detailed = (detail.std(0) > _MIN_DETAIL * ranks.std(0)).all()
    informative = len(x) >= _MIN_REFUSAL_CELLS and (
        detailed or np.median(depths[0]) - depths[0].min() > _MIN_NEAR_RANGE
    )
    correlation = float(np.corrcoef(ranks.T)[0, 1])
    opposed = informative and max(correlation, np.corrcoef(detail.T)[0, 1]) < _MAX_REVERSED_CORRELATION
    return _DepthAgreement(correlation, opposed)


def _compute_cell_means(given: Map, estimated: Map) -> list[Series]:
    """Return x, y and both log depths, averaged over each cell's pixels that are known in both maps."""
    known = np.flatnonzero(np.isfinite(given) & (given > 0))
    known = np.random.default_rng(0).choice(known, min(len(known), _MAX_SAMPLES), replace=False)
    rows, columns = np.unravel_index(known, given.shape)
    x, y = (columns + 0.5) / given.shape[1], (rows + 0.5) / given.shape[0]
    estimates = estimated[(y * estimated.shape[0]).astype(int), (x * estimated.shape[1]).astype(int)]
    samples = np.stack([x, y, given[rows, columns], estimates])[:, np.isfinite(estimates) & (estimates > 0)]
    samples[2:] = np.log(samples[2:])
    positions = (samples[:2] * _GRID_SIZE).astype(int)
    _, cells, counts = np.unique(positions[1] * _GRID_SIZE + positions[0], return_inverse=True, return_counts=True)
    return [np.bincount(cells, values) / counts for values in samples]
