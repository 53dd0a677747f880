"""Check a dataset's cameras and depth against feature matches, and diagnose convention errors."""

from collections import Counter
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.dataset import Dataset
from ugg4d.data.triangulation import compute_epipolar_rays, triangulate_inverse_depth
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.convention_errors import DEPTH_CORRECTIONS, iterate_camera_corrections, select_likeliest_error
from ugg4d.geometry.projection import compute_median_depth, compute_pixel_rays, project_points
from ugg4d.matching.feature_matching import match_images
from ugg4d.runtime.array_types import Intrinsics, Pixels, Points, Poses, Series, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.runtime.threads import threaded_map

MAX_MATCHING_SIDE = 512
"""Frames are downsampled to at most this side length for matching. Errors are in those pixels."""
MIN_MATCH_COUNT = 25
TARGET_MOTION = 0.06
"""The median match displacement at which a pair is wide enough, as a fraction of the longer side."""
NOISE_FLOOR = 1.0
"""Reprojection errors below this are not diagnosed."""
MIN_ERROR_RATIO = 2.5
"""A correction is reported only if it divides the error by at least this factor."""
PLAUSIBLE_DEPTH_RANGE = (0.03, 700)


@dataclass(frozen=True)
class ClipCheck:
    clip: str
    error: float | None = None
    """The median reprojection error in pixels; None if there were no cameras, matches or motion to check."""
    problem: str | None = None


@dataclass(frozen=True)
class DatasetCheck:
    clips: tuple[ClipCheck, ...]

    @property
    def problem(self) -> str | None:
        """The most frequent problem, if most of the clips that could be checked have one."""
        problems = [clip.problem for clip in self.clips if clip.problem]
        passed = sum(clip.error is not None and not clip.problem for clip in self.clips)
        return Counter(problems).most_common(1)[0][0] if len(problems) > passed else None

    def __str__(self) -> str:
        lines = []
        for clip in self.clips:
            measured = "not checked" if clip.error is None else f"{clip.error:.2f} px"
            lines.append(f"{clip.clip}: {measured}" + (f"; {clip.problem}" if clip.problem else ""))
        return "\n".join(lines)


@dataclass(frozen=True)
class _MatchedPair:
    frame_indices: tuple[int, int]
    size: Size
    source: Pixels
    target: Pixels
    depth: Series
    """At each source pixel; 0 where unknown."""

    @property
    def median_motion(self) -> float:
        return float(np.median(np.linalg.norm(self.target - self.source, axis=1)))


def check_dataset(dataset: Dataset, clips: int = 5) -> DatasetCheck:
    """Check up to `clips` evenly spaced clips of `dataset`."""

    def check_index(index: int) -> ClipCheck:
        try:
            return check_clip(dataset[index])
        except UserError as error:
            return ClipCheck(dataset.names[index], problem=str(error))

    return DatasetCheck(tuple(threaded_map(check_index, sample_uniform_frames(range(len(dataset)), clips))))


