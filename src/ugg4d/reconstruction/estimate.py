"""Cameras and depth for some frames of a flow chain, and their interpolation to the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ugg4d.depth.propagation import GreyView, propagate_depth
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.camera_paths import interpolate_intrinsics
from ugg4d.geometry.poses import interpolate_poses
from ugg4d.geometry.projection import fill_depth_holes, resize_depth
from ugg4d.matching.flow_chain import FlowChain
from ugg4d.runtime.array_types import Indices, Intrinsics, Map, Poses
from ugg4d.runtime.stack import DiskBackedStack, Stack
from ugg4d.runtime.threads import threaded_map
from ugg4d.sfm.bundle.problem import State

if TYPE_CHECKING:
    from ugg4d.model.detail import Detail


@dataclass(frozen=True)
class Estimate:
    frame_indices: Indices
    c2w: Poses
    intrinsics: Intrinsics
    """At the working size."""
    depth: Stack
    detail: "Detail | None" = None
    """The decoder's output for a shot of one frame, whose `depth` then has the same size."""

    def take(self, indices: Indices) -> "Estimate":
        return Estimate(
            self.frame_indices[indices], self.c2w[indices], self.intrinsics[indices], self.depth.take(indices)
        )

    def with_solution(self, state: State, depth: Stack) -> "Estimate":
        return Estimate(self.frame_indices, state.c2w, state.intrinsics, depth)

    def interpolate(self, chain: FlowChain, frame_indices: Indices) -> "Estimate":
        depth = DiskBackedStack.from_iterable(self.propagate_depth(chain, frame_indices))
        return Estimate(frame_indices, *self._interpolate_parameters(chain, frame_indices), depth)

    def interpolate_cameras(self, chain: FlowChain, frame_indices: Indices) -> list[Camera]:
        sizes = map(chain.views.get_size, frame_indices)
        return list(map(Camera, *self._interpolate_parameters(chain, frame_indices), sizes))

    def _interpolate_parameters(self, chain: FlowChain, frame_indices: Indices) -> tuple[Poses, Intrinsics]:
        """Interpolate by arc length, which follows the camera's speed better than time does."""
        positions, known = chain.arc_length[frame_indices], chain.arc_length[self.frame_indices]
        return interpolate_poses(positions, known, self.c2w), interpolate_intrinsics(positions, known, self.intrinsics)

    def propagate_depth(self, chain: FlowChain, frame_indices: Indices) -> Iterator[Map]:
        """Yield depth without holes, at map size. `frame_indices` must include this estimate's first and last."""
        cameras = dict(zip(frame_indices.tolist(), self.interpolate_cameras(chain, frame_indices), strict=True))
        sources = np.flatnonzero(np.isin(self.frame_indices, frame_indices))

        def propagate_interval(index: int) -> list[Map]:
            pair = self.frame_indices[sources[index : index + 2]]
            size = chain.views.get_map_size(pair[0])
            depths = [resize_depth(fill_depth_holes(self.depth[i]), size) for i in sources[index : index + 2]]
            between, results = frame_indices[(frame_indices > pair[0]) & (frame_indices < pair[-1])], depths[:1]
            if not len(between):
                return results
            flows = [
                {i: flow for i, flow in chain.iterate_flows_to(*ends) if i in between} for ends in (pair, pair[::-1])
            ]
            views = [GreyView.from_frame(chain.views, frame, cameras[frame]) for frame in pair]
            for frame in between:
                view, weights = (
                    GreyView.from_frame(chain.views, frame, cameras[frame]),
                    chain.compute_blend_weights(frame, pair),
                )
                results.append(propagate_depth(view, views, [side[frame] for side in flows], depths, weights))
            return results

        return (depth for interval in threaded_map(propagate_interval, range(len(sources))) for depth in interval)
