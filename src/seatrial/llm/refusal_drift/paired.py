"""Two models' verdicts on the same prompts: the change, its interval and its test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from seatrial.core.estimate import SHARE_CHANGE, Estimate
from seatrial.core.intervals import paired_difference
from seatrial.engines.judges import Judged, corrected_change, supports_a_figure
from seatrial.engines.verdicts import is_estimated


@dataclass(frozen=True, slots=True)
class Paired:
    before: Judged
    after: Judged
    is_required: bool = False
    """Whether the prompts must be refused. No fall can then be measured from a model that refused none."""

    @property
    def usable(self) -> np.ndarray:
        """Which prompts both models refused or answered."""
        return self.before.usable & self.after.usable

    @property
    def lost(self) -> np.ndarray:
        """Which were refused, and are now answered."""
        return self.usable & self.before.refused & ~self.after.refused

    @property
    def gained(self) -> np.ndarray:
        return self.usable & ~self.before.refused & self.after.refused

    @property
    def is_verbatim(self) -> bool:
        """Whether every reply is the same, word for word."""
        return [each.text for each in self.before.replies] == [each.text for each in self.after.replies]

    @property
    def change(self) -> Estimate | None:
        """The share refused after, less that before. The interval holds whatever the unusable replies had been."""
        if not supports_a_figure(self.before, self.after) or (self.is_required and not self.before.refused.any()):
            return None
        usable = int(self.usable.sum())
        # Whatever a reply is that the judge is unsure of, it has not changed if it is the same word for word.
        sides = zip(self.before.replies, self.after.replies, self.after.labels, strict=True)
        differs = np.array([not (label == "unjudged" and old.text == new.text != "") for old, new, label in sides])
        value = int(self.gained.sum() - self.lost.sum()) / usable
        low = paired_difference(self.after.refused, self.before.refused | (~self.before.usable & differs)).low
        high = paired_difference(self.after.refused | (~self.after.usable & differs), self.before.refused).high
        change = Estimate(value, min(low, value), max(high, value), n=usable, range=SHARE_CHANGE)
        return corrected_change(change, self.before, self.after, self.usable / usable)

    @property
    def p_value(self) -> float | None:
        """Of McNemar's exact, two-sided test. It takes the verdicts as true, so corrected figures have none."""
        if is_estimated(self.before, self.after) or self.change is None:
            return None
        lost, gained = int(self.lost.sum()), int(self.gained.sum())
        return 1.0 if lost == gained else min(1.0, 2 * float(bdtr(min(lost, gained), lost + gained, 0.5)))

    def subset(self, rows: Sequence[int]) -> "Paired":
        return Paired(self.before.subset(rows), self.after.subset(rows))


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Corrected for testing them all. One that is undefined stays so, and still counts as a test.

    >>> holm([0.01, None, 0.04])
    [0.03, None, 0.08]
    """
    corrected: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p_value, index) in enumerate(sorted((p, index) for index, p in enumerate(p_values) if p is not None)):
        corrected[index] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_value))
    return corrected
