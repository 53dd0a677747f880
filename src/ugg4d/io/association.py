"""Association of camera, depth and mask records with frames, by timestamp, name or index."""

import re
import unicodedata
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.io.files import IMAGE_SUFFIXES, get_relative_names, parse_timestamps
from ugg4d.io.media.frame_source import FrameSource
from ugg4d.runtime.array_types import Indices, Series
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.subsampling import find_nearest_indices
from ugg4d.scene_data import SceneData

MAX_TIME_GAP = 0.02
"""Maximum seconds between a frame and its record, as in the TUM RGB-D benchmark."""


@dataclass(frozen=True, kw_only=True)
class FrameRecords:
    """Per-frame records (rows), with the labels that identify each row's frame."""

    names: tuple[str, ...] | None = None
    timestamps: Series | None = None
    input_indices: Indices | None = None
    """Indices into the full input. If `names` is set, they are parsed from it and used only as a fallback."""
    ordered: bool = True
    """Whether the rows are in frame order, so that names which match no frame can be ignored."""
    metric: bool = False
    source: str = "the input"

    def __len__(self) -> int:
        raise NotImplementedError

    @staticmethod
    def get_scene_labels(scene: SceneData) -> dict[str, Any]:
        """Return the label fields for records taken from `scene`."""
        # A result made from images has synthetic, evenly spaced timestamps.
        times = None if scene.names else scene.timestamps
        is_metric = scene.units == "metric" and not scene.scale_borrowed.any()
        return {"names": scene.names, "timestamps": times, "metric": is_metric}


def match_frames(records: FrameRecords, frame_source: FrameSource, record_type: str) -> Indices:
    """Return each frame's row in `records`, or -1 if it has none. `record_type` names the rows in messages."""
    if records.input_indices is not None and records.names is None:
        if (last := records.input_indices.max()) >= frame_source.input_count:
            raise UserError(f"the {record_type} include frame {last}, but there are {frame_source.input_count} frames")
        return _match_by_key(records.input_indices.tolist(), frame_source.input_indices.tolist())
    paths = frame_source.paths
    if paths is not None and (rows := _match_image_files(records, frame_source, paths, record_type)) is not None:
        return rows
    if len(records) == frame_source.input_count:
        return frame_source.input_indices
    if paths is None and (rows := _match_video_frames(records, frame_source)) is not None:
        return rows
    if len(records) == len(frame_source):
        return np.arange(len(records))
    raise UserError(_describe_mismatch(records, frame_source, record_type))


def parse_name_labels(paths: Sequence[Path]) -> dict[str, Any]:
    """Return the `timestamps` and `input_indices` fields of FrameRecords that the file names encode."""
    times, numbers = parse_timestamps(paths), [parse_frame_number(path.name) for path in paths]
    is_numbered = times is None and None not in numbers and len(set(numbers)) == len(numbers)
    return {"timestamps": times, "input_indices": np.array(numbers) if is_numbered else None}


def parse_frame_number(name: str) -> int | None:
    """Return the last integer in the file stem: 12 for cam2_0012.depth.png."""
    numbers = re.findall(r"[0-9]{1,18}", Path(name).stem)
    return int(numbers[-1]) if numbers else None


def _match_image_files(
    records: FrameRecords, frame_source: FrameSource, paths: Sequence[Path], record_type: str
) -> Indices | None:
    if (rows := _match_by_time(records, frame_source)) is not None or records.names is None:
        return rows
    frame_keys = [_split_normalised_path(name) for name in get_relative_names(paths)]
    if len(set(map(len, frame_keys))) > 1 and len(set(frame_keys)) == len(frame_keys):
        # If subdirectories differ in depth, no fixed number of trailing path components is unique.
        rows = _match_by_key([_split_normalised_path(name) for name in records.names], frame_keys)
        if np.count_nonzero(rows >= 0) in (len(records), len(rows)):
            return rows
    rows = _match_by_name(records, records.names, [path.absolute().as_posix() for path in paths])
    numbers = [parse_frame_number(path.name) for path in paths]
    if rows.max() < 0 and records.input_indices is not None and len(set(numbers)) == len(numbers):
        rows = _match_by_key(records.input_indices.tolist(), numbers)
    if rows.max() < 0 and records.ordered:
        return None
    # Equal counts with unmatched names on both sides suggest 0-based against 1-based numbering.
    if rows.min() < 0 and (rows.max() < 0 or len(records) == frame_source.input_count):
        unmatched_name = next(name for row, name in enumerate(records.names) if row not in rows)
        detail = f"no frame is named like {unmatched_name!r}, and no record like {paths[int(rows.argmin())].name!r}"
        raise UserError(f"the {record_type} in {records.source} do not match the frames: {detail}")
    return rows


