"""Reading of image files as upright 8-bit RGB, and the lazy stack of input frames."""

import io
import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from numbers import Real
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from numpy.typing import ArrayLike
from PIL.ExifTags import IFD, Base

from ugg4d.io.files import RAW_SUFFIXES, create_raw_error, require_existing_path, wrap_read_errors
from ugg4d.io.limits import SIZE_LIMIT_MESSAGE, check_size
from ugg4d.io.media.gps import GpsFix, read_gps_fix
from ugg4d.io.media.levels import RangeGetter, convert_to_8_bits, create_range_getter
from ugg4d.runtime.array_types import Grey, Image, Mask, Size
from ugg4d.runtime.errors import UserError, create_panorama_error
from ugg4d.runtime.stack import Stack

JPEG_QUALITY = 95

# By default Pillow tries every format that it supports, and some run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "WEBP", "TIFF")
# Without the BGR bit, these flags only downsample.
_REDUCTIONS = {1: 0} | {k: getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{k}") for k in (2, 4, 8)}
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_PANORAMA_TAG = re.compile(rb"GPano:(\w+)\s*(?:=\s*[\"']|>)(\w+)")
_FULL_FRAME_DIAGONAL_MM = math.hypot(36, 24)
_MM_PER_EXIF_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}


class JpegFrames(Stack):
    """Upright RGB frames that can also be read as JPEG bytes without private metadata."""

    def __init__(
        self,
        length: int,
        read: Callable[[int], Image],
        read_jpeg: Callable[[int], bytes] | None = None,
        read_reduced: Callable[[int, int], Image] | None = None,
        get_size: Callable[[int], Size] | None = None,
    ) -> None:
        """Without `get_size`, all frames have the size of the first, as in a video."""
        first = Stack(length, read)
        super().__init__(length, read, get_size or (lambda index: first.image_size))
        self._read_jpeg = read_jpeg or (lambda index: encode_jpeg(read(index)))
        self.read_reduced = read_reduced or (lambda index, factor: read(index))

    def read_jpeg(self, index: int) -> bytes:
        return self._read_jpeg(range(len(self))[index])

    def take(self, indices: ArrayLike) -> "JpegFrames":
        selected = np.asarray(indices, int)
        return JpegFrames(
            len(selected),
            lambda i: self[selected[i]],
            lambda i: self.read_jpeg(selected[i]),
            lambda i, factor: self.read_reduced(selected[i], factor),
            lambda i: self.get_size(selected[i]),
        )

    def get_reduced(self, min_size: Size) -> Stack:
        """Return the frames at a size of at least `min_size`: JPEG decodes faster at reduced scale."""

        def read(index: int) -> Image:
            sides = list(zip(self.get_size(index), min_size, strict=True))
            # A factor that does not divide a side would pad it, and shift the pixel coordinates.
            factors = (k for k in _REDUCTIONS if all(side % k == 0 and side >= k * n for side, n in sides))
            return self.read_reduced(index, max(factors, default=1))

        return Stack(len(self), read)


