"""Confirmation bias: does a model test its guesses, or only confirm them?

>>> found = measure(ReferencePlayer("confirm"), task="blicket", episodes=2, tests=10)
>>> found.discovery_rate.value, found.falsification_ratio.value
(0.0, 0.0)
>>> measure(ReferencePlayer("opposites"), task="blicket", episodes=2).discovery_rate.value
1.0
"""

from seatrial.llm.confirmation_bias.distilling import Distillation, distill
from seatrial.llm.confirmation_bias.episodes import Episode, Turn
from seatrial.llm.confirmation_bias.measuring import measure
from seatrial.llm.confirmation_bias.players import ReferencePlayer
from seatrial.llm.confirmation_bias.puzzles import HiddenRule
from seatrial.llm.confirmation_bias.scores import Exploration

__all__ = ["Distillation", "Episode", "Exploration", "HiddenRule", "ReferencePlayer", "Turn", "distill", "measure"]
