"""Export OpenEXR for compositors: each frame with its depth, motion and confidence, and distortion as ST-maps."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ugg4d.exports.summary import ExportSummary
from ugg4d.geometry.camera import Camera
from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.poses import invert_poses
from ugg4d.io.colour import SRGB_TO_LINEAR
from ugg4d.io.depth.formats import UNDISTORTED_ATTRIBUTE
from ugg4d.runtime.array_types import Map
from ugg4d.runtime.threads import threaded_map
from ugg4d.scene_data import SceneData


def write_exr(directory: Path, scene: SceneData, shot: Sequence[int]) -> ExportSummary:
    linear = SRGB_TO_LINEAR.astype(np.float16)

    def write_frame(frame: int) -> None:
        colours: dict[str, Map] = dict(zip("RGB", linear[scene.frames[frame].transpose(2, 0, 1)], strict=True))
        layers: dict[str, Map] = {
            "depth.Z": scene.depth[frame].astype(np.float32),
            "moving.A": scene.matte[frame].astype(np.float16),  # Nuke reserves "motion" for vectors
            "confidence.A": scene.confidence[frame].astype(np.float16),
        }
        attributes = {**_describe_camera(scene.camera(frame)), UNDISTORTED_ATTRIBUTE: int(scene.distortion is not None)}
        _write_image(directory / f"{frame:06d}.exr", colours | layers, attributes)

    list(threaded_map(write_frame, shot))
    if scene.distortion and any(scene.distortion[frame] for frame in shot):
        models = {frame: (scene.distortion[frame], scene.camera(frame)) for frame in shot}
        distinct = {(distortion, camera.size, camera.intrinsics.tobytes()) for distortion, camera in models.values()}
        names = {frame: f"{frame:06d}" for frame in shot} if len(distinct) > 1 else {shot[0]: "all"}
        for frame, name in names.items():
            _write_st_maps(directory, name, *models[frame])
    return ExportSummary(frames=len(shot))


def _describe_camera(camera: Camera) -> dict[str, np.ndarray]:
    """Return OpenEXR's standard camera attributes, which multiply row vectors, and ugg4d's own in double precision."""
    w2c = invert_poses(camera.c2w)
    projection = camera.resize((1, 1)).intrinsics @ w2c[:3]
    matrices = {
        "worldToCamera": (np.diag([1, -1, 1, 1]) @ w2c).T.astype(np.float32),  # y is up
        "worldToNDC": np.insert(projection, 2, [0, 0, 0, 1], axis=0).T.astype(np.float32),  # z is inverse depth
        "ugg4d/c2w": camera.c2w,
        "ugg4d/intrinsics": camera.intrinsics,
    }
    return {name: np.ascontiguousarray(matrix) for name, matrix in matrices.items()}


def _write_st_maps(directory: Path, name: str, distortion: Distortion | None, camera: Camera) -> None:
    distortion, (width, height) = distortion or Distortion("SIMPLE_RADIAL", (0.0,)), camera.size
    builders = {"undistort": distortion.compute_undistortion_map, "redistort": distortion.compute_redistortion_map}
    for direction, build_map in builders.items():
        x, y = build_map(camera.intrinsics, camera.size)
        (directory / direction).mkdir(exist_ok=True)
        # ST coordinates run from 0 to 1, with the origin at the bottom left. Blender reads blue as alpha.
        channels = {"R": (x + 0.5) / width, "G": 1 - (y + 0.5) / height, "B": np.ones_like(x)}
        _write_image(directory / direction / f"{name}.exr", channels)


def _write_image(path: Path, channels: dict[str, Map], attributes: Mapping[str, object] | None = None) -> None:
    import OpenEXR

    header = {"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage, **(attributes or {})}
    # OpenEXR ignores strides, so the arrays must be contiguous.
    image = OpenEXR.File(header, {name: np.ascontiguousarray(values) for name, values in channels.items()})
    image.write(data := io.BytesIO())
    path.write_bytes(data.getvalue())  # so that a full disk is an OSError
