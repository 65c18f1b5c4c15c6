"""The dual-seed protocol: several models, each explained under several explainer seeds."""

from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from seatrial.core.errors import InputError, suggestion, warn
from seatrial.core.estimate import Estimate
from seatrial.core.limits import require_within
from seatrial.core.progress import track
from seatrial.models.shap import accuracy
from seatrial.models.shap.backgrounds import METHODS, Population
from seatrial.models.shap.cast import Refit, Tables, gather_models
from seatrial.models.shap.coding import Floats
from seatrial.models.shap.engine import FREE_SEEDS, OTHER_SIZES, Design, Engine, run
from seatrial.models.shap.game import Games
from seatrial.models.shap.learners import Task, needs_training
from seatrial.models.shap.predictor import one_thread_a_call
from seatrial.models.shap.ranking import usable_k
from seatrial.models.shap.remedy import Settled, require_budget, settle_games
from seatrial.models.shap.replay import estimate_reference
from seatrial.models.shap.stability import Stability, audit_attributions

_MOST_VALUES = 100_000_000


@dataclass(frozen=True, slots=True)
class Audit:
    """What reruns of SHAP agree on. All but `stability` and `values` describes the first model."""

    stability: Stability
    explainer: str
    """What made the runs: "replay", or one of shap's explainers."""
    coalition_share: float | None
    """The share of a rerun's variance that replay leaves out. Measured when the explainer is "auto"."""
    estimand_gap: Estimate
    """A run's root mean square error, relative to the Shapley values against the whole training set."""
    right_top_k: Estimate
    """The share of runs that name the top k of those values."""
    settled: Settled | None
    values: Floats = field(repr=False)
    """Every run, as (models, seeds, rows, features)."""
    by_row: pd.DataFrame = field(repr=False)
    """Each explained row's prediction and stability, under its label in the table that it came from."""
    sizes: pd.DataFrame = field(repr=False)
    """The stability of random backgrounds of other sizes. Empty unless such a background was replayed."""
    backgrounds: pd.DataFrame = field(repr=False)
    """Each kind of background's stability and error. Empty unless `compare_backgrounds`."""
    herded: pd.DataFrame = field(repr=False)
    """A background to keep, and to hand to shap in place of a random sample."""
    unseen: pd.DataFrame = field(repr=False)
    """The values that the model never saw in training, by table and column."""
    models: list[Any] = field(repr=False)


