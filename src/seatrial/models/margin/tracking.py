"""Following a training loop of the user's own."""

from typing import Any

from numpy.typing import ArrayLike

from seatrial.core.arrays import as_numpy
from seatrial.core.errors import InputError
from seatrial.models.margin.limit import MaxMargin, Score


class Tracker:
    """Scores a linear model against `limit` each time that `update` is called, and keeps the scores by step."""

    def __init__(self, limit: MaxMargin):
        self.limit = limit
        self.history: dict[int, Score] = {}

    def update(self, model: Any, intercept: ArrayLike = 0.0, *, step: int | None = None) -> Score:
        """Score a `torch.nn.Linear`, a linear scikit-learn classifier, or coefficients and an `intercept`.

        A layer with two outputs is read as the second less the first. `step` defaults to one after the last.
        """
        coef = model
        for slopes, offset in (("weight", "bias"), ("coef_", "intercept_")):
            # A data frame's columns and a series' entries pass for attributes too, but a model has no shape.
            if hasattr(model, slopes) and not hasattr(model, "shape"):
                coef, own = as_numpy(getattr(model, slopes)), getattr(model, offset, None)
                intercept = 0.0 if own is None else as_numpy(own)
                if coef.ndim == 2 and len(coef) == 2:
                    coef, intercept = coef[1] - coef[0], 0.0 if own is None else as_numpy(own) @ as_numpy([-1, 1])
        if coef is model and (hasattr(model, "fit") or hasattr(model, "forward")):
            raise InputError(f"{type(model).__name__} has no linear weights.\nGive its last layer, once it is fitted.")
        sign = -1 if list(getattr(model, "classes_", ()))[:1] == [self.limit.positive] else 1
        score = self.limit.score(sign * as_numpy(coef), sign * as_numpy(intercept))
        self.history[next(reversed(self.history), 0) + 1 if step is None else step] = score
        return score

    def steps_to(self, alignment: float) -> int | None:
        """The first recorded step with at least this alignment."""
        return next((step for step, score in self.history.items() if score.alignment >= alignment), None)
