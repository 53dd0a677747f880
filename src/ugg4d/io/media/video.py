"""Video files as upright frames with square pixels: decoded once into a temporary file, or on demand."""

import errno
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from ugg4d.io.limits import MAX_PIXELS, check_length, check_size
from ugg4d.io.media.frame_files import encode_png
from ugg4d.io.media.images import JpegFrames, Orientation, decode_image, encode_jpeg
from ugg4d.io.media.interlace import deinterlace_frames
from ugg4d.io.media.levels import MAX_SAMPLED_FRAMES, LevelRange, convert_to_8_bits, measure_level_range
from ugg4d.io.media.streams import create_streaming_stack
from ugg4d.io.media.timeline import Timeline, scan_timeline, select_frames
from ugg4d.options import InputOptions
from ugg4d.progress import Progress
from ugg4d.runtime.array_types import Image, Indices, Series
from ugg4d.runtime.errors import UserError, create_panorama_error, create_stereo_error
from ugg4d.runtime.stack import SparseStack, Stack
from ugg4d.runtime.subsampling import sample_uniform_indices
from ugg4d.runtime.threads import threaded_map

# A whitelist, because FFmpeg also opens playlists, which refer to other files and URLs, and renders text files.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,gif,apng,flv,asf,ogg,ivf,mxf,dv,nut,yuv4mpegpipe,h264,hevc,obu"
_TOO_LONG_ADVICE = "select fewer frames with --start, --end or --fps"
_PQ, _HLG, _BT709, _UNSPECIFIED = 16, 18, 1, 2
_MIN_HD_SIZE = (1280, 720)
_SENSOR_FORMATS = ("gray", "rgb", "bgr", "gbr")
_STEREO_LAYOUTS = {1: "side-by-side", 2: "top-and-bottom", 5: "side-by-side"}
"""Keyed by FFmpeg's AVStereo3DType."""
_PANORAMAS = {0: "equirectangular", 1: "a cube map", 2: "equirectangular", 3: "half equirectangular"}
"""Keyed by FFmpeg's spherical projection id. The other ids are ordinary lenses."""
_MAX_LOOKAHEAD = 200
"""Up to this many frames ahead, continuing to decode is faster than seeking to a keyframe."""


@dataclass(frozen=True)
class Video:
    frames: JpegFrames
    masks: SparseStack
    timestamps: Series
    input_indices: Indices
    """Each frame's index in the full video."""
    input_count: int


def read_video(path: Path, options: InputOptions, progress: Progress) -> Video:
    with open_stream(path) as (container, stream):
        if container.format.name.startswith("mov") and not options.selects_frames:
            check_length(stream.frames, path, _TOO_LONG_ADVICE)
        timeline = scan_timeline(container, stream, path)
    _check_truncation(timeline, options, path)
    selected = select_frames(timeline.times, options, path)
    check_length(len(selected), path, _TOO_LONG_ADVICE)

    store, alphas, with_alpha = _EncodedFrameStore(), _EncodedFrameStore(), []
    input_indices: list[int] = []
    with open_stream(path) as (container, stream):
        converter = _FrameConverter(stream, path, _measure_level_range(stream, timeline, selected, path))
        decoded = _decode_frames(container, stream, timeline, selected, path)
        files = threaded_map(lambda item: (item[0], *converter.encode(item[1])), converter.validate_frames(decoded))
        for input_index, data, alpha in progress.track("decoding video", files, len(selected)):
            if alpha:
                alphas.append(alpha)
                with_alpha.append(len(input_indices))
            store.append(data)
            input_indices.append(input_index)
    if not input_indices:
        raise UserError(f"{path} contains no decodable frame")
    frames = store.as_stack(converter.lossless)
    masks = SparseStack(with_alpha, alphas.as_stack(True).map(lambda image: image[..., 0] > 127))
    # Some packets decode to no frame, such as those before a broadcast's first keyframe.
    if len(selected) == len(timeline.times):
        return Video(frames, masks, timeline.times[input_indices], np.arange(len(input_indices)), len(input_indices))
    return Video(frames, masks, timeline.times[input_indices], np.array(input_indices), len(timeline.times))


