"""OmniWorld-Game: a clip for each split of a scene, since splits need not share a world frame."""

import csv
import re
from collections.abc import Set
from functools import partial
from pathlib import Path

import numpy as np

from ugg4d.data.clip import Clip
from ugg4d.data.layout import Layout, Openers
from ugg4d.data.readers.assembly import attach_cameras, find_in_ancestors, open_depth_files
from ugg4d.geometry.poses import invert_poses, scale_translation
from ugg4d.io.association import parse_frame_number
from ugg4d.io.cameras import CameraRecords
from ugg4d.io.cameras.records import build_intrinsics, build_poses_from_quaternions
from ugg4d.io.media.images import open_image_stack
from ugg4d.io.text import read_json, read_text
from ugg4d.runtime.array_types import Map

_METADATA = "omniworld_game_metadata.csv"


def _find_clips(directory: Path, entries: Set[str]) -> Openers:
    if not {"split_info.json", "color"} <= entries:
        return {}
    return {path.stem: partial(_read_clip, path) for path in directory.glob("camera/split_*.json")}


def _read_clip(path: Path) -> Clip:
    scene, record = path.parents[1], read_json(path)
    numbers = np.array(read_json(scene / "split_info.json")["split"][parse_frame_number(path.name)])
    names = [f"{number:06d}.png" for number in numbers]
    metres_per_unit = _read_metric_scale(scene)
    rate = re.search(r"[0-9.]+", read_text(scene / "fps.txt")) if (scene / "fps.txt").is_file() else None
    frames = open_image_stack([scene / "color" / name for name in names])
    depth = open_depth_files(scene / "depth", names, lambda codes: _decode_depth(codes) * (metres_per_unit or 1))
    timestamps = numbers / float(rate[0]) if rate else None
    clip = Clip("", frames, depth, timestamps=timestamps, metric=metres_per_unit is not None)
    w2c = build_poses_from_quaternions(np.array(record["quats"])[:, [1, 2, 3, 0]], np.array(record["trans"]))
    w2c[record.get("invalid_frame", [])] = np.nan
    pinholes = np.stack(np.broadcast_arrays(*(record[key] for key in ("focals", "focals", "cx", "cy"))), 1)
    c2w = scale_translation(invert_poses(w2c), metres_per_unit or 1)
    return attach_cameras(clip, CameraRecords(c2w=c2w, intrinsics=build_intrinsics(pinholes)))


def _decode_depth(codes: Map) -> Map:
    fraction = codes.astype(float) / 65535
    return np.where((fraction >= 0.0015) & (codes <= 65500), 250 * fraction / (1000 - 999 * fraction), 0)


def _read_metric_scale(scene: Path) -> float | None:
    if (path := find_in_ancestors(scene, _METADATA, f"metadata/{_METADATA}")) is None:
        return None
    rows = csv.DictReader(read_text(path).splitlines())
    return next((float(row["Metric Scale"]) for row in rows if row["UID"] == scene.name and row["Metric Scale"]), None)


LAYOUT = Layout("omniworld", _find_clips, ("P1",), fps=15)
