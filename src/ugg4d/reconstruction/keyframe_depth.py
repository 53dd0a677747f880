"""Dense depth for the keyframes of a reconstruction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np

from ugg4d.depth.densification import (
    Measurements,
    complete_depth,
    compute_noise_factor,
    densify_depth,
    read_measurements,
    transfer_measurements,
)
from ugg4d.depth.propagation import reproject_depth
from ugg4d.depth.temporal_filter import filter_dynamic_depth
from ugg4d.depth.uncertainty import PRIOR_SIGMA
from ugg4d.geometry.camera import Camera
from ugg4d.matching.flow_chain import FlowChain
from ugg4d.progress import Progress
from ugg4d.reconstruction.keyframes import select_spaced_frames
from ugg4d.runtime.array_types import Flags, Map
from ugg4d.runtime.stack import DiskBackedStack, Stack
from ugg4d.runtime.subsampling import count_within_radius
from ugg4d.runtime.threads import threaded_map
from ugg4d.sfm.reconstruction import Reconstruction

_MAX_POOLED_VIEWS, _MIN_ANCHORS = 8, 3


@dataclass(frozen=True)
class KeyframeMaps:
    """Each [K,h,w], at map size."""

    depth: Stack
    sigma: Stack
    """Of log depth."""
    motion: Stack
    """The probability that a pixel belongs to a moving object."""
    static_depth: Stack
    """Of the static scene, also behind moving objects."""

    @property
    def has_motion(self) -> bool:
        return any(probability.max() > 0.5 for probability in self.motion)


class KeyframeDensifier:
    """Fuses `prior_depth`, at the scale of the problem's priors, with the points outside the `motion` masks.

    `spread` is that of the model's predictions. Moving objects get their final depth from `place_moving_objects`.
    """

    def __init__(
        self, reconstruction: Reconstruction, prior_depth: Stack, motion: Stack | None, spread: Stack | None = None
    ) -> None:
        self._spread = spread
        self._problem, self._solution, self._state = (
            reconstruction.problem,
            reconstruction.solution,
            reconstruction.state,
        )
        self._prior_depth, self._motion = prior_depth, motion or prior_depth.map(np.zeros_like)
        self._get_measurements = lru_cache(8 * _MAX_POOLED_VIEWS)(self._read_measurements)

    def compute_guide_maps(self, progress: Progress) -> KeyframeMaps:
        """Use only each keyframe's own points, which agree with its matches even if the cameras are still wrong."""
        return self._collect_maps(self._densify, progress)

    def compute_final_maps(
        self, chain: FlowChain, is_anchor: Flags, trusted: Flags, progress: Progress
    ) -> KeyframeMaps:
        """Fuse each anchor with the points of `trusted` keyframes around it, and reproject the anchors into the rest.

        The keyframes between two anchors thus have their outlines, and their depth does not flicker.
        """
        anchors, frame_indices = np.flatnonzero(is_anchor), self._problem.graph.frame_indices
        fused = DiskBackedStack.from_iterable(threaded_map(partial(self._densify_pooled, trusted), anchors.tolist()))

        def reproject_anchors(keyframe: int) -> tuple[Map, Map]:
            rank = int(np.searchsorted(anchors, keyframe))
            if is_anchor[keyframe]:
                return tuple(fused[rank])
            pair, (depths, sigmas) = anchors[rank - 1 : rank + 1], fused[rank - 1 : rank + 1].swapaxes(0, 1)
            weights = chain.compute_blend_weights(frame_indices[keyframe], frame_indices[pair])
            cameras = list(map(self._get_camera, pair))
            depth, sigma = reproject_depth(self._get_camera(keyframe), cameras, depths, sigmas, weights)
            if depth.all():
                return depth, sigma
            own_depth, own_sigma = self._densify(keyframe)
            colour = self._problem.graph.views.colour[keyframe]
            return complete_depth(depth, own_depth, colour), np.where(depth > 0, sigma, own_sigma)

        return self._collect_maps(reproject_anchors, progress)

    def _collect_maps(self, compute: Callable[[int], tuple[Map, Map]], progress: Progress) -> KeyframeMaps:
        depth, sigma, count = DiskBackedStack(np.float32), DiskBackedStack(np.float32), len(self._problem)
        for keyframe, maps in enumerate(progress.track("dense depth", threaded_map(compute, range(count)), count)):
            depth[keyframe], sigma[keyframe] = maps
        return KeyframeMaps(depth, sigma, self._motion, depth)

    def _densify_pooled(self, trusted: Flags, keyframe: int) -> np.ndarray:
        targets = self._problem.packed_matches[keyframe].targets
        others = sorted(targets[trusted[targets] & trusted[keyframe]].tolist(), key=lambda other: abs(other - keyframe))
        return np.stack(self._densify(keyframe, others[:_MAX_POOLED_VIEWS]))

    def _densify(self, keyframe: int, others: Sequence[int] = ()) -> tuple[Map, Map]:
        camera, colour = self._get_camera(keyframe), self._problem.graph.views.colour[keyframe]
        views = [self._get_measurements(keyframe)]
        views += [transfer_measurements(self._get_measurements(i), self._get_camera(i), camera) for i in others]
        moving, sigma = self._motion[keyframe] > 0.5, PRIOR_SIGMA + (self._spread[keyframe] if self._spread else 0.0)
        return densify_depth(
            self._scale_prior(keyframe), sigma, colour, moving, views, compute_noise_factor(self._solution)
        )

    def _read_measurements(self, keyframe: int) -> Measurements:
        prior, moving = self._scale_prior(keyframe), self._motion[keyframe] > 0.5
        return read_measurements(self._problem, self._solution, keyframe, prior, moving)

    def _scale_prior(self, keyframe: int) -> Map:
        return self._prior_depth[keyframe] * np.float32(np.exp(-self._state.alignment[keyframe, 0]))

    def _get_camera(self, keyframe: int) -> Camera:
        size = self._problem.graph.views.get_map_size(keyframe)
        return self._problem.get_camera(self._state, keyframe).resize(size)


def select_anchors(
    chain: FlowChain, reconstruction: Reconstruction, is_sharp: Flags, trusted: Flags, spacing: float
) -> Flags:
    """Flag keyframes `spacing` apart in arc length, those that are sharp, and those next to a doubtful camera."""
    frame_indices = reconstruction.problem.graph.frame_indices
    is_spaced = np.isin(frame_indices, select_spaced_frames(chain, frame_indices, spacing, _MIN_ANCHORS))
    return is_spaced | is_sharp | (count_within_radius(~trusted, 1) > 0)


def place_moving_objects(reconstruction: Reconstruction, prior_depth: Stack, maps: KeyframeMaps) -> KeyframeMaps:
    """Give the moving objects their final depth, and complete the static depth behind them."""
    masks = maps.motion.map(lambda probability: probability > 0.5)
    depth, static_depth = filter_dynamic_depth(
        reconstruction.problem, reconstruction.state, prior_depth, maps.depth, masks
    )
    return replace(maps, depth=depth, static_depth=static_depth)
