"""The published results of "UGG: Unified Generative Geometry Model" (Kiruga et al.)."""

import csv
from pathlib import Path

from ugg4d.evaluation.columns import COLUMNS
from ugg4d.evaluation.metrics import Metrics

DATASET_NAMES = {
    "7scenes": "7-Scenes",
    "bonn": "Bonn",
    "dl3dv": "DL3DV",
    "kitti": "KITTI",
    "realestate10k": "RealEstate10K",
    "scannetpp": "ScanNet++",
    "sintel": "Sintel",
    "spatialvid": "SpatialVID",
    "tum": "TUM",
}
"""The paper's dataset names, keyed by layout."""


def read_published_results(layout: str, task: str, sparse: bool) -> dict[str, Metrics]:
    """Return metrics keyed by method, or an empty dict if the paper has no such table."""
    table_key = (DATASET_NAMES.get(layout), task, str(int(sparse)))
    with Path(__file__).with_suffix(".csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if (row["dataset"], row["task"], row["sparse"]) == table_key]
    return {row["method"]: {name: float(row[name]) for name in COLUMNS if row.get(name)} for row in rows}
