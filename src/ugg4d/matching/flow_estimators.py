"""Optical flow from OpenCV's DIS or torchvision's RAFT, behind one interface."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Protocol

import cv2

from ugg4d.matching.optical_flow import compute_dis_flow
from ugg4d.runtime.array_types import Flow, Image
from ugg4d.runtime.threads import threaded_map

if TYPE_CHECKING:
    import torch


class FlowEstimator(Protocol):
    area: int
    """The preferred image area, in pixels."""

    def __call__(self, pairs: Sequence[tuple[Image, Image]]) -> list[Flow]:
        """Estimate the flow from each pair's first image to its second. Image sides must be multiples of 8."""


class DisEstimator:
    area = 336 * 448

    def __call__(self, pairs: Sequence[tuple[Image, Image]]) -> list[Flow]:
        return list(threaded_map(self._estimate_flow, pairs))

    @staticmethod
    def _estimate_flow(pair: tuple[Image, Image]) -> Flow:
        first, second = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in pair)
        return compute_dis_flow(first, second, "thorough")


@cache
def load_flow_estimator(name: str, device: "torch.device") -> FlowEstimator:
    if name == "raft":
        from ugg4d.matching.raft import RaftEstimator

        return RaftEstimator(device)
    return DisEstimator()
