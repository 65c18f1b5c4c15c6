"""Whether training made a model worse, by more than sampling noise."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from seatrial.core.arguments import argument

_LEVEL = 0.025
_FEWEST_TO_TEST = 20


def fell(before: ArrayLike, after: ArrayLike, *, tolerance: float = 0.0, plain: float = math.inf) -> bool:
    """Whether the mean of paired scores fell by more than `tolerance`, and passes a one-sided t-test at 2.5%.

    A fall of `plain` or more needs no test. Nor does one on under 20 items, where the test would miss real harm. The
    reports' intervals would not serve here: they allow for outcomes that were never seen, so on a few items they
    include 0 however bad the new model is.

    >>> fell([1, 0, 1, 1, 0], [0, 1, 1, 0, 0]), fell([1, 0, 1, 1, 0] * 4, [0, 1, 1, 0, 0] * 4)
    (True, False)
    """
    falls = np.asarray(before, dtype=np.float64).ravel() - np.asarray(after, dtype=np.float64).ravel()
    if not falls.size or (mean := float(falls.mean())) <= tolerance + 1e-9:
        return False
    if mean >= plain or falls.size < _FEWEST_TO_TEST:
        return not math.isnan(mean)
    return bool(mean > stdtrit(falls.size - 1, 1 - _LEVEL) * falls.std(ddof=1) / math.sqrt(falls.size))


def kept_although(harm: str) -> str:
    """The warning in the report of a model that `keep_worse` kept."""
    return f"The model is worse than the old one, and was saved only because of {argument('keep_worse', True)}: {harm}."
