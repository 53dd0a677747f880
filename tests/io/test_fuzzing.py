"""Corrupted copies of every input type either load or raise UserError, with bounded memory."""

import json
import os
import struct
import tracemalloc

import cv2
import numpy as np
import OpenEXR
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL.ExifTags import IFD, Base

from tests.io import sample_files
from ugg4d.io.inputs import read_observation
from ugg4d.runtime.errors import UserError

FUZZ = settings(
    max_examples=int(os.environ.get("UGG4D_FUZZ_EXAMPLES", 25)),
    derandomize=True,
    deadline=None,
    database=None,
)
C2W = sample_files.make_random_poses(2)
NAMES = ["0.png", "1.png"]
CAMERA_FIELDS = {"fl_x": 60, "cx": 32, "cy": 24, "w": 64, "h": 48, "k1": 0.1, "camera_angle_x": 1}
SAMPLES = {
    "cameras": [
        *("text/cameras.txt", "text/images.txt", "binary/cameras.bin", "binary/images.bin"),
        *("transforms.json", "tum.txt", "kitti.txt", "realestate.txt", "0.cam", "cameras.npz", "poses.npy"),
    ],
    "depth": ["depth.npy", "depth.npz", "0.png", "0.dpt", "0.exr"],
    "source": ["a.jpg", "a.png", "a.tiff", "a.mp4", "a.mkv", "a.gif"],
}
TOKENS = [
    b"\xff" * 8,
    b"\0" * 8,
    b"\xff\xff\xff\x7f",
    b"nan",
    b"inf",
    b"-",
    b"1e308",
    b"9" * 30,
    b"\n",
    b" ",
    b'"',
]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 10_000),
        st.sampled_from([0, 1, 4, 8, 10**6]),
        st.sampled_from(TOKENS) | st.binary(max_size=4),
    ),
    min_size=1,
    max_size=3,
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 10**30) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["0", "w", "c2w"]), inner),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    sample_directory = tmp_path_factory.mktemp("samples")
    sample_files.write_images(sample_directory / "rgb", NAMES)
    write_cameras(sample_directory)
    depth = np.full((6, 8), 2, np.float32)
    np.save(sample_directory / "depth.npy", [depth, depth])
    np.savez_compressed(sample_directory / "depth.npz", depth=[depth, depth])
    cv2.imwrite(str(sample_directory / "0.png"), depth.astype(np.uint16))
    (sample_directory / "0.dpt").write_bytes(struct.pack("<4sii", b"PIEH", 8, 6) + depth.tobytes())
    OpenEXR.File({}, {"Z": depth}).write(str(sample_directory / "0.exr"))
    tags, image = PIL.Image.Exif(), sample_files.make_image(size=(16, 16))
    tags[Base.Orientation] = 1
    tags.get_ifd(IFD.Exif).update({Base.FocalLength: 4.0, Base.FocalPlaneXResolution: 100.0})
    for name in ("a.jpg", "a.png", "a.tiff"):
        PIL.Image.fromarray(image).save(sample_directory / name, exif=tags.tobytes())
    for name, *codec in (("a.mp4", "mpeg4"), ("a.mkv", "mpeg4"), ("a.gif", "gif", "rgb8")):
        sample_files.write_video(sample_directory / name, [image] * 3, *codec)
    return sample_directory


def write_cameras(sample_directory):
    sample_files.write_colmap(sample_directory / "text", C2W, NAMES, "SIMPLE_RADIAL 64 48 60 32 24 0.1")
    (sample_directory / "binary").mkdir()
    (sample_directory / "binary/cameras.bin").write_bytes(struct.pack("<QIiQQ4d", 1, 1, 2, 64, 48, 60, 32, 24, 0.1))
    image = struct.pack("<QI7dI6sQ2dq", 1, 1, 1, 0, 0, 0, 1, 2, 3, 1, b"0.png", 1, 5, 5, -1)
    (sample_directory / "binary/images.bin").write_bytes(image)
    (sample_directory / "transforms.json").write_text(
        json.dumps(sample_files.make_transforms_record(C2W.round(3), NAMES, **CAMERA_FIELDS))
    )
    (sample_directory / "tum.txt").write_text(sample_files.format_tum(C2W, [0, 1]))
    rows = C2W[:, :3].reshape(2, 12).round(3)
    (sample_directory / "kitti.txt").write_text(sample_files.format_table(rows))
    intrinsics = [0.9, 1.2, 0.5, 0.5, 0, 0]
    (sample_directory / "realestate.txt").write_text(
        sample_files.format_table([[i, *intrinsics, *rows[i]] for i in range(2)])
    )
    (sample_directory / "0.cam").write_bytes(b"PIEH" + sample_files.INTRINSICS.tobytes() + rows[0].tobytes())
    np.savez(sample_directory / "cameras.npz", c2w=C2W, intrinsics=sample_files.INTRINSICS, image_size=(64, 48))
    np.save(sample_directory / "poses.npy", C2W)


def read_all_frames(sample_directory, role, path):
    observation = read_observation(**{"source": sample_directory / "rgb", role: path})
    assert role != "source" or observation.frames.stack.read_jpeg(0).startswith(b"\xff\xd8")
    assert all(frame.dtype == np.uint8 for frame in observation.frames.values())
    assert all(np.isfinite(depth).all() for depth in observation.depth.values())
    assert np.isfinite(observation.c2w[observation.has_pose]).all()


def assert_loads_or_raises_user_error(sample_directory, role, path):
    tracemalloc.start()
    try:
        read_all_frames(sample_directory, role, path)
    except UserError as error:
        assert "\n" not in str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    # An image header may validly declare any size within the limits.
    assert peak < 20e6 or role == "source"


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize(("role", "name"), [(role, name) for role, names in SAMPLES.items() for name in names])
def test_corrupt_bytes_load_or_raise_user_error(sample_directory, role, name):
    path = sample_directory / name
    clean = path.read_bytes()
    read_all_frames(sample_directory, role, path)

    @FUZZ
    @given(EDITS)
    def check(edits):
        data = bytearray(clean)
        for position, removed, inserted in edits:
            start = position % (len(data) + 1)
            data[start : start + removed] = inserted
        path.write_bytes(data)
        assert_loads_or_raises_user_error(sample_directory, role, path)

    try:
        check()
    finally:
        path.write_bytes(clean)


@settings(FUZZ, max_examples=6 * FUZZ.max_examples)
@given(st.data(), JSON)
def test_arbitrary_json_values_load_or_raise_user_error(sample_directory, data, value):
    transforms = sample_files.make_transforms_record(
        C2W, NAMES, **CAMERA_FIELDS, camera_model="OPENCV", distortion_params=[]
    )
    arrays = {
        "c2w": C2W.tolist(),
        "K": sample_files.INTRINSICS.tolist(),
        "image_size": [64, 48],
        "timestamps": [0, 1],
    }
    record, container = data.draw(
        st.sampled_from(
            [(transforms, transforms), (transforms, transforms["frames"][1]), (arrays, arrays)],
        )
    )
    container[data.draw(st.sampled_from(list(container)))] = value
    (sample_directory / "any.json").write_text(json.dumps(record))
    assert_loads_or_raises_user_error(sample_directory, "cameras", sample_directory / "any.json")
