"""Refinement of a mapped shot's keyframes: motion masks, guided matching, adjustment, validation and depth."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from ugg4d.depth.uncertainty import compute_spread
from ugg4d.geometry.poses import compute_relative_pose, compute_rotation_angle, interpolate_poses
from ugg4d.matching.feature_matching import MIN_VERIFIED_MATCHES
from ugg4d.options import LensModel
from ugg4d.reconstruction.candidate_spread import compute_candidate_spread
from ugg4d.reconstruction.constraints import align_to_world
from ugg4d.reconstruction.guided_matching import rematch_keyframes
from ugg4d.reconstruction.keyframe_depth import KeyframeDensifier, KeyframeMaps, place_moving_objects, select_anchors
from ugg4d.reconstruction.mapping import remap_static_scene
from ugg4d.reconstruction.motion_segmentation import MotionSegmenter
from ugg4d.reconstruction.shot import Context, RefinedShot, Shot
from ugg4d.reconstruction.validation import validate_keyframes
from ugg4d.runtime.array_types import Flags, Poses
from ugg4d.runtime.stack import Stack
from ugg4d.segmentation.motion_tracking import fill_along_tracks
from ugg4d.sfm.bundle.adjust import FINE_SCHEDULE, adjust_bundle
from ugg4d.sfm.bundle.problem import State
from ugg4d.sfm.degenerate import select_motion_model
from ugg4d.sfm.intrinsics_selection import SUBTLE_TERMS, select_intrinsics_model
from ugg4d.sfm.reconstruction import Reconstruction


def refine_shot(shot: Shot, default_scale: float | None, context: Context) -> RefinedShot:
    """`default_scale` converts to the caller's units if no given geometry in `shot` does."""
    assert shot.reconstruction is not None
    frames, prior, reconstruction = shot.frames, shot.prior, shot.reconstruction
    config, predictor, progress = context.config, context.predictor, context.progress
    segmenter, max_gap = MotionSegmenter(shot, context), config.refinement.max_interpolated_gap
    lens_model = frames.get_lens_model(context.options.lens)
    refiner = _Refiner(segmenter, lens_model, context)

    unmatched = reconstruction.solution.match_counts < MIN_VERIFIED_MATCHES
    reconstruction = _interpolate_keyframes(reconstruction, unmatched, max_gap)
    maps, world = refiner.compute_maps(reconstruction), None
    if maps.has_motion and frames.is_sequential and config.refinement.remap_after_masking:
        reconstruction = remap_static_scene(shot, segmenter.prior_depth, maps.motion, context)
        reconstruction = _interpolate_keyframes(
            reconstruction, reconstruction.solution.match_counts < MIN_VERIFIED_MATCHES, max_gap
        )
        maps = KeyframeDensifier(reconstruction, segmenter.prior_depth, maps.motion).compute_guide_maps(progress)

    # Given poses are imposed only now, because their scale relative to the scene was unknown before.
    if frames.observation.has_pose[prior.frame_indices].any():
        world = align_to_world(frames, prior.with_solution(reconstruction.state, maps.depth), default_scale)
        given_c2w = world.transform.invert().transform_poses(frames.observation.c2w[prior.frame_indices])
        reconstruction = _fix_poses(reconstruction, given_c2w)
        maps = refiner.compute_maps(reconstruction)

    reconstruction, maps = refiner.rematch_and_adjust(reconstruction, maps)
    with progress.stage("bundle adjustment"):
        reconstruction, degeneracies = select_motion_model(reconstruction, lens_model)
    with progress.stage("checking"):
        validation = validate_keyframes(reconstruction, frames.is_sequential, config.validation)
    problem = reconstruction.problem
    reconstruction = _interpolate_keyframes(reconstruction, ~validation.connected & ~problem.fixed_pose, max_gap)

    # If nothing moved, that still holds: the cameras have hardly changed since, unless they lost their translation.
    motion = segmenter.segment_motion(reconstruction, 3) if problem.rotation_only or maps.has_motion else None
    motion = motion and fill_along_tracks(motion, problem.graph)
    is_sharp = problem.fixed_depth | segmenter.is_repredicted
    is_anchor = select_anchors(
        frames.chain, reconstruction, is_sharp, validation.trusted, config.prior.sharpening_spacing
    )
    prior_depth = predictor.sharpen_keyframes(
        frames, replace(prior, depth=segmenter.prior_depth), is_anchor & ~is_sharp
    )
    sampled = compute_candidate_spread(frames, predictor.candidates).take(prior.frame_indices)
    spread = Stack(len(problem), lambda i: np.hypot(compute_spread(prior_depth[i], [prior.depth[i]]), sampled[i]))
    densifier = KeyframeDensifier(reconstruction, prior_depth, motion, spread)
    maps = densifier.compute_final_maps(frames.chain, is_anchor, validation.trusted, progress)
    if maps.has_motion:
        with progress.stage("moving objects' depth"):
            maps = place_moving_objects(reconstruction, prior_depth, maps)

    world = world or align_to_world(frames, prior.with_solution(reconstruction.state, maps.depth), default_scale)
    findings = shot.findings + world.findings + degeneracies + validation.findings
    return RefinedShot(frames, shot.frame_indices, prior, findings, reconstruction, maps, validation, world)


