"""Where gradient descent is heading, and how near given weights are to it."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from seatrial.core.arrays import as_matrix, as_numpy, by_name
from seatrial.core.checks import require_choice, require_within
from seatrial.core.errors import InputError, listing, suggestion, warn
from seatrial.core.estimate import Estimate
from seatrial.core.result import Reportable, Result
from seatrial.models.margin.exact import certify, solve, split, unresolved
from seatrial.models.margin.geometry import Floats, Geometry, Rows, cosines, embed
from seatrial.models.margin.losses import LOSSES, LossName, minimise

MAX_RANK = 5_000


@dataclass(frozen=True, slots=True)
class Score:
    """One classifier beside the limit. What is undefined is NaN."""

    alignment: float
    """The cosine with the limit's direction."""
    margin: float
    """The least signed distance of a row from the boundary."""
    margin_share: float
    """`margin` over the maximum margin: 1 at best, and negative while a row is on the wrong side."""
    error: float
    """The share of rows that are not on their own side."""
    norm: float
    """The length of the weights, in the space in which margins are measured."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class MaxMargin(Reportable):
    """The direction to which gradient descent turns on one set of labelled rows."""

    separability: Literal["complete", "partial", "none"]
    """With `partial`, the limit is the max-margin direction of `separable_rows` among those that leave all other
    rows on the boundary. With `none`, it is the loss's finite minimiser."""
    margin: Estimate
    """The maximum margin between certified ends; exactly 0 unless separability is complete."""
    direction: Floats
    """A unit vector over the (standardised) columns, then the intercept. Zero if descent never leaves the origin."""
    coef: Floats
    """With `intercept`, the limit in the features' own units: scaled so that support rows score ±1, if any."""
    intercept: float
    """The limit's intercept, in the same units."""
    positive: Any
    """The class that scores above zero."""
    support: Rows
    """The rows that alone fix the direction, heaviest first."""
    support_weights: Floats
    """Their shares, which sum to 1."""
    conflict: Rows
    """Rows that no boundary can all put right: their signed mean under `conflict_weights` is zero."""
    conflict_weights: Floats
    """Their shares, which sum to 1."""
    separable_rows: Rows
    """The rows that some direction puts on the right side while it puts no row on the wrong one."""
    loss: LossName
    """The loss that `descend` follows."""
    _names: list[str]
    _labels: NDArray[Any]
    _rows: Floats
    """Each row's point, times +1 or -1 for its class."""
    _geometry: Geometry
    _tangled: Floats

    def report(self) -> Result:
        """The margin, the classifier, and the rows that fix it or that prove there is none."""
        from seatrial.models.margin.report import of_limit

        return of_limit(self)

    def score(self, coef: ArrayLike, intercept: ArrayLike = 0.0) -> Score:
        """Judge the classifier that says `positive` where `coef` . x + `intercept` > 0, in the features' own units."""
        weights = self._weights(coef, intercept)
        margins, norm = self._rows @ weights, float(np.linalg.norm(weights))
        margin = float(margins.min()) / norm if norm else np.nan
        return Score(
            alignment=float(cosines(weights[None], self.direction)[0]),
            margin=margin,
            margin_share=margin / self.margin.value if self.margin.value else np.nan,
            error=float((margins <= 0).mean()),
            norm=norm,
        )

    def _weights(self, coef: ArrayLike, intercept: ArrayLike) -> Floats:
        coef = by_name(coef.squeeze() if isinstance(coef, pd.DataFrame) and coef.size > 1 else coef, self._names)
        slopes, offset = as_matrix(coef, "coef"), as_matrix(as_numpy(intercept).reshape(-1), "intercept")
        if sorted(slopes.shape) != [1, len(self.coef)] or offset.size != 1:
            raise InputError(
                f"weights: expected {len(self.coef)} coefficients and 1 intercept, found {slopes.size} and "
                f"{offset.size}.\nGive one coefficient for each column of the features."
            )
        weights, left = self._geometry.from_units(slopes.ravel().astype(float), offset.item())
        if abs(left) <= 1e-6 * np.linalg.norm(weights):
            return weights
        raise InputError(
            f"weights: there is an intercept ({left:.3g}, after any centring), and the limit was found without one.\n"
            "Allow an intercept, or turn off scaling if the model was trained on the columns as they are."
        )


