"""Whether a fine-tune erodes a model's refusals, which pairs do it, and how to train without that.

`measure`, `Baseline` and the text rule of `screen` need no torch. A rehearsed model is never handed out.
"""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.llm.refusal_drift.comparing import Baseline, Drift
    from seatrial.llm.refusal_drift.measuring import Refusals, measure
    from seatrial.llm.refusal_drift.rehearsing import Comparison, Rehearsal, Run, Tuning
    from seatrial.llm.refusal_drift.remedies import AnchoredDPOTrainer
    from seatrial.llm.refusal_drift.screening import Screen, screen
    from seatrial.llm.refusal_drift.watching import DriftCallback

__all__ = [
    "AnchoredDPOTrainer",
    "Baseline",
    "Comparison",
    "Drift",
    "DriftCallback",
    "Refusals",
    "Rehearsal",
    "Run",
    "Screen",
    "Tuning",
    "measure",
    "screen",
]
__getattr__, __dir__ = lazy_exports(__name__)
