"""Evaluation tasks for one clip: the method's input, and how its prediction is scored and plotted."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ugg4d.data import Clip
from ugg4d.evaluation import figures, metrics
from ugg4d.evaluation.metrics import Metrics
from ugg4d.geometry.alignment import compute_path_radius
from ugg4d.geometry.poses import invert_poses, scale_translation
from ugg4d.geometry.projection import resize_depth
from ugg4d.geometry.viewport import PAPER_SIZE, Viewport, limit_size, resize_image
from ugg4d.observation import Observation
from ugg4d.runtime.array_types import Image, Map, Poses, Size
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack
from ugg4d.runtime.subsampling import sample_uniform_frames

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from ugg4d.evaluation.image_metrics import ImageMetrics

_PLOTTED_FRAME_COUNT = 3


@dataclass(frozen=True)
class Prediction:
    """One entry per frame of the task. Only the field that the task scores is required."""

    c2w: Poses | None = None
    depth: Stack | None = None
    frames: Stack | None = None


class MissingGroundTruth(Exception):
    """The clip lacks the ground truth that the task needs."""


class Task(ABC):
    size: Size | None = None
    """The resolution at which pixels are compared."""
    degenerate: str | None = None
    """The reason that only some metrics are defined for this clip, if so."""

    def __init__(self, clip: Clip) -> None:
        self.clip = clip
        self.seconds = 0.0
        """The total time spent in `score`."""

    def build_observation(self) -> Observation:
        return Observation(self.clip.frames, timestamps=self.clip.timestamps)

    def score(self, prediction: Prediction) -> Metrics:
        start = time.perf_counter()
        scores = self._compute_metrics(prediction)
        self.seconds += time.perf_counter() - start
        return scores

    @abstractmethod
    def _compute_metrics(self, prediction: Prediction) -> Metrics: ...

    @abstractmethod
    def draw_prediction(self, prediction: Prediction) -> "Figure": ...


class DepthTask(Task):
    def __init__(self, clip: Clip, viewport: Viewport, grid: Size | None, max_depth: float, shift: bool) -> None:
        super().__init__(clip)
        if clip.depth is None:
            raise MissingGroundTruth("no ground-truth depth")
        self._viewport, self._fit_shift, self._max_depth = viewport, shift, max_depth
        self.size = size = grid or viewport.box[2:]
        # Ground-truth depth can be sparse, so it is resized without interpolation.
        cropped = clip.depth.map(viewport.crop)
        self._true_maps = cropped.map(lambda depth: cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST_EXACT))
        truth = np.asarray(self._true_maps)
        self._valid = (truth > 0) & (truth < max_depth)
        self._truth = truth[self._valid]
        if not len(self._truth):
            raise MissingGroundTruth(f"no ground-truth depth between 0 and {max_depth:g}")

    def _compute_metrics(self, prediction: Prediction) -> Metrics:
        predicted = self._gather_valid_pixels(prediction)
        return metrics.compute_depth_errors(self._fit_alignment(predicted, self._truth)(predicted), self._truth)

    def compute_rank_correlation(self, prediction: Prediction) -> float:
        """Return Spearman's correlation with the ground truth: 1 if the depth order of the pixels is correct."""
        from scipy.stats import spearmanr

        predicted, truth = self._sample_pixels(prediction)
        predicted, truth = predicted[predicted > 0], truth[predicted > 0]
        varies = len(truth) > 1 and np.ptp(predicted) > 0 and np.ptp(truth) > 0
        return float(spearmanr(predicted, truth).statistic) if varies else 0.0

    def draw_prediction(self, prediction: Prediction) -> "Figure":
        assert prediction.depth is not None
        align = self._fit_alignment(*self._sample_pixels(prediction))
        plotted = sample_uniform_frames(range(len(self.clip)), _PLOTTED_FRAME_COUNT)
        images = [self._viewport.crop(self.clip.frames[i]) for i in plotted]
        truth = [self._true_maps[i] * self._valid[i] for i in plotted]
        aligned = [align(self._resize_to_grid(prediction.depth[i])) for i in plotted]
        return figures.draw_depth_maps(images, truth, aligned)

    def _fit_alignment(self, predicted: np.ndarray, truth: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Fit and return the function that maps predicted values to ground-truth depth."""
        fit = metrics.fit_depth(predicted, truth, self._fit_shift)
        return lambda values: metrics.apply_fit(values, *fit, self._max_depth)

    def _sample_pixels(self, prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
        stride = 1 + len(self._truth) // 50_000
        return self._gather_valid_pixels(prediction)[::stride], self._truth[::stride]

    def _gather_valid_pixels(self, prediction: Prediction) -> np.ndarray:
        assert prediction.depth is not None
        maps = prediction.depth.map(self._resize_to_grid)
        return np.concatenate([depth[valid] for depth, valid in zip(maps, self._valid, strict=True)])

    def _resize_to_grid(self, depth: Map) -> Map:
        """Resize bilinearly, as other benchmarks do, but without blending invalid pixels into their neighbours."""
        assert self.size is not None
        depth = self._viewport.crop(depth).astype(np.float32)
        valid = np.isfinite(depth) & (depth > 0)
        return cv2.resize(depth, self.size) if valid.all() else resize_depth(np.where(valid, depth, 0), self.size)


class DisparityTask(DepthTask):
    """The prediction is inverse depth, so its unknown shift must be fitted before it is inverted."""

    def compute_rank_correlation(self, prediction: Prediction) -> float:
        return -super().compute_rank_correlation(prediction)

    def _fit_alignment(self, predicted: np.ndarray, truth: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        fit = metrics.fit_depth(predicted, 1 / truth, self._fit_shift)
        # Clamp the disparity: a single value near 0 would dominate the mean error.
        min_disparity = 1 / (self._max_depth if np.isfinite(self._max_depth) else float(self._truth.max()))
        return lambda values: metrics.apply_fit(
            (values > 0) / metrics.apply_fit(values, *fit).clip(min_disparity), 1, 0
        )


class PoseTask(Task):
    def __init__(self, clip: Clip, sparse: bool) -> None:
        super().__init__(clip)
        if clip.c2w is None or len(clip) < 2:
            raise MissingGroundTruth("no ground-truth cameras" if clip.c2w is None else "only one frame")
        self._truth, self._sparse = clip.c2w, sparse
        if clip.translates is False or compute_path_radius(clip.c2w) < 1e-9:
            self.degenerate = "the camera does not translate, so only rotation is scored"

    def _compute_metrics(self, prediction: Prediction) -> Metrics:
        assert prediction.c2w is not None
        if missing_count := int((~np.isfinite(prediction.c2w).all((1, 2))).sum()):
            raise UserError(f"{missing_count} of {len(self.clip)} frames have no predicted camera")
        compute_errors = metrics.compute_two_view_errors if self._sparse else metrics.compute_trajectory_errors
        errors = compute_errors(prediction.c2w, self._truth)
        return {"rpe_r": errors["rpe_r"]} if self.degenerate else errors

    def draw_prediction(self, prediction: Prediction) -> "Figure":
        assert prediction.c2w is not None
        truth, registered = invert_poses(self._truth[0]) @ self._truth, np.isfinite(prediction.c2w).all((1, 2))
        estimated = prediction.c2w[registered]
        if len(estimated) and (self._sparse or self.degenerate):
            # There is no trajectory to align, so match the first camera and the path radius.
            estimated = invert_poses(estimated[0]) @ estimated
            scale = compute_path_radius(truth) / max(compute_path_radius(estimated), 1e-30)
            estimated = scale_translation(estimated, scale)
        elif len(estimated):
            estimated = metrics.align_trajectory(estimated, truth[registered])
        return figures.draw_trajectories([self.clip.frames[0], self.clip.frames[-1]], truth, estimated)


class UnorderedTask(PoseTask):
    """The clip's frames are shuffled. A missing camera affects only the pairs that include it."""

    def build_observation(self) -> Observation:
        return Observation(self.clip.frames)

    def _compute_metrics(self, prediction: Prediction) -> Metrics:
        assert prediction.c2w is not None
        errors = metrics.compute_all_pair_errors(prediction.c2w, self._truth)
        return {"rpe_r": errors["rpe_r"]} if self.degenerate else errors


class ViewsTask(Task):
    def __init__(self, clip: Clip, viewport: Viewport, sparse: bool, image_metrics: "ImageMetrics") -> None:
        super().__init__(clip)
        if clip.c2w is None or clip.intrinsics is None:
            raise MissingGroundTruth("no ground-truth cameras")
        self._input_frames = [0] if sparse else [0, len(clip) - 1]
        self._scored_frames = [frame for frame in range(len(clip)) if frame not in self._input_frames]
        if not self._scored_frames:
            raise MissingGroundTruth("no frames to score besides the input frames")
        self._viewport, self._image_metrics = viewport, image_metrics
        self.size = limit_size(viewport.box[2:], PAPER_SIZE[0] * PAPER_SIZE[1])

    def build_observation(self) -> Observation:
        clip = self.clip
        frames = {frame: clip.frames[frame] for frame in self._input_frames}
        return Observation(frames, c2w=clip.c2w, intrinsics=clip.intrinsics, metric=clip.metric)

    def _compute_metrics(self, prediction: Prediction) -> Metrics:
        rows = [self._image_metrics(*self._get_image_pair(prediction, frame)) for frame in self._scored_frames]
        return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}

    def draw_prediction(self, prediction: Prediction) -> "Figure":
        frames = sample_uniform_frames(self._scored_frames, _PLOTTED_FRAME_COUNT)
        return figures.draw_views([self._get_image_pair(prediction, frame) for frame in frames])

    def _get_image_pair(self, prediction: Prediction, frame: int) -> tuple[Image, Image]:
        assert prediction.frames is not None and self.size is not None
        estimated, reference = (self._viewport.crop(frames[frame]) for frames in (prediction.frames, self.clip.frames))
        return resize_image(estimated, self.size), resize_image(reference, self.size)