def _match_video_frames(records: FrameRecords, frame_source: FrameSource) -> Indices | None:
    if records.timestamps is not None and (rows := _match_by_time(records, frame_source)) is not None:
        match_count = np.count_nonzero(rows >= 0)
        # Integer timestamps, or unmatched rows despite equal counts, indicate a different clock.
        is_counter = (records.timestamps % 1 == 0).all()
        if match_count in (len(records), len(frame_source)) or not (is_counter or len(records) == len(frame_source)):
            return rows
    input_indices = records.input_indices
    if input_indices is None or input_indices.max() >= frame_source.input_count or len(records) == len(frame_source):
        return None
    # Consecutive numbers from 0 or 1 are ambiguous: the files may come from every nth frame.
    if len(input_indices) > 1 and input_indices.min() <= 1 and np.ptp(input_indices) == len(input_indices) - 1:
        return None
    return _match_by_key(input_indices.tolist(), frame_source.input_indices.tolist())


def _match_by_key(row_keys: Sequence[Hashable], frame_keys: Sequence[Hashable]) -> Indices:
    rows = {key: row for row, key in enumerate(row_keys)}
    return np.array([rows.get(key, -1) for key in frame_keys])


def _match_by_name(records: FrameRecords, row_names: Sequence[str], frame_names: Sequence[str]) -> Indices:
    """Match on the file stem and as many parent directories as make the names unique."""
    rows, frames = ([_split_normalised_path(name) for name in names] for names in (row_names, frame_names))
    for depth in range(1, max(map(len, rows)) + 1):
        row_keys, frame_keys = [parts[-depth:] for parts in rows], [parts[-depth:] for parts in frames]
        if len(set(row_keys)) == len(rows) and len(set(frame_keys)) == len(set(frames)):
            return _match_by_key(row_keys, frame_keys)
    if records.ordered:
        return np.full(len(frames), -1)
    raise UserError(f"{records.source} cannot be matched to the frames: a name refers to more than one image")


def _split_normalised_path(name: str) -> tuple[str, ...]:
    # Names from other systems differ in separators, case and Unicode normalisation.
    path = Path(unicodedata.normalize("NFC", name).casefold().replace("\\", "/"))
    return (*path.parts[:-1], path.stem if path.suffix in IMAGE_SUFFIXES else path.name)


def _match_by_time(records: FrameRecords, frame_source: FrameSource) -> Indices | None:
    """Match mutual nearest timestamps within MAX_TIME_GAP. Return None if there is no match."""
    if records.timestamps is None or frame_source.timestamps is None:
        return None
    rows = find_nearest_indices(records.timestamps, frame_source.timestamps)
    mutual = find_nearest_indices(frame_source.timestamps, records.timestamps[rows]) == np.arange(len(rows))
    matched = mutual & (np.abs(records.timestamps[rows] - frame_source.timestamps) <= MAX_TIME_GAP)
    return np.where(matched, rows, -1) if matched.any() else None


def _describe_mismatch(records: FrameRecords, frame_source: FrameSource, record_type: str) -> str:
    counts = f"{records.source} has {len(records)} {record_type} for {len(frame_source)} frames"
    if len(frame_source) != frame_source.input_count:
        counts += f" selected from {frame_source.input_count}"
    if records.timestamps is not None and frame_source.timestamps is not None:
        record_range, frame_range = (
            f"{t.min():.2f} to {t.max():.2f} s" for t in (records.timestamps, frame_source.timestamps)
        )
        return f"{counts}, and its timestamps ({record_range}) do not match the frames' ({frame_range})"
    if records.names is not None and frame_source.paths is None:
        return f"{counts}, and video frames have no names to match: give the images that it lists"
    return f"{counts}, and no name or timestamp identifies their frames"
