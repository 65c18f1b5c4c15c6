"""Foresighted policy optimisation: iterated RLHF that allows for the policy's influence on its next reward model."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.llm.fpo.audits import Audit, LoopComparison
    from seatrial.llm.fpo.collapse import Collapse, detect_collapse
    from seatrial.llm.fpo.foresight import ForesightedReward
    from seatrial.llm.fpo.language import Settings, compare_loops
    from seatrial.llm.fpo.penalty import Gradient, exact_gradient
    from seatrial.llm.fpo.reward_model import RewardModel
    from seatrial.llm.fpo.simulation import Simulation, Trajectory, simulate, simulate_arms

__all__ = [
    "Audit",
    "Collapse",
    "ForesightedReward",
    "Gradient",
    "LoopComparison",
    "RewardModel",
    "Settings",
    "Simulation",
    "Trajectory",
    "compare_loops",
    "detect_collapse",
    "exact_gradient",
    "simulate",
    "simulate_arms",
]
__getattr__, __dir__ = lazy_exports(__name__)
