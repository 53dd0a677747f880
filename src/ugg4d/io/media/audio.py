"""A video's sound, carried from the input to generated videos."""

from collections.abc import Iterator
from fractions import Fraction
from io import BytesIO
from pathlib import Path

import av
from av.container import OutputContainer

from ugg4d.io.media.video import open_stream
from ugg4d.runtime.array_types import Series

_SAMPLE_RATE = 48_000


def read_audio(path: Path, timestamps: Series) -> bytes | None:
    """Return the sound of the video `path` during the frames at `timestamps` as an M4A file; None if it has none."""
    with open_stream(path) as (container, video):
        if (source := container.streams.best("audio")) is None or source.codec_context is None or len(timestamps) < 2:
            return None
        start = timestamps[0] + float((video.start_time or 0) * (video.time_base or 0))
        stop = start + (timestamps[-1] - timestamps[0]) * len(timestamps) / (len(timestamps) - 1)
        file = BytesIO()
        with av.open(file, "w", format="mp4") as output:
            is_aac = source.codec_context.name == "aac" and container.format.name.startswith(("mov", "matroska"))
            write = _copy_packets if is_aac else _encode_packets
            is_empty = not write(_select_packets(container.demux(source), start, stop), source, output)
    return None if is_empty else file.getvalue()


def _select_packets(packets: Iterator[av.Packet], start: float, stop: float) -> Iterator[av.Packet]:
    """Yield the packets that overlap the seconds from `start` to `stop`, retimed so that `start` is 0."""
    for packet in packets:
        if packet.pts is None or not packet.time_base:
            continue
        if packet.pts * packet.time_base >= stop:
            return
        packet.pts = packet.dts = packet.pts - round(start / packet.time_base)
        # A decoder needs the packet before the first audible one.
        if packet.pts + 2 * (packet.duration or 0) >= 0:
            yield packet


def _copy_packets(packets: Iterator[av.Packet], source: av.stream.Stream, output: OutputContainer) -> int:
    stream, count = output.add_stream_from_template(source), 0
    for packet in packets:
        packet.stream, count = stream, count + 1
        output.mux(packet)
    return count


def _encode_packets(packets: Iterator[av.Packet], source: av.stream.Stream, output: OutputContainer) -> int:
    stream, count = output.add_stream("aac", _SAMPLE_RATE, layout="stereo", time_base=Fraction(1, _SAMPLE_RATE)), 0
    for packet in packets:
        for frame in source.decode(packet):
            output.mux(stream.encode(frame))
            count += 1
    output.mux(stream.encode(None) if count else [])
    return count
