"""Writers and readers of a result's cameras.npz and tracks.npz."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from ugg4d.geometry.distortion import Distortion
from ugg4d.geometry.tracks import Tracks
from ugg4d.scene_data import SceneData

_PER_FRAME_SHAPES = {
    "c2w": (4, 4),
    "intrinsics": (3, 3),
    "image_sizes": (2,),
    "frame_shots": (),
    "trusted": (),
    "error": (),
    "scale_borrowed": (),
}
"""The SceneData arrays that are stored under their field names, with the shape of one frame's entry."""
_TRACK_DTYPES = {"points": "f8", "lengths": "i4", "frames": "i4", "pixels": "f4", "covariances": "f4"}


def write_cameras(path: Path, scene: SceneData) -> None:
    distortions = [distortion or Distortion("", ()) for distortion in scene.distortion or [None] * len(scene)]
    coefficients = np.full((len(scene), max(len(distortion.coefficients) for distortion in distortions)), np.nan)
    for row, distortion in zip(coefficients, distortions, strict=True):
        row[: len(distortion.coefficients)] = distortion.coefficients
    np.savez(
        path,
        image_size=scene.image_size,
        distortion_models=[distortion.model for distortion in distortions],
        distortion_coefficients=coefficients,
        **{name: getattr(scene, name) for name in _PER_FRAME_SHAPES},
    )


def read_cameras(path: Path, frame_count: int) -> dict[str, Any]:
    """Return SceneData fields by name. Fields that an older format lacks are omitted."""
    with np.load(path) as stored:
        arrays = {name: stored[name] for name in _PER_FRAME_SHAPES if name in stored}
        models = stored.get("distortion_models", np.array([])).tolist()
        coefficients = stored.get("distortion_coefficients", [])
    if any(values.shape != (frame_count, *_PER_FRAME_SHAPES[name]) for name, values in arrays.items()):
        raise ValueError(f"{path.name} does not have {frame_count} frames")
    distortions = tuple(
        Distortion(model, tuple(row[~np.isnan(row)].tolist())) if model else None
        for model, row in zip(models, coefficients, strict=True)
    )
    return arrays | {"distortion": distortions if any(distortions) else None}


def write_tracks(path: Path, tracks: Tracks) -> None:
    arrays: dict[str, Any] = {name: np.asarray(a, _TRACK_DTYPES.get(name)) for name, a in vars(tracks).items()}
    np.savez(path, **arrays)


def read_tracks(path: Path, frame_count: int) -> Tracks:
    with np.load(path) as stored:
        tracks = Tracks(**{field.name: stored[field.name] for field in fields(Tracks)})
    observations = {tracks.lengths.sum(), *map(len, (tracks.frames, tracks.pixels, tracks.covariances))}
    in_range = ((tracks.frames >= 0) & (tracks.frames < frame_count)).all()
    if len(observations) > 1 or len(tracks.lengths) != len(tracks) or not in_range:
        raise ValueError(f"{path.name} has inconsistent track lengths or frame indices")
    return tracks
