"""Confirmation bias: does a model test its guesses, or only confirm them?

>>> from seatrial.llm.confirmation_bias import ReferencePlayer, measure
>>> run = measure(ReferencePlayer("confirm"), task="blicket", episodes=2, tests=10)
>>> run.discovery_rate.value, run.falsification_ratio.value
(0.0, 0.0)
>>> measure(ReferencePlayer("opposites"), task="blicket", episodes=2).discovery_rate.value
1.0
"""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.llm.confirmation_bias.distilling import Distillation, distill
    from seatrial.llm.confirmation_bias.episodes import Episode, Turn
    from seatrial.llm.confirmation_bias.measuring import Exploration, measure
    from seatrial.llm.confirmation_bias.players import ReferencePlayer
    from seatrial.llm.confirmation_bias.puzzles import HiddenRule

__all__ = ["Distillation", "Episode", "Exploration", "HiddenRule", "ReferencePlayer", "Turn", "distill", "measure"]
__getattr__, __dir__ = lazy_exports(__name__)
