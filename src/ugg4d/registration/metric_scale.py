"""A scene's up direction, ground plane and metric scale, from the camera's height, GPS or a known length."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ugg4d.findings import Finding
from ugg4d.fusion.view_selection import estimate_scene_depth
from ugg4d.geometry.gravity_alignment import snap_to_axis
from ugg4d.geometry.poses import make_poses
from ugg4d.observation import Observation
from ugg4d.registration.gps import fit_gps
from ugg4d.registration.gravity import build_measurement_cue
from ugg4d.registration.ground_plane import GravityAndGround, UpPredictor, estimate_gravity_and_ground
from ugg4d.registration.horizon import is_focal_confirmed_by_lines
from ugg4d.runtime.array_types import Flags, Points, Series
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import SceneData

_MAX_AXIS_DEGREES = 5
_MAX_SCALE_RATIO = 1.25


class MeasuredFrames(NamedTuple):
    """For each frame, whether matches determined these. Otherwise they are the model's prediction."""

    focal: Flags
    depth: Flags

    @staticmethod
    def create(count: int) -> "MeasuredFrames":
        return MeasuredFrames(np.ones(count, bool), np.ones(count, bool))


class _Registration(NamedTuple):
    """Of one shot. The scales are in metres per unit, or NaN."""

    ground: GravityAndGround
    gps_scale: float
    height_scale: float
    findings: list[Finding]
    """Why a source of scale was not used."""


def check_camera_height(observation: Observation, camera_height: float | None) -> None:
    if camera_height is not None and observation.units != "relative":
        raise UserError(
            "--camera-height would change the scale, but the given poses or depth set it and are kept as "
            "they are: leave out one or the other"
        )


def register_scene[S: SceneData](
    scene: S,
    observation: Observation,
    camera_height: float | None,
    predict_up: UpPredictor | None = None,
    measured: MeasuredFrames | None = None,
) -> S:
    measured = measured or MeasuredFrames.create(len(scene))
    shots = [
        _register_shot(scene, observation, shot, camera_height, predict_up, measured) for shot in scene.shot_ranges
    ]
    scene = replace(scene, up=tuple(s.ground.up for s in shots), ground=tuple(s.ground.ground for s in shots))
    main_shot = scene.frame_shots[scene.shot()[0]]
    findings = list(shots[main_shot].findings)
    if (
        shots[main_shot].ground.is_up_uncertain
        and scene.ground[main_shot] is not None
        and not scene.provenance.generated
    ):
        message = "no vertical lines are in view, so the up direction may be off by the ground's slope"
        frames = () if len(shots) == 1 else tuple(scene.shot())
        findings.append(Finding("up-uncertain", f"{message}: if it matters, include a building or a post", frames))
    gps_scales, height_scales = np.array([s.gps_scale for s in shots]), np.array([s.height_scale for s in shots])
    scales: Series = np.where(np.isnan(height_scales), gps_scales, height_scales)
    if scene.units != "relative":
        scales = np.full(len(shots), 1.0 if scene.units == "metric" else np.nan)
    if abs(np.log(factor := scales[main_shot] / gps_scales[main_shot])) > np.log(_MAX_SCALE_RATIO):
        source = "the given geometry" if camera_height is None else "--camera-height"
        message = f"{source} was followed, but it makes the scene {factor:.3g} times as large as GPS does"
        findings.append(Finding("gps-disagrees", f"{message}: check that it is right, and in metres"))
    if scene.units == "relative" and np.isfinite(scales[main_shot]):
        if scales[main_shot] == gps_scales[main_shot]:
            message = "the scale comes from the photos' GPS tags: check it against a known length"
            findings.append(Finding("scale-from-gps", message))
        else:
            metres = scales[main_shot] * estimate_scene_depth(scene, scene.shot())
            message = f"the lowest level surface in view is assumed to be the ground, so median depth is {metres:.3g} m"
            findings.append(Finding("scale-from-height", f"{message}: if it is a table, give the height above it"))
        scales, is_borrowed, borrow_findings = _borrow_scales(scene, scales, main_shot)
        scene, findings = replace(scene, scale_borrowed=scene.scale_borrowed | is_borrowed), findings + borrow_findings
        # Scaling about a given pose leaves it unchanged.
        anchors = [shot[int(observation.has_pose[shot].argmax())] for shot in scene.shot_ranges]
        scene = _scale_to_metres(scene, scales, scene.c2w[anchors, :3, 3])
    return replace(scene, findings=(*scene.findings, *findings))