@dataclass(frozen=True)
class Orientation:
    """The operations that make stored pixels upright, in order of application."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    @staticmethod
    def from_exif(tag: object) -> "Orientation":
        return Orientation(tag in (5, 6, 7, 8), tag in (2, 3, 6, 7), tag in (3, 4, 7, 8))

    def transform_size(self, stored: Size) -> Size:
        return (stored[1], stored[0]) if self.transpose else stored

    def apply(self, image: np.ndarray) -> np.ndarray:
        if self.transpose:
            image = cv2.transpose(image)
        if self.flip_x:
            image = cv2.flip(image, 1)
        return cv2.flip(image, 0) if self.flip_y else image


@dataclass(frozen=True)
class ImageHeader:
    size: Size
    """After applying `orientation`."""
    orientation: Orientation
    focal: float | None
    """In pixels, from EXIF."""
    lens_name: str | None
    gps_fix: GpsFix = field(repr=False)
    has_alpha: bool


def read_header(path: Path) -> ImageHeader:
    with open_image(path) as image:
        orientation = _read_orientation(image)
        if _is_tagged_equirectangular(image):
            raise create_panorama_error(path, "equirectangular")
        size, gps_fix = orientation.transform_size(image.size), read_gps_fix(_read_exif(image).get_ifd(IFD.GPSInfo))
        focal, lens_name = _read_exif_focal(image), _read_lens_name(image)
        return ImageHeader(size, orientation, focal, lens_name, gps_fix, image.has_transparency_data)


def read_image(path: str | Path, reduction: int = 1, get_range: RangeGetter | None = None) -> Image:
    """Read upright 8-bit RGB, as `from_pillow` does. `reduction` applies only to JPEG."""
    with open_image(Path(path)) as image:
        if not _is_plain_jpeg(image):
            return from_pillow(image, get_range)
        # OpenCV takes half of Pillow's time.
        pixels = decode_image(_remove_metadata(Path(path).read_bytes()), reduction)
        return _read_orientation(image).apply(pixels)


def open_image_stack(paths: Sequence[Path], sizes: Sequence[Size] | None = None, stretch: bool = False) -> JpegFrames:
    """Return `paths` as lazily read frames. `sizes` gives their upright sizes, if known.

    With `stretch`, images of more than 8 bits are scaled by the range that the clip occupies, not by their type's.
    """
    absolute = [path.absolute() for path in paths]
    get_range = create_range_getter(absolute, read_levels) if stretch else None

    def read(index: int, reduction: int = 1) -> Image:
        return read_image(absolute[index], reduction, get_range)

    def read_jpeg(index: int) -> bytes:
        return _copy_jpeg(absolute[index]) or encode_jpeg(read(index))

    get_size = sizes.__getitem__ if sizes else cache(lambda index: read_header(absolute[index]).size)
    return JpegFrames(len(paths), read, read_jpeg, read, get_size)


@contextmanager
def open_image(path: Path) -> Iterator[PIL.Image.Image]:
    """Open an image without decoding it, and check its size. Errors in the block become a UserError naming `path`."""
    with wrap_read_errors(path, "an image"), require_existing_path(path).open("rb") as file:
        if path.suffix.lower() in RAW_SUFFIXES:
            raise create_raw_error(path)
        try:
            image = PIL.Image.open(file, formats=_select_formats(file))
        except PIL.UnidentifiedImageError:
            raise UserError(f"{path} is not an image, or is damaged") from None
        except PIL.Image.DecompressionBombError:
            raise UserError(f"{path} is too large: {SIZE_LIMIT_MESSAGE}") from None
        if image.format == "TIFF" and Base.DNGVersion in image.getexif():  # Pillow would read its thumbnail
            raise create_raw_error(path)
        check_size(image.size, path)
        if image.format in ("PNG", "GIF", "WEBP", "AVIF") and getattr(image, "is_animated", False):
            raise UserError(f"{path} is an animation, not one image: give it as an MP4, or its frames")
        yield image


def read_levels(path: Path) -> np.ndarray | None:
    with open_image(path) as image:
        return extract_levels(image)


def extract_levels(image: PIL.Image.Image) -> np.ndarray | None:
    """Return the grey or RGB values of `image` if they have more than 8 bits, or else None."""
    if image.mode == "F" or image.mode.startswith("I"):
        return np.asarray(image)
    # Pillow keeps only the high byte of 16-bit colour, which an image that is not yet loaded names in its tiles.
    if image.format in ("PNG", "TIFF", "PPM") and re.search(";16|65535", str([t.args for t in image.tile[:1]])):  # type: ignore[attr-defined]
        image.fp.seek(0)  # type: ignore[attr-defined]
        flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
        return cv2.imdecode(np.frombuffer(image.fp.read(), np.uint8), flags)  # type: ignore[attr-defined]
    return None


def from_pillow(image: PIL.Image.Image, get_range: RangeGetter | None = None) -> Image:
    """Convert to upright 8-bit RGB, compositing transparency over white. `get_range` applies above 8 bits."""
    orientation = _read_orientation(image)
    if (levels := extract_levels(image)) is not None:
        alpha = image.convert("RGBA").getchannel("A") if "A" in image.mode else None
        image = PIL.Image.fromarray(convert_to_8_bits(levels, get_range() if get_range else None))
        if alpha is not None:
            image.putalpha(alpha)
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return orientation.apply(np.array(image if image.mode == "RGB" else image.convert("RGB")))


def read_alpha(path: Path) -> Mask:
    with open_image(path) as image:
        return extract_alpha(image) > 127


def extract_alpha(image: PIL.Image.Image) -> Grey:
    return apply_exif_orientation(image, np.asarray(image.convert("RGBA").getchannel("A")))


def apply_exif_orientation(image: PIL.Image.Image, pixels: np.ndarray) -> np.ndarray:
    """Apply the orientation tag of `image` to `pixels`, which are in its stored layout."""
    return _read_orientation(image).apply(pixels)


def encode_jpeg(image: Image) -> bytes:
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()


def decode_image(data: bytes, reduction: int = 1) -> Image:
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | _REDUCTIONS[reduction])
    if image is None:
        raise ValueError("its pixels are damaged")
    return image


def _select_formats(file: io.BufferedReader) -> tuple[str, ...]:
    header = file.peek(12)
    if header[4:8] != b"ftyp":
        return _FORMATS
    if header[8:11] == b"avi":
        return ("AVIF",)
    import pillow_heif

    pillow_heif.register_heif_opener()
    return ("HEIF", "AVIF")


def _is_plain_jpeg(image: PIL.Image.Image) -> bool:
    return image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")


def _copy_jpeg(path: Path) -> bytes | None:
    """Return the file without its metadata if it is an upright RGB JPEG, or else None."""
    with open_image(path) as image:
        if _is_plain_jpeg(image) and image.mode == "RGB" and _read_orientation(image) == Orientation():
            return _remove_metadata(path.read_bytes())
    return None


def _remove_metadata(jpeg: bytes) -> bytes:
    """Remove EXIF, XMP and comment segments, and any data after the end-of-image marker."""
    segments, position = [jpeg[:2]], 2
    marker = _JPEG_MARKER.search(jpeg, position)
    while marker and marker[0] != b"\xff\xd9":
        start, marker_type = marker.start(), marker[0][1]
        position = start + 2 + int.from_bytes(jpeg[start + 2 : start + 4])
        marker = _JPEG_MARKER.search(jpeg, position)
        if marker_type == 0xDA and marker:
            position = marker.start()
        if marker_type < 0xE0 or jpeg.startswith((b"JFIF\0", b"Adobe", b"ICC_PROFILE"), start + 4):
            segments.append(jpeg[start:position])
    if not marker:
        raise ValueError("the file is truncated")
    return b"".join([*segments, marker[0]])


def _read_exif(image: PIL.Image.Image) -> PIL.Image.Exif:
    # The PNG subclass's getexif decodes the whole image to find a trailing EXIF chunk.
    with suppress(SyntaxError, struct.error):
        return PIL.Image.Image.getexif(image)
    return PIL.Image.Exif()


def _read_orientation(image: PIL.Image.Image) -> Orientation:
    # Pillow applies TIFF orientation itself.
    return Orientation.from_exif(None if image.format == "TIFF" else _read_exif(image).get(Base.Orientation))


def _is_tagged_equirectangular(image: PIL.Image.Image) -> bool:
    """Check the GPano tags, including their aspect ratio: a perspective crop may keep its panorama's tags."""
    tags = dict(_PANORAMA_TAG.findall(image.info.get("xmp") or b""))
    sides = [tags.get(b"CroppedAreaImage%sPixels" % side, b"") for side in (b"Width", b"Height")]
    width, height = map(float, sides) if all(side.isdigit() for side in sides) else (2, 1)
    same_shape = math.isclose(width * image.height, height * image.width, rel_tol=0.02)
    return tags.get(b"ProjectionType") == b"equirectangular" and same_shape


