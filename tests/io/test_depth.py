import json
import struct
import tracemalloc

import cv2
import numpy as np
import OpenEXR
import pytest

from ugg4d.io.depth import read_depth, read_depth_file
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import _MemoryBudget

MILLIMETRES = np.random.default_rng(0).integers(300, 60_000, (3, 6, 8)).astype(np.uint16)
METRES = (MILLIMETRES / 1000).astype(np.float32)


def write_exr(path, channels):
    OpenEXR.File({"compression": OpenEXR.ZIP_COMPRESSION}, channels).write(str(path))


def test_every_format_gives_the_same_map(tmp_path):
    depth = METRES[0]
    for name in ("a.png", "a.pgm", "a.tif"):
        cv2.imwrite(str(tmp_path / name), MILLIMETRES[0])
    cv2.imwrite(str(tmp_path / "float.TIFF"), depth)
    np.save(tmp_path / "a.npy", depth.astype(">f8")[..., None])
    np.save(tmp_path / "millimetres.npy", np.asfortranarray(MILLIMETRES[0]))
    np.savez_compressed(tmp_path / "a.npz", confidence=depth + 1, depth=depth)
    (tmp_path / "a.dpt").write_bytes(struct.pack("<fii", 202021.25, 8, 6) + depth.tobytes())
    write_exr(tmp_path / "z.exr", {"R": depth + 1, "Z": depth})
    write_exr(tmp_path / "grey.exr", dict.fromkeys("RGB", depth) | {"A": depth + 1})
    write_exr(tmp_path / "layers.exr", {"ViewLayer.Depth.Z": depth, "ViewLayer.Normal.Z": depth + 1})
    for path in tmp_path.iterdir():
        loaded = read_depth_file(path)
        np.testing.assert_array_equal(loaded, depth, err_msg=path.name, strict=True)


def test_invalid_depth_becomes_zero(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.array([[0, 65535], [65535, 2000]], np.uint16))
    np.save(tmp_path / "a.npy", [[np.nan, np.inf], [-1, 2]])
    write_exr(tmp_path / "a.exr", {"Z": np.array([[1e10, np.inf], [0, 2]], np.float32)})
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_depth_file(path), [[0, 0], [0, 2]])


def test_stacks_are_read_from_files_and_memory(tmp_path):
    np.save(tmp_path / "plain.npy", METRES)
    np.save(tmp_path / "channel.npy", METRES[:, None])
    np.save(tmp_path / "fortran.npy", np.asfortranarray(METRES))
    np.savez_compressed(tmp_path / "unnamed.npz", METRES[..., None])
    for source in (*tmp_path.iterdir(), METRES, list(METRES), dict(enumerate(METRES))):
        records = read_depth(source)
        np.testing.assert_array_equal(records.maps, METRES)
        assert not records.metric


def test_directory_reader_skips_unrelated_files_and_visualisations(tmp_path):
    np.save(tmp_path / "K.npy", np.eye(3))
    for frame in range(3):
        cv2.imwrite(str(tmp_path / f"{frame}.png"), MILLIMETRES[frame])
    np.testing.assert_array_equal(read_depth(tmp_path).maps, METRES)
    (tmp_path / "K.npy").unlink()
    for frame in range(3):
        np.save(tmp_path / f"{frame}.npy", METRES[frame] + 1)
    np.testing.assert_array_equal(read_depth(tmp_path).maps, METRES + 1)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_long_stack_is_not_held_in_memory(tmp_path, save, monkeypatch):
    monkeypatch.setattr("ugg4d.runtime.stack._memory_budget", _MemoryBudget(0))
    depth = np.ones((500, 48, 64), np.float32)
    save(tmp_path / "depth", depth)
    tracemalloc.start()
    total = sum(frame.sum() for frame in read_depth(next(tmp_path.iterdir())).maps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == depth.size
    assert peak < depth.nbytes / 10


def test_unit_priority_is_option_then_dataset_then_dtype(tmp_path):
    (tmp_path / "depth").mkdir()
    cv2.imwrite(str(tmp_path / "depth/1305031245.512432.png"), np.full((2, 2), 10_000, np.uint16))

    def read_value(unit=None):
        records = read_depth(tmp_path, unit)
        return records.maps[0][0, 0], records.metric

    assert read_value() == (10, True)
    (tmp_path / "clip.json").write_text(json.dumps({"depth_unit_m": 0.01, "metric": False}))
    assert read_value() == (100, False)
    (tmp_path / "depth.txt").write_text("# depth maps\n")
    assert read_value() == (2, True)
    assert read_value(1 / 256) == (39.0625, True)


def test_invalid_depth_file_error_names_the_cause(tmp_path):
    cv2.imwrite(str(tmp_path / "picture.png"), np.ones((6, 8), np.uint8))
    np.save(tmp_path / "pickle.npy", np.array([[{}, {}], [{}, {}]]))
    np.save(tmp_path / "colour.npy", np.ones((6, 8, 3)))
    np.savez(tmp_path / "other.npz", disparity=METRES, mask=METRES)
    write_exr(tmp_path / "colour.exr", dict(zip("RGB", METRES, strict=True)))
    np.save(tmp_path / "cut.npy", METRES)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "cut.npy").read_bytes()[:-4])
    (tmp_path / "huge.dpt").write_bytes(struct.pack("<fii", 202021.25, 2**30, 2**30))
    for name, message in {
        "picture.png": "has image mode L, but depth needs",
        "pickle.npy": "must be numeric",
        "colour.npy": r"not \[6, 8, 3\]",
        "other.npz": "no array named depth, only: disparity, mask",
        "colour.exr": "no depth channel",
        "cut.npy": "cannot be read as depth",
        "huge.dpt": "the limit is",
    }.items():
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            read_depth(tmp_path / name)
