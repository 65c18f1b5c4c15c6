"""Whether a language model knows what it knows, and training that keeps it so through an update.

>>> from seatrial.llm import FunctionModel
>>> from seatrial.llm.knowing import Question, measure
>>> questions = [Question(f"What is {n} + {n}?", str(2 * n)) for n in range(20)]
>>> measure(FunctionModel(lambda messages: "It is 4."), questions[2:], samples=2).accuracy.value
0.05555555555555555
"""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.llm.knowing.answerer import Answer, Answerer
    from seatrial.llm.knowing.measuring import Assessment, Drift, Update, measure
    from seatrial.llm.knowing.metrics import Quality, quality
    from seatrial.llm.knowing.questions import Question
    from seatrial.llm.knowing.recipe import Recipe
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
    "measure",
    "quality",
    "train",
]
__getattr__, __dir__ = lazy_exports(__name__)
