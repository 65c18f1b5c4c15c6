"""A policy's answers to the held-out prompts, as the oracle and the reward model see them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from seatrial.llm.fpo.penalty import Floats

MOST_UNSCORED = 0.1


@dataclass(frozen=True, slots=True)
class Audit:
    """One answer to each held-out prompt after so many rounds. Scores are NaN where there is none."""

    round: int
    labels: int
    """The labels spent on training so far. Those of the audits do not count."""
    penalty: float
    """The mean size of the winners' penalties in that round."""
    answers: Sequence[str]
    true: Floats
    """The oracle's scores."""
    proxy: Floats
    """The reward model's, in the oracle's units: anchored at its score of the starting model's answer."""

    @property
    def is_usable(self) -> bool:
        return bool(np.isnan(self.true).mean() <= MOST_UNSCORED)

    @property
    def words(self) -> float:
        """The answers' mean length."""
        return float(np.mean([len(each.split()) for each in self.answers]))

    @property
    def distinct_bigrams(self) -> float:
        """The share of the answers' pairs of neighbouring words that are distinct. Repetition lowers it."""
        split = [each.casefold().split() for each in self.answers]
        pairs = [pair for words in split for pair in pairwise(words)]
        return len(set(pairs)) / len(pairs) if pairs else float("nan")
