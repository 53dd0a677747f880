"""The metrics that each protocol reports, with their labels and precision."""

from typing import NamedTuple

from ugg4d.options import EvaluateOptions


class Column(NamedTuple):
    label: str
    digits: int
    sign: int = 1
    """-1 where higher is better."""


COLUMNS = {
    "absrel": Column("AbsRel", 3),
    "rmse": Column("RMSE", 3),
    "delta": Column("δ < 1.25", 3, -1),
    "ate": Column("ATE", 4),
    "ate_percent": Column("ATE %", 2),
    "rpe_t": Column("RPEt", 4),
    "rpe_r": Column("RPEr °", 3),
    "tae": Column("tAE °", 2),
    "auc30": Column("AUC@30", 1, -1),
    "auc15": Column("AUC@15", 1, -1),
    "auc5": Column("AUC@5", 1, -1),
    "psnr": Column("PSNR", 2, -1),
    "ssim": Column("SSIM", 3, -1),
    "lpips": Column("LPIPS", 3),
}


def get_metric_names(options: EvaluateOptions) -> tuple[str, ...]:
    if options.unordered:
        return ("auc30", "auc15", "auc5", "rpe_r")
    pose = ("tae", "rpe_r") if options.sparse else ("ate_percent", "ate", "rpe_t", "rpe_r")
    return {"depth": ("absrel", "rmse", "delta"), "pose": pose, "views": ("psnr", "ssim", "lpips")}[options.task]


def get_primary_metric(options: EvaluateOptions) -> str:
    """Return the metric that sorts the clips and selects the oracle's candidate."""
    return get_metric_names(options)[0]
