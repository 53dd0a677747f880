"""The two stages that can send a shot back to matching: with a moving object masked, or undistorted."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from ugg4d.findings import Finding
from ugg4d.geometry.alignment import compute_path_radius
from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.division_model import to_colmap_distortion
from ugg4d.io.undistort import undistort_observation
from ugg4d.observation import Observation
from ugg4d.reconstruction.mapping import map_shots
from ugg4d.reconstruction.masked_region_depth import MaskedRegion
from ugg4d.reconstruction.shot import Context, RefinedShot, Shot
from ugg4d.reconstruction.solution_comparison import is_improvement
from ugg4d.reconstruction.view_graph_builder import MatchedFrames, match_frames
from ugg4d.runtime.subsampling import find_nearest_indices
from ugg4d.segmentation.dominant_motion import detect_dominant_motion
from ugg4d.sfm.intrinsics_selection import is_distortion_observed

_MIN_DISTORTION = 0.02
"""Displacement of the image corners, as a fraction of their distance from the centre."""
_EQUIDISTANT = Distortion("RADIAL_FISHEYE", (0.0, 0.0))

_DOMINANT_MOTION_FINDINGS = {
    "followed": Finding(
        "subject-followed", "the camera follows a large object, which was masked: to scan it instead, mask the rest"
    ),
    "turntable": Finding(
        "turntable",
        "the subject rotates before a static background, so the cameras orbit it and the background is masked",
    ),
    "passing": Finding("lens-passed", "a large object passes the lens and was masked: check the cameras where it does"),
}


@dataclass(frozen=True)
class Restart:
    """Replaces a shot by `shots`, which are mapped from the changed `frames`."""

    frames: MatchedFrames
    shots: Iterable[Shot]
    finding: Finding
    masked_region: MaskedRegion | None = None


def retry_without_dominant_motion(shot: Shot, context: Context) -> Restart | None:
    """Map `shot` again with its dominant moving object masked. Return None if it has none, or that is no better."""
    if shot.reconstruction is None or shot.frames.is_object_masked or shot.frames.is_undistorted:
        return None
    config = context.config.dominant_motion
    if not (motion := detect_dominant_motion(shot.reconstruction, shot.frames.is_sequential, config)):
        return None
    observation, is_turntable = shot.frames.observation.take(shot.frame_indices), motion.kind == "turntable"
    given_poses = observation.c2w[observation.has_pose]
    if is_turntable and len(given_poses) > 1 and not compute_path_radius(given_poses) > 0:
        return None  # the caller says that the camera does not orbit the subject
    masks = motion.expand_masks(shot.prior.frame_indices, shot.frame_indices)
    frames = replace(_rematch(shot, observation.mask_out(masks), is_turntable, context), is_object_masked=True)
    assert frames.graph is not None
    if 2 * max(map(len, frames.split_components())) < len(frames.graph):
        return None  # the rest does not connect, which is known before the model runs
    shots = list(map_shots(frames, context))
    if not is_improvement(motion.kind, shot, shots, config):
        return None
    region = MaskedRegion(shot, masks, [new_shot.input_indices for new_shot in shots] if is_turntable else [])
    return Restart(frames, shots, _DOMINANT_MOTION_FINDINGS[motion.kind], region)


def retry_undistorted(shot: RefinedShot, context: Context) -> Restart | None:
    """Map `shot` again on undistorted images: depth, masks and localisation all assume a pinhole camera."""
    reconstruction, lens_model = shot.reconstruction, context.options.lens
    if not reconstruction.problem.intrinsics_model.distorted:
        return None
    observation, coefficients = shot.frames.observation.take(shot.frame_indices), reconstruction.state.distortion
    is_observed = is_distortion_observed(reconstruction.problem, reconstruction.solution)
    is_negligible = lens_model == "auto" and np.abs(coefficients).max() < _MIN_DISTORTION
    if is_negligible or not (is_observed or lens_model == "fisheye"):
        return None
    cameras = shot.estimate.interpolate_cameras(shot.frames.chain, shot.frame_indices)
    cameras = [camera.resize(observation.get_frame_size(index)) for index, camera in enumerate(cameras)]
    fisheye = None if lens_model == "auto" else lens_model == "fisheye"
    coefficients = coefficients[find_nearest_indices(shot.prior.frame_indices, shot.frame_indices)]
    distortion = [
        to_colmap_distortion(*pair, fisheye) if is_observed else _EQUIDISTANT
        for pair in zip(cameras, coefficients, strict=True)
    ]
    estimated = [camera.intrinsics for camera in cameras]
    intrinsics = np.where(observation.has_intrinsics[:, None, None], observation.intrinsics, estimated)
    observation = undistort_observation(observation.replace(intrinsics=intrinsics), distortion, intrinsics)
    frames = replace(_rematch(shot, observation, shot.frames.is_turntable, context), is_undistorted=True)
    # The new shots take the focal length as given, so they inherit the findings about it.
    inherited = [finding for finding in shot.findings if finding.code.startswith("focal-")]
    shots = (replace(new, findings=new.findings + inherited) for new in map_shots(frames, context))
    action = "was estimated" if is_observed else "is unobservable, so an equidistant fisheye's was assumed"
    message = f"lens distortion {action} and removed: use the result with its own frames"
    return Restart(frames, shots, Finding("distortion-estimated", message))


def _rematch(shot: Shot, observation: Observation, is_turntable: bool, context: Context) -> MatchedFrames:
    frames = match_frames(observation, context.config.view_graph, context.progress, is_turntable=is_turntable)
    return replace(frames, input_indices=shot.input_indices[frames.input_indices])
