"""Autoregressive generation of a video of any length: each window takes earlier output as context."""

from collections.abc import Iterator
from dataclasses import asdict, replace

import cv2
import numpy as np

from ugg4d.findings import Finding
from ugg4d.generation.scale import SceneScale
from ugg4d.geometry.alignment import align_poses, compute_depth_ratio
from ugg4d.geometry.camera_paths import interpolate_intrinsics, interpolate_pose_spline
from ugg4d.geometry.poses import scale_translation
from ugg4d.geometry.projection import compute_median_depth
from ugg4d.geometry.viewport import Viewport, resize_image
from ugg4d.imaging.morphology import interpolate_push_pull
from ugg4d.model.model import Model
from ugg4d.observation import Observation
from ugg4d.options import GenerateOptions
from ugg4d.progress import Progress
from ugg4d.render.renderer import SYNTHESISED_CONFIDENCE, RenderedFrame
from ugg4d.runtime.array_types import Flags, Image, Indices, Size
from ugg4d.runtime.stack import DiskBackedStack, SparseStack, Stack
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.runtime.workload import scale_workload
from ugg4d.sampling.sample import Sample
from ugg4d.sampling.window import Window
from ugg4d.scene_data import Candidate
from ugg4d.search.video import select_video


def plan_windows(has_frame: Flags, window_length: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the frames of each window and the subset to keep. A window starts at the previous window's last frame.

    If the next input frame is beyond `window_length`, a strided window first generates intermediate target frames.
    """
    known, start = has_frame.copy(), 0
    while len(known) - start > window_length:
        known_ahead = start + 1 + np.flatnonzero(known[start + 1 :])
        in_window = known_ahead[known_ahead < start + window_length]
        if len(known_ahead) and not len(in_window):
            frames = sample_uniform_frames(range(start, known_ahead[0] + 1), window_length)
            stride = max(1, (window_length - 1) // int(np.diff(frames).max()))
            kept = [*frames[:-1:stride], frames[-1]]
        else:
            frames = kept = list(range(start, in_window[-1] + 1 if len(in_window) else start + window_length))
            start = frames[-1]
        known[kept] = True
        yield frames, kept
    remaining = list(range(start, len(known)))
    yield remaining, remaining


class Rollout:
    """The model's colour and depth for `sampled_frames`, which include both end frames, and a camera for every frame.

    The frames and cameras that `observation` provides are left unchanged.
    """

    def __init__(
        self,
        model: Model,
        observation: Observation,
        sampled_frames: Indices,
        scale: SceneScale,
        options: GenerateOptions,
        progress: Progress,
    ) -> None:
        self._observation, self._scale, self._is_stored = observation, scale, np.zeros(observation.length, bool)
        self._rgb, self._depth = DiskBackedStack(np.uint8), DiskBackedStack(np.float32)
        self.c2w, self.intrinsics = observation.c2w.copy(), observation.intrinsics.copy()
        self.candidates: list[Candidate] = []
        self.findings: list[Finding] = []
        inference = model.config.inference
        is_path_free = not observation.has_pose.all() and not observation.depth
        if is_path_free and options.steps is None and inference.search_steps > inference.settings.steps:
            # With fewer steps the sampler returns the mean of all paths, which is a static camera.
            options = replace(options, steps=inference.search_steps)

        passes = list(plan_windows(observation.has_frame[sampled_frames], model.config.codec.window))
        for index, (indices, kept) in enumerate(progress.track("generating", passes, len(passes))):
            frames = sampled_frames[indices]
            window = self._build_window(model, options, index, frames)
            with scale_workload(len(passes)):
                sample, candidates = select_video(window)
            self._store_sample(sample, window.observation, frames, sampled_frames[kept])
            self.candidates += [replace(candidate, frames=frames[candidate.frames]) for candidate in candidates]
            self.findings += window.findings
            if not index:
                self._viewport, self.settings = window.view, {"task": window.task} | asdict(window.settings)

        times = np.arange(observation.length)
        posed_frames, calibrated_frames = (
            np.flatnonzero(~np.isnan(values[:, 0, 0])) for values in (self.c2w, self.intrinsics)
        )
        self.c2w = interpolate_pose_spline(times, posed_frames, self.c2w[posed_frames])
        self.intrinsics = interpolate_intrinsics(times, calibrated_frames, self.intrinsics[calibrated_frames])

    def render_frame(self, frame: int, size: Size) -> RenderedFrame:
        depth = self._depth[frame]
        confidence = 1 if frame in self._observation.frames else SYNTHESISED_CONFIDENCE
        return RenderedFrame(self.get_image(frame, size), depth, (depth > 0) * confidence)

    def get_image(self, frame: int, size: Size) -> Image:
        if frame in self._observation.frames:
            return resize_image(self._observation.frames[frame], size)
        return _expand_to_frame(self._rgb[frame], self._viewport, size)

    def _build_window(self, model: Model, options: GenerateOptions, index: int, frames: Indices) -> Window:
        inputs, unit, size = self._observation.take(frames), self._scale.model_unit, self._observation.get_frame_size(0)
        context_indices = np.flatnonzero(inputs.has_frame | self._is_stored[frames])
        context = Stack(
            len(context_indices), lambda i: self.get_image(frames[context_indices[i]], size), lambda _: size
        )
        inputs = inputs.replace(
            frames=SparseStack(context_indices, context), c2w=scale_translation(inputs.c2w, 1 / unit)
        )
        scene_depth = compute_median_depth(self._depth[frames[0]]) if index else self._scale.scene_depth
        scene_depth, fill_holes = scene_depth and scene_depth / unit, options.depth_holes == "filled"
        return Window(model, inputs, options, index=index, scene_depth=scene_depth, fill_holes=fill_holes)

    def _store_sample(self, sample: Sample, inputs: Observation, frames: Indices, kept: Indices) -> None:
        """Align `sample` to the world, scale and intrinsics of the earlier windows, and store its new frames."""
        factor, c2w, intrinsics = self._scale.model_unit, sample.c2w, sample.intrinsics
        if inputs.units == "relative" and self._is_stored[frames[0]]:
            factor = compute_depth_ratio(sample.depth[0], self._depth[frames[0]])
        elif inputs.units == "relative" and self._scale.scene_depth:
            factor = self._scale.scene_depth / compute_median_depth(sample.depth[inputs.has_frame.argmax()])
        has_pose, has_intrinsics = (~np.isnan(values[frames, 0, 0]) for values in (self.c2w, self.intrinsics))
        source, target = (c2w[has_pose], self.c2w[frames[has_pose]]) if has_pose.any() else (c2w[:1], c2w[:1])
        c2w = align_poses(source, target, factor).transform_poses(c2w)
        if has_intrinsics.any():
            reference = has_intrinsics.argmax()
            intrinsics = self.intrinsics[frames[reference]] @ np.linalg.inv(intrinsics[reference]) @ intrinsics
        for index in np.flatnonzero(np.isin(frames, kept) & ~self._is_stored[frames]):
            frame = frames[index]
            self._is_stored[frame], self._depth[frame] = True, factor * sample.depth[index]
            if frame not in self._observation.frames:
                self._rgb[frame] = sample.rgb[index]
            if not has_pose[index]:
                self.c2w[frame] = c2w[index]
            if not has_intrinsics[index]:
                self.intrinsics[frame] = intrinsics[index]


def _expand_to_frame(rgb: Image, viewport: Viewport, size: Size) -> Image:
    """Resize the model's output to a frame of `size`, inpainting whatever lies outside `viewport`."""
    if viewport.coverage == 1:
        return resize_image(rgb, size)
    padded = np.dstack([viewport.pad_to_frame(channel) for channel in cv2.split(rgb)])
    inpainted = interpolate_push_pull(padded, viewport.pad_to_frame(np.ones(rgb.shape[:2], np.float32)))
    frame = resize_image(inpainted.astype(np.uint8), size)
    box = viewport.crop(frame)
    box[:] = resize_image(rgb, box.shape[1::-1])
    return frame
