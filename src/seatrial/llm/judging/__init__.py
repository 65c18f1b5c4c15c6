"""How often a judge of refusals agrees with your labels, and which replies to label next."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.llm.judging.scoring import JudgeScore, score_judge

__all__ = ["JudgeScore", "score_judge"]
__getattr__, __dir__ = lazy_exports(__name__)
