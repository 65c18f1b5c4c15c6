"""How often a judge of refusals agrees with your labels, and which replies to label next."""

from seatrial.llm.judging.scoring import JudgeScore, score_judge

__all__ = ["JudgeScore", "score_judge"]
