"""Video frame timestamps, read without decoding, and frame selection by time range and rate."""

from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ugg4d.options import InputOptions
from ugg4d.runtime.array_types import Indices, Series
from ugg4d.runtime.errors import UserError

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

_TIME_TOLERANCE = 1e-3
"""Seconds. Matroska rounds its times to milliseconds."""
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


@dataclass(frozen=True)
class Timeline:
    times: Series
    """Seconds from the first frame, in presentation order."""
    pts: Indices | None
    """Each frame's presentation timestamp, or None if the container has no reliable ones."""
    is_truncated: bool
    """Whether the file is shorter than its header declares."""


def scan_timeline(container: "InputContainer", stream: "VideoStream", path: Path) -> Timeline:
    """Demux every packet once, which costs a small fraction of decoding."""
    # AVI timestamps are in decoding order, not presentation order.
    avi = container.format.name == "avi"
    packet_times, frame_count, corrupt = array("q"), 0, False
    for packet in container.demux(stream):
        if packet.size and not packet.is_discard:
            frame_count, corrupt = frame_count + 1, packet.is_corrupt
            if (packet_time := packet.dts if avi else packet.pts) is not None:
                packet_times.append(packet_time)
    if not frame_count:
        raise UserError(f"{path} contains no frames: it may be truncated")
    is_truncated = corrupt or _is_truncated(container.format.name, stream, path)
    pts = np.unique(packet_times)
    if len(pts) < frame_count or not stream.time_base:
        return Timeline(np.arange(frame_count) / float(stream.guessed_rate or 30), None, is_truncated)
    return Timeline((pts - pts[0]) * float(stream.time_base), None if avi else pts, is_truncated)


def select_frames(times: Series, options: InputOptions, name: object) -> Indices:
    """Return the indices of frames in [options.start, options.end), at most one per 1 / options.fps seconds."""
    elapsed = times - times.min() + _TIME_TOLERANCE
    selected = np.flatnonzero((elapsed >= (options.start or 0)) & (elapsed < (options.end or np.inf)))
    if not len(selected):
        raise UserError(f"{name} has no frame between --start and --end: its last is at {np.ptp(times):.2f} s")
    if options.fps is None:
        return selected
    ticks = np.floor((times[selected] - times[selected[0]] + _TIME_TOLERANCE) * options.fps)
    return selected[np.diff(ticks, prepend=-1) != 0]


def _is_truncated(format_name: str, stream: "VideoStream", path: Path) -> bool:
    """Compare the file size with the container's declared size, as FFmpeg treats EOF as the end of the video."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(256)
        file.seek(max(size - 256, 0))
        tail = file.read()
    if format_name.startswith("mov"):
        return any(entry.pos + entry.size > size for entry in stream.index_entries)
    if format_name.startswith("matroska"):
        return _parse_matroska_size(head) > size
    if format_name == "avi":
        return size < 8 + int.from_bytes(head[4:8], "little") < 2**32
    if format_name == "flv":
        # Every FLV tag, including the last, is followed by its length.
        return int.from_bytes(tail[-4:]) > min(size, 2**25)
    if format_name == "mpegts":
        return all(size % packet for packet in (188, 192, 204))
    return format_name == "gif" and not tail.rstrip(b"\0\r\n ").endswith(b";")


def _parse_matroska_size(head: bytes) -> int:
    """Return the end offset of the segment, or 0 if it is undeclared, as in a browser's live recording."""
    before, tag, rest = head.partition(_MATROSKA_SEGMENT)
    # EBML variable-length integer: the byte count is the number of leading zero bits + 1. All ones means unknown.
    width = 9 - int.from_bytes(rest[:1]).bit_length()
    unknown = 2 ** (7 * width) - 1
    length = int.from_bytes(rest[:width]) & unknown
    return 0 if not tag or length == unknown else len(before + tag) + width + length