class _Refiner:
    def __init__(self, segmenter: MotionSegmenter, lens_model: LensModel, context: Context) -> None:
        self._segmenter, self._lens_model, self._config, self._progress = (
            segmenter,
            lens_model,
            context.config,
            context.progress,
        )

    def compute_maps(self, reconstruction: Reconstruction) -> KeyframeMaps:
        motion = self._segmenter.segment_motion(reconstruction, 1)
        return KeyframeDensifier(reconstruction, self._segmenter.prior_depth, motion).compute_guide_maps(self._progress)

    def rematch_and_adjust(self, current: Reconstruction, maps: KeyframeMaps) -> tuple[Reconstruction, KeyframeMaps]:
        """Alternate guided matching and bundle adjustment until the cameras converge. Also return the last guides."""
        config, stale = self._config.refinement, np.ones(len(current.problem), bool)
        for iteration in range(config.max_iterations):
            maps, state = self.compute_maps(current) if iteration else maps, current.state
            problem = rematch_keyframes(current.problem, state, maps, stale, self._progress)
            with self._progress.stage("bundle adjustment"):
                system = adjust_bundle(problem, state, FINE_SCHEDULE, 8)
                problem, system = select_intrinsics_model(problem, system, self._lens_model, SUBTLE_TERMS)
                current = replace(current, problem=problem, solution=system.solution)
            if not (stale := _find_stale_keyframes(current, state, config.max_rotation_change)).any():
                break
        return current, maps


def _interpolate_keyframes(reconstruction: Reconstruction, lost: Flags, max_gap: int) -> Reconstruction:
    """Interpolate the poses of up to `max_gap` consecutive `lost` keyframes of a video, which beats the prior."""
    graph, c2w = reconstruction.problem.graph, reconstruction.state.c2w.copy()
    for first, last in pairwise(np.flatnonzero(~lost).tolist()):
        if 1 < last - first <= max_gap and graph.is_continuous(first, last):
            pair = [first, last]
            c2w[first:last] = interpolate_poses(graph.frame_indices[first:last], graph.frame_indices[pair], c2w[pair])
    state = replace(reconstruction.state, c2w=c2w)
    return replace(reconstruction, solution=replace(reconstruction.solution, state=state))


def _find_stale_keyframes(current: Reconstruction, previous: State, max_rotation_change: float) -> Flags:
    """Flag the keyframes with matches across a consecutive pair whose relative rotation has changed much."""
    old, new = (compute_relative_pose(c2w[:-1], c2w[1:])[:, :3, :3] for c2w in (previous.c2w, current.state.c2w))
    groups = np.cumsum([0, *(compute_rotation_angle(old.swapaxes(1, 2) @ new) > max_rotation_change)])
    matches_by_keyframe = zip(current.problem.packed_matches, groups, strict=True)
    return np.array([(groups[matches.targets] != group).any() for matches, group in matches_by_keyframe])


def _fix_poses(reconstruction: Reconstruction, c2w: Poses) -> Reconstruction:
    """Hold the poses that are not NaN in `c2w` fixed, and reset the depth to its prior."""
    fixed = ~np.isnan(c2w[:, 0, 0])
    problem = replace(reconstruction.problem, fixed_pose=fixed)
    initial, solved = (
        replace(state, c2w=np.where(fixed[:, None, None], c2w, state.c2w))
        for state in (reconstruction.initial_state, reconstruction.state)
    )
    start = replace(solved, log_inverse_depth=initial.log_inverse_depth, alignment=initial.alignment)
    return Reconstruction(problem, adjust_bundle(problem, start, (), 0).solution, initial)
