"""Assembly of solved shots into a scene, in the caller's frame order, world and units."""

from collections.abc import Iterable
from dataclasses import asdict, replace

import cv2
import numpy as np

from ugg4d.depth.uncertainty import PRIOR_SIGMA, compute_spread
from ugg4d.findings import Finding
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.tracks import Tracks
from ugg4d.io.undistort import undistort_observation
from ugg4d.observation import Observation
from ugg4d.reconstruction.candidate_spread import compute_candidate_spread
from ugg4d.reconstruction.constraints import WorldAlignment, align_to_world
from ugg4d.reconstruction.frame_localisation import FrameLocaliser, SolvedFrame
from ugg4d.reconstruction.map_store import MapStore, apply_sky
from ugg4d.reconstruction.model_prior import PriorPredictor
from ugg4d.reconstruction.shot import RefinedShot, Shot
from ugg4d.reconstruction.validation import compute_verdict
from ugg4d.reconstruction.view_graph_builder import MatchedFrames
from ugg4d.runtime.array_types import Indices, Map
from ugg4d.runtime.subsampling import sample_uniform_indices
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene import Scene
from ugg4d.scene_data import Maps, Provenance
from ugg4d.segmentation.sky import estimate_far_depth

_GIVEN_WORLD = -1  # the shot label of all frames that given poses put in one world
_FAR_DEPTH_KEYFRAMES = 8
_DEFAULT_FPS = 10.0


