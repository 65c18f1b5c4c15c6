"""Figures and per-item scores from other tools."""

from seatrial.io.scores.collector import ScoreLayout
from seatrial.io.scores.read import read_scores

__all__ = ["ScoreLayout", "read_scores"]
