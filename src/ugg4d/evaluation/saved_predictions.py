"""Score predictions that any method saved to disk."""

from collections import Counter
from pathlib import Path

import numpy as np

from ugg4d.data import Dataset
from ugg4d.evaluation.method import MethodScores
from ugg4d.evaluation.prediction_readers import read_saved_cameras, read_saved_depth, read_saved_views
from ugg4d.evaluation.protocol import select_frames
from ugg4d.evaluation.tasks import DepthTask, Prediction, Task
from ugg4d.io.files import VIDEO_SUFFIXES, expand_home
from ugg4d.options import EvaluateOptions
from ugg4d.runtime.errors import UserError
from ugg4d.runtime.stack import Stack

_READERS = {"depth": read_saved_depth, "pose": read_saved_cameras, "views": read_saved_views}
_MIN_RANK_CORRELATION = -0.5
"""Below this rank correlation with the ground truth, a prediction is inverted rather than inaccurate."""


class SavedPredictions:
    name = "saved predictions"
    fingerprint: str | None = None

    def __init__(self, dataset: Dataset, options: EvaluateOptions) -> None:
        self._root, self._dataset, self._options = expand_home(str(options.predictions)), dataset, options
        if not self._root.is_dir():
            raise UserError(f"{self._root} is not a directory of predictions")
        self._short_name_counts = Counter(map(_get_short_name, dataset.names))

    def __call__(self, task: Task) -> MethodScores:
        entries = self._select_entries(self._read_entries(task.clip.name), task)
        if isinstance(task, DepthTask):
            prediction = Prediction(depth=entries)
            if task.compute_rank_correlation(prediction) < _MIN_RANK_CORRELATION:
                hint = "depth, omit" if self._options.disparity else "disparity, pass"
                raise UserError(f"the prediction has near and far reversed: if it is {hint} --disparity")
        elif self._options.task == "views":
            prediction = Prediction(frames=entries)
        else:
            prediction = Prediction(c2w=np.asarray(entries))
        return MethodScores.from_prediction(self.name, task, prediction)

    def _read_entries(self, name: str) -> Stack:
        directories = [self._root] * (len(self._dataset) == 1) + [self._root / name]
        if self._short_name_counts[short := _get_short_name(name)] == 1:
            directories += [self._root / short, self._root / short / short]
        # Geo4D's test_geo4d.py writes to NAME/NAME/ within its output directory.
        directories.append(self._root / name / short / short)
        for directory in directories:
            if (entries := _READERS[self._options.task](directory, self._options)) is not None:
                return entries
        raise UserError(f"there is no saved {self._options.task} in {self._root / name}")

    def _select_entries(self, entries: Stack, task: Task) -> Stack:
        """Return the task's frames from `entries`, which covers the scored frames or the whole clip, in clip order."""
        scored_count, total_count = len(task.clip), len(self._dataset[task.clip.name])
        frames = select_frames(total_count, self._options)
        if len(entries) == scored_count:
            return entries.take(np.argsort(np.argsort(frames)))
        if len(entries) == total_count:
            return entries.take(frames)
        raise UserError(f"the prediction has {len(entries)} frames, expected {scored_count} (scored) or {total_count}")


def _get_short_name(name: str) -> str:
    """Return the clip name that other methods' scripts use: the directory's name, or the video file's stem."""
    path = Path(name)
    return path.stem if path.suffix.lower() in VIDEO_SUFFIXES else path.name
