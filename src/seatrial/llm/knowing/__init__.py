"""Whether a language model knows what it knows, and training that keeps it so through an update.

>>> from seatrial.llm import FunctionModel
>>> questions = [Question(f"What is {n} + {n}?", str(2 * n)) for n in range(20)]
>>> measure(FunctionModel(lambda messages: "It is 4."), questions[2:], samples=2).accuracy.value
0.05555555555555555
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seatrial.core.questions import Question
from seatrial.llm.knowing.assessment import Assessment, Drift, Update
from seatrial.llm.knowing.matching import matches
from seatrial.llm.knowing.measuring import measure
from seatrial.llm.knowing.metrics import Quality, quality
from seatrial.llm.knowing.recipe import Recipe

if TYPE_CHECKING:
    from seatrial.engines.answerer import Answer, Answerer
    from seatrial.llm.knowing.training import Trained, train

__all__ = [
    "Answer",
    "Answerer",
    "Assessment",
    "Drift",
    "Quality",
    "Question",
    "Recipe",
    "Trained",
    "Update",
    "matches",
    "measure",
    "quality",
    "train",
]

# These need torch, which measuring an endpoint does not.
_LAZY = dict.fromkeys(("Answer", "Answerer"), "seatrial.engines.answerer") | dict.fromkeys(
    ("Trained", "train"), "seatrial.llm.knowing.training"
)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
