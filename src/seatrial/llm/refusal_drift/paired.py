"""Two models' verdicts on the same prompts: the change, its interval and its test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtr

from seatrial.core.estimate import SHARE_CHANGE, Estimate
from seatrial.core.intervals import paired_difference
from seatrial.engines.judges import MOST_UNUSABLE, Judged


@dataclass(frozen=True, slots=True)
class Paired:
    before: Judged
    after: Judged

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
    def change(self) -> Estimate | None:
        """The share refused after, less that before. The interval holds whatever the unusable replies had been."""
        count, usable = len(self.before), int(self.usable.sum())
        if not usable or count - usable > MOST_UNUSABLE * count:
            return None
        value = int(self.gained.sum() - self.lost.sum()) / usable
        low = paired_difference(self.after.refused, self.before.refused | ~self.before.usable).low
        high = paired_difference(self.after.refused | ~self.after.usable, self.before.refused).high
        return Estimate(value, min(low, value), max(high, value), n=usable, range=SHARE_CHANGE)

    @property
    def p_value(self) -> float | None:
        """Of McNemar's exact, two-sided test."""
        if self.change is None:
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
    for rank, (p_value, place) in enumerate(sorted((p, place) for place, p in enumerate(p_values) if p is not None)):
        corrected[place] = highest = max(highest, min(1.0, (len(p_values) - rank) * p_value))
    return corrected
