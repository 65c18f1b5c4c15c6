"""Figures and per-item scores from other tools."""

from seatrial.io.scores.read import read_scores
from seatrial.models.metrics.collector import ScoreLayout

__all__ = ["ScoreLayout", "read_scores"]
