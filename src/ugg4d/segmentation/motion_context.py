"""Inputs of the motion network that come from an earlier pass: the motion of tracked and of similar pixels.

DINOv2 features enter only through their similarities, which behave alike in rendered and in real images.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from ugg4d.geometry.poses import normalise_vectors
from ugg4d.matching.optical_flow import find_in_bounds, warp_image
from ugg4d.runtime.array_types import Float32, Flow, Map
from ugg4d.runtime.stack import Stack

CONTEXT_CHANNELS = 6
_FRAME_OFFSETS = (-8, -4, -2, -1, 1, 2, 4, 8)
_TEMPERATURE = 0.1  # of the cosine
_RIDGE = 0.03

type Context = Float32[np.ndarray, "CONTEXT_CHANNELS h w"]
"""Each channel is from -1, for static, to 1, for moving. It is 0 where unknown."""


def warp_context(shape: tuple[int, ...], probabilities: Sequence[Map], flows: Sequence[Flow]) -> Context:
    """Return the context of a frame of `shape` from up to two neighbours' `probabilities` alone."""
    context = np.zeros((CONTEXT_CHANNELS, *shape), np.float32)
    for channel, probability, flow in zip(context, probabilities, flows, strict=False):
        channel[:] = (2 * warp_image(probability, flow) - 1) * find_in_bounds(flow)
    return context


class AppearanceContext:
    """Transfers `probabilities` [K,h,w] between the patches of `features` [K,rows,columns,D] that are similar."""

    def __init__(self, features: Stack, probabilities: Stack) -> None:
        self._features, self._probabilities = features, probabilities
        self._mean = np.mean([grid.mean((0, 1), np.float32) for grid in features], 0)
        # Ridge regression over all frames, with both classes weighted equally.
        size = len(self._mean) + 1
        scatter, sums = np.zeros((2, size, size), np.float32), np.zeros((2, size), np.float32)
        for index in range(len(features)):
            patches, labels = self._read_patches(index)
            design = np.column_stack([patches, np.ones_like(labels)])
            for side, weights in enumerate((np.square(1 - labels), np.square(labels))):
                scatter[side] += (design.T * weights) @ design
                sums[side] += weights @ design
        totals = sums[:, -1:] + 1
        normal = (scatter / totals[..., None]).sum(0) + _RIDGE * np.eye(size, dtype=np.float32)
        self._coefficients = np.linalg.solve(normal, np.diff(sums / totals, axis=0)[0])

    def fill_context(self, context: Context, index: int) -> None:
        """Write the last four channels of the `context` of frame `index`."""
        (patches, labels), shape = self._read_patches(index), self._features[index].shape[:2]
        others = [index + offset for offset in _FRAME_OFFSETS if 0 <= index + offset < len(self._features)]
        scores = [
            patches @ self._coefficients[:-1] + self._coefficients[-1],
            _average_similar(patches, patches, labels),
        ]
        if others:
            other_patches, other_labels = map(np.concatenate, zip(*map(self._read_patches, others), strict=True))
            scores.append(_average_similar(patches, other_patches, other_labels))
        context[2] = 2 * self._probabilities[index] - 1
        for channel, score in zip(context[3:], scores, strict=False):
            channel[:] = cv2.resize(score.reshape(shape).clip(-1.5, 1.5), channel.shape[::-1])

    def _read_patches(self, index: int) -> tuple[Float32[np.ndarray, "N D"], Float32[np.ndarray, " N"]]:
        grid = self._features[index]
        labels = cv2.resize(self._probabilities[index], grid.shape[1::-1], interpolation=cv2.INTER_AREA)
        return normalise_vectors(grid.reshape(-1, grid.shape[2]) - self._mean), labels.ravel()


def _average_similar(queries: np.ndarray, keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A key equal to its query is weighted like the best other one would be, so that it does not dominate."""
    weights = np.exp(np.minimum(queries @ keys.T, np.float32(0.8)) / np.float32(_TEMPERATURE))
    return 2 * (weights @ labels) / weights.sum(1) - 1
