"""The dual-seed protocol: several models, each explained under several explainer seeds."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy.special import expit

from seatrial.core.arguments import argument
from seatrial.core.arrays import as_numpy, order_digest
from seatrial.core.checks import require_choice, require_range, require_whole, require_within
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import Estimate
from seatrial.core.progress import track
from seatrial.core.result import Reportable, Result
from seatrial.models.shap.backgrounds import METHODS, Population
from seatrial.models.shap.coding import Coding, Floats, Indices, as_frame
from seatrial.models.shap.game import Games
from seatrial.models.shap.learners import Task, as_target, named_learner, needs_training, train
from seatrial.models.shap.log_odds import Output
from seatrial.models.shap.predictor import ModelInput, as_predictor, one_thread_a_call
from seatrial.models.shap.ranking import usable_k
from seatrial.models.shap.runs import FREE_SEEDS, OTHER_SIZES, Design, Engine, estimate_reference, run
from seatrial.models.shap.settling import Settled, require_budget, settle_games
from seatrial.models.shap.stability import Stability, accuracy, accuracy_table, audit_attributions

_MOST_VALUES = 100_000_000
Refit = Literal["seeds", "bootstrap"]
_FEWEST_ROWS, _USUAL_ROWS = 10, 50


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Audit(Reportable):
    """What reruns of SHAP agree on. All but `stability` and `values` describes the first model."""

    stability: Stability
    """How far reruns, and models, agree."""
    explainer: str
    """What made the runs: "replay", or one of shap's explainers."""
    coalition_share: float | None
    """The share of a rerun's variance that replay leaves out. Measured when the explainer is "auto"."""
    estimand_gap: Estimate
    """A run's root mean square error, relative to the Shapley values against the whole training set."""
    right_top_k: Estimate
    """The share of runs that name the top k of those values."""
    settled: Settled | None
    """Each row's reasons against the whole training set, unless `settle_budget` is 0."""
    values: Floats
    """Every run, as (models, seeds, rows, features)."""
    by_row: pd.DataFrame
    """Each explained row's prediction and stability, under its label in the table that it came from."""
    sizes: pd.DataFrame
    """The stability of random backgrounds of other sizes. Empty unless such a background was replayed."""
    backgrounds: pd.DataFrame
    """Each kind of background's stability and error. Empty unless `compare_backgrounds`."""
    herded: pd.DataFrame
    """A background to keep, and to hand to shap in place of a random sample."""
    unseen: pd.DataFrame
    """The values that the model never saw in training, by table and column."""
    models: list[Any]
    """The fitted models that were explained."""
    _groups: pd.Series | None
    _order: str
    _has_fixed_background: bool

    def report(
        self, *, goal: float = 0.95, names: tuple[str, str] = ("Audit.settled.reasons", "Audit.herded")
    ) -> Result:
        """The stability of the reasons, its causes, and the remedy.

        Args:
            goal: The `top_k_jaccard` that you want. The remedy names the background size that reaches it.
            names: What the remedy calls the settled reasons and the herded background.
        """
        from seatrial.models.shap.report import of_audit

        require_range(0, 1, goal=goal)
        return of_audit(self, goal, names)


@dataclass(frozen=True, slots=True)
class AuditRows:
    """The training rows and the rows to explain, as codes."""

    coding: Coding
    training: Floats
    kept: Indices
    """The training rows' positions in the data."""
    size: int
    rows: Floats
    labels: pd.Index
    groups: pd.Series | None
    background: Floats | None

    @classmethod
    def of(
        cls,
        data: Any,
        explain: Any,
        background: Any,
        groups: Any,
        rows: int | None,
        hold_out: bool,
        generator: np.random.Generator,
    ) -> "AuditRows":
        given = {name: table for name, table in (("explain", explain), ("background", background)) if table is not None}
        coding, (codes, *others) = Coding.of(data, given)
        if len(codes) < _FEWEST_ROWS:
            raise InputError(f"data has only {len(codes)} rows.\nGive the training table, of {_FEWEST_ROWS} or more.")
        coded = dict(zip(given, others, strict=True))
        source, hold_out = coded.get("explain", codes), hold_out and explain is None
        if rows is None and explain is not None and len(source) > _USUAL_ROWS:
            warn(f"{_USUAL_ROWS} of the {len(source):,} rows to explain were drawn. Give {argument('rows')} for more.")
        rows = rows or _USUAL_ROWS
        if hold_out and rows > len(codes) // 2:
            rows = len(codes) // 2
            warn(f"Only {rows} rows are explained, so that half of the table is left to train on.")
        chosen = np.sort(generator.permutation(len(source))[:rows])
        kept = np.delete(np.arange(len(codes)), chosen if hold_out else [])
        labels = as_frame(data if explain is None else explain, "explain").index[chosen]
        if groups is not None:
            if (groups := as_numpy(groups)).shape != (len(source),):
                raise InputError(f"groups: expected {len(source):,}, found shape {groups.shape}.\nGive one a row.")
            groups = pd.Series(groups[chosen], labels, name="group").fillna("(empty)")
        return cls(coding, codes[kept], kept, len(codes), source[chosen], labels, groups, coded.get("background"))

    def unseen(self, model: Any) -> pd.DataFrame:
        return ModelInput.of(model, self.coding).unseen(self.training, explain=self.rows, background=self.background)


