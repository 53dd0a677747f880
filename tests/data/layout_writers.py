"""Write a procedural clip in each dataset's native layout. Every writer returns the ground-truth clip."""

import json
import struct
import zipfile
import zlib
from dataclasses import replace
from functools import cache

import av
import cv2
import lz4.block
import numpy as np
import OpenEXR
from scipy.spatial.transform import Rotation

from ugg4d.data.procedural import procedural_clip
from ugg4d.geometry.poses import invert_poses, make_poses
from ugg4d.geometry.projection import make_pixel_centres

SIZE, FRAME_COUNT = (128, 96), 3
OPENGL = np.diag([1, -1, -1, 1])
WORLD = make_poses(Rotation.from_rotvec([0.3, -0.8, 0.5]).as_matrix(), np.array([1.0, -2, 3]))


@cache
def render_clip(fx=100.0, fy=100.0, cx=64.0, cy=48.0):
    intrinsics = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    clip = procedural_clip(4, frames=FRAME_COUNT, size=SIZE, camera="walk", moving=0, intrinsics=intrinsics, amount=0.2)
    return replace(clip, c2w=WORLD @ clip.c2w)


def render_vga_clip(fx, fy, cx, cy):
    """Take the intrinsics of a 640 x 480 camera whose pixel centres are at integer coordinates."""
    return render_clip(fx / 5, fy / 5, (cx + 0.5) / 5, (cy + 0.5) / 5)


def distort_clip(clip, coefficients, fisheye=False):
    intrinsics, pixels = clip.intrinsics[0], make_pixel_centres(SIZE).reshape(-1, 1, 2).astype(float)
    ideal = (cv2.fisheye if fisheye else cv2).undistortPoints(pixels, intrinsics, np.array(coefficients), P=intrinsics)
    coordinates = (ideal.reshape(SIZE[1], SIZE[0], 2) - 0.5).astype(np.float32)
    rgb = np.stack([cv2.remap(frame, coordinates, None, cv2.INTER_CUBIC) for frame in clip.rgb])
    return replace(
        clip, rgb=rgb, depth=np.stack([cv2.remap(d, coordinates, None, cv2.INTER_NEAREST) for d in clip.depth])
    )


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif path.suffix == ".json":
        path.write_text(json.dumps(content, default=np.ndarray.tolist))
    elif isinstance(content, str):
        path.write_text(content)
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        pixels = content[..., ::-1] if content.ndim == 3 else content.round().astype(np.uint16)
        cv2.imwrite(str(path), pixels, [cv2.IMWRITE_JPEG_QUALITY, 100] if path.suffix == ".jpg" else [])


def write_files(directory, pattern, items, start=0):
    for index, item in enumerate(items, start):
        write_file(directory / pattern.format(index), item)


