"""Sound and timestamps, from a source video to a generated one."""

from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.wall_scene import make_wall_scene
from ugg4d import Scene
from ugg4d.io.media.audio import read_audio

RATE, CLICK_SECONDS = 48_000, 1.25


def write_video_with_click(path, codec):
    """Write two seconds at 10 frames a second, silent but for one burst."""
    samples = np.zeros((1, 2 * RATE), np.float32)
    samples[0, round(CLICK_SECONDS * RATE) :][:2400] = 0.5 * np.sin(np.arange(2400) / 5)
    with av.open(path, "w") as container:
        video, audio = container.add_stream("libx264", 10, width=32, height=24), container.add_stream(codec, RATE)
        sound = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
        sound.sample_rate, sound.pts, sound.time_base = RATE, 0, Fraction(1, RATE)
        container.mux([*audio.encode(sound), *audio.encode(None)])
        for _ in range(20):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((24, 32, 3), np.uint8), "rgb24")))
        container.mux(video.encode(None))
    return path


def find_click(path):
    with av.open(path) as container:
        frames = [(frame.time, np.abs(frame.to_ndarray()[0]) > 0.1) for frame in container.decode(audio=0)]
    return next(time + loud.argmax() / RATE for time, loud in frames if loud.any()), frames[-1][0]


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.mov", "pcm_s16le"), ("a.mkv", "libopus")])
def test_generated_video_keeps_trimmed_sound_in_sync_and_uneven_timestamps(nano, tmp_path, name, codec):
    timestamps = np.array([1.0, 1.1, 1.3, 1.4])
    audio = read_audio(write_video_with_click(tmp_path / name, codec), timestamps)
    scene = replace(make_wall_scene(4, (32, 24), translation=0.1, timestamps=timestamps), audio=audio)
    views = nano.generate(Scene.load(scene.save(tmp_path / "result")), path="fixed").save(tmp_path / "views")
    click, end = find_click(views / "video.mp4")
    assert click == pytest.approx(CLICK_SECONDS - 1, abs=0.01) and end == pytest.approx(0.53, abs=0.05)
    with av.open(views / "video.mp4") as container:
        np.testing.assert_allclose([frame.time for frame in container.decode(video=0)], timestamps - 1, atol=1e-4)
    assert nano.generate(scene, frames=2).audio is None


def test_video_is_reconstructed_and_rendered_with_its_sound(nano, tmp_path):
    views = nano.generate(write_video_with_click(tmp_path / "a.mp4", "aac"), start=1.1, end=1.4, path="smooth")
    assert len(views) == 3
    assert find_click(views.save(tmp_path / "views") / "video.mp4")[0] == pytest.approx(0.15, abs=0.01)