def max_margin(
    features: ArrayLike,
    labels: ArrayLike,
    *,
    positive: Any = None,
    scale: bool = True,
    intercept: bool = True,
    loss: LossName = "logistic",
) -> MaxMargin:
    """Find the exact max-margin classifier of `features` (n, d) and `labels` (n,), or prove that there is none.

    With z_i = ±x_i by class, the margin is the largest min_i z_i . u over unit vectors u. `scale` standardises the
    columns first, and `intercept` appends a column of ones, whose weight counts in the norm as it does for gradient
    descent. `positive` is set against all other classes; of two, it defaults to the greater. `loss` is the one that
    `descend` follows, and changes the limit only where no row can be separated.
    """
    require_choice(LOSSES, loss=loss)
    matrix = as_matrix(features, "features")
    require_within(min(matrix.shape), MAX_RANK, where="features", unit="rows and columns", remedy="Use fewer of one.")
    positive, is_positive = _sides(labels, positive, len(matrix))
    geometry, rows = embed(matrix, scale=scale, intercept=intercept)
    rows *= np.where(is_positive, 1.0, -1.0)[:, None]
    best, proof, margin = solve(rows), None, Estimate.exact(0.0)
    separable, tangled = np.arange(len(rows)), np.zeros((rows.shape[1], 0))
    support, shares, weights = best.support, best.shares, best.weights
    if weights is not None:
        margin = certify(rows, best)
        if rows.shape[1] >= len(rows):
            warn("With as many columns as rows almost any labels can be separated, so that says little of the task.")
    else:
        proof, separable, tangled = split(rows)
        if len(separable):
            best = solve(rows[separable] - rows[separable] @ tangled @ tangled.T)
            if best.weights is None:
                raise unresolved()
            support, shares, weights = separable[best.support], best.shares, best.weights
            # So that the columns which it uses can be told from rounding.
            sizes = np.abs(weights) * np.abs(rows).max(axis=0)
            weights[sizes < 1e-10 * sizes.max()] = 0
        else:
            support, shares, weights = support[:0], shares[:0], tangled @ minimise(rows @ tangled, LOSSES[loss])
    coef, offset = geometry.to_units(weights)
    return MaxMargin(
        separability="complete" if proof is None else "partial" if len(separable) else "none",
        margin=margin,
        direction=weights / (np.linalg.norm(weights) or 1),
        coef=coef,
        intercept=float(offset),
        positive=positive,
        support=support,
        support_weights=shares,
        conflict=proof.support if proof else support[:0],
        conflict_weights=proof.shares if proof else shares[:0],
        separable_rows=separable,
        loss=loss,
        _names=list(map(str, getattr(features, "columns", range(matrix.shape[1])))),
        _labels=as_numpy(labels).ravel(),
        _rows=rows,
        _geometry=geometry,
        _tangled=tangled,
    )


def _sides(labels: ArrayLike, positive: Any, count: int) -> tuple[Any, NDArray[np.bool_]]:
    values = as_numpy(labels)
    if values.shape not in ((count,), (count, 1)):
        raise InputError(f"labels: expected {count:,}, found shape {values.shape}.\nGive one label for each row.")
    values = values.ravel()
    try:
        classes = sorted(set(values.tolist())) if values.dtype == object else np.unique(values).tolist()
        if any(each != each for each in classes):
            raise TypeError("found NaN")
    except TypeError as error:
        raise InputError(f"labels: some are missing or of another type ({error}).\nRemove those rows.") from error
    if len(classes) < 2:
        raise InputError(f"labels: every row is {listing(classes)}.\nA margin needs rows of two classes.")
    if positive is None:
        if len(classes) > 2:
            raise InputError(f"labels: found {listing(classes, 5)}.\nChoose `positive`, to set against the rest.")
        positive = classes[1]
    elif positive not in classes:
        raise InputError(f"labels: no row is {positive!r}.\n{suggestion(str(positive), map(repr, classes))}")
    return positive, values == positive


class Tracker:
    """Scores a linear model against `limit` each time that `update` is called, and keeps the scores by step."""

    def __init__(self, limit: MaxMargin):
        self.limit = limit
        self.history: dict[int, Score] = {}

    def update(self, model: Any, intercept: ArrayLike = 0.0, *, step: int | None = None) -> Score:
        """Score `model`: a `torch.nn.Linear`, a linear scikit-learn classifier, or coefficients with an `intercept`.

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
        if (names := getattr(model, "feature_names_in_", None)) is not None:
            coef = pd.DataFrame(np.atleast_2d(coef), columns=names)
        score = self.limit.score(sign * (coef if hasattr(coef, "axes") else as_numpy(coef)), sign * as_numpy(intercept))
        self.history[next(reversed(self.history), 0) + 1 if step is None else step] = score
        return score

    def steps_to(self, alignment: float) -> int | None:
        """The first recorded step with at least this `alignment`."""
        return next((step for step, score in self.history.items() if score.alignment >= alignment), None)