def write_video(path, frames, rate=30):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate, {"crf": "4", "preset": "ultrafast", "g": "10"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = *frames[0].shape[:2], "yuv444p"
        for frame in [*(av.VideoFrame.from_ndarray(np.ascontiguousarray(f), "rgb24") for f in frames), None]:
            container.mux(stream.encode(frame))


def format_line(*values):
    return " ".join(str(number) for value in values for number in np.ravel(value)) + "\n"


def to_quaternion(pose):
    return Rotation.from_matrix(pose[:3, :3]).as_quat()


def insert_filler_frames(frames, step):
    """Return a longer video that has `frames` at every `step`-th index."""
    return [frame if offset == 0 else 255 - frame for frame in frames for offset in range(step)]


def write_realestate10k(root, as_video=False):
    clip, times = render_clip(), [100_000, 200_000, 300_000]
    rows = (
        format_line(t, 100 / 128, 100 / 96, 0.5, 0.5, 0, 0, w2c[:3])
        for t, w2c in zip(times, invert_poses(clip.c2w), strict=True)
    )
    write_file(root / "test/0123456789abcdef.txt", "https://www.youtube.com/watch?v=abc-123\n" + "".join(rows))
    if as_video:
        write_video(root / "videos/abc-123.mp4", insert_filler_frames([clip.rgb[2], *clip.rgb], 3))
    for time, frame in [] if as_video else zip(times, clip.rgb, strict=True):
        write_file(root / f"test/0123456789abcdef/{time}.png", frame)
    return replace(clip, depth=None)


def write_dl3dv(root):
    clip, directory = render_clip(cx=66.0), root / "1K" / ("ab" * 32)
    write_files(directory, "images_8/frame_{:05d}.png", distort_clip(clip, (0.15, -0.02, 0.004, 0)).rgb, 1)
    poses = [*clip.c2w, WORLD]
    frames = [
        {"file_path": f"images/frame_{n + 1:05d}.png", "transform_matrix": poses[n] @ OPENGL} for n in (2, 3, 0, 1)
    ]
    intrinsics = {"fl_x": 800, "fl_y": 800, "cx": 528, "cy": 384, "k1": 0.15, "k2": -0.02, "p1": 0.004, "p2": 0}
    write_file(
        directory / "transforms.json", {"w": 1024, "h": 768, "camera_model": "OPENCV", "frames": frames, **intrinsics}
    )
    return replace(clip, depth=None)


def add_sky(clip, stored):
    """Return `clip` with unknown depth in its top rows, and the depth with the value `stored` in those rows."""
    expected_depth, depth = clip.depth.copy(), clip.depth.copy()
    expected_depth[:, :30], depth[:, :30] = 0, stored
    return replace(clip, depth=expected_depth), depth


def write_tartanair(root):
    (clip, depth), directory = add_sky(render_clip(64.0, 64.0), 10_000), root / "office/Easy/P000"
    write_files(directory, "image_left/{:06d}_left.png", clip.rgb)
    write_files(directory, "depth_left/{:06d}_left_depth.npy", depth)
    forward_right_down = clip.c2w[..., [2, 0, 1, 3]]
    write_file(
        directory / "pose_left.txt",
        "".join(format_line(pose[:3, 3], to_quaternion(pose)) for pose in forward_right_down),
    )
    return clip


def write_vkitti2(root):
    (clip, depth), directory = add_sky(render_clip(), 655.35), root / "Scene01/clone"
    write_files(directory, "frames/rgb/Camera_1/rgb_{:05d}.jpg", clip.rgb)
    write_files(directory, "frames/depth/Camera_1/depth_{:05d}.png", depth * 100)
    rows = [(frame, camera) for frame in range(FRAME_COUNT) for camera in (0, 1)]
    poses = "".join(format_line(f, camera, invert_poses(clip.c2w[f]) if camera else np.eye(4)) for f, camera in rows)
    write_file(
        directory / "extrinsic.txt",
        "frame cameraID r1,1 r1,2 r1,3 t1 r2,1 r2,2 r2,3 t2 r3,1 r3,2 r3,3 t3 0 0 0 1\n" + poses,
    )
    pinholes = "".join(format_line(*row, 100, 100, 63.5, 47.5) for row in rows)
    write_file(directory / "intrinsic.txt", "frame cameraID K[0,0] K[1,1] K[0,2] K[1,2]\n" + pinholes)
    return clip


def write_pointodyssey(root):
    clip, directory = render_clip(), root / "train/dancing"
    write_files(directory, "rgbs/rgb_{:05d}.jpg", clip.rgb)
    write_files(directory, "depths/depth_{:05d}.png", clip.depth / 1000 * 65535)
    np.savez(directory / "anno.npz", intrinsics=clip.intrinsics, extrinsics=invert_poses(clip.c2w))
    write_video(root / "train/dancing.mp4", clip.rgb)
    return clip


def write_omniworld(root):
    (clip, depth), directory, metres = add_sky(render_clip(), 1e9), root / "annotations/OmniWorld-Game/0a1b", 20.0
    units = depth / metres
    write_files(directory, "color/{:06d}.png", [*clip.rgb, clip.rgb[0]], 7)
    write_files(directory, "depth/{:06d}.png", np.minimum(1000 * units / (250 + 999 * units), 1) * 65535, 7)
    write_file(directory / "split_info.json", {"split": [[0, 1], [7, 8, 9, 10]]})
    w2c = invert_poses(np.stack([*clip.c2w, WORLD]))
    poses = {"quats": [to_quaternion(pose)[[3, 0, 1, 2]] for pose in w2c], "trans": w2c[:, :3, 3] / metres}
    write_file(
        directory / "camera/split_1.json", {"focals": [100] * 4, "cx": 64, "cy": 48, "invalid_frame": [3], **poses}
    )
    write_file(directory / "fps.txt", "FPS: 24.0\n")
    write_file(root / "metadata/omniworld_game_metadata.csv", f"UID,FPS,Metric Scale\nffff,24,3\n0a1b,24,{metres}\n")
    return clip


def write_spatialvid(root):
    clip, directory = render_clip(), root / "annotations/group_0001/id"
    write_video(root / "videos/group_0001/id.mp4", insert_filler_frames(clip.rgb, 6))
    write_file(directory / "indexes.txt", "# total 3 indexes\n0 0\n1 6\n2 12\n")
    write_file(
        directory / "poses.npy", np.array([[*pose[:3, 3], *to_quaternion(pose)] for pose in invert_poses(clip.c2w)])
    )
    write_file(directory / "intrinsics.npy", np.tile([100 / 128, 100 / 96, 0.5, 0.5], (FRAME_COUNT, 1)))
    (root / "depths/group_0001").mkdir(parents=True)
    with zipfile.ZipFile(root / "depths/group_0001/id.zip", "w") as archive:
        for number, depth in enumerate(clip.depth):
            OpenEXR.File({}, {"Z": (1 / depth).astype(np.float16)}).write(str(root / "one.exr"))
            archive.write(root / "one.exr", f"{number:05d}.exr")
    return clip


def write_scannetpp_dslr(root):
    clip, directory, coefficients = render_clip(), root / "data/0a5c/dslr", (0.02, -0.01, 0.0, 0.0)
    distorted_clip = distort_clip(clip, coefficients, fisheye=True)
    write_files(directory, "resized_images/DSC{:05d}.png", [*distorted_clip.rgb, distorted_clip.rgb[0]])
    write_files(directory, "render_depth/DSC{:05d}.png", distorted_clip.depth * 1000)
    names, w2c = [f"DSC{n:05d}.png" for n in range(4)], invert_poses(np.stack([*clip.c2w, WORLD]))
    write_file(directory / "colmap/cameras.txt", format_line(1, "OPENCV_FISHEYE", SIZE, 100, 100, 64, 48, coefficients))
    rows = (
        format_line(n + 1, to_quaternion(w2c[n])[[3, 0, 1, 2]], w2c[n, :3, 3], 1, names[n]) + "\n" for n in (3, 1, 0, 2)
    )
    write_file(directory / "colmap/images.txt", "".join(rows))
    write_file(
        directory / "nerfstudio/transforms.json", {"frames": [{"file_path": n, "is_bad": n == names[3]} for n in names]}
    )
    return clip


def write_scannetpp_undistorted(root):
    clip, directory = render_clip(), root / "data/0a5c/dslr"
    write_files(directory, "resized_undistorted_images/DSC{:05d}.jpg", clip.rgb)
    converted = (clip.c2w @ OPENGL)[:, [1, 0, 2, 3]] * np.array([1, 1, -1, 1])[:, None]
    frames = [{"file_path": f"DSC{n:05d}.jpg", "transform_matrix": pose} for n, pose in enumerate([*converted, WORLD])]
    record = {"w": 128, "h": 96, "fl_x": 100, "fl_y": 100, "cx": 64, "cy": 48, "camera_model": "PINHOLE"}
    write_file(
        directory / "nerfstudio/transforms_undistorted.json", record | {"frames": frames[:3], "test_frames": frames[3:]}
    )
    return replace(clip, depth=None)


def write_scannetpp_iphone(root, packing):
    clip, directory = render_clip(), root / "data/0a5c/iphone"
    write_video(directory / "rgb.mkv", clip.rgb, 60)
    intrinsics = [[100, 0, 63.5], [0, 100, 47.5], [0, 0, 1]]
    rows = {
        f"frame_{n:06d}": {"pose": np.eye(4), "aligned_pose": c2w, "intrinsic": intrinsics}
        for n, c2w in enumerate(clip.c2w)
    }
    write_file(directory / "pose_intrinsic_imu.json", rows)
    depth = clip.depth.repeat(2, 1).repeat(2, 2)
    if packing == "stream":
        write_file(directory / "depth.bin", zlib.compress(depth.tobytes(), 1, wbits=-15))
    else:
        records = [lz4.block.compress((d * 1000).round().astype("<u2").tobytes(), store_size=False) for d in depth]
        records[1] = zlib.compress(depth[1].tobytes(), 1, wbits=-15)
        write_file(directory / "depth.bin", b"".join(struct.pack("<I", len(record)) + record for record in records))
    return clip


def write_seven_scenes(root):
    clip, directory = render_vga_clip(525, 525, 320, 240), root / "chess/seq-01"
    to_colour = make_poses(
        Rotation.from_rotvec([0.00816, -0.00789, -0.00271]).as_matrix(), np.array([-0.0256, 0, 0.002])
    )
    intrinsics = render_vga_clip(585, 585, 320, 240).intrinsics
    sensor = procedural_clip(
        4, size=SIZE, moving=0, c2w=invert_poses(WORLD) @ clip.c2w @ to_colour, intrinsics=intrinsics
    )
    raw = sensor.depth * 1000
    raw[:, :4] = 65535
    write_files(directory, "frame-{:06d}.color.png", clip.rgb)
    write_files(directory, "frame-{:06d}.depth.png", raw)
    write_files(directory, "frame-{:06d}.pose.txt", ["".join(format_line(row) for row in pose) for pose in clip.c2w])
    return clip


def write_sintel(root):
    clip, directory, tag = render_clip(), root / "training", struct.pack("<f", 202021.25)
    write_files(directory, "final/alley_1/frame_{:04d}.png", clip.rgb, 1)
    write_files(directory, "clean/alley_1/frame_{:04d}.png", 255 - clip.rgb, 1)
    write_files(
        directory,
        "depth/alley_1/frame_{:04d}.dpt",
        [tag + struct.pack("<ii", *SIZE) + d.tobytes() for d in clip.depth],
        1,
    )
    intrinsics = np.array([[100, 0, 63.5], [0, 100, 47.5], [0, 0, 1]])
    cameras = [tag + intrinsics.tobytes() + w2c[:3].tobytes() for w2c in invert_poses(clip.c2w)]
    write_files(directory, "camdata_left/alley_1/frame_{:04d}.cam", cameras, 1)
    return clip


def _write_rgbd(directory, clip, poses):
    """Also write a last colour frame without depth, and an unmatched depth map before the first."""
    times = 1305031245.5 + 0.1 * np.arange(4)
    streams = {"rgb": (times, [*clip.rgb, clip.rgb[0]]), "depth": (times - 0.09, 5000 * clip.depth[[2, 0, 1, 2]])}
    for name, (stamps, images) in streams.items():
        for stamp, image in zip(stamps, images, strict=True):
            write_file(directory / f"{name}/{stamp:.6f}.png", image)
        write_file(
            directory / f"{name}.txt",
            "# timestamp filename\n" + "".join(f"{t:.6f} {name}/{t:.6f}.png\n" for t in stamps),
        )
    rows = [
        format_line(f"{time + lag:.4f}", pose[:3, 3] + lag, to_quaternion(pose))
        for time, pose in zip(times, [*poses, WORLD], strict=True)
        for lag in (-0.004, 0.006)
    ]
    write_file(directory / "groundtruth.txt", "# timestamp tx ty tz qx qy qz qw\n" + "".join(rows))


def write_tum(root):
    clip = render_vga_clip(517.3, 516.5, 318.6, 255.3)
    _write_rgbd(
        root / "rgbd_dataset_freiburg1_xyz", distort_clip(clip, (0.2624, -0.9531, -0.0054, 0.0026, 1.1633)), clip.c2w
    )
    return clip


def write_bonn(root):
    clip = render_vga_clip(542.822841, 542.576870, 315.593520, 237.756098)
    axes = np.array([[-1, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
    block = Rotation.from_matrix([[1.0157, 0.1828, -0.2389], [0.0009, -0.8431, -0.6413], [-0.3009, 0.6147, -0.8085]])
    marker = axes @ clip.c2w @ invert_poses(make_poses(block.as_matrix(), np.array([0.0113, -0.0098, 0.0111]))) @ axes
    _write_rgbd(root / "rgbd_bonn_balloon2", distort_clip(clip, (0.039903, -0.099343, -0.00073, -0.000144)), marker)
    return clip


def write_kitti(root):
    clip, day, drive = render_clip(), root / "2011_09_26", "2011_09_26_drive_0002_sync"
    write_files(day / drive, "image_02/data/{:010d}.png", [255 - clip.rgb[0], *clip.rgb], 4)
    write_files(root / "val" / drive, "proj_depth/groundtruth/image_02/{:010d}.png", clip.depth * 256, 5)
    rotations = Rotation.from_rotvec([[0.01, 0.02, 0], [1.2, -1.2, 1.2], [0, 0.01, -0.01]]).as_matrix()
    steps = make_poses(rotations, np.array([[-0.8, 0.3, -0.8], [0, -0.07, -0.27], [0.06, 0, 0]]))
    for name, step in zip(("imu_to_velo", "velo_to_cam"), steps, strict=False):
        write_file(
            day / f"calib_{name}.txt",
            f"calib_time: 25-May-2012 16:47:16\nR: {format_line(step[:3, :3])}T: {format_line(step[:3, 3])}",
        )
    write_file(
        day / "calib_cam_to_cam.txt",
        f"R_rect_00: {format_line(rotations[2])}P_rect_02: 100 0 63.5 6 0 100 47.5 0 0 0 1 0\n",
    )
    imu = clip.c2w @ steps[2] @ steps[1] @ steps[0]
    for number, pose in enumerate(imu, 5):
        east, north, up = pose[:3, 3] - imu[0, :3, 3]
        position = (49 + np.degrees(north / 6378137), 8 + np.degrees(east / 6378137 / np.cos(np.radians(49))), 110 + up)
        yaw, pitch, roll = Rotation.from_matrix(pose[:3, :3]).as_euler("ZYX")
        write_file(day / drive / f"oxts/data/{number:010d}.txt", format_line(position, roll, pitch, yaw, np.zeros(24)))
    return replace(clip, c2w=make_poses(np.eye(3), -imu[0, :3, 3]) @ clip.c2w)
