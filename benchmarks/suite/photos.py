"""The accuracy of depth, depth edges and focal length from single photos."""

import json
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ugg4d import Pipeline
from ugg4d.geometry.projection import fill_depth_holes
from ugg4d.imaging.morphology import compute_distance_to

from .common import format_header, print_row, time_call

MAX_DEPTH, MIN_LOG_STEP, TOLERANCE_PIXELS = 80.0, 0.1, 2


def compute_edge_f1(depth: np.ndarray, truth: np.ndarray) -> float:
    """Return the F1 score of the steps in log depth, away from the holes of `truth`."""
    valid, kernel = compute_distance_to(truth > 0) <= TOLERANCE_PIXELS, np.ones((2 * TOLERANCE_PIXELS + 1,) * 2)
    edges = [
        valid & (cv2.morphologyEx(np.log(x), cv2.MORPH_GRADIENT, np.ones((3, 3))) > MIN_LOG_STEP)
        for x in (depth, fill_depth_holes(truth))
    ]
    precision, recall = (
        (a & (cv2.dilate(b.view(np.uint8), kernel) > 0)).sum() / max(a.sum(), 1) for a, b in (edges, edges[::-1])
    )
    return 2 * precision * recall / max(precision + recall, 1e-9)


def score_photos(
    photos: Path,
    /,
    model: str = "nano",
    prior: str | None = None,
    refine: bool = True,
    sharp_truth: tuple[str, ...] = ("middlebury", "ibims"),
) -> None:
    """Score single photos. Edges are scored on those whose names start with one of --sharp-truth.

    PHOTOS has a directory for each, with rgb.jpg, a 16-bit depth.png and a meta.json that gives `depth_unit_m`,
    `scene` (indoor or outdoor) and, if it is known, `K`.
    """
    reconstruct, rows = partial(Pipeline.load(model).reconstruct, prior=prior, refine=refine), []
    for directory in sorted(path.parent for path in photos.glob("*/meta.json")):
        meta = json.loads((directory / "meta.json").read_bytes())
        scene, seconds = time_call(partial(reconstruct, [directory / "rgb.jpg"]))
        truth = cv2.imread(str(directory / "depth.png"), cv2.IMREAD_UNCHANGED) * np.float32(meta["depth_unit_m"])
        depth = np.exp(cv2.resize(np.log(fill_depth_holes(scene.maps.depth[0])), truth.shape[::-1]))
        valid = (truth > 0) & (truth < MAX_DEPTH)
        ratios = depth[valid] / truth[valid]
        absrel = np.abs(ratios / np.median(ratios) - 1).mean()
        edge_f1 = compute_edge_f1(depth, truth) if directory.name.startswith(sharp_truth) else np.nan
        focal_error = 100 * abs(scene.intrinsics[0, 0, 0] / meta["K"][0][0] - 1) if meta.get("K") else np.nan
        rows.append((absrel, absrel if meta["scene"] == "outdoor" else np.nan, edge_f1, focal_error, seconds))
    table, thirds = np.array(rows), np.arange(len(rows)) % 3 == 1
    print(format_header("Photos", "AbsRel", "Outdoors", "Edge F1", "Focal error (%)", "Seconds"))
    for name, subset in {"every third": table[thirds], "the rest": table[~thirds], "all": table}.items():
        print_row(name, *np.nanmean(subset[:, :3], 0), *np.nanmedian(subset[:, 3:], 0))
