"""Score a model, a baseline or saved predictions against ground truth. See docs/evaluation.md."""

from ugg4d.evaluation.comparison import Comparison
from ugg4d.evaluation.report import Report
from ugg4d.evaluation.run import evaluate

__all__ = ["Comparison", "Report", "evaluate"]
