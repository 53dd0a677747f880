"""A camera, depth map and motion mask for each frame between a refined shot's keyframes."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np

from ugg4d.depth.dynamic_depth import propagate_objects
from ugg4d.depth.propagation import GreyView, propagate_depth, reproject_depth
from ugg4d.depth.uncertainty import PRIOR_SIGMA
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.projection import resize_intrinsics
from ugg4d.geometry.tracks import Tracks
from ugg4d.imaging.morphology import make_disc
from ugg4d.reconstruction.shot import RefinedShot
from ugg4d.runtime.array_types import Map
from ugg4d.runtime.threads import threaded_map
from ugg4d.segmentation.keyframe_motion import MotionModel
from ugg4d.segmentation.motion_context import warp_context
from ugg4d.segmentation.motion_cues import FlowNeighbour, compute_motion_cues
from ugg4d.segmentation.object_tracks import fill_small_holes
from ugg4d.sfm.localisation import (
    LandmarkMatches,
    compute_reprojection_error,
    get_free_parameters,
    localise_frame,
    select_landmarks,
)
from ugg4d.sfm.rolling_shutter import estimate_shutter
from ugg4d.sfm.track_export import build_keyframe_tracks

_MAX_OBSERVATIONS = 1_500_000
_MAX_TRACKS_PER_KEYFRAME = 1500


@dataclass(frozen=True)
class SolvedFrame:
    frame_index: int
    camera: Camera
    """At the working size."""
    depth: Map
    sigma: Map
    """Of log depth."""
    motion: Map
    """The probability that a pixel belongs to a moving object."""
    trusted: bool
    error: float = np.nan
    """In working pixels."""
    tracks: Tracks | None = None
    """Those that start in this frame."""


type _Interval = list[tuple[SolvedFrame, list[LandmarkMatches]]]
"""The frames between two keyframes, each with its matches from the earlier and from the later one."""


class FrameLocaliser:
    """A frame is trusted if its reprojection error against trusted keyframes is at most `max_error`."""

    def __init__(self, shot: RefinedShot, max_error: float, motion_model: MotionModel) -> None:
        self._motion_model = motion_model
        self._shot, self._reconstruction, self._max_error = shot, shot.reconstruction, max_error
        self._chain, self._observation = shot.frames.chain, shot.frames.observation
        self._has_pose, self._has_intrinsics = self._observation.has_pose, self._observation.has_intrinsics
        self._cameras = shot.estimate.interpolate_cameras(self._chain, shot.prior.frame_indices)

    def solve_frames(self) -> Iterator[SolvedFrame]:
        """Yield every frame of the shot, keyframes included."""
        shot, maps, keyframe_count = self._shot, self._shot.maps, len(self._cameras)
        # A track is observed in about four keyframes, and in the frames on both sides of its own.
        stride = len(shot.frame_indices) / keyframe_count
        budget = 1 + int(_MAX_OBSERVATIONS / len(self._chain) * stride / (4 + 2 * stride))

        def add_keyframe(item: tuple[int, tuple[_Interval, _Interval]]) -> list[SolvedFrame]:
            keyframe, (earlier, later) = item
            observations = {
                frame.frame_index: (frame.camera, matches[side].point_indices, matches[side].matches)
                for interval, side in ((earlier, 1), (later, 0))
                for frame, matches in interval
            }
            solved = SolvedFrame(
                int(shot.prior.frame_indices[keyframe]),
                self._cameras[keyframe],
                maps.depth[keyframe],
                maps.sigma[keyframe],
                maps.motion[keyframe],
                shot.validation.trusted[keyframe],
                shot.validation.error[keyframe],
                build_keyframe_tracks(
                    shot.reconstruction, keyframe, observations, min(_MAX_TRACKS_PER_KEYFRAME, budget)
                ),
            )
            return [solved, *(frame for frame, _ in later)]

        intervals = itertools.chain([[]], threaded_map(self._solve_interval, range(keyframe_count)))
        return itertools.chain.from_iterable(threaded_map(add_keyframe, enumerate(itertools.pairwise(intervals))))

    def _solve_interval(self, first: int) -> _Interval:
        chain, graph, maps = self._chain, self._reconstruction.problem.graph, self._shot.maps
        keyframes = np.array([first, first + 1])
        if not graph.is_continuous(first, first + 1) or np.ptp(pair := graph.frame_indices[keyframes]) < 2:
            return []
        landmarks = [select_landmarks(self._reconstruction, keyframe) for keyframe in keyframes]
        views = [GreyView.from_frame(graph.views, keyframe, self._cameras[keyframe]) for keyframe in keyframes]
        depths, probabilities, cameras = maps.depth[keyframes], maps.motion[keyframes], [view.camera for view in views]
        masks = probabilities > 0.5
        static_depths, sigmas = maps.static_depth[keyframes], maps.sigma[keyframes]
        from_keyframe = [dict(chain.iterate_flows_from(*pair[::direction])) for direction in (1, -1)]
        to_keyframe = [dict(chain.iterate_flows_to(*pair[::direction])) for direction in (1, -1)]

        def solve_frame(frame: int, camera: Camera) -> tuple[SolvedFrame, list[LandmarkMatches]]:
            matches, neighbours = [], []
            for side, keyframe in enumerate(keyframes):
                points, flow = graph.points[keyframe][landmarks[side]], from_keyframe[side][frame]
                matched = chain.views.match_points(pair[side], frame, points, flow)
                matches.append(LandmarkMatches(keyframe, landmarks[side], matched))
                neighbours.append(FlowNeighbour(views[side], to_keyframe[side][frame], flow))
            camera = self._localise_camera(frame, camera, matches)
            view, weights = GreyView.from_frame(chain.views, frame, camera), chain.compute_blend_weights(frame, pair)
            depth, sigma = reproject_depth(view.camera, cameras, static_depths, sigmas, weights)
            flows, motion = [neighbour.forward for neighbour in neighbours], np.zeros_like(depth)
            propagated = propagate_depth(view, views, flows, depths, weights)
            if masks.any():
                cues = compute_motion_cues(view, chain.views.colour[frame], propagated, neighbours).channels
                context = warp_context(depth.shape, list(probabilities), flows)
                # The network has no features here. Where both keyframes agree on motion, it only draws the outline.
                agreed = cv2.erode((context[:2].min(0) + 1) / 2, make_disc(2)) * (context[:2].min(0) > 0)
                motion = fill_small_holes(np.maximum(self._motion_model(np.concatenate([cues, context])), agreed))
                depth = propagate_objects(view, depth, motion > 0.5, neighbours, depths, masks, weights)
                sigma = np.maximum(sigma, (motion > 0.5) * np.float32(PRIOR_SIGMA))
            else:
                depth = np.where(depth > 0, depth, propagated)
            trusted_matches = [side for side in matches if self._shot.validation.trusted[side.keyframe]]
            error = compute_reprojection_error(self._reconstruction, trusted_matches, camera)
            is_confirmed = error <= self._max_error and not chain.dropouts[frame]
            trusted = not error > self._max_error if self._has_pose[frame] else is_confirmed
            return SolvedFrame(frame, camera, cv2.medianBlur(depth, 3), sigma, motion, trusted, error), matches

        between = np.arange(pair[0] + 1, pair[1])
        interpolated = self._shot.estimate.take(keyframes).interpolate_cameras(chain, between)
        return list(map(solve_frame, between.tolist(), interpolated))

    def _localise_camera(self, frame: int, camera: Camera, matches: list[LandmarkMatches]) -> Camera:
        observation, c2w, intrinsics = self._observation, camera.c2w, camera.intrinsics
        if self._has_pose[frame]:
            c2w = self._shot.world.transform.invert().transform_poses(observation.c2w[frame])
        if self._has_intrinsics[frame]:
            intrinsics = resize_intrinsics(
                observation.intrinsics[frame], observation.get_frame_size(frame), camera.size
            )
        camera = Camera(c2w, intrinsics, camera.size)
        free = get_free_parameters(self._reconstruction, self._has_pose[frame], self._has_intrinsics[frame])
        if not free.any() or self._chain.dropouts[frame]:
            return camera
        return localise_frame(self._reconstruction, matches, camera, estimate_shutter(self._chain, frame), free)
