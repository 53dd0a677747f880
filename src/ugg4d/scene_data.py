"""Everything about a scene, with where it came from, as plain data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import cv2
import numpy as np

from ugg4d.findings import Finding, Verdict
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.projection import resize_depth
from ugg4d.geometry.tracks import Tracks
from ugg4d.observation import Units
from ugg4d.options import coerce_type
from ugg4d.runtime.array_types import Flags, Float, Int, Intrinsics, Poses, Series, Size, Sizes
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack


@dataclass(frozen=True)
class Maps:
    """Per-pixel results as they are stored: each [T,h,w], with every map stretched over its own frame."""

    depth: Stack
    """float32, along the optical axis; 0 where unknown."""
    confidence: Stack
    """float16, from 0 to 1."""
    motion: Stack
    """bool, true on things that move."""


@dataclass(frozen=True)
class Candidate:
    """One of several samples drawn for one window, in that window's own frame and scale."""

    window: int
    index: int
    frames: Int[np.ndarray, " N"]
    c2w: Float[np.ndarray, "N 4 4"]
    intrinsics: Float[np.ndarray, "N 3 3"]
    depth: Float[np.ndarray, "N h w"] | Stack
    scores: dict[str, float]
    """The verifier's scores by name; lower is better. Empty if it abstained."""
    won: tuple[str, ...]
    """The names of the scores that this candidate was chosen for."""


@dataclass(frozen=True)
class Provenance:
    model: str
    model_hash: str
    seed: int
    settings: dict[str, Any] = field(default_factory=dict)
    source: str | None = None
    generated: bool = False
    """Whether any frame was made by the model."""
    seconds: dict[str, float] = field(default_factory=dict)
    """Time spent in each stage."""