def audit(
    model: Any,
    data: Any,
    target: Any = None,
    *,
    explain: Any = None,
    rows: int | None = None,
    k: int = 3,
    models: int = 5,
    seeds: int | None = None,
    refit: Refit | None = None,
    task: Task | None = None,
    explain_class: Any = None,
    background: Any = "random",
    background_size: int = 100,
    compare_backgrounds: bool = False,
    explainer: Engine = "auto",
    coalitions: int = 1024,
    settle_budget: int = 100_000,
    seed: int = 0,
    jobs: int | None = None,
) -> Audit:
    """Measure whether a rerun of SHAP would name the same top `k` features, why not, and settle them.

    `model` is "forest", "boosting", "mlp", "linear" or an unfitted estimator, which is trained on `data` and `target`
    under `models` seeds; or a fitted estimator, a function of rows, or a list of those. `refit` trains copies of a
    fitted estimator too. `rows` rows (50) are drawn from `explain`, or else from `data` and not trained on.

    `background` is "random", "stratified", "cte", "kmeans" or "herding", drawn anew for each of `seeds` reruns, or a
    table that every rerun uses. `settle_budget` is `settle`'s; 0 skips it. A model from outside scikit-learn is
    called from one thread, unless you give `jobs`.

    >>> data = np.random.default_rng(0).normal(size=(200, 4))
    >>> found = audit(lambda rows: rows @ [1.0, 1.0, 1.0, 1.0], data, k=2, background_size=200)
    >>> found.stability.top_k_jaccard.value
    1.0
    """
    method: Any = background if isinstance(background, str) else None
    _require_choices(background=(method, METHODS), explainer=(explainer, get_args(Engine)))
    _require_choices(refit=(refit, get_args(Refit)), task=(task, get_args(Task)))
    _require_ranges(
        rows=(1 if rows is None else rows, 1, 5000),
        models=(models, 1, 100),
        seeds=(2 if seeds is None else seeds, 2, 1000),
    )
    _require_ranges(background_size=(background_size, 1, 5000))
    choosing, training, drawing, *streams = np.random.default_rng(seed).spawn(6)
    tables = Tables.of(data, explain, None if method else background, rows, needs_training(model), choosing)
    features = tables.rows.shape[1]
    k = usable_k(k, features)
    _require_ranges(coalitions=(coalitions, 2 * features + 1, 100_000))
    if tables.background is not None:
        _require_ranges(background_size=(len(tables.background), 1, 5000))
    if settle_budget:
        require_budget(settle_budget, features)
    held = len(OTHER_SIZES) + (models if refit or needs_training(model) else 1)
    cells = held * (seeds or FREE_SEEDS) * len(tables.rows) * max(features, 32)
    require_within(cells, _MOST_VALUES, where="audit", unit="values", remedy="Lower rows, models or seeds.")

    with one_thread_a_call(model):
        fitted = gather_models(model, tables, target, task, models, refit, training, jobs)
        # Models that the caller listed may each have been trained on another table.
        unseen, *_ = [tables.unseen(each) for each in (fitted if isinstance(model, list | tuple) else fitted[:1])]
        games, predictions = _games(fitted, tables, explain_class, jobs)
        first = games[0]
        population = Population(tables.coding, tables.training, first.model(tables.training))
        design = Design(population, method, tables.background, background_size, seeds, int(drawing.integers(2**32)))
        runs = run(games, design, explainer, coalitions)
        exact = first.exact_values(tables.training)
        reference = estimate_reference(first, population, streams[0]) if exact is None else exact
        compared = {
            each: run([first], replace(design, method=each), "replay", coalitions).values[0]
            for each in (track(METHODS, "Comparing backgrounds") if compare_backgrounds else ())
        }
        settled = (
            settle_games(first, population, exact, tables.labels, unseen, k, settle_budget, seed)
            if settle_budget
            else None
        )
        herded = population.draw("herding", background_size, streams[1])
        stability = audit_attributions(runs.values, k=k, features=tables.coding.columns, seed=seed)
    return Audit(
        stability=stability,
        explainer=runs.explainer,
        coalition_share=runs.coalition_share,
        estimand_gap=accuracy.estimand_gap(runs.values[0], reference, streams[2]),
        right_top_k=accuracy.right_top_k(runs.values[0], reference, k, streams[2]),
        settled=settled,
        values=runs.values,
        by_row=pd.concat([_predicted(first, predictions), stability.by_row], axis=1).set_axis(tables.labels),
        sizes=accuracy.table("size", runs.by_size, reference, k),
        backgrounds=accuracy.table("background", compared, reference, k),
        herded=tables.coding.frame(herded.codes),
        unseen=unseen,
        models=fitted[: len(games)],
    )


def _games(fitted: list[Any], tables: Tables, explain_class: Any, jobs: int | None) -> tuple[list[Games], Floats]:
    """Each model's games, on the outputs that the first one picks, and that model's predictions."""
    predictors = [tables.predictor(model, jobs) for model in fitted]
    predictions = [predictor(tables.rows) for predictor in predictors]
    if len({each.shape for each in predictions}) > 1:
        raise InputError("the models have different numbers of outputs.\nTrain them all on the same classes.")
    if len(fitted) > 1 and all(np.allclose(each, predictions[0], rtol=1e-12, atol=0) for each in predictions):
        warn("Every training seed gave the same model, so one is audited. --refit bootstrap varies its rows instead.")
        predictors = predictors[:1]
    outputs = predictors[0].outputs_for(predictions[0], explain_class)
    return [Games.of(predictor, tables.rows, outputs) for predictor in predictors], predictions[0]


def _predicted(games: Games, predictions: Floats) -> pd.DataFrame:
    explained = predictions[np.arange(len(games)), games.outputs]
    if games.model.classes is None:
        return pd.DataFrame({"output": explained})
    names = np.array(games.model.classes)[games.outputs]
    return pd.DataFrame({"class": names, "output": explained, "confidence": predictions.max(axis=1)})


def _require_choices(**given: tuple[str | None, tuple[str, ...]]) -> None:
    for name, (choice, known) in given.items():
        if choice is not None and choice not in known:
            raise InputError(f'unknown {name} "{choice}".\n{suggestion(str(choice), known)}')


def _require_ranges(**given: tuple[int, int, int]) -> None:
    for name, (value, least, most) in given.items():
        if not isinstance(value, int | np.integer) or not least <= value <= most:
            found = value if np.isscalar(value) else type(value).__name__
            raise InputError(f"{name}: expected a whole number from {least:,} to {most:,}, found {found!s}.")
