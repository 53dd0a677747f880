from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ugg4d import Observation
from ugg4d.generation import rollout
from ugg4d.generation.scale import SceneScale
from ugg4d.geometry.poses import invert_poses, scale_translation
from ugg4d.geometry.viewport import Viewport
from ugg4d.model.config import SamplerSettings
from ugg4d.options import GenerateOptions
from ugg4d.progress import Progress


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(1, 200), st.sampled_from([3, 9, 50]), st.sets(st.integers(-1, 199), max_size=4))
def test_windows_cover_every_frame_and_each_continues_from_earlier_output(length, window, observed):
    has_frame, covered = np.isin(np.arange(length), [frame % length for frame in observed]), set()
    for frames, kept in rollout.plan_windows(has_frame, window):
        assert len(frames) <= window
        assert frames == sorted(set(frames))
        assert frames[0] in covered or not covered
        covered |= set(kept)
    assert covered == set(range(length))


def test_distant_last_frame_gets_strided_intermediate_targets():
    has_frame = np.isin(np.arange(99), [0, 98])
    kept = [kept for _, kept in rollout.plan_windows(has_frame, 50)]
    assert kept == [[0, 48, 96, 98], list(range(49)), list(range(48, 97)), [96, 97, 98]]


def test_windows_with_different_scales_and_origins_are_aligned(room, monkeypatch):
    contexts = []

    def build_ideal_window(model, inputs, options, *, index, scene_depth, fill_holes):
        frames, scale = inputs.timestamps.astype(int), 3.0**index
        contexts.append({int(frames[offset]): image for offset, image in inputs.frames.items()})
        c2w = scale_translation(invert_poses(room.c2w[frames[0]]) @ room.c2w[frames], scale)
        sample = SimpleNamespace(
            rgb=room.rgb[frames],
            depth=scale * room.depth[frames],
            c2w=c2w,
            intrinsics=room.intrinsics[frames],
        )
        viewport = Viewport.from_full_frame(inputs.image_size, inputs.image_size)
        return SimpleNamespace(
            observation=inputs,
            view=viewport,
            task="first",
            findings=[],
            settings=SamplerSettings(),
            draw_samples=lambda: iter([sample]),
        )

    monkeypatch.setattr(rollout, "Window", build_ideal_window)
    model = SimpleNamespace(config=SimpleNamespace(codec=SimpleNamespace(window=3), inference=None))
    observation = Observation({0: room.rgb[0]}, timestamps=np.arange(5))
    result = rollout.Rollout(model, observation, np.arange(5), SceneScale(), GenerateOptions(steps=1), Progress())
    assert [list(context) for context in contexts] == [[0], [2]]
    np.testing.assert_array_equal(contexts[1][2], room.rgb[2])
    np.testing.assert_allclose(result.c2w, invert_poses(room.c2w[0]) @ room.c2w, atol=1e-5)
    assert np.array([result.render_frame(frame, (192, 128)).depth for frame in range(5)]) == pytest.approx(
        room.depth, rel=1e-5
    )
