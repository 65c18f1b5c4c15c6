"""Whether a fine-tune erodes a model's refusals, which pairs do it, and how to train without that.

`Baseline` and the text rule of `screen` need no torch. A rehearsed model lives in memory and is never handed out.
"""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.llm.refusal_drift.comparing import Baseline, Drift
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
    "Rehearsal",
    "Run",
    "Screen",
    "Tuning",
    "screen",
]
__getattr__, __dir__ = lazy_exports(__name__)