def check_clip(clip: Clip) -> ClipCheck:
    error, problem = None, None
    if clip.c2w is not None and clip.intrinsics is not None:
        width, height = np.array(clip.image_size) * min(MAX_MATCHING_SIDE / max(clip.image_size), 1)
        downsampled = clip.resize((round(width), round(height)), crop=False)
        if pairs := _find_matched_pairs(downsampled):
            error, problem = _diagnose_clip(clip, downsampled, pairs)
    if problem is None and clip.metric and clip.depth is not None:
        depth = compute_median_depth(clip.depth[len(clip) // 2])
        if not PLAUSIBLE_DEPTH_RANGE[0] < depth < PLAUSIBLE_DEPTH_RANGE[1]:
            problem = f"the median depth is {depth:.3g} m: check its unit"
    return ClipCheck(clip.name, error, problem)


def _find_matched_pairs(clip: Clip) -> list[_MatchedPair]:
    """For three start frames, return the narrowest pair that exceeds `TARGET_MOTION`, or else the widest."""
    get_grey = cache(lambda frame_index: cv2.cvtColor(clip.frames[frame_index], cv2.COLOR_RGB2GRAY))

    def match_pair(first: int, second: int) -> _MatchedPair | None:
        matches = match_images(get_grey(first), get_grey(second))
        source, target = matches.source, matches.target
        if len(source) < MIN_MATCH_COUNT:
            return None
        # Require a majority of epipolar inliers, so that outlier matches are not reported as camera errors.
        inlier_mask = cv2.findFundamentalMat(source, target, cv2.USAC_DEFAULT, 2 * NOISE_FLOOR)[1]
        if inlier_mask is None or inlier_mask.sum() < max(MIN_MATCH_COUNT, len(source) / 2):
            return None
        source, target = source[inlier_mask[:, 0] > 0], target[inlier_mask[:, 0] > 0]
        x, y = source.astype(int).T
        depth = np.zeros(len(source)) if clip.depth is None else clip.depth[first][y, x]
        return _MatchedPair((first, second), clip.image_size, source, target, depth)

    pairs = []
    for first in sorted({third * (len(clip) - 1) // 3 for third in range(3)}):
        pair, gap = None, 1
        while first + gap < len(clip) and (wider_pair := match_pair(first, first + gap)):
            pair, gap = wider_pair, 2 * gap
            if pair.median_motion > TARGET_MOTION * max(clip.image_size):
                break
        if pair is not None and pair.median_motion > 2 * NOISE_FLOOR:
            pairs.append(pair)
    return pairs


def _diagnose_clip(clip: Clip, downsampled: Clip, pairs: list[_MatchedPair]) -> tuple[float, str | None]:
    """Return the uncorrected reprojection error and its likely cause."""
    assert clip.c2w is not None and clip.intrinsics is not None
    scaling = np.diag([*np.divide(downsampled.image_size, clip.image_size), 1])
    c2w, intrinsics = clip.c2w, scaling @ clip.intrinsics
    corrections = list(iterate_camera_corrections(c2w, clip.intrinsics, clip.image_size))
    tolerance = 2 * NOISE_FLOOR + 0.1 * float(np.mean([pair.median_motion for pair in pairs]))

    def compute_camera_errors(pairs: list[_MatchedPair], depths: list[Series] | None = None) -> dict[str, float]:
        return {
            diagnosis: _compute_reprojection_error(pairs, poses, scaling @ matrices, depths)
            for diagnosis, poses, matrices in corrections
        }

    error = _compute_reprojection_error(pairs, c2w, intrinsics)
    if error > NOISE_FLOOR and (diagnosis := _select_diagnosis(compute_camera_errors(pairs), error, tolerance)):
        return error, diagnosis
    if error > tolerance:
        return error, "the cameras do not fit the feature matches: check the frame order and the intrinsics"
    depth_pairs = [pair for pair in pairs if (pair.depth > 0).sum() >= MIN_MATCH_COUNT / 2]
    if not depth_pairs:
        return error, None
    depths = [pair.depth for pair in depth_pairs]
    error = _compute_reprojection_error(depth_pairs, c2w, intrinsics, depths)
    if error > NOISE_FLOOR:
        # Triangulated depth can mask a camera error: rotation resembles translation past a near plane.
        errors = _compute_depth_errors(depth_pairs, c2w, intrinsics) | compute_camera_errors(depth_pairs, depths)
        if diagnosis := _select_diagnosis(errors, error, tolerance):
            return error, diagnosis
    return error, "the depth does not fit the cameras: check its encoding" if error > tolerance else None


def _select_diagnosis(errors: dict[str, float], uncorrected_error: float, tolerance: float) -> str | None:
    return select_likeliest_error(errors, min(uncorrected_error / MIN_ERROR_RATIO, tolerance), NOISE_FLOOR / 20)


def _compute_depth_errors(pairs: list[_MatchedPair], c2w: Poses, intrinsics: Intrinsics) -> dict[str, float]:
    """Return the error after each depth correction, with the depth rescaled to match the triangulated depth."""
    ray_lengths = [np.linalg.norm(compute_pixel_rays(p.source, intrinsics[p.frame_indices[0]]), axis=1) for p in pairs]
    triangulated = [triangulate_inverse_depth(p.target, *_compute_pair_rays(p, c2w, intrinsics)) for p in pairs]
    inverse_depth = np.concatenate(triangulated)
    errors = {}
    for diagnosis, correct in DEPTH_CORRECTIONS.items():
        stored = (np.where(pair.depth > 0, pair.depth, np.nan) for pair in pairs)
        depths = [correct(depth, length) for depth, length in zip(stored, ray_lengths, strict=True)]
        scale = float(np.nanmedian(np.concatenate(depths) * inverse_depth)) + 1e-12
        error = _compute_reprojection_error(pairs, c2w, intrinsics, [depth / scale for depth in depths])
        errors[diagnosis.format(excess=scale)] = error
    return errors


def _compute_reprojection_error(
    pairs: list[_MatchedPair], c2w: Poses, intrinsics: Intrinsics, depths: list[Series] | None = None
) -> float:
    """Average the median error over `pairs`. Without `depths`, each match uses its triangulated depth."""
    medians = []
    for index, pair in enumerate(pairs):
        at_infinity, epipole = _compute_pair_rays(pair, c2w, intrinsics)
        if depths is None:
            inverse_depth = triangulate_inverse_depth(pair.target, at_infinity, epipole)
        else:
            inverse_depth = 1 / np.where(depths[index] > 0, depths[index], np.nan)
        valid = ~np.isnan(inverse_depth)
        reprojected = project_points(at_infinity[valid] + inverse_depth[valid, None] * epipole, np.eye(3))
        medians.append(np.median(np.linalg.norm(reprojected - pair.target[valid], axis=1).clip(max=MAX_MATCHING_SIDE)))
    return float(np.mean(medians))


def _compute_pair_rays(pair: _MatchedPair, c2w: Poses, intrinsics: Intrinsics) -> tuple[Points, Points]:
    return compute_epipolar_rays(pair.source, *(Camera(c2w[i], intrinsics[i], pair.size) for i in pair.frame_indices))
