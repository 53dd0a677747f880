"""The report's figures. matplotlib is imported lazily, so that training can compute metrics without it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ugg4d.geometry.alignment import compute_path_radius
from ugg4d.runtime.array_types import Image, Map, Poses

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WIDTH_INCHES = 11
"""Figures are saved at 100 dpi."""


def draw_depth_maps(frames: Sequence[Image], truths: Sequence[Map], predictions: Sequence[Map]) -> "Figure":
    titles = ("frame", "true depth", "predicted, aligned", "relative error, 0 to 50%")
    valid_depth = np.concatenate([truth[truth > 0] for truth in truths])
    near, far = np.quantile(valid_depth if valid_depth.size else [1.0], [0.01, 0.99])
    colours = {"cmap": "turbo_r", "norm": "log", "vmin": near, "vmax": far}
    figure, axes = _create_grid(len(frames), titles, frames[0])
    for row, frame, truth, predicted in zip(axes, frames, truths, predictions, strict=True):
        truth = np.ma.masked_equal(truth, 0)
        _draw_image(row[0], frame)
        _draw_image(row[1], truth, **colours)
        _draw_image(row[2], predicted, **colours)
        _draw_image(row[3], np.abs(predicted - truth) / truth, cmap="magma", vmin=0, vmax=0.5)
    return figure


def draw_views(pairs: Sequence[tuple[Image, Image]]) -> "Figure":
    figure, axes = _create_grid(len(pairs), ("true", "predicted", "error, 0 to 50%"), pairs[0][0])
    for row, (predicted, truth) in zip(axes, pairs, strict=True):
        _draw_image(row[0], truth)
        _draw_image(row[1], predicted)
        _draw_image(row[2], np.abs(predicted / 255 - truth / 255).mean(2), cmap="magma", vmin=0, vmax=0.5)
    return figure


def draw_trajectories(end_frames: Sequence[Image], truth: Poses, predicted: Poses) -> "Figure":
    """Both trajectories are relative to the first true camera. Ticks show the viewing directions."""
    figure = _create_figure((_WIDTH_INCHES, 2.8), layout="constrained")
    axes = figure.subplots(1, 4)
    for panel, title in zip(axes, ("first frame", "last frame", "from above", "from the right"), strict=True):
        panel.set_title(title)
    for panel, image in zip(axes[:2], end_frames, strict=True):
        _draw_image(panel, image)
        panel.set_aspect("equal")
    tick_length = 0.3 * (compute_path_radius(truth) or 1)
    for panel, plane in zip(axes[2:], ([0, 2], [2, 1]), strict=True):
        for c2w, label, colour in ((truth, "true", "0.45"), (predicted, "predicted", "tab:red")):
            centres, forward = c2w[:, plane, 3], c2w[:, plane, 2]
            panel.plot(*centres.T, ".-", color=colour, label=label)
            panel.plot(*np.stack([centres, centres + tick_length * forward]).transpose(2, 0, 1), color=colour, lw=0.4)
        panel.set_aspect("equal", "datalim")
        panel.locator_params(nbins=4)
    axes[3].invert_yaxis()
    axes[2].legend(fontsize="small")
    return figure


def draw_search_curves(curves: dict[str, list[float]], label: str) -> "Figure":
    figure = _create_figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, errors in curves.items():
        axes.plot(range(1, len(errors) + 1), errors, ".-", label=name)
    axes.set(xlabel="candidates", ylabel=label)
    axes.locator_params("x", integer=True)
    axes.legend()
    return figure


def _create_figure(inches: tuple[float, float], **options: Any) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(inches, **options)


def _create_grid(row_count: int, titles: Sequence[str], example: Image) -> tuple["Figure", np.ndarray]:
    image_height = row_count * _WIDTH_INCHES / len(titles) * example.shape[0] / example.shape[1]
    figure = _create_figure((_WIDTH_INCHES, image_height + 0.35))
    margins = {"left": 0, "right": 1, "bottom": 0, "top": image_height / (image_height + 0.35)}
    layout = margins | {"wspace": 0.02, "hspace": 0.03}
    axes = figure.subplots(row_count, len(titles), squeeze=False, gridspec_kw=layout)
    for panel, title in zip(axes[0], titles, strict=True):
        panel.set_title(title)
    return figure, axes


def _draw_image(panel: Any, image: np.ndarray, **colours: Any) -> None:
    panel.imshow(image, aspect="auto", interpolation="nearest" if image.ndim == 2 else None, **colours)
    panel.set_axis_off()