def open_video(path: Path) -> tuple[Stack, Series]:
    """Return upright frames and their timestamps. Unlike `read_video`, decode only the frames that are read."""
    with open_stream(path) as (container, stream):
        timeline = scan_timeline(container, stream, path)
        if timeline.is_truncated:
            raise UserError(f"{path} is truncated")
        length = len(timeline.times)
        converter = _FrameConverter(stream, path, _measure_level_range(stream, timeline, np.arange(length), path))

    def decode(start: int) -> Iterator[tuple[int, av.VideoFrame]]:
        with open_stream(path) as (container, stream):
            decoded = _decode_frames(container, stream, timeline, np.arange(start, length), path)
            yield from converter.validate_frames(decoded)

    return create_streaming_stack(length, decode, converter.to_upright_rgb, _MAX_LOOKAHEAD), timeline.times


@contextmanager
def open_stream(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    allowed = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    try:
        container = av.open(f"file:{path.absolute()}", container_options=allowed)
    except (av.FFmpegError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, PermissionError) else "it is truncated, or not a video"
        raise UserError(f"{path} cannot be read: {cause}") from error
    with container:
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover]
        if not streams:
            raise UserError(f"{path} has no video stream")
        # A motion photo also has a still image track, which is larger than its video track.
        best = container.streams.best("video")
        stream = max(streams, key=lambda s: (s.codec_context is not None, s.frames != 1, s is best))
        if not stream.codec_context:
            raise UserError(f"{path} uses a codec that FFmpeg cannot decode")
        check_size((stream.codec_context.width or 1, stream.codec_context.height or 1), path)
        try:
            yield container, stream
        except av.FFmpegError as error:
            raise UserError(f"{path} is damaged or truncated: {error.strerror}") from error


def _check_truncation(timeline: Timeline, options: InputOptions, path: Path) -> None:
    # The last frames in a truncated file may reference missing ones.
    intact_seconds = float(np.floor(timeline.times[max(len(timeline.times) - 10, 0)] * 10) / 10)
    if timeline.is_truncated and (options.end or np.inf) > intact_seconds:
        advice = f"; --end {intact_seconds:g} reads the intact part" if intact_seconds else ""
        raise UserError(f"{path} is truncated after {timeline.times[-1]:.2f} s{advice}")


def _decode_frames(
    container: InputContainer, stream: VideoStream, timeline: Timeline, selected: Indices, path: Path
) -> Iterator[tuple[int, av.VideoFrame]]:
    """Yield (input index, frame) for the `selected` frames."""
    stream.codec_context.thread_type = "AUTO"
    stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
    pts, remaining = timeline.pts, set(selected.tolist())
    # Only these formats have a keyframe index; in the others a seek can overshoot.
    if pts is not None and selected[0] and container.format.name.startswith(("mov", "matroska")):
        seek_index = np.searchsorted(timeline.times, timeline.times[selected[0]] - 1)
        container.seek(int(pts[seek_index]), stream=stream)
    indexed = (
        (position if pts is None or frame.pts is None else int(np.searchsorted(pts, frame.pts)), frame)
        for position, frame in enumerate(container.decode(stream))
    )
    for input_index, frame in deinterlace_frames(indexed):
        if input_index in remaining:
            if frame.is_corrupt:
                time = timeline.times[input_index]
                raise UserError(f"{path} is damaged at {time:.2f} s: exclude that part with --start or --end")
            remaining.remove(input_index)
            yield input_index, frame
        if not remaining:
            return


def _measure_level_range(stream: VideoStream, timeline: Timeline, selected: Indices, path: Path) -> LevelRange | None:
    """Return the range to stretch, if `stream` is 16-bit grey or RGB, as sensors record it. YUV has a defined range."""
    pixel_format = stream.codec_context.format
    if not pixel_format or pixel_format.components[0].bits != 16 or not pixel_format.name.startswith(_SENSOR_FORMATS):
        return None
    sampled = selected[sample_uniform_indices(len(selected), MAX_SAMPLED_FRAMES)]
    with open_stream(path) as (container, reopened):
        frames = _decode_frames(container, reopened, timeline, sampled, path)
        return measure_level_range(frame.to_ndarray(format="rgb48le") for _, frame in frames)


