"""One run of descent beside its limit: the path, the radial and tangential flows, and the milestones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq

from seatrial.core.checks import require_choice, require_positive, require_whole
from seatrial.core.errors import InputError, warn
from seatrial.core.progress import report_progress
from seatrial.core.result import Reportable, Result
from seatrial.models.margin import schemes
from seatrial.models.margin.geometry import Floats, cosines, lengths
from seatrial.models.margin.limit import MaxMargin
from seatrial.models.margin.losses import LOSSES

Scheme = Literal["plain", "normalised", "momentum"]
LEVELS = (0.5, 0.9, 0.99, 0.999)
_KEPT_STEPS, _FORECAST_STEPS, _BLOCK = 120, 160, 250


@dataclass(frozen=True, slots=True)
class Milestone:
    """When a run first reaches a goal."""

    steps: float | None
    """`None` if not by the last step of the run or of its forecast."""
    observed: bool = False
    """Whether that step was run, and not forecast."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Descent(Reportable):
    """A run, as arrays with one entry for each of a few hundred log-spaced `steps`. What is undefined is NaN.

    `alignment`, `margin`, `error` and `norm` are as in `Score`, and `loss` is the mean loss. `coef` and `intercept`
    are the classifier in the features' own units. `limit`, `scheme` and `learning_rate` are as `descend` took them.
    """

    limit: MaxMargin
    scheme: Scheme
    learning_rate: float
    milestones: dict[float, Milestone]
    """By level of alignment. Every step that was run is tested, not only those kept here."""
    no_errors: Milestone
    """When every row is first on its own side."""
    steps: Floats
    observed: NDArray[np.bool_]
    """True for the steps that were run. The forecast ones follow them."""
    alignment: Floats
    margin: Floats
    loss: Floats
    error: Floats
    norm: Floats
    radial: Floats
    """The growth of the norm in one step."""
    turning: Floats
    """The tangential flow: the angle, in radians, through which the direction turns in one step."""
    alignment_rate: Floats
    """The part of the turning that raises the alignment."""
    coef: Floats
    intercept: Floats

    def report(self) -> Result:
        """How far the run has turned, the steps that the rest would take, and its curves."""
        from seatrial.models.margin.report import of_descent

        return of_descent(self)


@dataclass(frozen=True, slots=True)
class _Stretch:
    """The observed or the forecast part of a run."""

    steps: Floats
    weights: Floats
    velocities: Floats
    reached: Floats
    """The first step at each level, then the first without errors; NaN for never."""


def descend(
    limit: MaxMargin,
    *,
    scheme: Scheme = "plain",
    steps: int = 10_000,
    learning_rate: float | None = None,
    start: tuple[ArrayLike, ArrayLike] | None = None,
    levels: Sequence[float] = (),
    forecast: bool = True,
) -> Descent:
    """Run full-batch descent on the rows of `limit`, from zero or from `start` = (coef, intercept).

    The `scheme` "plain" follows the mean of `limit.loss` for `steps` steps and, with `forecast`, goes on as a flow to
    step 1e100. "normalised" and "momentum" follow the log of the exponential loss, and have no forecast.
    `learning_rate` defaults to the largest that is known to be safe: 4n / |Z|^2 for the logistic loss, else
    1 / max |z_i|^2. `levels` are cosines that get a milestone, beside 0.5, 0.9, 0.99 and 0.999.
    """
    require_choice(Scheme, scheme=scheme)
    require_whole(1, steps=steps)
    require_positive(learning_rate=learning_rate)
    if not all(-1 <= level <= 1 for level in levels):
        raise InputError(f"levels: expected cosines, found {list(levels)}.\nKeep each between -1 and 1.")
    rows, loss, levels = limit._rows, LOSSES[limit.loss], [*LEVELS, *levels]
    safe = LOSSES[limit.loss if scheme == "plain" else "exponential"].safe_rate(rows)
    if (rate := float(learning_rate or safe)) > 2 * safe:
        warn(f"Above a learning rate of {2 * safe:.3g} descent may oscillate, which the forecast does not follow.")
    first = np.zeros(rows.shape[1]) if start is None else limit._weights(*start)
    if scheme == "plain":
        iterates = schemes.plain(rows, first, rate, loss)
    else:
        iterates = schemes.normalised(rows, first, rate, momentum=scheme == "momentum")
    parts = [run := _observe(iterates, int(steps), limit.direction, levels, f"{scheme} descent")]
    if forecast and scheme == "plain" and limit.direction.any():
        report_progress("forecast", 0)
        parts.append(_forecast(run, limit, levels, int(steps), rate))
    return _assemble(parts, limit, scheme, levels, rate)


