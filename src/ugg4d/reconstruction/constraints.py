"""Given cameras and depth: as constraints, and as the world frame and units of the result."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from ugg4d.findings import Finding
from ugg4d.geometry.alignment import Similarity, align_points, align_poses, compute_depth_ratio, compute_path_radius
from ugg4d.geometry.projection import compute_median_depth, make_intrinsics, resize_intrinsics, resize_sparse_depth
from ugg4d.observation import Observation
from ugg4d.reconstruction.estimate import Estimate
from ugg4d.reconstruction.input_validation import check_depth, check_poses
from ugg4d.reconstruction.view_graph_builder import MatchedFrames
from ugg4d.runtime.array_types import Intrinsics
from ugg4d.runtime.subsampling import find_nearest_indices, sample_uniform_frames
from ugg4d.sfm.bundle.problem import HINT_FOCAL_WEIGHT, IntrinsicsModel

_MAX_UNIT_RATIO = 1.5
_MIN_BASELINE = 2e-3  # scene depths
_MODEL_FOCAL_WEIGHT, _SINGLE_PHOTO_FOCAL_WEIGHT = 1e3, 1e2
_MIN_UNIQUE_SIZE_FRACTION = 0.2
_PREDICTED_FOCAL_RANGE = (0.25, 5.0)  # in long image sides
_MAX_CHECKED_MAPS = 5


@dataclass(frozen=True)
class WorldAlignment:
    transform: Similarity
    """From the solver's world, where the scene depth is about 1, to the caller's frame and units."""
    has_given_scale: bool
    """Whether given geometry in this shot set the scale."""
    findings: list[Finding]


def build_intrinsics_model(frames: MatchedFrames, prior: Estimate, zoom: bool) -> tuple[IntrinsicsModel, Intrinsics]:
    """Group the keyframes by size and lens name. A group's focal length is given, or else EXIF's, or else predicted.

    Without `zoom`, intrinsics given for one frame also hold for the nearest other frames of its size.
    """
    observation, indices = frames.observation, prior.frame_indices
    sizes, working_sizes = observation.image_sizes[indices], frames.chain.views.sizes[indices]
    keys = [(*sorted(size.tolist()), observation.lens_names[i]) for size, i in zip(sizes, indices, strict=True)]
    hinted = ~np.isnan(observation.focal_hints[indices])
    # Where many photos have a size of their own, they come from many cameras, and equal sizes are a coincidence.
    anonymous, counts = [key for key in keys if key[-1] is None], Counter(keys)
    unique_count = sum(counts[key] == 1 for key in anonymous)
    is_mixed = len(anonymous) > 1 and unique_count >= _MIN_UNIQUE_SIZE_FRACTION * len(anonymous)
    is_separate = is_mixed & ~hinted & np.array([key[-1] is None for key in keys])
    keys = [(*key, index if is_separate[index] else -1) for index, key in enumerate(keys)]
    group_indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    groups = np.array([group_indices[key] for key in keys])
    predicted = np.clip(prior.intrinsics[:, 0, 0], *np.outer(_PREDICTED_FOCAL_RANGE, working_sizes.max(1)))
    focals = np.where(hinted, observation.focal_hints[indices], predicted / (working_sizes[:, 0] / sizes[:, 0]))
    for members in (groups == group for group in ([] if zoom else group_indices.values())):
        focals[members] = np.median(focals[members & hinted if hinted[members].any() else members])
    intrinsics = np.stack(list(map(make_intrinsics, focals, sizes)))

    known = np.zeros(len(indices), bool)
    for size in np.unique(observation.image_sizes[observation.has_intrinsics], axis=0):
        sources = np.flatnonzero(observation.has_intrinsics & (observation.image_sizes == size).all(1))
        nearest = sources[find_nearest_indices(sources, indices)]
        inherits = (sizes == size).all(1) & ((nearest == indices) | (not zoom))
        intrinsics[inherits], known[inherits] = observation.intrinsics[nearest[inherits]], True
    intrinsics = np.stack(list(map(resize_intrinsics, intrinsics, sizes, working_sizes)))
    weights = np.select([hinted, is_separate], [HINT_FOCAL_WEIGHT, _SINGLE_PHOTO_FOCAL_WEIGHT], _MODEL_FOCAL_WEIGHT)
    return IntrinsicsModel(groups, np.log(intrinsics[:, 0, 0]), weights, known, zoom), intrinsics


def compute_depth_scale(observation: Observation, estimate: Estimate) -> float | None:
    """Return the median ratio of given to estimated depth, or None if no depth is given."""
    ratios = []
    for index in np.flatnonzero(observation.has_depth[estimate.frame_indices]):
        depth = estimate.depth[index]
        if (given := resize_sparse_depth(observation.depth[estimate.frame_indices[index]], depth.shape[::-1])).any():
            ratios.append(compute_depth_ratio(depth, given))
    return float(np.median(ratios)) if ratios else None


def check_given_depth(observation: Observation, prior: Estimate) -> list[Finding]:
    with_depth = np.flatnonzero(observation.has_depth[prior.frame_indices]).tolist()
    indices = sample_uniform_frames(with_depth, _MAX_CHECKED_MAPS)
    return check_depth([observation.depth[prior.frame_indices[i]] for i in indices], [prior.depth[i] for i in indices])


def align_to_world(frames: MatchedFrames, estimate: Estimate, default_scale: float | None) -> WorldAlignment:
    """The scale comes from given depth, or else from given poses, or else is `default_scale`."""
    observation, indices = frames.observation, estimate.frame_indices
    has_pose, scale, findings = observation.has_pose[indices], compute_depth_scale(observation, estimate), []
    if not has_pose.any():
        estimated, given = estimate.c2w[[frames.input_indices[indices].argmin()]], np.eye(4)[None]
    else:
        estimated, given = estimate.c2w[has_pose], observation.c2w[indices[has_pose]]
        findings = check_poses(given, estimated, compute_median_depth(estimate.depth[0]))
    if has_pose.any() and (given_radius := compute_path_radius(given)) > 0:
        radius = compute_path_radius(estimated)
        if radius < _MIN_BASELINE and scale is None:
            message = "the cameras move too little to give depth a reliable scale: give some depth too"
            findings.append(Finding("baseline-too-short", message))
        elif radius >= _MIN_BASELINE and scale is not None:
            ratio = align_points(estimated[:, :3, 3], given[:, :3, 3]).scale / scale
            if not 1 / _MAX_UNIT_RATIO < ratio < _MAX_UNIT_RATIO:
                message = f"the given cameras and depth seem to differ in units, by a factor of {ratio:.3g}"
                findings.append(Finding("units-differ", f"{message}: --depth-unit converts the depth"))
        scale = scale or given_radius / max(radius, 1e-4)
    return WorldAlignment(align_poses(estimated, given, scale or default_scale or 1.0), bool(scale), findings)