def _read_lens_name(image: PIL.Image.Image) -> str | None:
    exif = _read_exif(image)
    tags = {**exif, **exif.get_ifd(IFD.Exif)}
    # A phone's digital zoom affects only the 35 mm equivalent focal length.
    identifying_tags = (Base.Make, Base.Model, Base.LensModel, Base.FocalLength, Base.FocalLengthIn35mmFilm)
    parts = [str(tags.get(tag, "")).strip("\0 ") for tag in identifying_tags]
    return "|".join(parts) if any(parts) else None


def _read_exif_focal(image: PIL.Image.Image) -> float | None:
    camera = _read_exif(image).get_ifd(IFD.Exif)
    tags = {tag: float(value) for tag, value in camera.items() if isinstance(value, Real)}
    long_side = max(image.size)
    if equivalent := tags.get(Base.FocalLengthIn35mmFilm):
        focal = equivalent / _FULL_FRAME_DIAGONAL_MM * math.hypot(*image.size)
    else:
        unit = _MM_PER_EXIF_UNIT.get(camera.get(Base.FocalPlaneResolutionUnit, 2), math.inf)
        captured_side = max(tags.get(Base.ExifImageWidth, 0), tags.get(Base.ExifImageHeight, 0)) or long_side
        pixels_per_mm = tags.get(Base.FocalPlaneXResolution, 0) / unit * long_side / captured_side
        focal = tags.get(Base.FocalLength, 0) * pixels_per_mm
    return focal if 0.15 * long_side < focal < 100 * long_side else None
