"""Which keyframes to trust after cross-validation, the findings about a shot, and the verdict."""

from dataclasses import dataclass

import numpy as np

from ugg4d.findings import Finding, Verdict
from ugg4d.geometry.poses import compute_rotation_angle, interpolate_poses
from ugg4d.matching.resized_frames import MOSTLY_MASKED_FRACTION
from ugg4d.reconstruction.config import ValidationConfig
from ugg4d.runtime.array_types import Flags, Indices, Poses, Series
from ugg4d.sfm.bundle.problem import Problem
from ugg4d.sfm.cross_validation import CrossValidation, cross_validate
from ugg4d.sfm.focal_uncertainty import compute_focal_uncertainty
from ugg4d.sfm.reconstruction import Reconstruction

_MIN_SINGLE_MOTION_INLIER_RATIO = 0.9
_MAX_ROTATION_ONLY_COST = 2.0

_DOUBTFUL_CODES = {
    *("untrusted-frames", "poor-fit", "path-uncertain", "scale-drift", "cycle-contradicted", "weakly-joined"),
    *("view-replaced", "reframed", "too-few-matches", "several-shots"),
    *("poses-misread", "poses-contradicted", "depth-contradicted", "units-differ"),
}


@dataclass(frozen=True)
class Validation:
    """The arrays have one entry for each keyframe."""

    trusted: Flags
    connected: Flags
    """Whether matches connect it to the shot's largest component, however uncertain its pose."""
    error: Series
    findings: list[Finding]


def validate_keyframes(reconstruction: Reconstruction, is_sequential: bool, config: ValidationConfig) -> Validation:
    problem, c2w, views = reconstruction.problem, reconstruction.state.c2w, reconstruction.problem.graph.views
    check = cross_validate(problem, reconstruction.state)
    connected = check.components == np.bincount(check.components).argmax()
    if is_sequential and views.masks and config.reject_occluded_outliers:
        masked = np.array([views.get_mask(keyframe).mean() for keyframe in range(len(problem))])
        connected &= ~find_occluded_outliers(problem.graph.frame_indices, c2w, masked, config.max_rotation_discrepancy)
    confirmed = connected & (connected.sum() > 1) & (check.error <= config.max_error) & ~check.disputed
    confirmed &= check.rotation_discrepancy < config.max_rotation_discrepancy
    # A given pose needs no matches, and is untrusted only if they contradict it.
    trusted, findings = np.where(problem.fixed_pose, ~(check.error > config.max_error), confirmed), []
    if trusted.any():
        findings = _diagnose_fit(reconstruction, check, is_sequential, config)
        findings += _diagnose_connectivity(problem, check, trusted, is_sequential)
    return Validation(trusted, connected, check.error, findings)


def find_occluded_outliers(frame_indices: Indices, c2w: Poses, masked_fractions: Series, max_degrees: float) -> Flags:
    """Flag briefly occluded keyframes whose rotation is over `max_degrees` from that interpolated from the others.

    Cross-validation misses these: any nearby pose fits the few points in the visible strip, held out or not.
    """
    outliers, median = np.zeros(len(c2w), bool), np.median(masked_fractions)
    suspects = [i for i in range(1, len(c2w) - 1) if masked_fractions[i] > MOSTLY_MASKED_FRACTION > median]

    def compute_deviation(keyframe: int) -> float:
        others = np.flatnonzero(~outliers & (frame_indices != frame_indices[keyframe]))
        expected = interpolate_poses(frame_indices[[keyframe]], frame_indices[others], c2w[others])[0]
        return float(compute_rotation_angle(expected[:3, :3].T @ c2w[keyframe, :3, :3]))

    while suspects and compute_deviation(worst := max(suspects, key=compute_deviation)) > max_degrees:
        outliers[worst] = True
        suspects.remove(worst)
    return outliers


def compute_verdict(trusted: Flags, findings: list[Finding]) -> Verdict:
    if trusted.mean() < 0.5:
        return "failed"
    return "doubtful" if any(finding.code in _DOUBTFUL_CODES for finding in findings) else "good"