def scale_by_length[S: SceneData](scene: S, shot: int, length: float, metres: float) -> S:
    """Return `scene` in metres, given that a distance of `length` in `shot` is really `metres` long."""
    if not 0 < metres / length < np.inf:
        raise UserError(f"the true distance must be more than 0 metres, not {metres}")
    scales = np.full(len(scene.shots), 1.0 if scene.units == "metric" else np.nan)
    scales[scene.frame_shots[scene.scale_borrowed]] = np.nan
    scales[shot] = metres / length
    outdated = {"scale-borrowed"}
    if scene.shot(shot) == scene.shot():
        outdated |= {"scale-from-height", "scale-from-gps", "gps-disagrees", "no-ground", "not-metric"}
    scales, is_borrowed, findings = _borrow_scales(scene, scales, shot)
    kept = [finding for finding in scene.findings if finding.code not in outdated]
    scene = replace(scene, findings=(*kept, *findings), scale_borrowed=is_borrowed)
    return _scale_to_metres(scene, scales, scene.c2w[list(scene.shots), :3, 3])


def _borrow_scales(scene: SceneData, scales: Series, reference: int) -> tuple[Series, Flags, list[Finding]]:
    """Give the shots whose `scales` are NaN the median depth of shot `reference`, and flag their frames."""
    if not (is_borrowed := np.isnan(scales[scene.frame_shots])).any():
        return scales, is_borrowed, []
    message = f"nothing sets the scale of {is_borrowed.sum()} frames in other shots: do not measure in them"
    depths = np.array([estimate_scene_depth(scene, shot) for shot in scene.shot_ranges])
    scales = np.where(np.isnan(scales), scales[reference] * depths[reference] / depths, scales)
    return scales, is_borrowed, [Finding("scale-borrowed", message, tuple(np.flatnonzero(is_borrowed)))]


def _register_shot(
    scene: SceneData,
    observation: Observation,
    shot: Sequence[int],
    camera_height: float | None,
    predict_up: UpPredictor | None,
    measured: MeasuredFrames,
) -> _Registration:
    frames, offsets = scene.select_trusted(shot), observation.gps_offsets
    centres = scene.c2w[frames, :3, 3]
    fit = None if offsets is None else fit_gps(centres, offsets[frames])
    cues = [build_measurement_cue(fit.up, fit.up_degrees)] if fit and fit.up is not None else []
    is_depth_predicted = not (measured.depth | observation.has_depth)[shot].any()
    ground = estimate_gravity_and_ground(scene, shot, cues, predict_up, is_depth_predicted)
    if ground.up is not None:
        if fit is None and offsets is not None:
            fit = fit_gps(centres, offsets[frames], ground.up)
        # A given world's nearly vertical axis is likely exact, unless that world is just one camera's frame.
        rotations = observation.c2w[shot, :3, :3][observation.has_pose[shot]]
        if len(rotations) and not np.isclose(abs(rotations), np.eye(3), atol=1e-5).all((1, 2)).any():
            ground = replace(ground, up=snap_to_axis(ground.up, _MAX_AXIS_DEGREES))
    findings = []
    if camera_height and not ground.camera_height:
        problem = "no ground was found under the camera"
        if ground.ground is not None:
            problem = "the scene continues below the lowest level surface that was measured, as below a table"
        message = f"{problem}, so --camera-height was not used: show more of the floor, or give some depth"
        findings.append(Finding("no-ground", message))
    gps_scale, height_scale = fit.scale if fit else np.nan, (camera_height or np.nan) / (ground.camera_height or np.nan)
    has_focal = measured.focal | observation.has_intrinsics | ~np.isnan(observation.focal_hints)
    if (
        scene.units == "relative"
        and (fit or height_scale > 0)
        and has_focal[shot].mean() < 0.5
        and (ground.up is None or not is_focal_confirmed_by_lines(scene, frames[0], ground.up))
    ):
        source = "--camera-height" if height_scale > 0 else "GPS"
        problem = "depth is proportional to the focal length, which neither EXIF nor the images determine"
        message = f"{problem}, so {source} did not set the scale: give the focal length with --cameras"
        return _Registration(ground, np.nan, np.nan, [*findings, Finding("not-metric", message)])
    return _Registration(ground, gps_scale, height_scale, findings)


def _scale_to_metres[S: SceneData](scene: S, scales: Series, pivots: Points) -> S:
    """Scale each shot about its entry of `pivots`."""
    shifts, depth, tracks = pivots * (1 - scales[:, None]), scene.maps.depth, scene.tracks

    def scale_points(points: Points, frames: np.ndarray) -> Points:
        shots = scene.frame_shots[frames]
        return pivots[shots] + scales[shots, None] * (points - pivots[shots])

    def read_depth(frame: int) -> np.ndarray:
        return depth[frame] * np.float32(scales[scene.frame_shots[frame]])

    return replace(
        scene,
        units="metric",
        c2w=make_poses(scene.c2w[:, :3, :3], scale_points(scene.c2w[:, :3, 3], np.arange(len(scene)))),
        maps=replace(scene.maps, depth=Stack(len(scene), read_depth, depth.get_size)),
        tracks=tracks and replace(tracks, points=scale_points(tracks.points, tracks.frames[tracks.starts])),
        ground=tuple(
            None if plane is None else np.append(plane[:3], scale * plane[3] - plane[:3] @ shift)
            for plane, scale, shift in zip(scene.ground, scales, shifts, strict=True)
        ),
    )
