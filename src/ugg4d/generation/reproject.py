"""Render a clip by reprojecting its input images, each frame from the inputs before and after it."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from ugg4d.generation.input_geometry import InputGeometry
from ugg4d.generation.rollout import Rollout
from ugg4d.generation.scale import SceneScale
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.posed_image import PosedImage
from ugg4d.geometry.poses import compute_relative_pose, compute_rotation_angle
from ugg4d.geometry.projection import fill_depth_holes, resize_depth
from ugg4d.geometry.viewport import limit_size
from ugg4d.imaging.filters import dilate_foreground
from ugg4d.observation import Observation
from ugg4d.render.layer import Layer, get_map_size
from ugg4d.render.plates import PLATE_PIXELS, Plates
from ugg4d.render.renderer import RenderedFrame, Renderer
from ugg4d.render.skyline import attach_skyline
from ugg4d.render.surface import Surface, snap_disparity_edges, to_mesh_disparity
from ugg4d.runtime.array_types import Indices, Poses, Series, Size
from ugg4d.runtime.subsampling import sample_uniform_frames

_KEYFRAME_SPACING = 0.13
"""Rotation in radians, or translation in scene depths."""
_MAX_KEYFRAMES = 16
"""Per segment between two input images."""
_UNPOSED_KEYFRAME_STRIDE = 7
"""Frames between keyframes when the model predicts the camera path."""


def select_keyframes(observation: Observation, scale: SceneScale) -> Indices:
    """Return the input frames, the first and last frames, and enough others to cover every disocclusion."""
    keyframes, has_all_poses = {0, observation.length - 1, *observation.frames}, observation.has_pose.all()
    if not has_all_poses:
        keyframes.update(sample_uniform_frames(np.flatnonzero(observation.has_pose).tolist(), _MAX_KEYFRAMES))
    for start, stop in pairwise(sorted(keyframes)):
        if has_all_poses:
            frames = sample_along_path(observation.c2w[start : stop + 1], scale.scene_depth or 1.0, _KEYFRAME_SPACING)
            keyframes.update(start + frame for frame in sample_uniform_frames(frames, _MAX_KEYFRAMES + 1))
        else:
            count = 2 + min((stop - start) // _UNPOSED_KEYFRAME_STRIDE, _MAX_KEYFRAMES)
            keyframes.update(sample_uniform_frames(range(start, stop + 1), count))
    return np.array(sorted(keyframes))


def sample_along_path(c2w: Poses, scene_depth: float, spacing: float, extra_steps: Series | float = 0.0) -> list[int]:
    """Return both end frames, and frames between them that are `spacing` apart, in radians or scene depths.

    `extra_steps` is each step's minimum length, as a fraction of `spacing`.
    """
    frames, steps = [0], np.broadcast_to(extra_steps, len(c2w) - 1)
    elapsed = 0.0
    for frame in range(1, len(c2w)):
        # Distance is measured from the last sampled frame, so that a shaking camera needs no more of them.
        relative, elapsed = compute_relative_pose(c2w[frame], c2w[frames[-1]]), elapsed + steps[frame - 1]
        distance = max(
            np.radians(compute_rotation_angle(relative[:3, :3])), np.linalg.norm(relative[:3, 3]) / scene_depth
        )
        if max(distance / spacing, elapsed) >= 1 or frame == len(c2w) - 1:
            frames.append(frame)
            elapsed = 0.0
    return frames


class Reprojection:
    """A renderer of the input images, and its `Sources`. Disocclusions are filled at the rollout's `keyframes`.

    With `use_predicted_colour`, the model's pixels are sharp enough to be used directly.
    """

    def __init__(
        self,
        observation: Observation,
        geometry: InputGeometry,
        rollout: Rollout,
        keyframes: Indices,
        use_predicted_colour: bool,
    ) -> None:
        self._observation, self._geometry, self._rollout = observation, geometry, rollout
        self._size, self._inputs = observation.get_frame_size(0), list(observation.frames)
        self._cameras = [Camera(*camera, self._size) for camera in zip(rollout.c2w, rollout.intrinsics, strict=True)]
        self._scene_depth = geometry.scene_depth or 1.0
        self._get_surface = lru_cache(3)(self._build_surface)
        plates = Plates(self, self._cameras, keyframes.tolist(), self._scene_depth, use_predicted_colour)
        self._renderer = Renderer(self, self._cameras, plates)

    def render_frame(self, frame: int, size: Size) -> RenderedFrame:
        if frame not in self._observation.frames:
            return self._renderer.render_frame(frame, size)
        depth = resize_depth(self._geometry.depth[frame], get_map_size(self._size))
        return RenderedFrame(self._rollout.get_image(frame, size), depth, (depth > 0).astype(np.float32))

    def get_surfaces(self, frame: int) -> tuple[Sequence[tuple[Surface, float]], None]:
        index = bisect(self._inputs, frame)
        sources = [frame] if frame in self._observation.frames else self._inputs[max(index - 1, 0) : index + 1]
        if len(sources) == 1:
            return [(self._get_surface(sources[0]), 1.0)], None
        time = (frame - sources[0]) / (sources[1] - sources[0])
        fraction = compute_blend_fraction(self._rollout.c2w[sources], self._rollout.c2w[frame], time, self._scene_depth)
        return [(self._get_surface(sources[0]), 1 - fraction), (self._get_surface(sources[1]), fraction)], None

    def get_plate_layers(self, frame: int, camera: Camera) -> Sequence[Layer]:
        return [Layer.from_surface(surface, camera, weight) for surface, weight in self.get_surfaces(frame)[0]]

    def get_prediction(self, frame: int) -> PosedImage:
        predicted = self._rollout.render_frame(frame, limit_size(self._size, PLATE_PIXELS))
        return PosedImage(self._cameras[frame], predicted.image, 1 / fill_depth_holes(predicted.depth))

    def _build_surface(self, frame: int) -> Surface:
        disparity = to_mesh_disparity(self._geometry.depth[frame], self._size)
        view = PosedImage(self._cameras[frame], self._observation.frames[frame], disparity)
        if frame in self._observation.depth:
            return Surface.from_view(replace(view, disparity=dilate_foreground(disparity)))
        if len(self._inputs) == 1:
            centres = self._rollout.c2w[:, :3, 3]
            return Surface.from_monocular_view(view, np.linalg.norm(centres - centres[frame], axis=1).max())
        sigma = self._geometry.log_depth_sigmas.get(frame, view.log_sigma)
        disparity = dilate_foreground(attach_skyline(snap_disparity_edges(disparity, view.image), view.image))
        return Surface.from_view(replace(view, disparity=disparity, log_sigma=sigma))


def compute_blend_fraction(source_c2w: Poses, c2w: Poses, time: float, scene_depth: float) -> float:
    """Return 0 at the first of two source cameras and 1 at the second. `time` dominates if the two are close."""
    transforms = compute_relative_pose(source_c2w, c2w)
    angles = np.radians(compute_rotation_angle(transforms[:, :3, :3]))
    first, second = np.hypot(angles / 2, np.linalg.norm(transforms[:, :3, 3], axis=1) / scene_depth)
    return float((first + 0.05 * time) / (first + second + 0.05))
