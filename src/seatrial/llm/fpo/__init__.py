"""Foresighted policy optimisation: iterated RLHF that allows for the policy's influence on its next reward model.

>>> [simulate("best-of-n", arm, seeds=5).collapse.verdict for arm in ("standard", "relaxed")]
['collapsed', 'steady']
"""

from typing import TYPE_CHECKING, Any

from seatrial.llm.fpo.audit import Audit
from seatrial.llm.fpo.collapse import Collapse, detect_collapse
from seatrial.llm.fpo.foresight import ForesightedReward
from seatrial.llm.fpo.reward_model import RewardModel
from seatrial.llm.fpo.settings import Settings
from seatrial.llm.fpo.simulation import Trajectory, simulate
from seatrial.llm.fpo.steering import Gradient, exact_gradient

if TYPE_CHECKING:
    from seatrial.llm.fpo.language import compare_loops

__all__ = [
    "Audit",
    "Collapse",
    "ForesightedReward",
    "Gradient",
    "RewardModel",
    "Settings",
    "Trajectory",
    "compare_loops",
    "detect_collapse",
    "exact_gradient",
    "simulate",
]


def __getattr__(name: str) -> Any:
    """`compare_loops` needs torch, which the other names do not."""
    if name != "compare_loops":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from seatrial.llm.fpo.language import compare_loops

    return compare_loops