class SceneBuilder:
    """Its arrays are indexed by input index. Given poses, intrinsics and depth are returned unchanged."""

    def __init__(self, observation: Observation, frames: MatchedFrames, predictor: PriorPredictor) -> None:
        self._observation, self._predictor, count = observation, predictor, observation.length
        self.c2w, self.intrinsics = observation.c2w.copy(), observation.intrinsics.copy()
        self.distortion: list[Distortion | None] = [None] * count
        self.trusted, self._error, self._frame_shots = (
            np.ones(count, bool),
            np.full(count, np.nan),
            np.zeros(count, int),
        )
        self._scale_borrowed = np.zeros(count, bool)
        self.default_scale: float | None = None
        """The scale of the first shot whose given geometry set one, for the shots that have none."""
        photo_size = predictor.sharpener.get_photo_size(observation.get_frame_size(0))
        self.maps = MapStore(observation, photo_size if frames.is_disconnected else None)
        self._is_validated = frames.graph is not None and count > 1
        self._findings: list[Finding] = []
        self._tracks: list[Tracks] = []

    def add_predicted_shot(self, shot: Shot) -> None:
        """Store the prior as it is."""
        prior, has_pose = shot.prior, shot.frames.observation.has_pose
        world = align_to_world(shot.frames, prior, self.default_scale)
        cameras = prior.interpolate_cameras(shot.frames.chain, prior.frame_indices)
        spread = compute_candidate_spread(shot.frames, self._predictor.candidates)

        def make_frame(frame: int, camera: Camera, depth: Map) -> SolvedFrame:
            sigma = cv2.resize(spread[frame], depth.shape[::-1])
            if prior.detail:
                sigma = np.hypot(sigma, compute_spread(depth, prior.detail.alternatives))
            return SolvedFrame(frame, camera, depth, PRIOR_SIGMA + sigma, np.zeros_like(depth), has_pose[frame])

        solved_frames = map(make_frame, prior.frame_indices.tolist(), cameras, prior.depth)
        self._add_shot(replace(shot, findings=shot.findings + world.findings), world, solved_frames, np.inf)

    def add_refined_shot(self, shot: RefinedShot, max_error: float) -> None:
        keyframes = shot.estimate.take(sample_uniform_indices(len(shot.maps.depth), _FAR_DEPTH_KEYFRAMES))
        images = shot.frames.chain.views.colour.take(keyframes.frame_indices)
        far_depth = estimate_far_depth(zip(images, keyframes.depth, strict=True))
        localiser = FrameLocaliser(shot, max_error, self._predictor.model.motion)
        self._add_shot(shot, shot.world, localiser.solve_frames(), far_depth)

    def set_distortion(self, undistorted: MatchedFrames) -> None:
        assert undistorted.observation.distortion is not None
        self.intrinsics[undistorted.input_indices] = undistorted.observation.intrinsics
        for index, distortion in zip(undistorted.input_indices, undistorted.observation.distortion, strict=True):
            self.distortion[index] = distortion

    def add_finding(self, finding: Finding, input_indices: Indices) -> None:
        """Record a finding about the shot with `input_indices`, naming that shot if there are others."""
        if len(input_indices) < len(self.c2w):
            message = f"frames {input_indices.min()} to {input_indices.max()}: {finding.message}"
            finding = replace(finding, message=message, frames=finding.frames or tuple(input_indices))
        if finding not in self._findings:  # a restart may repeat
            self._findings.append(finding)

    def build_scene(self) -> Scene:
        observation = undistort_observation(self._observation, self.distortion, self.intrinsics)
        predictor, maps, timestamps = self._predictor, self.maps, observation.timestamps
        findings = [*observation.findings, *predictor.findings, *self._findings]
        if (shot_count := len(np.unique(self._frame_shots))) > 1:
            message = f"the frames make {shot_count} shots that do not connect, each with its own world frame and scale"
            findings.append(Finding("several-shots", f"{message}: export each with --shot, or add overlapping views"))
        model, settings = predictor.model, asdict(predictor.options) | predictor.settings
        return Scene(
            frames=observation.frames.stack,
            c2w=self.c2w,
            intrinsics=self.intrinsics,
            maps=Maps(maps.depth, maps.confidence, maps.matte.map(lambda matte: matte > 127), maps.matte),
            timestamps=np.arange(observation.length) / _DEFAULT_FPS if timestamps is None else timestamps,
            provenance=Provenance(
                model.config.name, model.fingerprint, predictor.options.seed, settings, observation.source
            ),
            units=observation.units,
            frame_shots=self._frame_shots,
            names=None if observation.names is None else tuple(observation.names),
            candidates=tuple(predictor.candidates),
            distortion=observation.distortion,
            tracks=Tracks.concatenate(self._tracks) or None,
            verdict=compute_verdict(self.trusted, findings) if self._is_validated else None,
            findings=tuple(findings),
            trusted=self.trusted | (not self._is_validated),
            error=self._error,
            masks=None if all(mask.all() for mask in maps.unmasked) else maps.unmasked,
            fixed_depth=maps.fixed_depth,
            scale_borrowed=self._scale_borrowed,
        )

    def _add_shot(
        self, shot: Shot, world: WorldAlignment, solved_frames: Iterable[SolvedFrame], far_depth: float
    ) -> None:
        frames, observation, transform = shot.frames, shot.frames.observation, world.transform
        has_pose, has_intrinsics = observation.has_pose, observation.has_intrinsics

        def store_frame(solved: SolvedFrame) -> Tracks | None:
            frame, index = solved.frame_index, frames.input_indices[solved.frame_index]
            size = observation.get_frame_size(frame)
            if not has_pose[frame]:
                self.c2w[index] = transform.transform_poses(solved.camera.c2w)
            if not has_intrinsics[frame]:
                self.intrinsics[index] = solved.camera.resize(size).intrinsics
            self._error[index], self.trusted[index] = solved.error * size[0] / solved.camera.size[0], solved.trusted
            depth, confidence = apply_sky(shot, solved, transform.scale, far_depth)
            coverage = self._predictor.coverage[frames.chain.views.get_map_size(frame)]
            self.maps.store_frame(shot, frame, depth, confidence, solved.motion, coverage, bool(self.distortion[index]))
            return _transform_tracks(solved.tracks, frames, world) if solved.tracks else None

        stored = threaded_map(store_frame, solved_frames)
        self._tracks += filter(None, self._predictor.progress.track("every frame", stored, len(shot.frame_indices)))
        is_given_world = has_pose[shot.frame_indices].any()
        self._frame_shots[shot.input_indices] = _GIVEN_WORLD if is_given_world else shot.input_indices.min()
        if world.has_given_scale:
            self.default_scale = self.default_scale or transform.scale
        self._scale_borrowed[shot.input_indices] = bool(self.default_scale) and not world.has_given_scale
        for finding in shot.findings + self._diagnose_frames(shot):  # these list frame indices
            finding = replace(finding, frames=tuple(frames.input_indices[list(finding.frames)]))
            self.add_finding(finding, shot.input_indices)

    def _diagnose_frames(self, shot: Shot) -> list[Finding]:
        findings, dropouts = [], shot.frames.chain.dropouts[shot.frame_indices]
        if self._is_validated and len(untrusted := shot.frame_indices[~self.trusted[shot.input_indices] & ~dropouts]):
            message = f"the images do not confirm the cameras of {len(untrusted)} frames, which exports leave out"
            findings.append(
                Finding("untrusted-frames", f"{message}: add sharp views that overlap them", tuple(untrusted))
            )
        if self._scale_borrowed[shot.input_indices].any():
            message = "no given geometry sets the scale here, so depth is assumed to be like the other shots'"
            findings.append(Finding("scale-borrowed", f"{message}: give some of its depth or poses"))
        if len(blank := shot.frame_indices[dropouts]):
            message = f"{len(blank)} frames are blank or blurred, so their cameras are interpolated"
            findings.append(Finding("blank-frames", f"{message}: do not measure in them", tuple(blank)))
        return findings


def _transform_tracks(tracks: Tracks, frames: MatchedFrames, world: WorldAlignment) -> Tracks:
    """Convert `tracks` to the caller's world, input indices and full-size pixels."""
    indices, inverse = np.unique(tracks.frames, return_inverse=True)
    scales = ([frames.observation.get_frame_size(i) for i in indices] / frames.chain.views.sizes[indices])[inverse]
    return replace(
        tracks,
        points=world.transform.transform_points(tracks.points),
        frames=frames.input_indices[tracks.frames].astype(np.int32),
        pixels=(tracks.pixels * scales).astype(np.float32),
        covariances=(tracks.covariances * scales[:, [0, 0, 1]] * scales[:, [0, 1, 1]]).astype(np.float32),
    )
