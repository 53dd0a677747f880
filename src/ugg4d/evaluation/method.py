"""The interface of an evaluated method, which maps a task to rows of metrics."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from ugg4d.evaluation.metrics import Metrics
from ugg4d.evaluation.tasks import Prediction, Task


@dataclass(frozen=True)
class MethodScores:
    """A method's results on one clip."""

    rows: dict[str, Metrics]
    final_prediction: Prediction
    """The prediction scored in the last row."""
    curves: dict[str, list[float]] = field(default_factory=dict)
    """The primary metric for 1, 2, 3 ... candidates."""
    warnings: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    """The sampling settings that the model resolved for this clip."""

    @staticmethod
    def from_prediction(name: str, task: Task, prediction: Prediction) -> "MethodScores":
        return MethodScores({name: task.score(prediction)}, prediction)


class Method(Protocol):
    name: str
    fingerprint: str | None
    """Changes whenever the predictions would. If None, stored scores are never reused."""

    def __call__(self, task: Task) -> MethodScores: ...
