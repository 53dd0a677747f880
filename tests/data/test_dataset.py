import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.data.layout_writers import render_clip, write_file, write_files, write_video
from ugg4d.data import open_dataset, write_clip
from ugg4d.geometry.projection import project_points, unproject_depth
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack
from ugg4d.scene import Scene
from ugg4d.scene_data import Maps, Provenance


def test_write_clip_round_trips(tmp_path):
    expected = render_clip()
    labels = {"caption": "a gallery", "translates": False, "timestamps": np.array([0, 0.5, 1])}
    write_clip(tmp_path / "a", replace(expected.as_clip("a"), **labels))
    dataset = open_dataset(tmp_path)
    clip = dataset["a"]
    assert (dataset.layout, clip.name, clip.metric) == ("clips", "a", True)
    np.testing.assert_equal({key: getattr(clip, key) for key in labels}, labels)
    np.testing.assert_allclose(clip.c2w, expected.c2w)
    np.testing.assert_allclose(clip.intrinsics, expected.intrinsics)
    np.testing.assert_allclose(clip.depth, expected.depth, atol=5.1e-4)
    assert np.abs(np.asarray(clip.frames, float) - expected.rgb).mean() < 5
    with pytest.raises(UserError, match="not empty"):
        write_clip(tmp_path / "a", expected)


def test_clip_requires_only_frames(tmp_path):
    expected = render_clip()
    write_files(tmp_path, "bare/rgb/{}.png", expected.rgb, 9)
    write_files(tmp_path, "more/sparse_depth/images/{}.png", expected.rgb)
    write_file(
        tmp_path / "more/sparse_depth/depth/1.npy", np.where(expected.depth[1] > 5, np.nan, expected.depth[1])[::2, ::2]
    )
    write_video(tmp_path / "posed/rgb.mp4", expected.rgb, 10)
    np.savez(
        tmp_path / "posed/cameras.npz",
        c2w=expected.c2w,
        intrinsics=expected.intrinsics * [[2], [2], [1]],
        image_size=(256, 192),
    )
    write_file(tmp_path / "posed/caption.txt", "\ufeffa walk\r\n")
    write_video(tmp_path / "loose.MP4", expected.rgb)
    write_file(tmp_path / "loose.txt", "a video")
    bare, loose, sparse, posed = open_dataset(tmp_path)
    assert (bare.depth, bare.c2w, bare.intrinsics, bare.caption, bare.metric) == (None, None, None, None, False)
    np.testing.assert_array_equal(bare.frames, expected.rgb)
    assert (loose.caption, posed.caption) == ("a video", "a walk")
    assert sparse.depth.shape == expected.depth.shape
    assert [round(float(depth.max())) for depth in sparse.depth] == [0, 5, 0]
    np.testing.assert_allclose(posed.intrinsics, expected.intrinsics)
    np.testing.assert_allclose(posed.timestamps, [0, 0.1, 0.2])


def test_saved_result_has_one_clip_per_shot(tmp_path):
    expected = render_clip()
    maps = Maps(Stack.wrap(expected.depth), Stack.wrap(np.ones_like(expected.depth)), Stack.wrap(expected.motion))
    cameras = (expected.c2w, expected.intrinsics)
    Scene(
        Stack.wrap(expected.rgb), *cameras, maps, np.arange(3.0), Provenance("nano", "", 0), frame_shots=[0, 0, 1]
    ).save(tmp_path / "out")
    dataset = open_dataset(tmp_path)
    assert dataset.names == ("out/shot-0", "out/shot-1")
    np.testing.assert_array_equal(dataset[0].depth, expected.depth[:2])
    np.testing.assert_array_equal(dataset[1].c2w, expected.c2w[2:])
    assert not dataset[0].metric


def test_video_layout_supports_random_access(tmp_path):
    write_video(tmp_path / "long.mp4", [np.full((16, 16, 3), n // 2, np.uint8) for n in range(500)])
    write_files(tmp_path, "photos/{}.png", render_clip().rgb)
    dataset = open_dataset(tmp_path)
    assert (dataset.layout, dataset.names) == ("videos", ("long.mp4", "photos"))
    order = np.array([0, 40, 40, 499, 20, 300, 310])
    np.testing.assert_allclose(dataset[0].take(order).frames[:, 0, 0, 0], order // 2, atol=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"c2w": [np.eye(4).tolist()] * 2}, "2 cameras for 3 frames"),
        ({"c2w": [(2 * np.eye(4)).tolist()] * 3}, "not a rotation"),
        ({"format_version": 2}, "version 2"),
    ],
)
def test_invalid_clip_json_error_names_clip_and_cause(tmp_path, change, message):
    record = write_clip(tmp_path / "a", render_clip()) / "clip.json"
    write_file(record, json.loads(record.read_text()) | change)
    with pytest.raises(UserError, match=f"cannot read a: .*{message}"):
        open_dataset(tmp_path)[0]


def test_frame_size_mismatch_raises(tmp_path):
    write_files(tmp_path, "rgb/{}.png", [render_clip().rgb[0], render_clip().rgb[1, :50]])
    with pytest.raises(UserError, match="frame 1 is not 128x96"):
        open_dataset(tmp_path)[0].load_into_memory()


def test_invalid_root_or_layout_raises(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    for directory, layout, message in [
        (".", None, "no clips"),
        ("nowhere", None, "not a directory"),
        (".", "x", "tartanair"),
    ]:
        with pytest.raises(UserError, match=message):
            open_dataset(tmp_path / directory, layout)


@pytest.mark.parametrize(("size", "crop"), [((32, 32), True), ((64, 16), True), ((32, 32), False)])
def test_resize_keeps_intrinsics_consistent_with_pixels(size, crop):
    y, x = np.mgrid[:96, :128] + 0.5
    ramps = np.stack([2 * x, 2 * y, 0 * x], -1).astype(np.uint8)
    clip = replace(render_clip().as_clip("a"), frames=Stack.wrap([ramps] * 3))
    resized = clip.resize(size, crop)
    sources = project_points(unproject_depth(resized.depth[0], resized.intrinsics[0]), clip.intrinsics[0])
    np.testing.assert_allclose(resized.frames[0][1:-1, 1:-1, :2] / 2, sources[1:-1, 1:-1], atol=0.3)


def test_readers_do_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, ugg4d.data; assert 'torch' not in sys.modules"], check=True)
