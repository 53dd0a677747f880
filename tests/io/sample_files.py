"""Small images, videos and camera files for testing the readers."""

from fractions import Fraction

import av
import cv2
import numpy as np
import PIL.Image
from scipy.spatial.transform import Rotation

INTRINSICS = np.array([[60.0, 0, 33], [0, 61, 23.5], [0, 0, 1]])


def make_image(seed=0, size=(64, 48)):
    """Return an image that is smooth enough to survive compression, asymmetric, and distinct for each `seed`."""
    coarse = np.random.default_rng(seed).integers(30, 226, (3, 3, 3), np.uint8)
    return cv2.resize(coarse, size, interpolation=cv2.INTER_LINEAR)


def compute_mean_error(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(float) - second).mean()


def write_images(directory, names, size=(64, 48)):
    directory.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(names):
        PIL.Image.fromarray(make_image(seed, size)).save(directory / name)
    return directory


def write_video(path, images, codec="libx264", pixel_format="yuv420p", *, milliseconds=None, prepare=None, **options):
    """Write RGB arrays or PyAV frames at 10 fps, or at the timestamps in `milliseconds`."""
    frames = [av.VideoFrame.from_ndarray(i, "rgb24") if isinstance(i, np.ndarray) else i for i in images]
    index_first = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    quiet = {"x265-params": "log-level=none"} if codec == "libx265" else {}
    with av.open(str(path), "w", options=index_first) as container:
        stream = container.add_stream(codec, 10, quiet | options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = frames[0].width, frames[0].height, pixel_format
        if milliseconds:
            encoder.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, frame in enumerate(frames):
            frame.pts = milliseconds[index] if milliseconds else index
            frame.time_base = Fraction(1, 1000 if milliseconds else 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_random_poses(count, seed=0):
    """Return camera-to-world matrices with random rotation and translation."""
    rng = np.random.default_rng(seed)
    c2w = np.tile(np.eye(4), (count, 1, 1))
    c2w[:, :3, :3] = Rotation.from_rotvec(rng.normal(size=(count, 3))).as_matrix()
    c2w[:, :3, 3] = rng.normal(size=(count, 3))
    return c2w


def format_tum(c2w, times):
    rows = np.column_stack([times, c2w[:, :3, 3], Rotation.from_matrix(c2w[:, :3, :3]).as_quat()])
    return format_table(rows)


def format_table(rows):
    return "".join(" ".join(map(repr, row)) + "\n" for row in np.asarray(rows).tolist())


def write_colmap(directory, c2w, names, camera="PINHOLE 64 48 60 61 33 23.5"):
    directory.mkdir(parents=True, exist_ok=True)
    lines = []
    for index, (w2c, name) in enumerate(zip(np.linalg.inv(c2w), names, strict=True), 1):
        pose = [*Rotation.from_matrix(w2c[:3, :3]).as_quat(scalar_first=True), *w2c[:3, 3]]
        keypoints = "1.5 2.5 -1 3.5 4.5 -1 5 6 -1 7 8 -1" if index % 2 else ""
        lines.append(f"{index} {' '.join(map(str, pose))} 1 {name}\n{keypoints}\n")
    (directory / "cameras.txt").write_text(f"# Camera list\n1 {camera}\n")
    (directory / "images.txt").write_text("# Image list\n" + "".join(lines), encoding="utf-8")
    (directory / "points3D.txt").write_text("")
    return directory


def make_transforms_record(c2w, names, **intrinsics):
    opengl = c2w * [1, -1, -1, 1]
    frames = [{"file_path": n, "transform_matrix": m.tolist()} for n, m in zip(names, opengl, strict=True)]
    return {**intrinsics, "frames": frames}
