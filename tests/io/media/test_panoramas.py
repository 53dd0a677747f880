import struct

import cv2
import numpy as np
import PIL.Image
import pytest

from tests.io.sample_files import make_image, write_video
from ugg4d.geometry.projection import make_pixel_centres
from ugg4d.io.inputs import read_observation
from ugg4d.matching.panoramas import reject_panoramas
from ugg4d.matching.resized_frames import resize_frames
from ugg4d.progress import Progress
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack

X, Y = make_pixel_centres((480, 240)).transpose(2, 0, 1) / 120


def render_environment(*direction):
    """Render an environment map of sinusoids with several frequencies along the rays `direction`."""
    rays = np.dstack(direction) / np.linalg.norm(direction, axis=0)[..., None]
    waves = np.sin(rays @ np.random.default_rng(0).normal(0, 8, (3, 20)) + np.arange(20)).sum(-1)
    return np.dstack([(128 + 12 * waves).clip(0, 255).astype(np.uint8)] * 3)


def check_not_panorama(image):
    reject_panoramas(resize_frames(Stack.wrap([np.ascontiguousarray(image)]), Progress()))


def test_panorama_error_names_the_projection():
    longitude, latitude = X * np.pi / 2, (Y - 1) * np.pi / 2
    sphere = render_environment(
        np.cos(latitude) * np.sin(longitude), np.sin(latitude), np.cos(latitude) * np.cos(longitude)
    )
    for image in (sphere, cv2.resize(sphere, (640, 360)), np.pad(sphere, ((16, 16), (0, 0), (0, 0)))):
        with pytest.raises(UserError, match=r"360-degree \(equirectangular"):
            check_not_panorama(image)
    with pytest.raises(UserError, match="dual fisheye"):
        check_not_panorama(sphere * (np.hypot(X % 2 - 1, Y - 1) < 0.98)[..., None])


def test_wide_perspective_images_are_accepted():
    flat = render_environment(X - 2, Y - 1, 2 + 0 * X)
    uniform_poles = np.where((abs(Y - 1) > 0.8)[..., None], np.uint8(200), flat)
    mirrored = np.hstack([uniform_poles[:, :240], uniform_poles[:, 239::-1]])
    boxed = [flat * mask[..., None] for mask in (abs(Y - 1) < 0.7, abs(X - 2) < 1, np.hypot(X - 2, Y - 1) < 1)]
    for image in (flat, uniform_poles, mirrored, *boxed, 0 * flat):
        check_not_panorama(image)


@pytest.mark.parametrize("tag", [' GPano:ProjectionType="{}"', "<GPano:ProjectionType>{}</GPano:ProjectionType>"])
def test_image_with_panorama_tag_is_rejected_unless_cropped(tmp_path, tag):
    xmp = f"<x:xmpmeta>{tag.format('equirectangular')}</x:xmpmeta>".encode()
    for name, size in {"whole.jpg": (96, 48), "cropped.jpg": (64, 48)}.items():
        PIL.Image.fromarray(make_image(size=size)).save(tmp_path / name, xmp=xmp)
    assert read_observation(tmp_path / "cropped.jpg").length == 1
    with pytest.raises(UserError, match=r"whole\.jpg is 360-degree"):
        read_observation(tmp_path / "whole.jpg")


def test_video_with_panorama_tag_is_rejected(tmp_path):
    fields = {
        "Spherical": "true",
        "Stitched": "true",
        "StitchingSoftware": "a",
        "ProjectionType": "equirectangular",
    }
    xml = "".join(f"<GSpherical:{name}>{value}</GSpherical:{name}>" for name, value in fields.items())
    box = b"uuid" + bytes.fromhex("ffcc8263f8554a938814587a02521fdd") + xml.encode()
    # MOV stores its index last, so adding a box to the track does not shift the frame data.
    data = bytearray(write_video(tmp_path / "a.mov", [make_image()] * 2).read_bytes())
    for name in (b"moov", b"trak"):
        start = data.rindex(name) - 4
        (length,) = struct.unpack_from(">I", data, start)
        struct.pack_into(">I", data, start, length + len(box) + 4)
    data[start + length : start + length] = struct.pack(">I", len(box) + 4) + box
    (tmp_path / "a.mov").write_bytes(data)
    with pytest.raises(UserError, match=r"a\.mov is 360-degree \(equirectangular"):
        read_observation(tmp_path / "a.mov")
