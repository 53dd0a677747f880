"""Export a Blender match-move: images, geometry and camera as data, and a fixed script that builds the scene."""

import json
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ugg4d.exports.holdout import slice_matte
from ugg4d.exports.summary import ExportSummary
from ugg4d.fusion.point_cloud import fuse_static_cloud
from ugg4d.fusion.view_selection import estimate_scene_depth
from ugg4d.geometry.poses import OPENCV_TO_OPENGL, transform_points
from ugg4d.geometry.viewport import Viewport, resize_image
from ugg4d.io.colour import SRGB_TO_LINEAR
from ugg4d.io.media.frame_files import encode_frame, encode_png, format_frame_name, write_frame_files
from ugg4d.io.media.images import encode_jpeg
from ugg4d.io.media.mp4 import compute_frame_rate
from ugg4d.progress import Progress
from ugg4d.registration.ground_plane import compute_levelling_transform
from ugg4d.runtime.array_types import Image, Pose, Size
from ugg4d.runtime.subsampling import sample_uniform_frames
from ugg4d.scene_data import SceneData
from ugg4d.tracking.grid import track_moving_grid

_MAX_EMPTIES = 64
_LEVEL_TO_BLENDER = np.array([[1.0, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0], [0, 0, 0, 1]])


def write_blender(
    directory: Path, scene: SceneData, shot: Sequence[int], faces: int | None, tracks: bool, progress: Progress
) -> ExportSummary:
    """Write a timeline of the whole shot, with keyframes on the frames in `shot`. `faces` and `tracks` are extras."""
    shot_index = int(scene.frame_shots[shot[0]])
    all_frames, keyed_frames, warnings = scene.shot(shot_index), set(shot), []
    timeline = dict(enumerate(all_frames, all_frames[0]))
    size = Counter(scene.camera(frame).size for frame in all_frames).most_common(1)[0][0]
    to_blender = _LEVEL_TO_BLENDER @ compute_levelling_transform(scene, shot)
    # Blender's 32-bit floats would round a distant origin's coordinates.
    to_blender[:2, 3] -= (to_blender @ scene.c2w[shot[0]])[:2, 3]
    cloud = fuse_static_cloud(scene, shot)
    if scene.ground[shot_index] is None:
        heights = transform_points(to_blender, cloud.points if len(cloud) else scene.c2w[shot, :3, 3])[:, 2]
        to_blender[2, 3] -= np.quantile(heights, 0.02)
        warnings.append("no ground was found, so height 0 is at the bottom of the point cloud")

    if faces is None:
        summary = ExportSummary(cameras=len(shot), points=len(cloud), warnings=tuple(warnings))
        colours = np.pad(SRGB_TO_LINEAR[cloud.colours], ((0, 0), (0, 1)), constant_values=1)
        arrays = {"vertices": transform_points(to_blender, cloud.points), "colours": colours}
    else:
        from ugg4d.exports.scan import Scan

        mesh = Scan(scene, shot, progress).build_textured_mesh(faces)
        summary = ExportSummary(cameras=len(shot), faces=len(mesh.faces), warnings=tuple(warnings))
        arrays = {"vertices": transform_points(to_blender, mesh.vertices), "faces": mesh.faces}
        arrays["uv"] = (mesh.uv * [1, -1] + [0, 1])[mesh.faces]
        (directory / "texture.jpg").write_bytes(encode_jpeg(mesh.image))
    for name, values in arrays.items():
        (directory / f"{name}.bin").write_bytes(values.astype("<i4" if name == "faces" else "<f4").tobytes())

    _write_image_sequence(directory / "footage", scene, timeline, size)
    holdout_depths = _write_holdout_mattes(directory / "holdout", scene, timeline, size)
    record = {
        "size": size,
        "frame_rate": compute_frame_rate(scene.timestamps),
        "footage": format_frame_name(all_frames[0], scene.provenance.generated),
        "start": all_frames[0],
        "source_frames": list(all_frames),
        "metric": scene.units == "metric",
        "depth": estimate_scene_depth(scene, shot),
        "mesh": faces is not None,
        "world_to_blender": to_blender.tolist(),
        "tracks": _build_track_keyframes(scene, shot, timeline, to_blender, progress) if tracks else [],
        "keys": [
            _build_camera_keyframe(scene, frame, to_blender, size)
            | {"frame": timeline_frame, "holdout_depths": holdout_depths.get(timeline_frame)}
            for timeline_frame, frame in timeline.items()
            if frame in keyed_frames
        ],
    }
    (directory / "shot.json").write_text(json.dumps(record) + "\n")
    shutil.copyfile(Path(__file__).with_name("blender_script.py"), directory / "build.py")
    return summary


