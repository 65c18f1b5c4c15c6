"""What a fitted model remembers of the table that it was trained on: its columns' names, categories and ranges."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble, impute, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from seatrial.core.errors import InputError, listing
from seatrial.engines.categories import Column, Span

_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)
_HISTOGRAMS = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
# Where a wrapper keeps the fitted models that it hands its table to, unchanged.
_MEMBERS = {
    "CalibratedClassifierCV": "calibrated_classifiers_",
    "TransformedTargetRegressor": "regressor_",
    **dict.fromkeys(["_CalibratedClassifier", "FrozenEstimator"], "estimator"),
    **dict.fromkeys(["FixedThresholdClassifier", "TunedThresholdClassifierCV"], "estimator_"),
    **dict.fromkeys(["VotingClassifier", "VotingRegressor", "StackingClassifier", "StackingRegressor"], "estimators_"),
    **dict.fromkeys(["OneVsRestClassifier", "MultiOutputClassifier", "MultiOutputRegressor"], "estimators_"),
}
Sources = list[int | None]
"""For each column that a step takes or gives, the model's own column, if it is that one still."""
_FEWEST_SPLITS, _MOST_TREES = 5, 100
FORESTS = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)


def feature_names(model: Any) -> list[str] | None:
    """The names of the columns that `model` was trained on, in order; `None` if it was trained without names."""
    model = _behind(model)
    if (names := getattr(model, "feature_names_in_", None)) is None:
        if isinstance(model, Pipeline):
            return feature_names(next((step for _, step in model.steps if step not in (None, "passthrough")), None))
        if members := _members(model):
            return feature_names(members[0])
        if _is_from(model, "lightgbm"):
            names = getattr(model, "booster_", model).feature_name()
        else:
            names = getattr(model, "feature_names_", None)  # CatBoost's.
    # Both libraries number the columns of an array.
    if names is None or all(name in (str(index), f"Column_{index}") for index, name in enumerate(names)):
        return None
    return [str(name) for name in names]


def column_indices(names: Sequence[str], columns: Iterable[Any], where: str) -> list[int]:
    """Where each of a model's `names` stands among a table's columns."""
    spelt = {str(column): index for index, column in enumerate(columns)}
    # LightGBM stores a name with underscores for its spaces.
    spelt = {column.replace(" ", "_"): index for column, index in spelt.items()} | spelt
    if missing := [name for name in names if name not in spelt]:
        raise InputError(f"{where} has no column {listing(missing)}, which was there in training.\nAdd it.")
    return [spelt[name] for name in names]


def model_columns(model: Any, table: pd.DataFrame) -> list[Column]:
    """How `model` takes each column of `table`, which has the model's columns in the model's order."""
    survey = _Survey(table, [Column() for _ in table.columns])
    survey.visit(_behind(model), list(range(table.shape[1])))
    return survey.columns


def _behind(model: Any) -> Any:
    """The estimator behind `estimator.predict_proba`."""
    is_method = getattr(model, "__name__", "") in ("predict", "predict_proba", "predict_log_proba", "decision_function")
    return getattr(model, "__self__", model) if is_method else model


def _members(model: Any) -> list[Any]:
    members = getattr(model, _MEMBERS.get(type(model).__name__, "best_estimator_"), [])
    return members if isinstance(members, list) else [members]


