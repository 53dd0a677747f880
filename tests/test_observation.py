import numpy as np
import pytest
import torch

from ugg4d import Observation, UserError
from ugg4d.geometry.distortion import Distortion
from ugg4d.io.undistort import undistort_observation
from ugg4d.runtime.stack import DiskBackedStack, Stack
from ugg4d.runtime.subsampling import find_nearest_known

FRAMES = np.random.default_rng(0).integers(0, 256, (3, 6, 8, 3), np.uint8)


@pytest.mark.parametrize(
    "frames",
    [
        list(FRAMES),
        FRAMES / 255,
        torch.from_numpy(FRAMES).permute(0, 3, 1, 2) / 255,
        DiskBackedStack.from_iterable(FRAMES),
    ],
)
def test_all_frame_formats_convert_to_same_array(frames):
    np.testing.assert_array_equal(Observation(frames).frames.stack, FRAMES)


def test_take_reindexes_partial_inputs():
    observation = Observation({0: FRAMES[0], 4: FRAMES[1]}, c2w={4: np.eye(4)}, intrinsics=np.eye(3), length=6)
    subset = observation.take([4, 5, 0])
    assert subset.has_frame.tolist() == [True, False, True]
    assert subset.has_pose.tolist() == [True, False, False]
    assert subset.has_intrinsics.all()
    np.testing.assert_array_equal(subset.frames[0], FRAMES[1])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"frames": FRAMES, "c2w": [np.eye(4)] * 2}, "3 frames, 2 poses"),
        ({"frames": [FRAMES[0], FRAMES[1, :4]], "intrinsics": np.eye(3)}, "differ in size"),
        ({"frames": FRAMES.astype(float)}, "from 0 to 1"),
        ({"frames": {5: FRAMES[0]}, "length": 3}, "frame 5 is outside"),
        ({"c2w": [np.diag([2.0, 2, 2, 1])]}, "not a rotation"),
        ({"intrinsics": -np.eye(3)}, "positive focal"),
    ],
)
def test_invalid_arguments_are_named_in_error(arguments, expected):
    with pytest.raises(UserError, match=expected):
        Observation(**arguments)


def test_mixed_size_frames_keep_camera_metadata():
    distortion = Distortion("SIMPLE_RADIAL", (0.1,))
    frames = [FRAMES[0], FRAMES[1].swapaxes(0, 1), FRAMES[2, :4]]
    observation = Observation(frames, focal_hints=[9, np.nan, 7], lens_names=["a", None, "b"], is_video=True)
    subset = undistort_observation(
        observation, [None, distortion, None], np.tile(np.diag([8.0, 8, 1]), (3, 1, 1))
    ).take([2, 1])
    assert subset.image_sizes.tolist() == [[8, 4], [6, 8]] and subset.image_size == (8, 4)
    assert (subset.lens_names, subset.distortion, subset.is_video, subset.findings) == (
        ("b", None),
        (None, distortion),
        True,
        (),
    )
    np.testing.assert_array_equal(subset.focal_hints, [7, np.nan])
    with pytest.raises(UserError, match="one at a time"):
        np.asarray(subset.frames.stack)


def test_image_sizes_read_each_frame_at_most_once():
    reads = []
    observation = Observation(Stack(3, lambda index: reads.append(index) or FRAMES[index]))
    assert observation.image_sizes.tolist() == observation.take([2, 1, 0]).image_sizes.tolist() == [[8, 6]] * 3
    assert reads == [0, 1, 2]


def test_frames_are_copied_from_caller_buffer():
    buffer = FRAMES.copy()
    observation = Observation(buffer)
    buffer[:] = 0
    np.testing.assert_array_equal(observation.frames.stack, FRAMES)


def test_nearest_known_index_prefers_earlier_in_tie():
    assert find_nearest_known(np.array([0, 1, 0, 1, 0, 0, 1, 0], bool)).tolist() == [1, 1, 1, 3, 3, 6, 6, 6]


@pytest.mark.parametrize("index", [1, -1, np.s_[::2], [2, 0], np.s_[1, 2:4], np.s_[:, 0, 1]])
def test_disk_backed_stack_indexes_like_array(index):
    np.testing.assert_array_equal(DiskBackedStack.from_iterable(FRAMES)[index], FRAMES[index])
