import errno
import io
import tempfile
import tracemalloc
import wave
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pytest

from tests.io.sample_files import compute_mean_error, make_image, write_video
from ugg4d.io import limits
from ugg4d.io.media.frame_source import read_frame_source
from ugg4d.options import InputOptions
from ugg4d.progress import Progress
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.threads import threaded_map

IMAGES = [make_image(seed) for seed in range(40)]


def find_image_indices(frames):
    """Return the index in IMAGES of each frame."""
    return [int(np.argmin([compute_mean_error(frame, image) for image in IMAGES])) for frame in frames]


def write_constant_video(path, yuv, bits=8, size=(64, 48), **tags):
    """Losslessly write one frame of the constant code values `yuv`, with the colour metadata `tags`."""
    pixels, dtype = ("yuv420p", np.uint8) if bits == 8 else ("yuv420p10le", np.uint16)
    frame = av.VideoFrame(*size, pixels)
    for plane, value in zip(frame.planes, yuv, strict=True):
        np.frombuffer(plane, dtype)[:] = round(value)

    def set_tags(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)

    return write_video(path, [frame], "ffv1", pixels, prepare=set_tags)


def to_yuv(rgb, red_weight, blue_weight):
    luma = np.dot([red_weight, 1 - red_weight - blue_weight, blue_weight], rgb)
    return np.array([luma, (rgb[2] - luma) / (2 - 2 * blue_weight), (rgb[0] - luma) / (2 - 2 * red_weight)])


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("a b é%d.mp4", "libx264", "yuv420p"),
        ("a.MOV", "libx265", "yuv420p10le"),
        ("a.mov", "prores_ks", "yuv422p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.mkv", "libsvtav1", "yuv420p"),
        ("a.avi", "libx264", "yuv420p"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.ts", "libx264", "yuv420p"),
        ("a.h264", "libx264", "yuv420p"),
    ],
)
def test_codecs_and_containers_give_the_same_frames_and_times(tmp_path, name, codec, pixels):
    path = write_video(tmp_path / name, IMAGES[:6], codec, pixels, crf="12")
    frame_source = read_frame_source(path)
    assert compute_mean_error(frame_source.frames[:], np.stack(IMAGES[:6])) < 4
    np.testing.assert_allclose(frame_source.timestamps, np.arange(6) / 10)
    assert compute_mean_error(np.array(PIL.Image.open(io.BytesIO(frame_source.frames.read_jpeg(-1)))), IMAGES[5]) < 5


def test_gif_keeps_its_colours_and_delays(tmp_path):
    first, *rest = stored = [PIL.Image.fromarray(make_image(seed, (63, 47))).quantize() for seed in range(3)]
    first.save(tmp_path / "a.gif", append_images=rest, save_all=True, duration=[50, 200, 100])
    frame_source = read_frame_source(tmp_path / "a.gif")
    np.testing.assert_array_equal(frame_source.frames, [np.array(image.convert("RGB")) for image in stored])
    np.testing.assert_allclose(frame_source.timestamps, [0, 0.05, 0.25])


