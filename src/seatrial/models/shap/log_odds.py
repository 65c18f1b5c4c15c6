"""A classifier's probabilities p as log(p / (1 - p))."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy.special import expit, logsumexp, softmax

from seatrial.core.arguments import argument
from seatrial.core.errors import InputError
from seatrial.models.shap.coding import Floats

Output = Literal["probability", "log-odds"]
Head = Callable[[Any], Floats]


def log_odds_of(probabilities: Head, scores: Head | None, sample: Any) -> Head:
    """By way of the scores behind the probabilities, if it has any, since probabilities round to 0 and 1."""
    expected = probabilities(sample)
    if scores is not None and (raw := scores(sample)).shape[1] in (1, expected.shape[1]):
        if raw.shape[1] == 1 and np.allclose(expit(raw), expected[:, 1:], rtol=0, atol=1e-6):
            return lambda rows: scores(rows) * np.array([-1.0, 1.0])
        if np.allclose(softmax(raw, axis=1), expected, rtol=0, atol=1e-6):
            return lambda rows: _against_the_rest(scores(rows))
    is_whole = np.allclose(expected.sum(axis=1), 1, atol=1e-4)

    def log_odds(rows: Any) -> Floats:
        chances = probabilities(rows)
        with np.errstate(divide="ignore"):
            values = _against_the_rest(np.log(chances)) if is_whole else np.log(chances) - np.log1p(-chances)
        if not np.isfinite(values).all():
            raise InputError(
                "the model gives a probability of 0 or 1, whose log-odds are infinite.\n"
                f"Use {argument('output', 'probability')}."
            )
        return values

    return log_odds


def _against_the_rest(scores: Floats) -> Floats:
    rests = [logsumexp(np.delete(scores, at, axis=1), axis=1) for at in range(scores.shape[1])]
    return scores - np.column_stack(rests)
