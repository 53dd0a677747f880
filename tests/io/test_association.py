import unicodedata

import numpy as np
import pytest

from tests.io.sample_files import (
    INTRINSICS,
    format_tum,
    make_image,
    make_random_poses,
    write_colmap,
    write_images,
    write_video,
)
from ugg4d.io.inputs import read_observation
from ugg4d.options import InputOptions
from ugg4d.runtime.errors import UserError

C2W = make_random_poses(20)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """20 frames at 10 fps."""
    return write_video(tmp_path_factory.mktemp("video") / "a.mp4", [make_image()] * 20)


def find_matched_rows(source, cameras, **options):
    """Return the index in C2W of each frame's pose, or None."""
    observation = read_observation(source, cameras=cameras, options=InputOptions(**options))
    distances = np.abs(observation.c2w[:, None] - C2W).max((2, 3))
    return [int(row.argmin()) if row.min() < 1e-9 else None for row in distances]


def read_depth_values(source, directory, names, **options):
    """Return each frame's depth, after filling each file with its 1-based index in `names`."""
    directory.mkdir(exist_ok=True)
    for value, name in enumerate(names, 1):
        np.save(directory / f"{name}.npy", np.full((6, 8), float(value)))
    observation = read_observation(source, depth=directory, options=InputOptions(**options))
    return {frame: depth[0, 0] for frame, depth in observation.depth.items()}


def test_name_matching_ignores_suffix_case_and_separators(tmp_path):
    frames = write_images(tmp_path / "images", ["a.png", "b.png", "c.v2.png", "é.png"])
    names = [unicodedata.normalize("NFD", "é.png"), "absent.jpg", "D:\\shoot\\C.v2.JPG", "a"]
    cameras = write_colmap(tmp_path / "sparse", C2W[:4], [*names[:3], "a.jpeg"])
    with pytest.raises(UserError, match=r"no frame is named like 'absent\.jpg'.*'b\.png'"):
        find_matched_rows(frames, cameras)
    write_colmap(cameras, C2W[:5], [*names, "absent too.jpg"])
    assert find_matched_rows(frames, cameras) == [3, None, 2, 0]


def test_parent_directories_disambiguate_rig_cameras(tmp_path):
    cameras = write_colmap(tmp_path, C2W[:4], ["left/0.jpg", "left/1.jpg", "right/0.jpg", "right/1.jpg"])
    assert find_matched_rows(write_images(tmp_path / "right", ["0.jpg", "1.jpg"]), cameras) == [2, 3]
    with pytest.raises(UserError, match="do not match the frames"):
        find_matched_rows(write_images(tmp_path / "either", ["0.jpg", "1.jpg"]), cameras)


def test_unmatched_names_are_rejected_despite_equal_counts(tmp_path):
    with pytest.raises(UserError, match="do not match the frames"):
        find_matched_rows(
            write_images(tmp_path, ["a.png", "b.png"]), write_colmap(tmp_path, C2W[:2], ["x.png", "y.png"])
        )


def test_timestamped_images_match_nearest_row_within_max_gap(tmp_path):
    frames = write_images(tmp_path, ["1305031245.029.png", "1305031245.102.png", "1305031245.500.png"])
    (tmp_path / "groundtruth.txt").write_text(format_tum(C2W, 1305031245 + np.arange(20) / 100))
    assert find_matched_rows(frames, tmp_path) == [3, 10, None]
    assert find_matched_rows(frames, tmp_path, start=0.05) == [10, None]
    assert read_depth_values(frames, tmp_path / "depth", ["1305031245.110", "1305031245.300"]) == {1: 1}


def test_video_matches_rows_by_timestamp_or_order(tmp_path, video):
    def write_tum(times):
        (tmp_path / "a.txt").write_text(format_tum(C2W[: len(times)], times))
        return tmp_path / "a.txt"

    assert find_matched_rows(video, write_tum([0.0, 0.201, 1.5]), end=0.4) == [0, None, 1, None]
    assert find_matched_rows(video, write_tum(np.arange(20)), start=1, fps=5) == [10, 12, 14, 16, 18]
    assert find_matched_rows(video, write_tum([1e9, 1e9 + 1]), start=1.8) == [0, 1]
    for times in (1e9 + np.arange(19) / 10, np.arange(19)):
        with pytest.raises(
            UserError, match=r"19 cameras for 20 frames, and its timestamps .* do not match the frames'"
        ):
            find_matched_rows(video, write_tum(times))


def test_full_length_arrays_follow_the_frame_selection(video):
    depth = np.arange(1.0, 21)[:, None, None] * np.ones((6, 8))
    observation = read_observation(video, cameras=C2W, depth=depth, options=InputOptions(start=1.5, fps=5))
    np.testing.assert_array_equal(observation.c2w, C2W[15::2])
    np.testing.assert_array_equal(observation.depth.stack, depth[15::2])
    assert find_matched_rows(video, C2W[:2], start=1.8) == [0, 1]
    with pytest.raises(UserError, match="7 cameras for 2 frames selected from 20"):
        find_matched_rows(video, C2W[:7], start=1.8)


def test_arrays_may_omit_frames(video):
    assert find_matched_rows(video, [C2W[0], None, np.full((4, 4), np.nan), *C2W[3:]], end=0.4) == [0, None, None, 3]
    observation = read_observation(
        video, cameras={"c2w": {3: C2W[3]}, "intrinsics": INTRINSICS}, depth={5: np.ones((6, 8))}
    )
    assert np.flatnonzero(observation.has_pose).tolist() == [3]
    assert list(observation.depth) == [5]
    np.testing.assert_array_equal(observation.intrinsics, [INTRINSICS] * 20)
    trimmed = read_observation(video, depth=[None, np.ones((6, 8))], options=InputOptions(start=1.8))
    assert list(trimmed.depth) == [1]
    with pytest.raises(UserError, match="include frame 20, but there are 20 frames"):
        find_matched_rows(video, {20: C2W[0]})


def test_depth_files_match_by_name_then_by_number(tmp_path, video):
    frames = write_images(tmp_path / "rgb", ["rgb_8.jpg", "rgb_9.jpg", "rgb_10.jpg"])
    assert read_depth_values(frames, tmp_path / "a", ["rgb_10"]) == {2: 1}
    assert read_depth_values(frames, tmp_path / "b", ["0008_depth", "0010_depth"]) == {0: 1, 2: 2}
    assert read_depth_values(frames, tmp_path / "c", ["0", "1", "2"]) == {0: 1, 1: 2, 2: 3}
    assert read_depth_values(video, tmp_path / "d", ["000000", "000012"], start=1) == {2: 2}
    with pytest.raises(UserError, match="do not match the frames"):
        read_depth_values(frames, tmp_path / "counted from another start", ["7", "8", "9"])
    with pytest.raises(UserError, match="3 depth maps for 20 frames"):
        read_depth_values(video, tmp_path / "perhaps every seventh frame", ["1", "2", "3"])