@pytest.mark.parametrize("size", [(65, 47), (3840, 2160)])
def test_odd_sizes_and_4k_are_kept(tmp_path, size):
    def tag_as_bt601(stream):  # the matrix that PyAV encodes with
        stream.codec_context.colorspace = 6

    codec = "libvpx-vp9" if size[0] % 2 else "mpeg4"
    path = write_video(tmp_path / "a.mkv", [make_image(0, size)], codec, prepare=tag_as_bt601)
    frame_source = read_frame_source(path)
    assert compute_mean_error(frame_source.frames[0][::9, ::9], make_image(0, size)[::9, ::9]) < 4
    assert frame_source.size == size
    assert frame_source.frames.get_reduced((400, 200)).image_size == (size if size[0] % 2 else (480, 270))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_tags_are_applied(tmp_path, degrees, mirrored):
    # Players rotate the stored image anticlockwise, then mirror it.
    stored = np.rot90(IMAGES[0][:, ::-1] if mirrored else IMAGES[0], -degrees // 90).copy()
    path = write_video(tmp_path / "a.mp4", [stored], prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    assert compute_mean_error(read_frame_source(path).frames[0], IMAGES[0]) < 5


def test_anamorphic_pixels_become_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    path = write_video(tmp_path / "a.mp4", [make_image(0, (48, 48))], prepare=widen)
    assert compute_mean_error(read_frame_source(path).frames[0], IMAGES[0]) < 5


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(("matrix", "weights"), [(1, (0.2126, 0.0722)), (6, (0.299, 0.114))])
def test_colour_matrix_and_range_are_applied(tmp_path, matrix, weights, full_range):
    rgb = np.array([230, 40, 20])
    span, offset = ([255] * 3, [0, 128, 128]) if full_range else ([219, 224, 224], [16, 128, 128])
    yuv = to_yuv(rgb / 255, *weights) * span + offset
    path = write_constant_video(tmp_path / "a.mkv", yuv, colorspace=matrix, color_range=1 + full_range)
    np.testing.assert_allclose(read_frame_source(path).frames[0][9, 9], rgb, atol=3)


@pytest.mark.parametrize(
    ("size", "tags", "weights"),
    [
        ((1280, 536), {}, (0.2126, 0.0722)),
        ((720, 960), {}, (0.2126, 0.0722)),
        ((720, 576), {}, (0.299, 0.114)),
        ((1280, 720), {"colorspace": 6}, (0.299, 0.114)),
    ],
)
def test_untagged_video_is_bt709_only_in_high_definition(tmp_path, size, tags, weights):
    rgb = np.array([230, 40, 20])
    yuv = to_yuv(rgb / 255, *weights) * [219, 224, 224] + [16, 128, 128]
    path = write_constant_video(tmp_path / "a.mkv", yuv, size=size, **tags)
    np.testing.assert_allclose(read_frame_source(path).frames[0][9, 9], rgb, atol=3)


def test_video_that_is_tagged_as_stereo_is_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", IMAGES[:1], **{"x264-params": "frame-packing=3"})
    with pytest.raises(UserError, match=r"a\.mp4 is side-by-side stereo"):
        read_frame_source(path)


@pytest.mark.parametrize("transfer", ["pq", "hlg"])
def test_tone_mapped_hdr_matches_sdr_original(tmp_path, transfer):
    def round_trip(linear_bt709):
        to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
        nits = 203 * np.dot(to_bt2020, linear_bt709)
        if transfer == "pq":
            power = (nits / 10_000) ** (2610 / 16384)
            signal = ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)
        else:
            scene = nits / 1000 * np.dot([0.2627, 0.678, 0.0593], nits / 1000) ** (-0.2 / 1.2)
            upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
            signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
        yuv = to_yuv(signal, 0.2627, 0.0593) * [876, 896, 896] + [64, 512, 512]
        tags = {"color_trc": 16 if transfer == "pq" else 18, "color_primaries": 9, "colorspace": 9}
        return read_frame_source(write_constant_video(tmp_path / "a.mkv", yuv, 10, color_range=1, **tags)).frames[0][
            9, 9
        ]

    for srgb in ([190, 80, 50], [118, 118, 118], [20, 20, 20]):
        np.testing.assert_allclose(round_trip(((np.array(srgb) / 255 + 0.055) / 1.055) ** 2.4), srgb, atol=3)
    assert 225 < round_trip(np.ones(3))[0] < round_trip(np.full(3, 2))[0] < round_trip(np.full(3, 4))[0] < 255


def test_variable_frame_rate_keeps_timestamps(tmp_path):
    milliseconds = [500, 520, 600, 610, 1400, 1433]
    path = write_video(tmp_path / "a.mp4", IMAGES[:6], milliseconds=milliseconds)
    np.testing.assert_allclose(read_frame_source(path).timestamps, [0, 0.02, 0.1, 0.11, 0.9, 0.933], atol=1e-6)
    assert find_image_indices(read_frame_source(path, InputOptions(fps=10)).frames) == [0, 2, 4]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_time_range_and_fps_select_frames(tmp_path, name):
    path = write_video(tmp_path / name, IMAGES, g="8", **{"x264-params": "scenecut=0:open-gop=1"})
    for options, expected in [
        (InputOptions(start=2.3, end=2.7), [23, 24, 25, 26]),
        (InputOptions(start=3.1, fps=2.5), [31, 35, 39]),
        (InputOptions(end=0.25, fps=60), [0, 1, 2]),
    ]:
        frame_source = read_frame_source(path, options)
        assert find_image_indices(frame_source.frames) == frame_source.input_indices.tolist() == expected
        np.testing.assert_allclose(frame_source.timestamps, np.divide(expected, 10))
        assert frame_source.input_count == 40
    with pytest.raises(UserError, match=r"its last is at 3\.90 s"):
        read_frame_source(path, InputOptions(start=5))


@pytest.mark.parametrize("fraction", [0.02, 0.6, 0.97])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.mov", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")]
)
def test_truncated_video_is_rejected(tmp_path, name, codec, fraction):
    noise = np.random.default_rng(0).integers(0, 256, (30, 48, 64, 3), np.uint8)
    path = write_video(tmp_path / name, list(noise), codec)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(UserError, match="truncated"):
        read_frame_source(path)


