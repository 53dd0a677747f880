import io
import struct
import zlib

import cv2
import numpy as np
import PIL.Image
import pillow_heif
import pytest
from PIL.ExifTags import IFD, Base

from tests.io.sample_files import compute_mean_error, make_image
from ugg4d.io.media.images import open_image_stack, read_header, read_image
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.threads import threaded_map

TRANSPOSE = PIL.Image.Transpose
STORED_AS = {
    2: TRANSPOSE.FLIP_LEFT_RIGHT,
    3: TRANSPOSE.ROTATE_180,
    4: TRANSPOSE.FLIP_TOP_BOTTOM,
    5: TRANSPOSE.TRANSPOSE,
    6: TRANSPOSE.ROTATE_90,
    7: TRANSPOSE.TRANSVERSE,
    8: TRANSPOSE.ROTATE_270,
}


def make_exif(orientation=1, **camera):
    tags = PIL.Image.Exif()
    tags[Base.Orientation] = orientation
    tags.get_ifd(IFD.Exif).update({Base[name]: value for name, value in camera.items()})
    return tags


@pytest.mark.parametrize("suffix", ["JPG", "png", "tiff", "webp", "heic", "avif"])
def test_all_eight_orientations_load_upright(tmp_path, suffix):
    pillow_heif.register_heif_opener()
    upright, path = make_image(), tmp_path / f"é 写真.{suffix}"
    for tag in range(1, 9):
        stored = PIL.Image.fromarray(upright)
        stored = stored.transpose(STORED_AS[tag]) if tag > 1 else stored
        stored.save(path, exif=make_exif(tag).tobytes(), quality=95)
        assert read_header(path).size == (64, 48)
        assert compute_mean_error(read_image(path), upright) < 3
        copy = PIL.Image.open(io.BytesIO(open_image_stack([path]).read_jpeg(0)))
        assert not copy.getexif()
        assert compute_mean_error(np.array(copy), upright) < 4


def test_grey_alpha_palette_and_16_bit_load_as_8_bit_rgb(tmp_path):
    colour, path = make_image(), tmp_path / "image.png"
    grey = colour[..., 0]
    opaque = np.full_like(grey, 255)
    for stored, expected in [
        (grey, np.dstack([grey] * 3)),
        (grey * np.uint16(257), np.dstack([grey] * 3)),
        (colour[..., ::-1] * np.uint16(257), colour),
        (np.dstack([colour[..., ::-1], opaque]), colour),
        (np.dstack([colour, 0 * opaque]), np.full_like(colour, 255)),
    ]:
        cv2.imwrite(str(path), stored)
        np.testing.assert_array_equal(read_image(path), expected)
    PIL.Image.fromarray(colour).quantize().save(path)
    assert compute_mean_error(read_image(path), colour) < 4


@pytest.mark.parametrize("mode", ["CMYK", "L"])
def test_cmyk_and_grey_jpeg_load_as_rgb(tmp_path, mode):
    stored = PIL.Image.fromarray(make_image()).convert(mode)
    stored.save(tmp_path / "a.jpg", quality=95)
    assert compute_mean_error(read_image(tmp_path / "a.jpg"), np.array(stored.convert("RGB"))) < 2


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_is_copied_losslessly_without_private_metadata(tmp_path, progressive):
    tags, path = make_exif(), tmp_path / "a.jpg"
    tags.get_ifd(IFD.GPSInfo)[27] = "secret"
    extras = {"exif": tags, "comment": "secret", "xmp": b"secret", "restart_marker_blocks": 2}
    PIL.Image.fromarray(make_image()).save(path, progressive=progressive, **extras)
    path.write_bytes(path.read_bytes() + b"secret motion photo \xff\xd9")
    copy = open_image_stack([path, path]).take([1]).read_jpeg(0)
    assert b"secret" not in copy
    np.testing.assert_array_equal(PIL.Image.open(io.BytesIO(copy)), PIL.Image.open(path))
    np.testing.assert_array_equal(read_image(path), PIL.Image.open(path))


@pytest.mark.parametrize(
    ("tags", "focal"),
    [
        ({"FocalLengthIn35mmFilm": 36}, 72),
        ({"FocalLength": 18.0, "FocalPlaneXResolution": 2540.0, "ExifImageWidth": 3600}, 36),
        ({"FocalLength": 4.2, "FocalLengthIn35mmFilm": 0}, None),
    ],
)
def test_exif_gives_focal_length_in_pixels(tmp_path, tags, focal):
    PIL.Image.fromarray(make_image(size=(72, 48))).save(tmp_path / "a.jpg", exif=make_exif(6, **tags))
    assert read_header(tmp_path / "a.jpg").focal == pytest.approx(focal)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("damaged", [b"not a TIFF header", b"MM\0*", b"MM\0*\0\0\0\x08\xff\xff"])
def test_image_with_corrupt_exif_loads(tmp_path, suffix, damaged):
    path = tmp_path / f"a.{suffix}"
    PIL.Image.fromarray(make_image()).save(path, exif=b"Exif\0\0" + damaged, quality=95, dpi=(72, 72))
    assert read_header(path).focal is None
    assert compute_mean_error(read_image(path), make_image()) < 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_truncated_image_error_names_the_file(tmp_path, suffix):
    path = tmp_path / f"cut.{suffix}"
    PIL.Image.fromarray(make_image(size=(320, 240))).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    for read in (open_image_stack([path]).__getitem__, open_image_stack([path]).read_jpeg):
        with pytest.raises(UserError, match=r"cut\."):
            read(0)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(13_000, 13_000), (100_000, 100_000), (40_000, 10)])
def test_oversized_image_is_rejected_from_its_header(tmp_path, size):
    png = cv2.imencode(".png", make_image())[1].tobytes()
    header = b"IHDR" + struct.pack(">II", *size) + png[24:29]
    (tmp_path / "a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(UserError, match="limit is 160 megapixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(("size", "decoded"), [((640, 480), (160, 120)), ((642, 480), (321, 240))])
def test_reduced_decoding_matches_downsampling(tmp_path, size, decoded):
    stored = PIL.Image.fromarray(make_image(0, size)).transpose(STORED_AS[6])
    stored.save(tmp_path / "a.jpg", exif=make_exif(6), quality=95)
    frames = open_image_stack([tmp_path / "a.jpg"]).take([0])
    downsampled = cv2.resize(frames[0], decoded, interpolation=cv2.INTER_AREA)
    assert compute_mean_error(frames.get_reduced((100, 75))[0], downsampled) < 1
    np.testing.assert_array_equal(frames.get_reduced((1000, 750))[0], frames[0])


def test_animated_image_is_rejected(tmp_path):
    first, second = (PIL.Image.fromarray(make_image(seed)) for seed in range(2))
    first.save(tmp_path / "a.webp", append_images=[second], save_all=True)
    with pytest.raises(UserError, match="animation"):
        read_image(tmp_path / "a.webp")


def test_frames_are_readable_from_threads_after_chdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        PIL.Image.fromarray(make_image(seed)).save(f"{seed}.png")
    frames = open_image_stack([path.relative_to(tmp_path) for path in sorted(tmp_path.iterdir())])
    monkeypatch.chdir(tmp_path.parent)
    np.testing.assert_array_equal(list(threaded_map(frames.__getitem__, range(4))), [*map(make_image, range(4))])
