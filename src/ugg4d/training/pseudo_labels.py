"""Pseudo-labels for unlabelled video: cameras and depth from the model's reconstruction, not from a sensor."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ugg4d.data import Clip, Dataset, write_clip
from ugg4d.geometry.viewport import limit_size
from ugg4d.io.atomic import stage_directory
from ugg4d.io.text import read_json
from ugg4d.observation import Observation
from ugg4d.pipeline import Pipeline
from ugg4d.reconstruction.validation import compute_verdict
from ugg4d.runtime.array_types import Map
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack
from ugg4d.scene_data import SceneData

_MAX_SEGMENT_FRAMES = 150
_MAX_PIXELS = 640 * 480
_MIN_CONFIDENCE = 0.5
"""Only depth that is supported by parallax has a higher confidence."""
_MIN_COVERAGE = 0.1
_MIN_FRAMES = 3
_OUTCOME_FILE = "outcome.json"


@dataclass(frozen=True)
class VideoSegment:
    """The labelling result for one segment of a video. Field names are keys in labels.json."""

    video: str
    frames: int
    clips: list[str]
    """The directories of the labelled clips, relative to the cache."""
    kept: int = 0
    """The total frame count of `clips`."""
    reason: str | None = None
    """Why `clips` is empty."""


class PseudoLabeller:
    def __init__(self, pipeline: Pipeline, cache: Path) -> None:
        self._pipeline, self._cache = pipeline, cache

    def __call__(self, dataset: Dataset, name: str) -> list[VideoSegment]:
        segments = []
        try:
            for segment in _split_into_segments(dataset[name], dataset.fps):
                # Decode once: reconstruction reads each frame several times, in random order.
                size = limit_size(segment.image_size, _MAX_PIXELS)
                segments.append(self._label_segment(segment.resize(size, crop=False).load_into_memory()))
        except UserError as error:
            segments.append(VideoSegment(name, 0, [], reason=str(error)))
        return segments

    def _label_segment(self, segment: Clip) -> VideoSegment:
        model = self._pipeline.model.fingerprint
        digest = hashlib.sha256(ascii((version("ugg4d"), model, segment.caption, segment.image_size)).encode())
        digest.update(np.asarray([] if segment.timestamps is None else segment.timestamps).tobytes())
        for frame in segment.frames:
            digest.update(frame.tobytes())
        entry = self._cache / digest.hexdigest()[:32]
        if not (entry / _OUTCOME_FILE).is_file():
            times = segment.timestamps
            scene = self._pipeline.complete(Observation(segment.frames, timestamps=times, is_video=times is not None))
            clips = [replace(clip, caption=segment.caption) for clip in extract_labelled_clips(scene)]
            with stage_directory(entry, overwrite=True) as directory:
                for index, clip in enumerate(clips):
                    write_clip(directory / str(index), clip)
                reason = None if clips else _explain_rejection(scene)
                outcome = {"model_labelled_by": model, "lengths": list(map(len, clips)), "reason": reason}
                (directory / _OUTCOME_FILE).write_text(json.dumps(outcome) + "\n")
        stored = read_json(entry / _OUTCOME_FILE)
        clip_directories = [f"{entry.name}/{index}" for index in range(len(stored["lengths"]))]
        return VideoSegment(segment.name, len(segment), clip_directories, sum(stored["lengths"]), stored["reason"])


def extract_labelled_clips(scene: SceneData) -> Iterator[Clip]:
    """Yield each shot's trusted frames, keeping depth only at static pixels above _MIN_CONFIDENCE."""

    def get_measured_depth(frame: int) -> Map:
        return scene.depth[frame] * ((scene.confidence[frame] > _MIN_CONFIDENCE) & ~scene.motion[frame])

    if not _is_reliable(scene):
        return
    depth = Stack(len(scene), get_measured_depth)
    full_clip = Clip("", scene.frames, depth, scene.c2w, scene.intrinsics, scene.timestamps)
    for shot in scene.shot_ranges:
        frames = [frame for frame in scene.select_trusted(shot) if (depth[frame] > 0).mean() >= _MIN_COVERAGE]
        if len(frames) >= _MIN_FRAMES:
            yield full_clip.take(frames)


def _is_reliable(scene: SceneData) -> bool:
    """Return whether the verdict is "good" when cuts and untrusted frames, which the labels exclude, are ignored."""
    findings = [finding for finding in scene.findings if finding.code not in ("untrusted-frames", "several-shots")]
    return scene.verdict is not None and compute_verdict(scene.trusted, findings) == "good"


def _explain_rejection(scene: SceneData) -> str:
    if _is_reliable(scene):
        return "too few frames or too little parallax to triangulate depth"
    return f"reconstruction verdict is {scene.verdict} ({', '.join(dict.fromkeys(f.code for f in scene.findings))})"


def _split_into_segments(clip: Clip, fps: float | None) -> Iterator[Clip]:
    """Subsample `clip` to about `fps` and split it, so that a failed reconstruction loses only one segment."""
    frames = np.arange(0, len(clip), round(clip.compute_stride(fps)))
    return map(clip.take, np.array_split(frames, -(-len(frames) // _MAX_SEGMENT_FRAMES)))