def test_truncated_gif_is_rejected(tmp_path):
    path = write_video(tmp_path / "a.gif", IMAGES[:10], "gif", "rgb8")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match="truncated"):
        read_frame_source(path)


def test_intact_part_of_truncated_video_is_readable(tmp_path):
    path = write_video(tmp_path / "a.mp4", IMAGES)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    with pytest.raises(UserError, match="--end") as raised:
        read_frame_source(path)
    end = float(str(raised.value).partition("--end ")[2].split()[0])
    assert find_image_indices(read_frame_source(path, InputOptions(end=end)).frames) == list(range(round(end * 10)))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("still_first", [False, True])
def test_motion_photo_uses_video_track_not_still(tmp_path, name, still_first):
    tracks = [IMAGES[:12], [make_image(99, (256, 192))]][:: -1 if still_first else 1]
    with av.open(str(tmp_path / name), "w") as container:
        streams = [container.add_stream("libx264", 10) for _ in tracks]
        for stream, images in zip(streams, tracks, strict=True):
            stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        for stream, images in zip(streams, tracks, strict=True):
            for image in images:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            container.mux(stream.encode())
    assert find_image_indices(read_frame_source(tmp_path / name).frames) == list(range(12))


def test_non_utf8_metadata_is_ignored(tmp_path):
    path = write_video(tmp_path / "a.mp4", IMAGES[:3])
    data = path.read_bytes()
    assert b"VideoHandler" in data
    path.write_bytes(data.replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert find_image_indices(read_frame_source(path).frames) == [0, 1, 2]


def test_non_video_file_is_rejected(tmp_path):
    write_video(tmp_path / "other.mp4", IMAGES[:2])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.txt").write_text("FFmpeg can draw this as a video.\n" * 100)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with wave.open(str(tmp_path / "sound.wav"), "w") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    causes = {"empty.mp4": "is empty", "missing.mp4": "does not exist"}
    for name in ("empty.mp4", "missing.mp4", "notes.txt", "list.mp4", "sound.wav"):
        with pytest.raises(UserError, match=f"{name}.*{causes.get(name, 'not a video')}"):
            read_frame_source(tmp_path / name)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_frame_limit_applies_after_selection(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_FRAMES", 10)
    path = write_video(tmp_path / name, IMAGES[:12])
    with pytest.raises(UserError, match=r"12 frames and the limit is 10.*--fps"):
        read_frame_source(path)
    assert len(read_frame_source(path, InputOptions(fps=5))) == 6


def test_frames_are_disk_backed_and_thread_safe(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (400, 48, 64, 3), np.uint8)
    path = write_video(tmp_path / "a.mkv", list(noise), "ffv1", "bgr0")
    read_frame_source(path, InputOptions(end=0.1))
    tracemalloc.start()
    frames = read_frame_source(path).frames
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < noise.nbytes / 3
    np.testing.assert_array_equal(list(threaded_map(frames.__getitem__, range(400))), noise)


def test_interrupt_or_full_disk_stops_decoding_cleanly(tmp_path, monkeypatch):
    def interrupt(stage, done, total):
        if done == 3:
            raise KeyboardInterrupt

    class FullFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    path = write_video(tmp_path / "a.mp4", IMAGES)
    with pytest.raises(KeyboardInterrupt):
        read_frame_source(path, progress=Progress(interrupt))
    monkeypatch.setattr(tempfile, "TemporaryFile", FullFile)
    with pytest.raises(UserError, match=r"no space for the video's frames.*TMPDIR"):
        read_frame_source(path)