def _build_camera_keyframe(scene: SceneData, frame: int, to_blender: Pose, size: Size) -> dict[str, Any]:
    camera = scene.camera(frame)
    return {
        "matrix": (to_blender @ camera.c2w @ OPENCV_TO_OPENGL).tolist(),
        "intrinsics": (_compute_letterbox(camera.size, size).to_frame @ camera.intrinsics).tolist(),
    }


def _build_track_keyframes(
    scene: SceneData, shot: Sequence[int], timeline: dict[int, int], to_blender: Pose, progress: Progress
) -> list[list[list[float]]]:
    """Return [timeline frame, x, y, z] for each frame in which each of the longest tracks is visible."""
    tracks = track_moving_grid(scene, shot, progress)
    frames, timeline_frames = list(timeline.values()), np.array(list(timeline))
    visible, points = (
        tracks.visible[frames] & np.isin(frames, shot)[:, None],
        transform_points(to_blender, tracks.xyz[frames]),
    )
    visible &= np.isfinite(points).all(-1)
    longest = np.flatnonzero(visible.sum(0) >= np.median(visible.sum(0))) if visible.size else np.arange(0)
    return [
        np.column_stack([timeline_frames, points[:, track].round(6)])[visible[:, track]].tolist()
        for track in sample_uniform_frames(longest.tolist(), _MAX_EMPTIES)
    ]


def _write_holdout_mattes(
    directory: Path, scene: SceneData, timeline: dict[int, int], size: Size
) -> dict[int, list[float]]:
    """Write the moving objects' mattes, if there are any. Return their slices' depths by timeline frame."""
    depths: dict[int, list[float]] = {}

    def encode(timeline_frame: int) -> bytes:
        matte, slice_depths = slice_matte(scene, timeline[timeline_frame])
        if slice_depths is not None:
            depths[timeline_frame] = slice_depths.tolist()
        return encode_png(cv2.cvtColor(_letterbox_image(matte, size), cv2.COLOR_RGB2BGR))

    if any(scene.maps.motion[frame].any() for frame in timeline.values()):
        write_frame_files(directory, timeline, lambda timeline_frame: format_frame_name(timeline_frame, True), encode)
    return depths


def _letterbox_image(image: Image, size: Size) -> Image:
    canvas = np.zeros((size[1], size[0], 3), np.uint8)
    box = _compute_letterbox((image.shape[1], image.shape[0]), size).crop(canvas)
    box[:] = resize_image(image, (box.shape[1], box.shape[0]))
    return canvas


def _compute_letterbox(frame_size: Size, output_size: Size) -> Viewport:
    """Return a frame's viewport in an image of `output_size`, since a Blender scene has a single resolution."""
    return Viewport.from_centre_crop(output_size, frame_size)


def _write_image_sequence(directory: Path, scene: SceneData, timeline: dict[int, int], size: Size) -> None:
    lossless = scene.provenance.generated

    def encode(timeline_frame: int) -> bytes:
        if scene.camera(frame := timeline[timeline_frame]).size == size:
            return encode_frame(scene, frame)
        image = _letterbox_image(scene.frames[frame], size)
        return encode_png(cv2.cvtColor(image, cv2.COLOR_RGB2BGR)) if lossless else encode_jpeg(image)

    write_frame_files(directory, timeline, lambda timeline_frame: format_frame_name(timeline_frame, lossless), encode)
