"""Detection and deinterlacing of interlaced video."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice

import av
from av.filter import Graph

type IndexedFrame = tuple[int, av.VideoFrame]

_PROBED_FRAMES = 16


def deinterlace_frames(frames: Iterator[IndexedFrame]) -> Iterator[IndexedFrame]:
    """Yield each frame at the time of its first field. Transcoding drops the tag, so also detect combing."""
    probe = list(islice(frames, _PROBED_FRAMES))
    order = _detect_field_order(probe)
    for (tagged, *_), run in groupby(chain(probe, frames), _get_frame_format):
        yield from _extract_first_fields(run, "auto" if tagged else order)


def _extract_first_fields(frames: Iterator[IndexedFrame], order: str | None) -> Iterator[IndexedFrame]:
    return _apply_filter(frames, "bwdif", f"mode=send_frame:deint=all:parity={order}") if order else frames


def _get_frame_format(item: IndexedFrame) -> tuple[bool, int, int, str]:
    frame = item[1]
    return bool(frame.interlaced_frame), frame.width, frame.height, frame.format.name


def _detect_field_order(frames: list[IndexedFrame]) -> str | None:
    """Return "tff" or "bff" if FFmpeg's idet filter finds that order in most of the untagged `frames`."""
    if len(frames) < 4 or len(set(map(_get_frame_format, frames))) > 1 or frames[0][1].interlaced_frame:
        return None
    analysed = _apply_filter(frames, "idet", "")
    votes = Counter(frame.metadata.get("lavfi.idet.single.current_frame") for _, frame in analysed)
    return next((order for order in ("tff", "bff") if votes[order] > 0.7 * len(frames)), None)


def _apply_filter(frames: Iterable[IndexedFrame], name: str, settings: str) -> Iterator[IndexedFrame]:
    """Run a one-in, one-out FFmpeg filter. It delays frames and changes their times, so indices are queued."""
    graph, indices = Graph(), deque[int]()

    def drain() -> Iterator[IndexedFrame]:
        with suppress(av.BlockingIOError, av.EOFError):
            while indices:
                frame = graph.vpull()
                yield indices.popleft(), frame

    for position, (index, frame) in enumerate(frames):
        if not position:
            source = graph.add_buffer(
                width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base
            )
            graph.link_nodes(source, graph.add(name, settings), graph.add("buffersink")).configure()
        indices.append(index)
        graph.vpush(frame)
        yield from drain()
    graph.vpush(None)
    yield from drain()
