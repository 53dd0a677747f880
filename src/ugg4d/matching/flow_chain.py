"""Disk-backed optical flow between consecutive frames, which can be composed over longer ranges."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter

import cv2
import numpy as np

from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.imaging.masks import inpaint_masked
from ugg4d.matching.flow_tracking import find_textured_pixels, track_points
from ugg4d.matching.geometric_verification import FeatureMatcher
from ugg4d.matching.matches import Matches
from ugg4d.matching.optical_flow import (
    compose_flows,
    compute_dis_flow,
    compute_flow_magnitude,
    compute_round_trip_error,
    is_too_small_for_quick_flow,
    refine_flow,
)
from ugg4d.matching.patch_tracking import select_grid_points
from ugg4d.matching.resized_frames import ResizedFrames
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Flags, Flow, Grey, Indices, Mask, Series, Size
from ugg4d.runtime.stack import DiskBackedStack, Stack
from ugg4d.runtime.threads import threaded_map

RELIABLE_FLOW_CONSISTENCY = 0.4
"""The forward-backward consistency from which flow is reliable."""

_FLOW_UNIT = np.float32(1 / 32)  # flow is stored as int16
_MIN_CONSISTENCY, _GOOD_CONSISTENCY = 0.15, 0.55
_CHANCE_TRACKED_FRACTION = 0.06  # unrelated images stay below this
_IDLE_MAGNITUDE = 0.003  # added per frame, so that a static video also gets keyframes
_MAX_DROPOUT_FRAMES = 8
_DROPOUT_SHARPNESS = 0.6  # relative to the frames on both sides


@dataclass(frozen=True)
class FlowChain:
    views: ResizedFrames
    step_flows: Stack
    """[T-1,2,h,w,2]: forward and backward flow between consecutive frames. Absent where the size changes."""
    flow_magnitude: Series
    """[T-1]: the image motion of each step, divided by sqrt(image area)."""
    consistency: Series
    """[T-1]: the fraction of textured pixels that pass the forward-backward check."""
    dropouts: Flags
    """[T]: flashed or blurred frames, across which flow is interpolated."""

    def __len__(self) -> int:
        return len(self.views)

    @cached_property
    def tracking_lost(self) -> Flags:
        """[T-1]: the steps in which flow finds almost no correspondences."""
        return self.consistency < _MIN_CONSISTENCY

    @cached_property
    def arc_length(self) -> Series:
        """[T]: cumulative image motion. It is strictly increasing, and grows faster where consistency is low."""
        confidence = (self.consistency / _GOOD_CONSISTENCY).clip(0.4, 1)
        return np.concatenate([[0], np.cumsum(self.flow_magnitude / confidence + _IDLE_MAGNITUDE)])

    def compute_blend_weights(self, frame: int, bounding_frames: Indices) -> tuple[float, float]:
        """Return the interpolation weights of the two `bounding_frames` at `frame`, by arc length."""
        fraction = float(np.interp(self.arc_length[frame], self.arc_length[bounding_frames], (0, 1)))
        return 1 - fraction, fraction

    def iterate_flows_from(self, source: int, end: int) -> Iterator[tuple[int, Flow]]:
        """Yield each frame after `source` up to `end`, with the composed flow from `source` to it."""
        flow = None
        for previous, frame in _iterate_steps(source, end):
            step = self._read_step_flow(previous, frame)
            flow = step if flow is None else compose_flows(flow, step)
            yield frame, flow

    def iterate_flows_to(self, target: int, end: int) -> Iterator[tuple[int, Flow]]:
        """Yield each frame after `target` up to `end`, with the composed flow from it to `target`."""
        flow = None
        for previous, frame in _iterate_steps(target, end):
            step = self._read_step_flow(frame, previous)
            flow = step if flow is None else compose_flows(step, flow)
            yield frame, flow

    def compute_flow(self, source: int, target: int) -> Flow:
        """Compute the flow between two different frames, refined to remove the drift of composition."""
        if abs(source - target) == 1:
            return self._read_step_flow(source, target)
        for _, chained in self.iterate_flows_from(source, target):  # noqa: B007 (only the last flow is used)
            pass
        greys = self.views.get_map_grey(source), self.views.get_map_grey(target)
        return refine_flow(*greys, cv2.blur(chained, (7, 7)), "quick")

    def _read_step_flow(self, source: int, target: int) -> Flow:
        return self.step_flows[min(source, target)][int(target < source)] * _FLOW_UNIT


def build_flow_chain(
    views: ResizedFrames, features: FeatureMatcher, is_sequential: bool, progress: Progress
) -> FlowChain:
    frame_count, step_flows = len(views), DiskBackedStack(np.int16)
    magnitudes, consistencies = np.ones(frame_count - 1), np.zeros(frame_count - 1)
    dropouts = np.zeros(frame_count, bool)

    def store_step(step: int, flows: np.ndarray, consistency: float) -> None:
        step_flows[step] = np.rint(np.clip(flows / _FLOW_UNIT, -32767, 32767))
        magnitudes[step], consistencies[step] = _compute_motion_magnitude(flows[0], views.get_mask(step)), consistency

    def estimate_step(step: int) -> None:
        if views.get_size(step) == views.get_size(step + 1):
            flows, consistency = estimate_bidirectional_flow(views, features, step, step + 1)
            store_step(step, flows, _verify_consistency(views, (step, step + 1), flows, consistency))

    list(progress.track("optical flow", threaded_map(estimate_step, range(frame_count - 1)), frame_count - 1))
    for first in range(frame_count - 2 if is_sequential else 0):
        if consistencies[first] < RELIABLE_FLOW_CONSISTENCY and (last := _find_dropout_end(views, first)):
            flows, consistency = estimate_bidirectional_flow(views, features, first, last)
            if _verify_consistency(views, (first, last), flows, consistency) > consistencies[first:last].min():
                dropouts[first + 1 : last] = True
                for step in range(first, last):
                    store_step(step, flows / (last - first), max(consistency, RELIABLE_FLOW_CONSISTENCY))
    return FlowChain(views, step_flows, magnitudes, consistencies, dropouts)


def _find_dropout_end(views: ResizedFrames, first: int) -> int | None:
    """Return the next sharp frame, if all frames between `first` and it are much less sharp than both."""
    frames = range(first, min(first + _MAX_DROPOUT_FRAMES + 2, len(views)))
    sharpness = [float(np.abs(cv2.Laplacian(views.get_map_grey(frame), cv2.CV_32F)).mean()) for frame in frames]
    for gap in range(2, len(frames)):
        if max(sharpness[1:gap]) < _DROPOUT_SHARPNESS * min(sharpness[0], sharpness[gap]):
            return first + gap
    return None


def estimate_bidirectional_flow(
    views: ResizedFrames, features: FeatureMatcher, first: int, second: int
) -> tuple[np.ndarray, float]:
    """Return forward and backward flow at map size, and their consistency. Features guide it if DIS alone fails."""
    a, b = views.get_map_grey(first), views.get_map_grey(second)
    masked = np.stack([views.get_mask(first), views.get_mask(second)])

    def evaluate(*raw_flows: Flow) -> tuple[np.ndarray, float]:
        flows = np.stack(list(map(inpaint_masked, raw_flows, masked)))
        return flows, _compute_consistency(a, b, flows, masked)

    def estimate_guided(matches: Matches) -> tuple[np.ndarray, float]:
        size = views.get_map_size(first)
        forward, backward = _interpolate_flow(matches, size), _interpolate_flow(matches.reverse(), size)
        return evaluate(refine_flow(a, b, forward), refine_flow(b, a, backward))

    best = evaluate(compute_dis_flow(a, b, "quick"), compute_dis_flow(b, a, "quick"))
    if best[1] >= _GOOD_CONSISTENCY:
        return best
    # Features help more than finer flow does, but are much slower unless they are already detected.
    is_fine = is_too_small_for_quick_flow(a)
    if not (is_fine or (features.keyframes_detected and len(features.get_index_pairs(first, second)))):
        best = max(best, evaluate(compute_dis_flow(a, b), compute_dis_flow(b, a)), key=itemgetter(1))
    if best[1] < _GOOD_CONSISTENCY and len(matches := features.get_matches(first, second)):
        best = max(best, estimate_guided(matches), key=itemgetter(1))
    return best


def _interpolate_flow(matches: Matches, size: Size) -> Flow:
    """Interpolate `matches` to a smooth map-size flow: an affine fit plus the median residual of nearby matches."""
    source, target = matches.source / 2, matches.target / 2
    affine = cv2.estimateAffine2D(source, target, ransacReprojThreshold=0.05 * max(size))[0]
    affine = np.eye(2, 3) if affine is None else affine
    grid = (max(size[0] // 8, 2), max(size[1] // 8, 2))
    nodes = make_pixel_centres(grid).reshape(-1, 2) * np.divide(size, grid)
    residuals = target - source @ affine[:, :2].T - affine[:, 2]
    nearby = (np.square(source).sum(1) - 2 * nodes @ source.T).argpartition(5, axis=1)[:, :5]
    flow = nodes @ affine[:, :2].T + affine[:, 2] - nodes + np.median(residuals[nearby], axis=1)
    smooth = cv2.GaussianBlur(flow.reshape(grid[1], grid[0], 2).astype(np.float32), (0, 0), 1.5)
    return cv2.resize(smooth, size)


def _compute_consistency(first: Grey, second: Grey, flows: np.ndarray, masked: np.ndarray) -> float:
    texture = np.stack([find_textured_pixels(first), find_textured_pixels(second)]) & ~masked
    if texture.mean() < 0.01:
        return 1.0
    # Flow to a blank frame and back is zero, which must not count as consistent.
    textured_fraction = texture.mean((1, 2))
    consistent = np.stack([compute_round_trip_error(*flows[::direction]) < 1 for direction in (1, -1)])
    return float(consistent[texture].mean() * min(2 * textured_fraction.min() / textured_fraction.max(), 1))


def _verify_consistency(views: ResizedFrames, pair: tuple[int, int], flows: np.ndarray, consistency: float) -> float:
    """Check a low `consistency` by patch tracking, which tells chance from flow that slides along edges."""
    if consistency >= RELIABLE_FLOW_CONSISTENCY:
        return consistency
    points = [select_grid_points(views.grey[frame]) for frame in pair]
    fraction = track_points(views, pair, points, list(flows)).tracked_fraction
    return max(consistency, _MIN_CONSISTENCY) if fraction > _CHANCE_TRACKED_FRACTION else 0.0


def _compute_motion_magnitude(flow: Flow, masked: Mask) -> float:
    """Return the median flow length, or half the 90th percentile if larger (a moving object), over sqrt(area)."""
    lengths = compute_flow_magnitude(flow[::4, ::4])[~masked[::4, ::4]]
    median, upper = np.percentile(lengths, [50, 90]) if len(lengths) else (0, 0)
    return float(max(median, upper / 2) / np.sqrt(flow.shape[0] * flow.shape[1]))


def _iterate_steps(start: int, end: int) -> Iterator[tuple[int, int]]:
    direction = 1 if end > start else -1
    return ((frame, frame + direction) for frame in range(start, end, direction))