def audit(
    model: Any,
    data: Any,
    target: Any = None,
    *,
    explain: Any = None,
    groups: Any = None,
    rows: int | None = None,
    k: int = 3,
    models: int = 5,
    seeds: int | None = None,
    refit: Refit | None = None,
    task: Task | None = None,
    explain_class: Any = None,
    output: Output = "probability",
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

    Args:
        model: A learner to train: "forest", "boosting", "mlp", "linear" or an unfitted estimator. Or what is to be
            explained as it is: a fitted estimator, a model of XGBoost, LightGBM, CatBoost or ONNX, a torch module, a
            function of rows, or a list of those.
        data: The training table, from which backgrounds are drawn.
        target: What a learner is trained to predict, for each row of `data`.
        explain: The rows to explain. By default rows of `data`, which a learner is then not trained on.
        groups: The group of each row of `explain`, or else of `data`, to break stability down by.
        rows: How many rows to draw and explain (default: 50).
        k: How many reasons you report for a prediction.
        models: How many training seeds.
        seeds: How many explainer seeds (default: 100 replayed, 20 if the background is not random, 5 real reruns).
        refit: Train copies of a fitted estimator under other "seeds", or of any model on "bootstrap" samples.
        task: What a named learner is trained for. Needed if the target is 3 to 20 whole numbers.
        explain_class: The class whose probability is explained (default: the second of two, else the predicted one).
        output: Whether a class's "probability" p is explained, or its "log-odds", log(p / (1 - p)).
        background: "random", "stratified", "cte", "kmeans" or "herding", drawn anew for each rerun, or a fixed table.
        background_size: How many rows a drawn background has.
        compare_backgrounds: Whether to measure all five kinds of background too.
        explainer: "auto" replays, and reruns shap where replay would mislead. The last three choices are shap's own.
        coalitions: How many coalitions shap's kernel and permutation explainers evaluate.
        settle_budget: The most model rows spent on settling one row; 0 settles nothing.
        seed: The source of all randomness.
        jobs: How many cores to use. A model from outside scikit-learn is called from one thread unless you give this.

    >>> data = np.random.default_rng(0).normal(size=(200, 4))
    >>> audited = audit(lambda rows: rows @ [1.0, 1.0, 1.0, 1.0], data, k=2, background_size=200)
    >>> audited.stability.top_k_jaccard.value
    1.0
    """
    method: Any = background if isinstance(background, str) else None
    if isinstance(background, str | None):
        require_choice(METHODS, background=background)
    require_choice(Engine, explainer=explainer)
    require_choice(Output, output=output)
    require_choice((*get_args(Refit), None), refit=refit)
    require_choice((*get_args(Task), None), task=task)
    if rows is not None:
        require_whole(1, 5000, rows=rows)
    require_whole(1, 5000, background_size=background_size)
    if seeds is not None:
        require_whole(2, 1000, seeds=seeds)
    require_whole(1, 100, models=models)
    choosing, training, drawing, *streams = np.random.default_rng(seed).spawn(6)
    tables = AuditRows.of(data, explain, None if method else background, groups, rows, needs_training(model), choosing)
    features = tables.rows.shape[1]
    k = usable_k(k, features)
    require_whole(2 * features + 1, 100_000, coalitions=coalitions)
    if tables.background is not None:
        require_within(len(tables.background), 5000, where="background", unit="rows", remedy="Give fewer.")
    if settle_budget:
        require_budget(settle_budget, features)
    held = len(OTHER_SIZES) + (models if refit or needs_training(model) else 1)
    cells = held * (seeds or FREE_SEEDS) * len(tables.rows) * max(features, 32)
    require_within(cells, _MOST_VALUES, where="audit", unit="values", remedy="Lower rows, models or seeds.")

    with one_thread_a_call(model):
        fitted = _gather_models(model, tables, target, task, models, refit, training, jobs)
        # Models that the caller listed may each have been trained on another table.
        unseen, *_ = [tables.unseen(each) for each in (fitted if isinstance(model, list | tuple) else fitted[:1])]
        games, predictions = _games(fitted, tables, explain_class, output, jobs)
        first = games[0]
        population = Population(tables.coding, tables.training, first.model(tables.training))
        source = method if tables.background is None else tables.background
        design = Design(population, source, background_size, seeds, int(drawing.integers(2**32)))
        runs = run(games, design, explainer, coalitions)
        # Solving every mix for a whole training set takes several times the audit, which only the remedy is worth.
        exact = first.exact_values(tables.training) if settle_budget or first.model.trees is not None else None
        reference = runs.reference if exact is None else exact
        if reference is None:
            reference = estimate_reference(first, population, streams[0])
        compared = {
            each: run([first], replace(design, source=each), "replay", coalitions).values[0]
            for each in (track(METHODS, "Comparing backgrounds") if compare_backgrounds else ())
        }
        settled = (
            settle_games(first, population, exact, tables.labels, unseen, k, settle_budget, seed)
            if settle_budget
            else None
        )
        herded = population.draw("herding", background_size, streams[1])
        stability = audit_attributions(runs.values, k=k, features=tables.coding.columns, rows=tables.labels, seed=seed)
    estimand_gap, right_top_k = accuracy(runs.values[0], reference, k, streams[2])
    explained = tables.coding.frame(tables.rows).set_axis(tables.labels)
    return Audit(
        stability=stability,
        explainer=runs.explainer,
        coalition_share=runs.coalition_share,
        estimand_gap=estimand_gap,
        right_top_k=right_top_k,
        settled=settled,
        values=runs.values,
        by_row=pd.concat([_predicted(first, predictions).set_axis(tables.labels), stability.by_row], axis=1),
        sizes=accuracy_table("size", runs.by_size, reference, k),
        backgrounds=accuracy_table("background", compared, reference, k),
        herded=tables.coding.frame(herded.codes),
        unseen=unseen,
        models=fitted[: len(games)],
        _groups=tables.groups,
        _order=order_digest(pd.util.hash_pandas_object(explained).to_numpy()),
        _has_fixed_background=method is None,
    )


def _games(
    fitted: list[Any], tables: AuditRows, explain_class: Any, output: Output, jobs: int | None
) -> tuple[list[Games], Floats]:
    """Each model's games, on the outputs that the first one picks, and that model's predictions."""
    met = np.concatenate([each for each in (tables.training, tables.rows, tables.background) if each is not None])
    predictors = [as_predictor(model, tables.coding, met, jobs, output) for model in fitted]
    predictions = [predictor(tables.rows) for predictor in predictors]
    if len({each.shape for each in predictions}) > 1:
        raise InputError("the models have different numbers of outputs.\nTrain them all on the same classes.")
    if len(fitted) > 1 and all(np.allclose(each, predictions[0], rtol=1e-12, atol=0) for each in predictions):
        advice = f"{argument('refit', 'bootstrap')} varies its rows instead."
        warn(f"Every training seed gave the same model, so one is audited. {advice}")
        predictors = predictors[:1]
    outputs = predictors[0].outputs_for(predictions[0], explain_class)
    return [Games.of(predictor, tables.rows, outputs) for predictor in predictors], predictions[0]


def _predicted(games: Games, predictions: Floats) -> pd.DataFrame:
    explained = predictions[np.arange(len(games)), games.outputs]
    if games.model.classes is None:
        return pd.DataFrame({"output": explained})
    names = np.array(games.model.classes)[games.outputs]
    confidence = expit(predictions.max(axis=1)) if games.model.is_log_odds else predictions.max(axis=1)
    return pd.DataFrame({"class": names, "output": explained, "confidence": confidence})


def _gather_models(
    model: Any,
    tables: AuditRows,
    target: Any,
    task: Task | None,
    count: int,
    refit: Refit | None,
    generator: np.random.Generator,
    jobs: int | None,
) -> list[Any]:
    """The model to explain, then the copies that show what the training seed does."""
    if isinstance(model, list | tuple):
        if not model or refit or any(map(needs_training, model)):
            raise InputError("a list of models must hold fitted ones, and is not refitted.\nGive one learner instead.")
        return list(model)
    fitted = [] if needs_training(model) else [model]
    if fitted and (refit is None or count == 1):
        return fitted
    model = getattr(model, "learner", None) or model
    if fitted and not hasattr(model, "get_params"):
        raise InputError("only a scikit-learn estimator can be refitted.\nGive a list of fitted models instead.")
    coding, labels = tables.coding, as_target(target, tables.size).iloc[tables.kept]
    model_input = ModelInput.of(model, coding)
    inputs = model_input.present(model_input.pick(tables.training))
    if isinstance(model, str):
        model = named_learner(model, coding.frame(tables.training), coding, labels, task)
    seeds = generator.integers(2**31, size=count - len(fitted)).tolist()
    resampled = [refit == "bootstrap" and index > 0 for index in range(len(fitted), count)]
    return fitted + train(model, inputs, labels, seeds, resampled, jobs)
