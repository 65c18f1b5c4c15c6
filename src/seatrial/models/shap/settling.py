"""The remedy: Shapley values against the whole training set, sampled until the top k is beyond doubt."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from seatrial.core.errors import InputError
from seatrial.core.estimate import Estimate
from seatrial.core.intervals import share_interval
from seatrial.core.parallel import thread_map
from seatrial.core.progress import report_progress
from seatrial.core.result import Reportable, Result
from seatrial.models.shap.backgrounds import Population
from seatrial.models.shap.coding import Coding, Flags, Floats, Indices, as_frame, differ
from seatrial.models.shap.game import Games
from seatrial.models.shap.learners import needs_training
from seatrial.models.shap.log_odds import Output
from seatrial.models.shap.predictor import ModelInput, as_predictor, one_thread_a_call
from seatrial.models.shap.ranking import TIE, ranks, usable_k

# With a smaller first batch, rare large effects went unseen and sets were settled wrongly.
_FIRST_BATCH = 64
_ROWS_A_SAMPLE = 4
_STANDARD_ERRORS = 3


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Settled(Reportable):
    """An explanation with intervals. Arrays are (rows, features), or (rows,)."""

    values: Floats
    """The Shapley values."""
    margin: Floats
    """Three standard errors; 0 where the values are exact."""
    is_settled: Flags
    """Whether no interval reaches across the line under the top k."""
    model_rows: Indices
    """How many mixed rows the model was asked about."""
    reasons: pd.DataFrame
    """Each row's top k, `certain` or `tied`, and the features below them that are tied with one."""
    unseen: pd.DataFrame
    """The values that the model never saw in training, by table and column."""
    share: Estimate
    """The share of rows that are settled."""
    _rows: pd.Index

    def report(self) -> Result:
        """Each row's reasons, and how many rows have certain ones."""
        from seatrial.models.shap.report import of_settled

        return of_settled(self)


def settle(
    model: Any,
    data: Any,
    explain: Any,
    *,
    k: int = 3,
    budget: int = 100_000,
    explain_class: Any = None,
    output: Output = "probability",
    seed: int = 0,
    jobs: int | None = None,
) -> Settled:
    """Explain the rows of `explain` against all of `data`, and say which of the top `k` features are certain.

    `model` is any fitted model that `audit` takes. Trees are solved exactly, where that takes seconds. Any other model
    is sampled, where features are contested, until none is or `budget` model rows are spent on the explained row.
    A model that remembers its columns and categories gets them as in training, whatever their order and type here.
    `explain_class`, `output`, `seed` and `jobs` are as in `audit`.

    >>> data = np.random.default_rng(0).normal(size=(500, 3))
    >>> settled = settle(lambda rows: rows @ [1.0, 5.0, 3.0], data, [[1.0, 1.0, 1.0]], k=2)
    >>> settled.reasons[["feature", "status"]].values.tolist()
    [[1, 'certain'], [2, 'certain']]
    """
    if needs_training(model):
        raise InputError("settle explains a fitted model.\nFit it first, or use `audit`, which trains and settles.")
    coding, (codes, rows) = Coding.of(data, {"explain": explain})
    unseen = ModelInput.of(model, coding).unseen(codes, explain=rows)
    with one_thread_a_call(model):
        predictor = as_predictor(model, coding, np.concatenate([codes, rows]), jobs, output)
        games = Games.of(predictor, rows, predictor.outputs_for(predictor(rows), explain_class))
        population, labels = Population(coding, codes, predictor(codes)), as_frame(explain, "explain").index
        return settle_games(
            games, population, games.exact_values(codes), labels, unseen, usable_k(k, games.players), budget, seed
        )


def settle_games(
    games: Games,
    population: Population,
    exact: Floats | None,
    labels: pd.Index,
    unseen: pd.DataFrame,
    k: int,
    budget: int,
    seed: int,
) -> Settled:
    if exact is None:
        values, margin, spent = _sample(games, population, k, budget, np.random.default_rng(seed))
    else:
        values, margin, spent = exact, np.zeros_like(exact), np.zeros(len(exact), dtype=np.intp)
    ranked, contested = ranks(values), _contested(values, margin, k)
    row, feature = np.nonzero((ranked < k) | contested)
    order = np.lexsort((ranked[row, feature], row))
    row, feature = row[order], feature[order]
    reasons = {
        "row": labels[row].to_list(),
        "rank": ranked[row, feature] + 1,
        "feature": [population.coding.columns[index] for index in feature],
        "value": population.coding.frame(games.rows).astype(object).to_numpy()[row, feature],
        "shap": values[row, feature],
        "low": (values - margin)[row, feature],
        "high": (values + margin)[row, feature],
        "status": np.where(contested[row, feature], "tied", "certain"),
    }
    is_settled = np.logical_not(contested.any(axis=1))
    share = share_interval(int(is_settled.sum()), len(games))
    return Settled(values, margin, is_settled, spent, pd.DataFrame(reasons), unseen, share, labels)