@dataclass(frozen=True, slots=True)
class _Survey:
    """Follows the table's columns through a model, to the steps that learnt something of them."""

    table: pd.DataFrame
    columns: list[Column]

    def visit(self, step: Any, sources: Sources) -> Sources:
        """Note what `step` knows of these columns, and return what it passes on. Nothing, if that is not known."""
        own = {at: self.columns[index] for at, index in enumerate(sources) if index is not None}
        if not own or step == "drop":
            return []
        if step in (None, "passthrough") or (type(step) is preprocessing.FunctionTransformer and step.func is None):
            return sources
        if isinstance(step, Pipeline):
            for _, inner in step.steps:
                sources = self.visit(inner, sources)
            return sources
        if isinstance(step, ColumnTransformer):
            return self._side_by_side(step, sources)
        if type(step) is impute.SimpleImputer:
            for column in own.values():
                column.gap_marker = (step.missing_values,)
            kept = [index for index, fill in zip(sources, step.statistics_, strict=True) if not pd.isna(fill)]
            return _padded(sources if step.keep_empty_features else kept, len(step.get_feature_names_out()))
        for at, span in _spans(step).items():
            if at in own:
                own[at].spans.append(span)
        if isinstance(step, _ENCODERS):
            for at, column in own.items():
                column.learn(step.categories_[at], complete=isinstance(step.categories, str))
        elif isinstance(step, _HISTOGRAMS):
            self._histogram_boosting(step, own)
        elif _is_from(step, "lightgbm"):
            self._lightgbm(getattr(step, "booster_", step), sources)
        elif _is_from(step, "xgboost") and hasattr(step, "get_booster"):
            self._xgboost(step.get_booster(), own)
        elif _is_from(step, "catboost"):
            # It keeps only hashes of its categories.
            for at in own.keys() & {*step.get_cat_feature_indices(), *step.get_text_feature_indices()}:
                own[at].is_opaque = True
        elif members := _members(step):
            for member in members:
                self.visit(member, sources)
        elif not _takes_numbers(step):
            for column in own.values():
                column.is_opaque = True
        return []

    def _side_by_side(self, step: ColumnTransformer, sources: Sources) -> Sources:
        header = pd.DataFrame([range(len(sources))], columns=getattr(step, "feature_names_in_", None))
        passed: Sources = []
        for name, inner, chosen in step.transformers_:
            span = step.output_indices_[name]
            if span.stop > span.start:
                taken = np.ravel(_safe_indexing(header, chosen, axis=1))
                passed += _padded(self.visit(inner, [sources[at] for at in taken]), span.stop - span.start)
        return passed

    def _histogram_boosting(self, step: Any, own: dict[int, Column]) -> None:
        if step.is_categorical_ is not None:
            encoder = step._preprocessor.named_transformers_["encoder"]
            for at, categories in zip(np.flatnonzero(step.is_categorical_).tolist(), encoder.categories_, strict=True):
                if at in own:
                    own[at].learn_dtype(categories)

    def _xgboost(self, booster: Any, own: dict[int, Column]) -> None:
        # Before 3.1 it kept no categories, and then refuses text.
        if "c" in (booster.feature_types or ()) and hasattr(booster, "get_categories"):
            for at, (_, categories) in enumerate(booster.get_categories(export_to_arrow=True).to_arrow() or ()):
                if categories is not None and at in own:
                    own[at].learn_dtype(categories.to_pylist())

    def _lightgbm(self, booster: Any, sources: Sources) -> None:
        """It keeps the categories of each column of type `category`, but not which columns those were."""
        if not (lists := booster.pandas_categorical):
            return
        dtypes = {at: self.table.dtypes.iloc[index] for at, index in enumerate(sources) if index is not None}
        typed = {at for at, dtype in dtypes.items() if isinstance(dtype, pd.CategoricalDtype)}
        texts = {at for at, dtype in dtypes.items() if dtype.kind == "O"}
        splits = booster.dump_model(num_iteration=1)["feature_infos"]
        split = {at for at, name in enumerate(booster.feature_name()) if splits.get(name, {}).get("values")}
        categorical = next((sorted(each) for each in (typed, texts | split, texts) if len(each) == len(lists)), None)
        if categorical is None and None not in sources:
            raise InputError(
                f"the model was trained on {len(lists)} columns of categories, and does not say which they are.\n"
                'In Python, give them the type "category", as in training.'
            )
        for at, categories in zip(categorical or (), lists, strict=False):
            if (index := sources[at]) is not None:
                self.columns[index].learn_dtype(categories)


def _padded(sources: Sources, width: int) -> Sources:
    return sources + [None] * (width - len(sources))


def _takes_numbers(step: Any) -> bool:
    """Whether this is one of scikit-learn's steps that turn their input into floats before anything else."""
    library, family, *_ = *type(step).__module__.split("."), ""
    may_take_text = family in ("base", "compose", "feature_extraction", "feature_selection", "pipeline")
    holds_others = any(hasattr(step, name) for name in ("func", "estimator")) and not hasattr(step, "n_outputs_")
    return library == "sklearn" and not may_take_text and not holds_others


def _is_from(model: Any, library: str) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(model).__mro__)


def _spans(step: Any) -> dict[int, Span]:
    """Where each column's numbers lay in training, as far as the step shows it by its splits or its scaling."""
    if isinstance(step, preprocessing.StandardScaler) and step.var_ is not None:
        return dict(enumerate(map(Span, step.mean_ - step.var_**0.5, step.mean_ + step.var_**0.5)))
    if isinstance(step, preprocessing.MinMaxScaler):
        return {at: Span(step.data_min_[at], step.data_max_[at], True) for at in range(len(step.data_min_))}
    if _is_from(step, "lightgbm"):
        booster = getattr(step, "booster_", step)
        columns = booster.dump_model(num_iteration=1)["feature_infos"]
        used = {name: each for name, each in columns.items() if not each["values"]}  # The others are categories.
        indices = {name: at for at, name in enumerate(booster.feature_name())}
        return {indices[name]: Span(each["min_value"], each["max_value"], True) for name, each in used.items()}
    splits: dict[int, set[float]] = defaultdict(set)
    for at, thresholds in _splits(step):
        # A split that only parts the gaps from the rest lies at infinity, or at float32's end.
        splits[at].update(each for each in thresholds if abs(each) < 1e38)
    return {at: Span(min(each), max(each)) for at, each in splits.items() if len(each) >= _FEWEST_SPLITS}


def _splits(step: Any) -> Iterator[tuple[int, Iterable[float]]]:
    if isinstance(step, (*FORESTS, ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)):
        for tree in np.ravel(np.array(step.estimators_[:_MOST_TREES], object)):
            yield from _splits(tree)
    elif _is_from(step, "sklearn") and hasattr(step, "tree_"):
        features = step.tree_.feature
        yield from ((int(at), step.tree_.threshold[features == at]) for at in np.unique(features[features >= 0]))
    elif hasattr(step, "_bin_mapper") and step.is_categorical_ is None:  # With categories, it reorders the columns.
        yield from enumerate(step._bin_mapper.bin_thresholds_)
    elif _is_from(step, "catboost"):
        yield from step.get_borders().items()
    elif _is_from(step, "xgboost") and hasattr(step, "get_booster"):
        booster = json.loads(step.get_booster().save_raw("json"))["learner"]["gradient_booster"]
        for tree in booster.get("model", {}).get("trees", [])[:_MOST_TREES]:
            nodes = zip(*map(tree.get, ("split_indices", "split_conditions", "left_children")), strict=False)
            yield from ((at, [threshold]) for at, threshold, child in nodes if child >= 0)
