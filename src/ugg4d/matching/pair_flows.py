"""Cached flow between a window's observed frames, shared by the model's conditioning and the verifier."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

from ugg4d.geometry.viewport import compute_size_for_area, resize_image
from ugg4d.matching.flow_chain import FlowChain
from ugg4d.matching.flow_estimators import FlowEstimator
from ugg4d.runtime.array_types import Flow, Image, Indices, Size
from ugg4d.runtime.threads import threaded_map

_MIN_SIDE = 128  # RAFT's minimum

type FramePair = tuple[int, int]


class PairFlows:
    """Images and flows cover the whole frame, at `size`."""

    def __init__(
        self, size: Size, get_image: Callable[[int], Image], estimate: Callable[[list[FramePair]], Iterable[Flow]]
    ) -> None:
        self.size, self.get_image, self._estimate = size, get_image, estimate
        self._flows: dict[FramePair, Flow] = {}

    @staticmethod
    def from_estimator(frames: Mapping[int, Image], image_size: Size, estimator: FlowEstimator) -> "PairFlows":
        width, height = compute_size_for_area(image_size, estimator.area, 8)
        size = (max(width, _MIN_SIDE), max(height, _MIN_SIDE))
        get_image = cache(lambda frame: resize_image(frames[frame], size))
        return PairFlows(size, get_image, lambda pairs: estimator([(get_image(a), get_image(b)) for a, b in pairs]))

    @staticmethod
    def from_chain(chain: FlowChain, frames: Indices) -> "PairFlows":
        """Compose flow between `frames` from `chain`, which is more reliable and mostly computed already."""

        def estimate(pairs: list[FramePair]) -> Iterable[Flow]:
            return threaded_map(lambda pair: chain.compute_flow(frames[pair[0]], frames[pair[1]]), pairs)

        return PairFlows(chain.views.get_map_size(frames[0]), lambda frame: chain.views.colour[frames[frame]], estimate)

    def get_flows(self, pairs: Sequence[FramePair]) -> list[Flow]:
        """Return the flow from each pair's first frame to its second."""
        if missing := [pair for pair in dict.fromkeys(pairs) if pair not in self._flows]:
            self._flows.update(zip(missing, self._estimate(missing), strict=True))
        return [self._flows[pair] for pair in pairs]

    def get_bidirectional_flows(self, pairs: Sequence[FramePair]) -> list[tuple[Flow, Flow]]:
        flows = self.get_flows([*pairs, *((second, first) for first, second in pairs)])
        return list(zip(flows[: len(pairs)], flows[len(pairs) :], strict=True))