def _diagnose_fit(
    reconstruction: Reconstruction, check: CrossValidation, is_sequential: bool, config: ValidationConfig
) -> list[Finding]:
    problem, findings = reconstruction.problem, []
    error, ratio = (float(np.ma.median(np.ma.masked_invalid(values))) for values in (check.error, check.inlier_ratio))
    is_panning = problem.rotation_only and not reconstruction.is_stationary
    is_poor_pan = is_panning and reconstruction.solution.mean_cost > _MAX_ROTATION_ONLY_COST
    if error > config.max_median_error or ratio < config.min_inlier_ratio or is_poor_pan:
        message = f"the cameras fit the images poorly ({ratio:.0%} of matches, with an error of {error:.1f} px)"
        advice = "mask moving objects with --masks, and use video that was not stabilised or cropped frame by frame"
        findings.append(Finding("poor-fit", f"{message}: {advice}"))
    if problem.intrinsics_model.reframed:
        message = "the frames were stabilised or cropped one by one, which is hard to tell from camera rotation"
        findings.append(Finding("reframed", f"{message}: use the original video if you have it"))
    rms_rotation = float(np.sqrt(np.square(check.rotation_discrepancy).mean()))
    focal = compute_focal_uncertainty(problem, reconstruction.state)
    if change := _describe_pose_change(focal.rotation, focal.path, config):
        message = f"the focal length is uncertain by {focal.sigma:.0%}, which changes {change}"
        findings.append(Finding("path-uncertain", f"{message}: give it with --cameras, or add more views"))
    elif change := _describe_pose_change(rms_rotation, check.path_discrepancy, config):
        message = f"using another part of the image changes {change}"
        findings.append(Finding("path-uncertain", f"{message}: move the camera further, or mask moving objects"))
    elif is_sequential and check.scale_drift > config.max_scale_drift:
        message = f"the scale may drift by {check.scale_drift:.0%} along the path"
        findings.append(Finding("scale-drift", f"{message}: return to an earlier view, or give some poses"))
    if check.focal_discrepancy > config.max_focal_discrepancy and not reconstruction.is_focal_unobserved:
        message = f"different parts of the image give focal lengths that differ by {check.focal_discrepancy:.0%}"
        findings.append(Finding("focal-uncertain", f"{message}: if you know it, give it with --cameras"))
    if is_sequential and len(changed := np.flatnonzero(check.content_changed[:-1] & check.content_changed[1:])):
        message = "the image content changes while the cameras face the same direction, as in a dissolve"
        advice, frame_indices = "solve each part alone, with --start and --end", problem.graph.frame_indices
        findings.append(Finding("view-replaced", f"{message}: {advice}", tuple(frame_indices[changed + 1])))
    return findings


def _describe_pose_change(degrees: float, path_fraction: float, config: ValidationConfig) -> str:
    """Name only the changes that exceed their limits. Return "" if neither does."""
    rotation = [f"the cameras' rotations by {degrees:.1f} degrees"] * bool(
        degrees > config.max_rms_rotation_discrepancy
    )
    path = [f"the path by {path_fraction:.0%} of its size"] * bool(path_fraction > config.max_path_discrepancy)
    return " and ".join(rotation + path)


def _diagnose_connectivity(
    problem: Problem, check: CrossValidation, trusted: Flags, is_sequential: bool
) -> list[Finding]:
    frame_indices, findings = problem.graph.frame_indices, []
    if not problem.rotation_only and (weak := check.weakly_connected & trusted & ~problem.fixed_pose).any():
        message = "some cameras share too few points with the others to confirm their positions and their scale"
        findings.append(Finding("weakly-joined", f"{message}: add views in between", tuple(frame_indices[weak])))
    if (disputed := check.disputed & ~trusted).any():
        message = "the matches support two different poses for some cameras, as repeated or moving objects cause"
        advice = "add views in between, or mask those objects with --masks"
        findings.append(Finding("placement-disputed", f"{message}: {advice}", tuple(frame_indices[disputed])))
    # Repeated structure contradicts the cameras too, so a pair counts only if a keyframe in between has two motions.
    has_two_motions = check.inlier_ratio < _MIN_SINGLE_MOTION_INLIER_RATIO
    pairs = [(a, b) for a, b in check.contradicted_pairs if has_two_motions[a : b + 1].any()]
    if is_sequential and pairs:
        first, last = frame_indices[[pairs[0][0], max(b for _, b in pairs)]]
        message = "frames that match well have distant poses, as when a large object passes the lens between them"
        findings.append(
            Finding("cycle-contradicted", f"{message}: mask it with --masks", tuple(range(first, last + 1)))
        )
    return findings
