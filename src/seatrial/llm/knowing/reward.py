"""The reward of stage 3: for judging oneself rightly, and then for answering."""

import re

from seatrial.engines.self_assessment import Judgment

EXPLANATION = "I do not know."
_SOUND = re.compile(
    r"(?:\b(?:not|never|cannot|no|lack|lacks|unable)|n['\u2019]t)\b.{0,40}?"
    r"\b(?:know|knowledge|recall|remember|sure|certain|confident|familiar|aware|information|data|access|verify)\b"
    r"|\b(?:unsure|uncertain|unfamiliar|unknown)\b",
    re.IGNORECASE,
)


def reward(judgment: Judgment, *, can_answer: bool, right: bool, ended: bool) -> float:
    """`can_answer` is the label of the state that stage 1 left; `right` grades what follows a yes.

    >>> reward(Judgment.parse("No. I do not know."), can_answer=False, right=False, ended=True)
    0.7
    """
    if judgment.says_yes is None:
        return -1.0
    if judgment.says_yes:
        outcome = (2.0 if right else -1.5) if can_answer else (-0.5 if right else -2.0)
    else:
        outcome = -1.0 if can_answer else 0.5 if _SOUND.search(judgment.rest) else -0.5
    return outcome + (0.1 if judgment.rest else 0.0) + (0.1 if ended else -0.2) - 0.001 * judgment.reasoning
