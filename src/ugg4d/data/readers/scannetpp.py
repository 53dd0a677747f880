"""ScanNet++: for each scene, the iPhone's video and the DSLR's photographs, both in the mesh's frame."""

import zlib
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import OPENCV_CENTRE_OFFSET, attach_cameras, open_depth_files
from ugg4d.io.association import parse_frame_number
from ugg4d.io.cameras import CameraRecords, read_cameras
from ugg4d.io.files import VIDEO_SUFFIXES
from ugg4d.io.media.frame_source import open_video
from ugg4d.io.media.images import open_image_stack
from ugg4d.io.media.streams import create_streaming_stack
from ugg4d.io.text import read_json
from ugg4d.runtime.array_types import Map
from ugg4d.runtime.stack import Stack

_DEPTH_SHAPE = (192, 256)
_DEPTH_PIXELS = 192 * 256
_IPHONE_FPS = 60
_RAW_DEFLATE = -zlib.MAX_WBITS
_NERFSTUDIO_TO_MESH = np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0], [0, 0, 0, 1]])


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    if "pose_intrinsic_imu.json" in entries:
        return {"": partial(_read_iphone, directory)}
    return {"": partial(_read_dslr, directory)} if entries & {"resized_images", "resized_undistorted_images"} else {}


def _read_dslr(directory: Path) -> Clip:
    """Prefer the fisheye images, because the toolkit renders depth with that camera model."""
    fisheye = (directory / "resized_images").is_dir()
    images = directory / ("resized_images" if fisheye else "resized_undistorted_images")
    listing = directory / "nerfstudio" / ("transforms.json" if fisheye else "transforms_undistorted.json")
    records = read_cameras(directory / "colmap" if fisheye else listing)
    assert records.names is not None and records.c2w is not None
    if listing.is_file():
        # Exclude blurred images, and the test views, which are off the camera path.
        valid_names = {frame["file_path"] for frame in read_json(listing)["frames"] if not frame.get("is_bad")}
        rows = np.flatnonzero([name in valid_names for name in records.names])
        records = replace(records, c2w=records.c2w if fisheye else _NERFSTUDIO_TO_MESH @ records.c2w).take(rows)
    paths = [images / Path(name).name for name in records.names or ()]
    depth = open_depth_files(directory / "render_depth", (f"{path.stem}.png" for path in paths), lambda mm: mm / 1000)
    return attach_cameras(Clip("", open_image_stack(paths), depth if fisheye else None, metric=True), records)


def _read_iphone(directory: Path) -> Clip:
    record = read_json(directory / "pose_intrinsic_imu.json")
    names = sorted(record)
    numbers = np.array([parse_frame_number(name) for name in names])
    if video := next((path for path in sorted(directory.glob("rgb.*")) if path.suffix in VIDEO_SUFFIXES), None):
        frames = open_video(video)[0].take(numbers)
    else:
        frames = open_image_stack([directory / "rgb" / f"{name}.jpg" for name in names])
    depth = open_depth_files(directory / "depth", (f"{name}.png" for name in names), lambda mm: mm / 1000)
    if depth is None and (directory / "depth.bin").is_file():
        depth = _open_packed_depth(directory / "depth.bin", numbers.max() + 1).take(numbers)
    c2w, intrinsics = (np.array([record[name][key] for name in names], float) for key in ("aligned_pose", "intrinsic"))
    clip = Clip("", frames, depth, timestamps=numbers / _IPHONE_FPS, metric=True)
    return attach_cameras(clip, CameraRecords(c2w=c2w, intrinsics=intrinsics + OPENCV_CENTRE_OFFSET))


def _open_packed_depth(path: Path, frame_count: int) -> Stack:
    """Open depth.bin, which holds length-prefixed records or, in older scenes, one deflate stream."""
    size, starts = path.stat().st_size, [0]
    with path.open("rb") as file:
        while starts[-1] < size and len(starts) <= frame_count + _IPHONE_FPS:
            file.seek(starts[-1])
            starts.append(starts[-1] + 4 + int.from_bytes(file.read(4), "little"))
    if starts[-1] != size:
        return create_streaming_stack(
            frame_count, lambda start: enumerate(_inflate_frames(path)), _decode_float_depth, max_lookahead=frame_count
        )

    def read_record(index: int) -> Map:
        data = np.fromfile(path, np.uint8, starts[index + 1] - starts[index] - 4, offset=starts[index] + 4)
        return _unpack_record(data.tobytes())

    return Stack(len(starts) - 1, read_record)


def _inflate_frames(path: Path) -> Iterator[bytes]:
    inflater, frame = zlib.decompressobj(_RAW_DEFLATE), b""
    with path.open("rb") as file:
        while not inflater.eof:
            packed = inflater.unconsumed_tail or file.read(2**16)
            inflated = inflater.decompress(packed, 4 * _DEPTH_PIXELS - len(frame))
            if not (packed or inflated):
                return
            frame += inflated
            if len(frame) == 4 * _DEPTH_PIXELS:
                yield frame
                frame = b""


def _unpack_record(data: bytes) -> Map:
    import cramjam

    try:
        millimetres = cramjam.lz4.decompress_block(data, output_len=2 * _DEPTH_PIXELS)
    except cramjam.DecompressionError:
        return _decode_float_depth(zlib.decompress(data, _RAW_DEFLATE))
    return np.frombuffer(millimetres, "<u2").reshape(_DEPTH_SHAPE) / np.float32(1000)


def _decode_float_depth(data: bytes) -> Map:
    return np.frombuffer(data, "<f4").reshape(_DEPTH_SHAPE)


LAYOUT = Layout("scannetpp", _find_clips, fps=10)
