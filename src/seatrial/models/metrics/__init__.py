"""Your own predictions or per-item scores as metrics with intervals, which the gate can judge."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.models.metrics.evaluation import Evaluation, evaluate_predictions
    from seatrial.models.metrics.frames import summarize_scores
    from seatrial.models.metrics.report import ScoreSummary

__all__ = ["Evaluation", "ScoreSummary", "evaluate_predictions", "summarize_scores"]
__getattr__, __dir__ = lazy_exports(__name__)
