import pickle
import shutil
from functools import partial

import numpy as np
import pytest

from tests.data import layout_writers
from ugg4d.data import open_dataset
from ugg4d.runtime.errors import UserError

CASES = [
    ("realestate10k", "test/0123456789abcdef", layout_writers.write_realestate10k),
    ("realestate10k", "test/0123456789abcdef", partial(layout_writers.write_realestate10k, as_video=True)),
    ("dl3dv", "1K/" + "ab" * 32, layout_writers.write_dl3dv),
    ("tartanair", "office/Easy/P000", layout_writers.write_tartanair),
    ("vkitti2", "Scene01/clone/Camera_1", layout_writers.write_vkitti2),
    ("pointodyssey", "train/dancing", layout_writers.write_pointodyssey),
    ("omniworld", "annotations/OmniWorld-Game/0a1b/split_1", layout_writers.write_omniworld),
    ("spatialvid", "annotations/group_0001/id", layout_writers.write_spatialvid),
    ("scannetpp", "data/0a5c/dslr", layout_writers.write_scannetpp_dslr),
    ("scannetpp", "data/0a5c/dslr", layout_writers.write_scannetpp_undistorted),
    ("scannetpp", "data/0a5c/iphone", partial(layout_writers.write_scannetpp_iphone, packing="stream")),
    ("scannetpp", "data/0a5c/iphone", partial(layout_writers.write_scannetpp_iphone, packing="records")),
    ("7scenes", "chess/seq-01", layout_writers.write_seven_scenes),
    ("sintel", "training/alley_1", layout_writers.write_sintel),
    ("tum", "rgbd_dataset_freiburg1_xyz", layout_writers.write_tum),
    ("bonn", "rgbd_bonn_balloon2", layout_writers.write_bonn),
    ("kitti", "2011_09_26/2011_09_26_drive_0002_sync", layout_writers.write_kitti),
]
INTERIOR = np.s_[:, 12:-12, 12:-12]
"""Undistortion and registration invalidate the image border."""


@pytest.mark.parametrize(("layout", "name", "write"), CASES, ids=[case[0] for case in CASES])
def test_clip_round_trips_through_native_layout(tmp_path, layout, name, write):
    expected = write(tmp_path)
    dataset = pickle.loads(pickle.dumps(open_dataset(tmp_path)))
    assert (dataset.layout, dataset.names) == (layout, (name,))
    clip = dataset[0]
    np.testing.assert_allclose(clip.c2w, expected.c2w, atol=2e-4)
    np.testing.assert_allclose(clip.intrinsics, expected.intrinsics, atol=1e-6)
    assert np.abs(np.asarray(clip.frames, float) - expected.rgb)[INTERIOR].mean() < 3
    assert clip.metric == (layout not in ("realestate10k", "dl3dv", "spatialvid"))
    if expected.depth is None:
        assert clip.depth is None
    else:
        reversed_depth = clip.depth[::-1]
        assert reversed_depth.dtype == np.float32
        assert np.isclose(reversed_depth[::-1], expected.depth, rtol=0.015)[INTERIOR].mean() > 0.93


@pytest.mark.parametrize(
    ("write", "file", "message"),
    [
        (layout_writers.write_tartanair, "office/Easy/P000/depth_left/000001_left_depth.npy", "000001_left_depth.npy"),
        (layout_writers.write_tartanair, "office/Easy/P000/image_left/000002_left.png", "000002_left.png"),
        (layout_writers.write_pointodyssey, "train/dancing/anno.npz", "train/dancing"),
        (layout_writers.write_spatialvid, "videos/group_0001/id.mp4", "truncated"),
        (layout_writers.write_spatialvid, "depths/group_0001/id.zip", "zip"),
        (partial(layout_writers.write_scannetpp_iphone, packing="stream"), "data/0a5c/iphone/depth.bin", "ends before"),
        (layout_writers.write_sintel, "training/camdata_left/alley_1/frame_0002.cam", "frame_0002.cam"),
    ],
)
def test_truncated_file_raises_one_line_error(tmp_path, write, file, message):
    write(tmp_path)
    data = (tmp_path / file).read_bytes()
    (tmp_path / file).write_bytes(data[: len(data) // 2])
    dataset = open_dataset(tmp_path)
    with pytest.raises(UserError, match=message) as caught:
        dataset[0].load_into_memory()
    assert "\n" not in str(caught.value)


def test_missing_depth_directory_gives_no_depth(tmp_path):
    layout_writers.write_tartanair(tmp_path)
    shutil.rmtree(tmp_path / "office/Easy/P000/depth_left")
    assert open_dataset(tmp_path)[0].depth is None


def test_realestate10k_skips_missing_frames(tmp_path):
    expected = layout_writers.write_realestate10k(tmp_path)
    (tmp_path / "test/0123456789abcdef/200000.png").unlink()
    clip = open_dataset(tmp_path)[0]
    np.testing.assert_allclose(clip.timestamps, [0.1, 0.3])
    np.testing.assert_allclose(clip.c2w, expected.c2w[[0, 2]], atol=1e-9)
