"""Feature tracks: 3D points with their 2D observations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ugg4d.runtime.array_types import Bool, Float, Int


@dataclass(frozen=True)
class Tracks:
    """N tracks and their M observations, concatenated in track order."""

    points: Float[np.ndarray, "N 3"]
    """In the world frame of their shot."""
    lengths: Int[np.ndarray, " N"]
    frames: Int[np.ndarray, " M"]
    pixels: Float[np.ndarray, "M 2"]
    """In the frames' pixels."""
    covariances: Float[np.ndarray, "M 3"]
    """xx, xy and yy of each observation."""

    def __len__(self) -> int:
        return len(self.points)

    @property
    def track_indices(self) -> Int[np.ndarray, " M"]:
        """The track that each observation belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def starts(self) -> Int[np.ndarray, " N"]:
        """The index of each track's first observation."""
        return np.cumsum(self.lengths) - self.lengths

    def split_by_frame(self, frames: Sequence[int]) -> dict[int, Int[np.ndarray, " K"]]:
        """Return the observation indices of each of `frames`."""
        order = np.argsort(self.frames, kind="stable")
        starts, stops = np.searchsorted(self.frames[order], np.add.outer([0, 1], frames))
        return {frame: order[start:stop] for frame, start, stop in zip(frames, starts, stops, strict=True)}

    def select_observations(self, observed: Bool[np.ndarray, " M"]) -> "Tracks":
        """Keep the observations flagged in `observed`, and drop the tracks left without any."""
        lengths = np.bincount(self.track_indices[observed], minlength=len(self))
        points, lengths = self.points[lengths > 0], lengths[lengths > 0]
        return Tracks(points, lengths, self.frames[observed], self.pixels[observed], self.covariances[observed])

    @staticmethod
    def concatenate(parts: Sequence["Tracks"]) -> "Tracks":
        return Tracks(
            points=np.concatenate([np.empty((0, 3)), *(part.points for part in parts)]),
            lengths=np.concatenate([np.empty(0, np.int32), *(part.lengths for part in parts)]),
            frames=np.concatenate([np.empty(0, np.int32), *(part.frames for part in parts)]),
            pixels=np.concatenate([np.empty((0, 2), np.float32), *(part.pixels for part in parts)]),
            covariances=np.concatenate([np.empty((0, 3), np.float32), *(part.covariances for part in parts)]),
        )
