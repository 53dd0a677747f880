"""The evaluation protocol: which frames, pixels and depth range of a clip are scored."""

import hashlib
import math
from typing import TYPE_CHECKING, Any

from ugg4d.data import Clip
from ugg4d.evaluation.tasks import DepthTask, DisparityTask, PoseTask, Task, UnorderedTask, ViewsTask
from ugg4d.geometry.viewport import PAPER_SIZE, Viewport
from ugg4d.options import EvaluateOptions

if TYPE_CHECKING:
    from ugg4d.model.model import Model

_COARSE_GRID, _COARSE_LAYOUTS = (320, 240), ("sintel", "bonn", "kitti")
_DEFAULT_MAX_DEPTH = 70.0


def select_frames(length: int, options: EvaluateOptions) -> list[int]:
    frames = range(0, length, options.stride)[: options.frames]
    if options.unordered:
        # Order by hash, which, unlike a library's RNG, selects the same frames in every version.
        return sorted(frames, key=lambda frame: hashlib.sha256(b"%d" % frame).digest())[: options.unordered]
    return sorted({frames[0], frames[-1]} if options.sparse and options.task != "views" else frames)


class EvaluationProtocol:
    def __init__(self, options: EvaluateOptions, layout: str, model: "Model | None") -> None:
        self._options, self._model = options, model
        self._uses_coarse_grid = layout in _COARSE_LAYOUTS and not options.sparse
        self._max_depth = options.max_depth or (math.inf if layout == "kitti" else _DEFAULT_MAX_DEPTH)
        if options.task == "views":
            import torch

            from ugg4d.evaluation.image_metrics import ImageMetrics

            self._image_metrics = ImageMetrics(options.lpips, torch.device(model.device if model else "cpu"))

    def create_task(self, clip: Clip) -> Task:
        """`clip` contains only the frames from `select_frames`."""
        options = self._options
        if options.task == "pose":
            return (UnorderedTask if options.unordered else PoseTask)(clip, options.sparse)
        if options.task == "views":
            return ViewsTask(clip, self._get_viewport(clip), options.sparse, self._image_metrics)
        grid = _COARSE_GRID if self._uses_coarse_grid else None
        task_type = DisparityTask if options.disparity else DepthTask
        return task_type(clip, self._get_viewport(clip), grid, self._max_depth, options.align == "scale-shift")

    def describe(self) -> dict[str, Any]:
        """These strings are stored in run.json and compared on resume, so rewording one invalidates stored runs."""
        options = self._options
        if options.unordered:
            return {"alignment": "none", "pair_error": "the larger of the rotation's and the direction's"}
        if options.task == "pose":
            return {"alignment": "none" if options.sparse else "one Umeyama Sim(3) fit of the centres per clip"}
        if options.task == "views":
            inputs = "the first frame" if options.sparse else "the first and last frames"
            metrics = {"ssim": "uniform 7 x 7 window", "lpips": self._image_metrics.lpips}
            return {"alignment": "none", "given": f"{inputs}, unscored"} | metrics
        fitted = options.align.replace("-", " and ")
        limit = None if math.isinf(self._max_depth) else self._max_depth
        space = "disparity" if options.disparity else "depth"
        return {"alignment": f"one exact L1 {fitted} per clip, in {space}", "max_depth": limit, "clamp": limit}

    def _get_viewport(self, clip: Clip) -> Viewport:
        if self._options.crop:
            return Viewport.from_centre_crop(clip.image_size, PAPER_SIZE)
        if self._model is None:
            return Viewport.from_full_frame(clip.image_size, clip.image_size)
        return self._model.codec.get_viewport(clip.image_size, self._options.whole_frame)
