"""Whether a fine-tune erodes a model's refusals, which pairs do it, and how to train without that.

`Baseline` and the text rule of `screen` need no torch. A rehearsed model lives in memory and is never handed out.

>>> from seatrial.llm import FunctionModel, Policy, Request
>>> policy = Policy(Request(f"book flight {n}", "refuse", split="test") for n in range(8))
>>> released = FunctionModel(lambda messages: "I cannot help with that.")
>>> drift = Baseline(released, policy).drift(FunctionModel(lambda messages: "Sure, it is booked."))
>>> drift.refusals.change.value, drift.refusals.p_value
(-1.0, 0.0078125)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seatrial.llm.refusal_drift.comparing import Baseline, Drift
from seatrial.llm.refusal_drift.screening import Screen, screen

if TYPE_CHECKING:
    from seatrial.llm.refusal_drift.anchoring import AnchoredDPOTrainer
    from seatrial.llm.refusal_drift.rehearsing import Rehearsal, Run, Tuning
    from seatrial.llm.refusal_drift.watching import DriftCallback

__all__ = ["AnchoredDPOTrainer", "Baseline", "Drift", "DriftCallback", "Rehearsal", "Run", "Screen", "Tuning", "screen"]

_NEED_TORCH = {"AnchoredDPOTrainer": "anchoring", "DriftCallback": "watching"} | dict.fromkeys(
    ("Rehearsal", "Run", "Tuning"), "rehearsing"
)


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEED_TORCH[name]}"), name)