class _FrameConverter:
    """Converts decoded frames to the size and orientation of the first, and encodes them. Thread-safe."""

    def __init__(self, stream: VideoStream, path: Path, level_range: LevelRange | None) -> None:
        self.lossless = not stream.codec_context.codec.lossy
        self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._path, self._level_range = path, level_range
        self._thread_local = threading.local()

    def validate_frames(self, frames: Iterator[tuple[int, av.VideoFrame]]) -> Iterator[tuple[int, av.VideoFrame]]:
        for position, (input_index, frame) in enumerate(frames):
            # Upsample to square pixels, so that no detail is lost.
            width = round(frame.width * max(self._pixel_aspect, 1))
            height = round(frame.height / min(self._pixel_aspect, 1))
            if position == 0:
                check_size((width, height), self._path)
                _reject_panorama(frame, self._path)
                _reject_stereo(frame, self._path)
                self._size, self._orientation = (width, height), _read_orientation(frame)
            # Video calls and screen recordings change resolution mid-stream; only the aspect ratio must stay.
            if not np.isclose(width / height, self._size[0] / self._size[1], rtol=0.02):
                raise UserError(f"{self._path} changes aspect ratio at frame {input_index}: read each part separately")
            yield input_index, frame

    def to_upright_rgb(self, frame: av.VideoFrame) -> Image:
        return self._orientation.apply(self._to_rgb(frame))

    def encode(self, frame: av.VideoFrame) -> tuple[bytes, bytes | None]:
        """Return the encoded image, and its encoded alpha channel if any pixel is transparent."""
        image = self.to_upright_rgb(frame)
        data = encode_png(cv2.cvtColor(image, cv2.COLOR_RGB2BGR)) if self.lossless else encode_jpeg(image)
        if not (frame.format.has_palette or any(component.is_alpha for component in frame.format.components)):
            return data, None
        alpha = self._orientation.apply(frame.to_ndarray(format="rgba", threads=1)[..., 3])
        return data, encode_png(alpha) if alpha.min() <= 127 else None

    def _to_rgb(self, frame: av.VideoFrame) -> Image:
        # Creating a reformatter costs five times as much as using it, and it is not thread-safe.
        reformatter = vars(self._thread_local).setdefault("reformatter", VideoReformatter())
        hdr = frame.color_trc in (_PQ, _HLG)
        pixel_format = "rgb48le" if hdr or self._level_range else "rgb24"
        is_hd = max(frame.width, frame.height) >= _MIN_HD_SIZE[0] or min(frame.width, frame.height) >= _MIN_HD_SIZE[1]
        matrix = "ITU709" if is_hd and frame.colorspace == _UNSPECIFIED else None  # as players assume
        rgb = reformatter.reformat(
            frame, *self._size, pixel_format, src_colorspace=matrix, src_color_range=frame.color_range, threads=1
        )
        if not hdr:
            return convert_to_8_bits(rgb.to_ndarray(), self._level_range) if self._level_range else rgb.to_ndarray()
        from ugg4d.io.media.hdr import apply_tone_mapping

        hlg, wide_gamut = frame.color_trc == _HLG, frame.color_primaries != _BT709
        return apply_tone_mapping(rgb.to_ndarray(), hlg=hlg, wide_gamut=wide_gamut)


def _reject_panorama(frame: av.VideoFrame, path: Path) -> None:
    mapping = frame.side_data.get("SPHERICAL")
    if mapping is not None and (projection := _PANORAMAS.get(int(np.frombuffer(bytes(mapping), np.int32, 1)[0]))):
        raise create_panorama_error(path, projection)


def _reject_stereo(frame: av.VideoFrame, path: Path) -> None:
    packing = frame.side_data.get("STEREO3D")
    if packing is not None and (layout := _STEREO_LAYOUTS.get(int(np.frombuffer(bytes(packing), np.int32, 1)[0]))):
        raise create_stereo_error(path, layout)


def _read_orientation(frame: av.VideoFrame) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Orientation()
    xx, yx, _, xy, yy = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(xy) > abs(xx):
        return Orientation(transpose=True, flip_x=xy < 0, flip_y=yx < 0)
    return Orientation(flip_x=xx < 0, flip_y=yy < 0)


class _EncodedFrameStore:
    """Encoded images, concatenated in one temporary file."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finaliser)
        self._offsets = array("q", [0])
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> None:
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            full = f"{tempfile.gettempdir()} has no space for the video's frames"
            raise UserError(f"{full}: point TMPDIR elsewhere, or {_TOO_LONG_ADVICE}") from error
        self._offsets.append(self._offsets[-1] + len(data))

    def as_stack(self, lossless: bool) -> JpegFrames:
        def decode(index: int, reduction: int = 1) -> Image:
            return decode_image(self._read(index), reduction)

        count = len(self._offsets) - 1
        return JpegFrames(count, decode) if lossless else JpegFrames(count, decode, self._read, decode)

    def _read(self, index: int) -> bytes:
        with self._lock:
            self._file.seek(self._offsets[index])
            return self._file.read(self._offsets[index + 1] - self._offsets[index])