def _observe(
    iterates: schemes.Iterates, steps: int, direction: Floats, levels: Sequence[float], label: str
) -> _Stretch:
    kept = np.unique(np.append(np.geomspace(1, steps, _KEPT_STEPS).round().astype(int), steps))
    reached, weights, velocities = np.full(len(levels) + 1, np.nan), [], []
    for done in range(0, steps + 1, _BLOCK):
        report_progress(label, done, steps)
        with np.errstate(over="ignore", invalid="ignore"):
            block, least, moves = map(np.array, zip(*islice(iterates, min(_BLOCK, steps + 1 - done)), strict=True))
            if not (np.isfinite(lengths(block)).all() and np.isfinite(lengths(moves)).all()):
                raise InputError("Descent overflowed.\nLower the learning rate, or use the logistic loss.")
        met = np.column_stack([cosines(block, direction)[:, None] >= np.array(levels), least > 0])
        reached = np.fmin(reached, np.where(met.any(axis=0), done + met.argmax(axis=0), np.nan))
        here = kept[(kept >= done) & (kept < done + _BLOCK)] - done
        weights.append(block[here])
        velocities.append(moves[here])
    return _Stretch(kept.astype(float), np.concatenate(weights), np.concatenate(velocities), reached)


def _forecast(run: _Stretch, limit: MaxMargin, levels: Sequence[float], steps: int, rate: float) -> _Stretch:
    end, weights_at, velocity_at = schemes.flow(
        limit._rows, limit.separable_rows, limit._tangled, run.weights[-1], steps, rate, LOSSES[limit.loss]
    )
    begin = math.log(run.steps[-1])
    if len(limit.separable_rows) and end < math.log(schemes.HORIZON):
        warn(f"The forecast ends at step {math.exp(end):.0e}, where rounding overtook it.")
    # Denser at first, where the direction still moves.
    times = begin + (end - begin) * np.linspace(0, 1, _FORECAST_STEPS + 1)[int(end > begin) :] ** 2

    def first_step(measure: Callable[[Floats], float], level: float) -> float:
        def surplus(time: float) -> float:
            return measure(weights_at(time)) - level

        for before, time in pairwise([begin, *times]):
            if surplus(time) > 0:
                return math.exp(before if surplus(before) > 0 else brentq(surplus, before, time, xtol=1e-6))
        return np.nan

    reached = np.full(len(levels) + 1, np.nan)
    for index in np.flatnonzero(np.isnan(run.reached[:-1])).tolist():
        reached[index] = first_step(lambda weights: cosines(weights[None], limit.direction)[0], levels[index])
    if np.isnan(run.reached[-1]) and limit.separability == "complete":
        reached[-1] = first_step(lambda weights: (limit._rows @ weights).min(), 0)
    weights, velocities = (np.array([part(time) for time in times]) for part in (weights_at, velocity_at))
    return _Stretch(np.exp(times), weights, velocities, reached)


def _assemble(parts: list[_Stretch], limit: MaxMargin, scheme: Scheme, levels: Sequence[float], rate: float) -> Descent:
    steps, weights, velocities = (
        np.concatenate([getattr(part, name) for part in parts]) for name in ("steps", "weights", "velocities")
    )
    norm = lengths(weights)
    per_norm = np.divide(1, norm, out=np.full(len(norm), np.nan), where=norm > 0)
    headings = weights * per_norm[:, None]
    radial = np.einsum("ij,ij->i", headings, velocities)
    sideways = (velocities - radial[:, None] * headings) * per_norm[:, None]
    value, summaries = LOSSES[limit.loss].value, []
    for some in np.array_split(weights, len(weights) // 16 + 1):
        margins = some @ limit._rows.T
        with np.errstate(over="ignore"):
            mean_loss = value(np.minimum(margins, 600)).mean(axis=1)
        summaries.append([margins.min(axis=1), mean_loss, (margins <= 0).mean(axis=1)])
    least, loss, error = np.concatenate(summaries, axis=1)
    milestones = [
        Milestone(None if np.isnan(step := np.fmin(seen, foreseen)) else float(step), not np.isnan(seen))
        for seen, foreseen in zip(parts[0].reached, parts[-1].reached, strict=True)
    ]
    coef, intercept = limit._geometry.to_units(weights)
    return Descent(
        limit=limit,
        scheme=scheme,
        learning_rate=rate,
        milestones=dict(zip(levels, milestones[:-1], strict=True)),
        no_errors=milestones[-1],
        steps=steps,
        observed=np.arange(len(steps)) < len(parts[0].steps),
        alignment=cosines(weights, limit.direction),
        margin=least * per_norm,
        loss=loss,
        error=error,
        norm=norm,
        radial=radial,
        turning=lengths(sideways),
        alignment_rate=sideways @ limit.direction,
        coef=coef,
        intercept=intercept,
    )
