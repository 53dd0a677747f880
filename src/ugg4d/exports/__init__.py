"""Export a scene to other tools' formats. Each is described in docs/exports.md."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.exports.blender import write_blender
from ugg4d.exports.colmap import write_colmap
from ugg4d.exports.exr import write_exr
from ugg4d.exports.glb import write_glb
from ugg4d.exports.mesh import DEFAULT_FACE_COUNT, MIN_FACE_COUNT, stage_mesh_files, write_mesh
from ugg4d.exports.nerfstudio import write_nerfstudio
from ugg4d.exports.splat import write_splat
from ugg4d.exports.summary import ExportSummary
from ugg4d.exports.tracks import write_tracks
from ugg4d.exports.tum import write_tum
from ugg4d.fusion.point_cloud import fuse_static_cloud
from ugg4d.io.atomic import stage_directory, stage_file
from ugg4d.io.ply import write_ply
from ugg4d.options import coerce_type
from ugg4d.progress import Progress
from ugg4d.runtime.errors import UserError
from ugg4d.scene_data import SceneData

_MAX_LISTED_FRAMES = 10


def export_scene(
    scene: SceneData,
    to: str,
    path: Path,
    *,
    shot: int | None,
    overwrite: bool,
    keep_untrusted: bool = False,
    faces: int | None = None,
    tracks: bool = False,
    progress: Progress | None = None,
) -> ExportSummary:
    if to not in _FORMATS:
        raise UserError(f"there is no export format {to!r}; choose from {', '.join(_FORMATS)}")
    if (path / "scene.json").exists():
        raise UserError(f"{path} is a result folder, which an export never replaces: choose another name")
    faces = coerce_type("faces", faces, int | None)
    if faces is not None and (to not in ("mesh", "blender") or faces < MIN_FACE_COUNT):
        raise UserError(f"only mesh and blender take --faces, which must be at least {MIN_FACE_COUNT}, got {faces}")
    if coerce_type("tracks", tracks, bool) and to != "blender":
        raise UserError("only blender takes --tracks: `--to tracks` writes them as arrays")
    if keep_untrusted:
        scene = replace(scene, trusted=np.ones(len(scene), bool))
    shot_frames = scene.shot(shot)
    if not (frames := scene.select_trusted(shot_frames)):
        advice = "see the findings in scene.json, or pass --keep-untrusted"
        raise UserError(f"no camera of this shot is trusted, so there is nothing to export: {advice}")
    stage, write = _FORMATS[to]
    progress = progress or Progress()
    options: dict[str, Any] = {
        "mesh": {"progress": progress, "faces": faces or DEFAULT_FACE_COUNT},
        "splat": {"progress": progress},
        "blender": {"progress": progress, "faces": faces, "tracks": tracks},
        "tracks": {"progress": progress},
    }
    with stage(path, overwrite) as staging:
        summary = write(staging, scene, frames, **options.get(to, {}))
    warnings = [_describe_other_shots(scene, shot_frames)] if len(shot_frames) < len(scene) else []
    if untrusted := sorted(set(shot_frames).difference(frames)):
        listed = ", ".join(map(str, untrusted[:_MAX_LISTED_FRAMES])) + ", ..." * (len(untrusted) > _MAX_LISTED_FRAMES)
        problem = f"{len(untrusted)} of the shot's {len(shot_frames)} frames are not trusted and were left out"
        warnings.append(f"{problem} ({listed}); --keep-untrusted keeps them")
    if scene.scale_borrowed[frames[0]]:
        warnings.append("nothing measured this shot's scale, so its lengths are not in the result's units")
    if scene.verdict in ("doubtful", "failed"):
        warnings.append(f"the result's verdict is {scene.verdict}: see the findings in its scene.json")
    left_out = tuple(sorted(set(range(len(scene))).difference(frames)))
    return replace(summary, left_out=left_out, warnings=(*warnings, *summary.warnings))


def _describe_other_shots(scene: SceneData, frames: Sequence[int]) -> str:
    exported_shot, shots_by_length = scene.frame_shots[frames[0]], defaultdict(list)
    for shot_index, shot in enumerate(scene.shot_ranges):
        if shot_index != exported_shot:
            shots_by_length[len(shot)].append(str(shot_index))
    other_shots = " and ".join(
        f"shot{'s' * (len(indices) > 1)} {', '.join(indices)} "
        f"({length} frame{'s' * (length > 1)}{' each' * (len(indices) > 1)})"
        for length, indices in shots_by_length.items()
    )
    return (
        f"the scene has {len(scene.shots)} shots, each in its own world frame; this is shot {exported_shot}, "
        f"with {len(frames)} of the {len(scene)} frames, and it leaves out {other_shots}; --shot selects another"
    )


def _write_point_cloud(path: Path, scene: SceneData, shot: Sequence[int]) -> ExportSummary:
    cloud = fuse_static_cloud(scene, shot)
    write_ply(path, cloud)
    return ExportSummary(points=len(cloud))


_FORMATS: dict[str, tuple[Callable[..., Any], Callable[..., ExportSummary]]] = {
    "colmap": (stage_directory, write_colmap),
    "nerfstudio": (stage_directory, write_nerfstudio),
    "ply": (stage_file, _write_point_cloud),
    "glb": (stage_file, write_glb),
    "mesh": (stage_mesh_files, write_mesh),
    "splat": (stage_file, write_splat),
    "blender": (stage_directory, write_blender),
    "exr": (stage_directory, write_exr),
    "tracks": (stage_file, write_tracks),
    "tum": (stage_file, write_tum),
}
