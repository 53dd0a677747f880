from dataclasses import replace

import numpy as np
import pytest

from tests.data import layout_writers
from ugg4d.data import Clip, Mixture, Source, write_clip
from ugg4d.data.mixture import sample_window_indices
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack

SIZE = (8, 8)


def make_blank_clip(length, rate=30):
    return Clip("", Stack.wrap(np.zeros((length, 6, 12, 3), np.uint8)), timestamps=np.arange(length) / rate)


def write_clips(root, valid_count, corrupt_count=0):
    for index in range(valid_count + corrupt_count):
        directory = write_clip(root / f"clip{index}", make_blank_clip(2))
        if index >= valid_count:
            (directory / "rgb/000001.jpg").write_bytes(b"damaged")
    return str(root)


@pytest.mark.parametrize(
    ("length", "fps", "spacing", "expected"),
    [
        (99, 10, 1, [0, 3, 6, 9]),
        (99, 8, 1, [0, 4, 7, 11]),
        (99, None, 1, [0, 1, 2, 3]),
        (99, 60, 2, [0, 2, 4, 6]),
        (2, 10, 1, [0, 0, 1, 1]),
    ],
)
def test_window_indices_are_evenly_spaced_at_fps(length, fps, spacing, expected):
    indices = sample_window_indices(np.random.default_rng(0), make_blank_clip(length), 4, fps, spacing)
    assert (indices - indices[0]).tolist() == expected


def test_window_start_covers_every_valid_index():
    rng = np.random.default_rng(0)
    assert {sample_window_indices(rng, make_blank_clip(6), 4, None)[0] for _ in range(50)} == {0, 1, 2}


def test_sample_depends_only_on_seed_and_index(tmp_path):
    sources = [Source(write_clips(tmp_path / "a", 3), 3), Source(write_clips(tmp_path / "b", 3), 1, patterns=("P1",))]

    def draw_samples(seed, indices):
        mixture = Mixture(sources, seed)
        windows = {index: mixture.draw(index, 1, SIZE) for index in indices}
        return {index: (w.source, w.clip.name, w.indices, len(w.patterns)) for index, w in windows.items()}

    first = draw_samples(0, range(100))
    assert draw_samples(0, [70, 3]) == {70: first[70], 3: first[3]}
    assert draw_samples(1, range(10)) != draw_samples(0, range(10))
    assert np.mean([source for source, *_ in first.values()]) == pytest.approx(0.25, abs=0.1)
    assert {(source, patterns) for source, *_, patterns in first.values()} == {(0, 5), (1, 1)}


def test_tartanair_windows_are_randomly_reversed(tmp_path):
    expected = layout_writers.write_tartanair(tmp_path)
    mixture = Mixture([Source(str(tmp_path))])
    windows = [mixture.draw(index, 3, layout_writers.SIZE) for index in range(6)]
    assert {window.indices for window in windows} == {(0, 1, 2), (2, 1, 0)}
    for window in windows:
        np.testing.assert_array_equal(window.clip.frames, expected.rgb[list(window.indices)])
        np.testing.assert_allclose(window.clip.c2w, expected.c2w[list(window.indices)], atol=1e-9)


def test_corrupt_clip_is_skipped_and_recorded(tmp_path):
    mixture = Mixture([Source(write_clips(tmp_path, 3, corrupt_count=1))])
    windows = [mixture.draw(index, 2, SIZE) for index in range(20)]
    assert {window.clip.name for window in windows} == {"clip0", "clip1", "clip2"}
    assert {message.split(":")[0] for window in windows for message in window.skipped} == {"cannot read clip3"}
    assert mixture.corrupt == [{3}]


def test_mostly_corrupt_dataset_raises(tmp_path):
    mixture = Mixture([Source(write_clips(tmp_path, 1, corrupt_count=3))])
    with pytest.raises(UserError, match="mostly corrupt"):
        [mixture.draw(index, 2, SIZE) for index in range(20)]


def test_procedural_source_renders_requested_size():
    window = Mixture([Source("procedural")], seed=2).draw(5, 2, (28, 14))
    assert window.clip.frames.shape == (2, 14, 28, 3)
    assert window.clip.intrinsics[0, 0, 0] == pytest.approx(window.clip.intrinsics[0, 1, 1])
    assert window.clip.depth[0].any()


@pytest.mark.parametrize("change", [{"weight": 0}, {"weight": -1}, {"weight": np.nan}, {"fps": 0}])
def test_invalid_weight_or_fps_raises(change):
    with pytest.raises(UserError):
        Mixture([replace(Source("procedural"), **change)])