@dataclass(frozen=True)
class SceneData:
    frames: Stack
    """Each [H,W,3] uint8 RGB, upright. They may differ in size."""
    c2w: Poses
    intrinsics: Intrinsics
    """Each in its own frame's pixels."""
    maps: Maps
    timestamps: Series
    """Seconds: the source's, or evenly spaced where it has none."""
    provenance: Provenance
    units: Units = "relative"
    frame_shots: Int[np.ndarray, " T"] = None  # type: ignore[assignment]
    """Each frame's shot, renumbered by first appearance; None stands for one shot.

    A shot is the frames that share a world frame and scale, and they need not follow each other.
    """
    names: tuple[str, ...] | None = None
    """The source's file name for each frame."""
    candidates: tuple[Candidate, ...] = ()
    distortion: tuple[Distortion | None, ...] | None = None
    """What was undone to make each frame. Its focal length and principal point are the frame's intrinsics."""
    tracks: Tracks | None = None
    verdict: Verdict | None = None
    """None if the result was never checked."""
    findings: tuple[Finding, ...] = ()
    trusted: Flags = None  # type: ignore[assignment]
    """Whether the images bear each camera out; None stands for all."""
    error: Series = None  # type: ignore[assignment]
    """Each frame's reprojection error in its own pixels. NaN, for which None stands, if not measured."""
    up: tuple[Float[np.ndarray, " 3"] | None, ...] = ()
    """For each shot, the unit vector against gravity, or None if unknown."""
    ground: tuple[Float[np.ndarray, " 4"] | None, ...] = ()
    """For each shot, the plane that gives a point's height as `ground @ [x, y, z, 1]`, or None."""
    masks: Stack | None = None
    """Each [h,w], stretched over its frame: false on what was left out. None if nothing was."""

    def __post_init__(self) -> None:
        store = partial(object.__setattr__, self)
        for name, default in {"frame_shots": 0, "trusted": True, "error": np.nan}.items():
            value = getattr(self, name)
            store(name, np.full(len(self), default) if value is None else np.array(value, type(default)))
            if getattr(self, name).shape != (len(self),):
                raise ValueError(f"its {name} is not one for each of {len(self)} frames")
        if self.distortion and len(self.distortion) != len(self):
            raise ValueError(f"its lenses are not one for each of {len(self)} frames")
        _, first_frames, shots = np.unique(self.frame_shots, return_index=True, return_inverse=True)
        store("frame_shots", first_frames.argsort().argsort()[shots])
        for name, size in {"up": 3, "ground": 4}.items():
            rows = [None if row is None else np.array(row, float).reshape(size) for row in getattr(self, name)]
            store(name, tuple(rows) if any(row is not None for row in rows) else (None,) * len(first_frames))
            if len(getattr(self, name)) != len(first_frames):
                raise ValueError(f"its {name} is not one for each of {len(first_frames)} shots")
        store("findings", tuple(dict.fromkeys(self.findings)))

    def __len__(self) -> int:
        return len(self.c2w)

    @property
    def image_size(self) -> Size:
        """The first frame's."""
        return self.frames.image_size

    @property
    def image_sizes(self) -> Sizes:
        return self.frames.image_sizes

    def camera(self, frame: int) -> Camera:
        return Camera(self.c2w[frame], self.intrinsics[frame], self._get_frame_size(frame))

    @property
    def warnings(self) -> tuple[str, ...]:
        """The findings' messages."""
        return tuple(finding.message for finding in self.findings)

    @property
    def verdict_summary(self) -> str:
        """The verdict in a few words. Empty if there is nothing to say."""
        parts = [f"verdict {self.verdict}"] if self.verdict else []
        if count := (~self.trusted).sum():
            parts.append(f"{count} untrusted frame{'s' * int(count > 1)} left out of the cloud")
        return ", ".join(parts)

    def select_trusted(self, frames: Sequence[int]) -> list[int]:
        return [frame for frame in frames if self.trusted[frame]]

    @property
    def shots(self) -> tuple[int, ...]:
        """The first frame of each shot."""
        return tuple(frames[0] for frames in self.shot_ranges)

    @cached_property
    def shot_ranges(self) -> list[Sequence[int]]:
        """The frames of each shot, in order: a range if they follow each other, or else a list."""
        order, counts = np.argsort(self.frame_shots, kind="stable"), np.bincount(self.frame_shots)
        groups = (group.tolist() for group in np.split(order, counts.cumsum()[:-1]))
        return [range(g[0], g[-1] + 1) if g[-1] - g[0] < len(g) else g for g in groups]

    def shot(self, index: int | None = None) -> Sequence[int]:
        """The frames of one shot, counted from 0; by default of the longest in trusted frames."""
        if (index := coerce_type("shot", index, int | None)) is None:
            return max(self.shot_ranges, key=lambda frames: (self.trusted[frames].sum(), len(frames)))
        if not 0 <= index < len(self.shots):
            raise UserError(f"there is no shot {index}: this scene's are 0 to {len(self.shots) - 1}")
        return self.shot_ranges[index]

    @property
    def depth(self) -> Stack:
        """Each [H,W] at its frame's size; 0 where unknown."""
        return self._resize_to_frames(self.maps.depth, resize_depth)

    @property
    def confidence(self) -> Stack:
        """Each [H,W] at its frame's size, from 0 to 1."""
        return self._resize_to_frames(self.maps.confidence, lambda c, size: cv2.resize(c.astype("f4"), size))

    @property
    def motion(self) -> Stack:
        """Each [H,W] at its frame's size, true on things that move."""
        return self._resize_to_frames(self.maps.motion, lambda m, size: cv2.resize(m * np.uint8(255), size) > 127)

    def _resize_to_frames(self, maps: Stack, resize: Callable[[np.ndarray, Size], np.ndarray]) -> Stack:
        return Stack(len(self), lambda frame: resize(maps[frame], self._get_frame_size(frame)), self._get_frame_size)

    def _get_frame_size(self, frame: int) -> Size:
        width, height = self.image_sizes[frame].tolist()
        return width, height
