"""Estimate the cameras and depth of a generated clip's input images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ugg4d.depth.two_view_stereo import estimate_pair_depth
from ugg4d.findings import Finding
from ugg4d.geometry.alignment import align_poses
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.camera_paths import compute_parallax_angle
from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.projection import compute_median_depth
from ugg4d.model.model import Model
from ugg4d.observation import Observation
from ugg4d.options import GenerateOptions, ReconstructOptions
from ugg4d.render.surface import to_mesh_disparity
from ugg4d.runtime.array_types import Image, Intrinsics, Map, Poses, Series
from ugg4d.runtime.stack import SparseStack, Stack
from ugg4d.sampling.sharpening import DepthSharpener, sample_single_image
from ugg4d.scene_data import SceneData

type Reconstruct = Callable[[Observation, ReconstructOptions], SceneData]

_SHARED_OPTIONS = ("seed", "steps", "zoom", "whole_frame", "context_label", "ray_decoding", "far_percentile", "prior")
_WIDE_BASELINE = 0.04
"""In scene depths. Below this baseline, reconstruction's optical flow matches the views well enough."""
_UNPOSED_SIGMA_SCALE = 0.25
"""Scales the depth sigma when no path was given: no position is then the true one, so a sharp render is better."""


@dataclass(frozen=True)
class InputGeometry:
    """The keys of `depth` are frame indices in the clip, and the cameras are in the same order. All may be empty."""

    c2w: Poses = field(default_factory=lambda: np.empty((0, 4, 4)))
    intrinsics: Intrinsics = field(default_factory=lambda: np.empty((0, 3, 3)))
    depth: SparseStack = field(default_factory=lambda: SparseStack([], Stack.wrap([])))
    log_depth_sigmas: Mapping[int, Map] = field(default_factory=dict)
    """The expected error of log depth, for the frames that stereo measured."""
    anchor_index: int = 0
    """The camera that ties the others to the caller's world frame."""
    findings: tuple[Finding, ...] = ()

    @property
    def scene_depth(self) -> float | None:
        return compute_median_depth(self.depth.stack[0]) if self.depth else None

    def scale_to_depth(self, scene_depth: float | None) -> "InputGeometry":
        if not (scene_depth and (current_depth := self.scene_depth)):
            return self
        factor, anchor_pose = scene_depth / current_depth, self.c2w[[self.anchor_index]]
        depth = SparseStack(self.depth, self.depth.stack.map(lambda depth: depth * np.float32(factor)))
        return replace(self, c2w=align_poses(anchor_pose, anchor_pose, factor).transform_poses(self.c2w), depth=depth)


def estimate_input_geometry(
    model: Model, reconstruct: Reconstruct, observation: Observation, options: GenerateOptions, move: str | None
) -> InputGeometry:
    """Reconstruct the input images. The result is empty if the job needs neither their cameras nor their depth."""
    image_frames, posed = list(observation.frames), observation.has_pose.all()
    lacks_cameras = not observation.has_intrinsics.all() if posed else len(image_frames) > 1
    # A model that relies on reprojection also needs the scene's scale as an input.
    if not (image_frames and (move or lacks_cameras or options.reproject or model.config.inference.reproject)):
        return InputGeometry()
    views = observation.take(image_frames).replace(prompt=None)
    reconstruct_options = ReconstructOptions(
        **{name: getattr(options, name) for name in _SHARED_OPTIONS}, lens="pinhole"
    )
    scene, anchor = reconstruct(views, reconstruct_options), int(views.has_pose.argmax())
    c2w, scales = _merge_shots(scene, views, anchor)
    depth = Stack(len(image_frames), lambda view: scene.maps.depth[view] * np.float32(scales[view]))
    scene_findings = scene.findings if len(image_frames) > 1 and not views.has_pose.all() else ()
    findings = tuple(
        replace(finding, frames=tuple(image_frames[view] for view in finding.frames)) for finding in scene_findings
    )
    if (c2w != scene.c2w).any():
        message = "some of the images could not be matched, so the clip cross-fades: use images that overlap"
        findings = (Finding("cross-fade", message),)
    geometry = InputGeometry(
        c2w, scene.intrinsics, SparseStack(image_frames, depth), anchor_index=anchor, findings=findings
    )
    if (
        len(image_frames) != 2
        or views.depth
        or compute_parallax_angle(c2w, geometry.scene_depth or 1.0) < _WIDE_BASELINE
    ):
        return geometry
    return _measure_stereo_depth(geometry, model, views, reconstruct_options, 1.0 if posed else _UNPOSED_SIGMA_SCALE)


def _merge_shots(scene: SceneData, views: Observation, anchor: int) -> tuple[Poses, Series]:
    """Return poses in one world frame and a scale per depth map. An unposed shot starts at its neighbour's pose."""
    c2w, scales, shots = scene.c2w.copy(), np.ones(len(scene)), scene.frame_shots
    registered = np.isin(shots, [shots[anchor], *shots[views.has_pose]])
    for view in sorted(range(len(scene)), key=lambda view: abs(view - anchor)):
        if registered[view]:
            continue
        shot, neighbour = shots == shots[view], view + np.sign(anchor - view)
        if not views.has_depth[shot].any():
            depth, neighbour_depth = (compute_median_depth(scene.maps.depth[index]) for index in (view, neighbour))
            scales[shot] = scales[neighbour] * neighbour_depth / depth
        c2w[shot] = align_poses(c2w[[view]], c2w[[neighbour]], scales[view]).transform_poses(c2w[shot])
        registered |= shot
    return c2w, scales


def _measure_stereo_depth(
    geometry: InputGeometry, model: Model, views: Observation, options: ReconstructOptions, sigma_scale: float
) -> InputGeometry:
    """Replace the depth of a wide-baseline image pair by two-view stereo."""
    size, monocular = views.frames.stack.image_size, []
    for c2w, intrinsics, image in zip(geometry.c2w, geometry.intrinsics, views.frames.stack, strict=True):
        disparity = to_mesh_disparity(_predict_monocular_depth(model, image, options), size)
        monocular.append(PosedImage(Camera(c2w, intrinsics, size), image, disparity))
    if (measured := estimate_pair_depth(*monocular)) is None:
        message = (
            "the two images overlap too little for stereo, so the scene's scale is assumed: "
            "use images that overlap more"
        )
        return replace(geometry, findings=(*geometry.findings, Finding("depth-unmeasured", message)))
    depth = SparseStack(geometry.depth, Stack.wrap([1 / view.disparity for view in measured]))
    sigmas = {frame: sigma_scale * view.log_sigma for frame, view in zip(depth, measured, strict=True)}
    return replace(geometry, depth=depth, log_depth_sigmas=sigmas)


def _predict_monocular_depth(model: Model, image: Image, options: ReconstructOptions) -> Map:
    """Predict depth from `image` alone, so that failed optical flow cannot distort it."""
    sharpener = DepthSharpener.from_model(model, options)
    return sharpener.sharpen_photo(image, *sample_single_image(model, image, options)).depth