def require_budget(budget: int, features: int) -> None:
    if budget < (least := _FIRST_BATCH * _ROWS_A_SAMPLE * features):
        raise InputError(
            f"a budget of {budget:,} model rows is too small for {features} features.\nGive {least:,} or more."
        )


def _contested(values: Floats, margin: Floats, k: int) -> Flags:
    sizes, on_top = np.abs(values), ranks(values) < k
    reach = margin + TIE * sizes.max(axis=1, keepdims=True)
    lowest_inside = np.where(on_top, sizes - reach, np.inf).min(axis=1, keepdims=True)
    highest_outside = np.where(on_top, -np.inf, sizes + reach).max(axis=1, keepdims=True)
    return np.where(on_top, sizes - reach <= highest_outside, sizes + reach >= lowest_inside)


def _sample(
    games: Games, population: Population, k: int, budget: int, generator: np.random.Generator
) -> tuple[Floats, Floats, Indices]:
    require_budget(budget, games.players)
    shape, others = games.rows.shape, games.model.encode(population.codes)
    by_prediction = population.by_prediction
    orders = np.array(
        [by_prediction[np.argsort(column[by_prediction], kind="stable")] for column in population.codes.T]
    )
    total, squares, counts = np.zeros(shape), np.zeros(shape), np.zeros(shape, dtype=np.intp)
    lowest, highest, spent = np.full(shape, np.inf), np.full(shape, -np.inf), np.zeros(len(games), dtype=np.intp)

    def add(work: tuple[Indices, np.random.Generator]) -> None:
        """Sample the wanted batches of some rows. A batch of m takes two rows from each of m/2 slices of an order."""
        rows, generator = work
        sizes = wanted[rows].ravel()
        batch = np.repeat(np.arange(len(sizes)), sizes)
        row, feature = rows[batch // games.players], batch % games.players
        stratum = (np.arange(len(batch)) - (sizes.cumsum() - sizes)[batch]) // 2
        position = (stratum + generator.random(len(batch))) * 2 / sizes[batch] * len(population)
        other = orders[feature, np.minimum(position.astype(np.intp), len(population) - 1)]
        moving = differ(games.rows[row, feature], population.codes[other, feature])
        gains = np.zeros(len(batch))
        gains[moving] = _gains(games, others, row[moving], other[moving], feature[moving], generator)
        np.add.at(total, (row, feature), gains)
        np.add.at(squares, (row[::2], feature[::2]), (gains[::2] - gains[1::2]) ** 2)
        np.minimum.at(lowest, (row, feature), gains)
        np.maximum.at(highest, (row, feature), gains)
        np.add.at(spent, row[moving], _ROWS_A_SAMPLE)

    wanted = np.full(shape, _FIRST_BATCH)
    while True:
        active = np.flatnonzero(wanted.any(axis=1))
        report_progress("Settling", len(games) - len(active), len(games))
        call = wanted[active].sum(axis=1).cumsum() // games.model.rows_a_call
        parts = [active[call == each] for each in np.unique(call)]
        thread_map(add, zip(parts, generator.spawn(len(parts)), strict=True), jobs=games.model.jobs)
        counts += wanted
        # A large effect that is rare may have shown itself in another row only.
        unseen = (highest - lowest).max(axis=0) / 2
        values, error = total / counts, np.sqrt(squares + unseen**2) / counts
        if not parts:
            return values, _STANDARD_ERRORS * error, spent
        doubt = np.where(_contested(values, _STANDARD_ERRORS * error, k), error, 0)
        more = np.where((doubt > 0) & (doubt >= doubt.max(axis=1, keepdims=True) / 2), counts / 2, 0)
        # Samples that cost nothing count against a looser cap, so that a near-constant column cannot run for ever.
        left = np.minimum(budget - spent, 16 * budget - _ROWS_A_SAMPLE * counts.sum(axis=1)) / _ROWS_A_SAMPLE
        wanted = 2 * (more * np.minimum(1, left / np.maximum(more.sum(axis=1), 1))[:, None] // 2).astype(np.intp)
        # A batch much smaller than those before it has coarser slices, and would widen the interval.
        wanted[wanted < counts / 8] = 0


def _gains(
    games: Games, others: Floats, row: Indices, other: Indices, feature: Indices, generator: np.random.Generator
) -> Floats:
    """The mean of a feature's gains on joining a random coalition and on joining its complement."""
    without = generator.random((len(row), games.players), dtype=np.float32) < generator.random((len(row), 1))
    without[np.arange(len(row)), feature] = False
    joined = without.copy()
    joined[np.arange(len(row)), feature] = True
    worth = [
        games.model.mixed(games.encoded, others, row, other, masks, games.outputs)
        for masks in (joined, without, ~without, ~joined)
    ]
    return (worth[0] - worth[1] + worth[2] - worth[3]) / 2
