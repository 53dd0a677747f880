"""Readers of depth file formats. Each returns the stored dtype."""

import math
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from ugg4d.io.files import wrap_read_errors
from ugg4d.io.limits import MAX_PIXELS, check_length, check_size
from ugg4d.io.media.images import open_image
from ugg4d.io.npy import read_stack
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import DiskBackedStack, Stack

DEPTH_SUFFIXES = (".png", ".pgm", ".tif", ".tiff", ".npy", ".npz", ".exr", ".dpt")
SINTEL_TAG = b"PIEH"
UNDISTORTED_ATTRIBUTE = "ugg4d/undistorted"
"""In the header of an exported EXR frame: 1 if lens distortion was removed from it."""

_ARRAY_NAMES = ("depth", "depths", "depth_map", "depth_maps")
_EXR_CHANNELS = ("z", "depth", "v", "y", "r")


def read_single_map(path: Path) -> np.ndarray:
    maps = read_raw_maps(path)
    if len(maps) != 1:
        raise UserError(f"{path} contains {len(maps)} depth maps, not 1: give it as the only depth file")
    return maps[0]


def read_raw_maps(path: Path) -> Stack:
    """Read all maps in `path`, without conversion."""
    suffix = path.suffix.lower()
    if suffix not in DEPTH_SUFFIXES:
        raise UserError(f"{path} is not a depth file: the supported suffixes are {', '.join(DEPTH_SUFFIXES)}")
    with wrap_read_errors(path, "depth"):
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive, archive.open(_find_depth_member(archive, path)) as member:
                return _read_arrays(member, path)
        if suffix == ".npy":
            with path.open("rb") as file:
                return _read_arrays(file, path)
        read = {".exr": _read_exr, ".dpt": _read_sintel}.get(suffix, _read_depth_image)
        return Stack.wrap([read(path)])


def is_marked_undistorted(path: Path) -> bool:
    if path.suffix.lower() != ".exr":
        return False
    import OpenEXR

    return OpenEXR.File(str(path), header_only=True).header().get(UNDISTORTED_ATTRIBUTE) == 1


def infer_stack_shape(shape: tuple[int, ...], dtype: np.dtype, name: object) -> tuple[int, int, int]:
    """Return (count, height, width), ignoring axes of length 1."""
    if dtype.kind not in "fiu":
        raise UserError(f"{name} must be numeric, not {dtype}")
    sides = [side for side in shape if side != 1]
    if len(sides) not in (2, 3) or min(sides) < 1 or (len(sides) == 3 and sides[2] <= 4 < sides[0]):
        raise UserError(f"{name} must be [H,W] or [T,H,W], not {list(shape)}")
    *frames, height, width = sides
    check_size((width, height), name)
    check_length(math.prod(frames), name)
    return math.prod(frames), height, width


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return (shape, fortran_order, dtype)."""
    # Later versions exist for very large structured dtypes, and let a corrupt header claim gigabytes.
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("it is not in .npy format version 1.0, which np.save uses for numeric arrays")
    return np.lib.format.read_array_header_1_0(file)


def _find_depth_member(archive: zipfile.ZipFile, path: Path) -> str:
    members = archive.namelist()
    named = [member for member in members if member.lower().removesuffix(".npy") in _ARRAY_NAMES]
    if not named and len(members) != 1:
        listed = ", ".join(member.removesuffix(".npy") for member in members[:8])
        raise UserError(f"{path} has no array named depth, only: {listed}")
    return (named or members)[0]


def _read_arrays(file: IO[bytes], path: Path) -> Stack:
    stored_shape, fortran_order, dtype = read_npy_header(file)
    count, height, width = infer_stack_shape(stored_shape, dtype, path)

    def read_values(value_count: int) -> np.ndarray:
        data = file.read(value_count * dtype.itemsize)
        if len(data) < value_count * dtype.itemsize:
            raise EOFError("the file is truncated")
        return np.frombuffer(data, dtype)

    def read_maps() -> Iterator[np.ndarray]:
        return (read_values(height * width).reshape(height, width) for _ in range(count))

    if fortran_order:
        if count * height * width > MAX_PIXELS:
            raise UserError(f"{path} is in Fortran order: save np.ascontiguousarray(depth) instead")
        return Stack.wrap(read_values(count * height * width).reshape((count, height, width), order="F"))
    if count == 1:
        return Stack.wrap(list(read_maps()))
    if path.suffix.lower() == ".npy" and stored_shape == (count, height, width):
        return read_stack(path, dtype)
    return DiskBackedStack.from_iterable(read_maps())


def _read_depth_image(path: Path) -> np.ndarray:
    with open_image(path) as image:
        if image.mode != "F" and not image.mode.startswith("I"):
            raise UserError(f"{path} has image mode {image.mode}, but depth needs one 16-bit or float channel")
        values = np.asarray(image)
        return values.astype(np.uint16) if image.mode == "I" and image.format != "TIFF" else values


def _read_sintel(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        tag, width, height = struct.unpack("<4sii", file.read(12))
        if tag != SINTEL_TAG:
            raise ValueError("it lacks Sintel's magic number")
        check_size((width, height), path)
        if path.stat().st_size < 12 + 4 * width * height:
            raise EOFError("the file is truncated")
        return np.fromfile(file, "<f4", width * height).reshape(height, width)


def _read_exr(path: Path) -> np.ndarray:
    import OpenEXR

    min_corner, max_corner = OpenEXR.File(str(path), header_only=True).header()["dataWindow"]
    width, height = (int(high) - int(low) + 1 for low, high in zip(min_corner, max_corner, strict=True))
    check_size((width, height), path)
    if not OpenEXR.InputFile(str(path)).isComplete():
        raise EOFError("the file is truncated")
    channels = OpenEXR.File(str(path), separate_channels=True).channels()
    # Renderers prefix the layer name, as in ViewLayer.Depth.Z. Depth layers sort last, so they take priority.
    names = sorted(channels, key=lambda name: "depth" in name.lower())
    by_suffix = {name.rpartition(".")[2].lower(): name for name in names}
    channel = next((by_suffix[name] for name in _EXR_CHANNELS if name in by_suffix), next(iter(channels)))
    values = channels[channel].pixels
    colours = [channels[by_suffix[name]].pixels for name in "gb" if name in by_suffix]
    if channel == by_suffix.get("r") and not all(np.array_equal(values, c, equal_nan=True) for c in colours):
        raise UserError(f"{path} has no depth channel, such as Z, only colours: {', '.join(channels)}")
    # Blender writes 1e10 where a ray hits nothing.
    return np.where(values.astype(np.float32) < 1e9, values, 0)
