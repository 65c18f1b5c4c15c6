"""What a fitted model remembers of the table that it was trained on: its columns' names, categories and ranges."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble, impute, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from seatrial.core.errors import InputError
from seatrial.engines.categories import Column, Span
from seatrial.engines.native.adapt import as_estimator, is_from
from seatrial.engines.native.base import NativeModel, column_indices, real_names, span_of_splits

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
_MOST_TREES = 100
FORESTS = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)


def feature_names(model: Any) -> list[str] | None:
    """The names of the columns that `model` was trained on, in order; `None` if it was trained without names."""
    model = as_estimator(_behind(model))
    if (names := getattr(model, "feature_names_in_", None)) is None:
        if isinstance(model, Pipeline):
            return feature_names(next((step for _, step in model.steps if step not in (None, "passthrough")), None))
        if members := _members(model):
            return feature_names(members[0])
        names = getattr(model, "feature_names_", None)  # A subclass of CatBoost's.
    return real_names(names)


def model_frame(model: Any, table: pd.DataFrame) -> Any:
    """What to call a fitted `model` on: its columns of `table` in its order, with its spelling of each category."""
    if (names := feature_names(model)) is not None:
        table = table.iloc[:, column_indices(names, table.columns, "data")].set_axis(names, axis=1)
    columns = model_columns(model, table)
    frame = pd.concat(
        [column.conform(cells) for column, (_, cells) in zip(columns, table.items(), strict=True)], axis=1
    )
    takes_array = names is None and hasattr(model, "n_features_in_") and not isinstance(model, NativeModel)
    return frame.to_numpy() if takes_array and not any(each.needs_dtype for each in columns) else frame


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
        if isinstance(step := as_estimator(step), NativeModel):
            self._native(step, sources)
            return []
        for at, span in _spans(step).items():
            if at in own:
                own[at].spans.append(span)
        if isinstance(step, _ENCODERS):
            for at, column in own.items():
                column.learn(step.categories_[at], complete=isinstance(step.categories, str))
        elif isinstance(step, _HISTOGRAMS):
            self._histogram_boosting(step, own)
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

    def _native(self, model: NativeModel, sources: Sources) -> None:
        types = {
            at: pd.Series(dtype=float) if index is None else self.table.iloc[:0, index].reset_index(drop=True)
            for at, index in enumerate(sources)
        }
        try:
            columns = model.columns(pd.DataFrame(types))
        except InputError:
            if None not in sources:
                raise
            return  # Earlier steps made its categories.
        for index, column in zip(sources, columns, strict=False):
            if index is not None:
                self.columns[index].merge(column)


def _padded(sources: Sources, width: int) -> Sources:
    return sources + [None] * (width - len(sources))


def _takes_numbers(step: Any) -> bool:
    """Whether this is one of scikit-learn's steps that turn their input into floats before anything else."""
    library, family, *_ = *type(step).__module__.split("."), ""
    may_take_text = family in ("base", "compose", "feature_extraction", "feature_selection", "pipeline")
    holds_others = any(hasattr(step, name) for name in ("func", "estimator")) and not hasattr(step, "n_outputs_")
    return library == "sklearn" and not may_take_text and not holds_others


def _spans(step: Any) -> dict[int, Span]:
    """Where each column's numbers lay in training, as far as the step shows it by its splits or its scaling."""
    if isinstance(step, preprocessing.StandardScaler) and step.var_ is not None:
        return dict(enumerate(map(Span, step.mean_ - step.var_**0.5, step.mean_ + step.var_**0.5)))
    if isinstance(step, preprocessing.MinMaxScaler):
        return {at: Span(step.data_min_[at], step.data_max_[at], True) for at in range(len(step.data_min_))}
    splits: dict[int, set[float]] = defaultdict(set)
    for at, thresholds in _splits(step):
        splits[at].update(thresholds)
    return {at: span for at, each in splits.items() for span in span_of_splits(each)}


def _splits(step: Any) -> Iterator[tuple[int, Iterable[float]]]:
    if isinstance(step, (*FORESTS, ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)):
        for tree in np.ravel(np.array(step.estimators_[:_MOST_TREES], object)):
            yield from _splits(tree)
    elif is_from(step, "sklearn") and hasattr(step, "tree_"):
        features = step.tree_.feature
        yield from ((int(at), step.tree_.threshold[features == at]) for at in np.unique(features[features >= 0]))
    elif hasattr(step, "_bin_mapper") and step.is_categorical_ is None:  # With categories, it reorders the columns.
        yield from enumerate(step._bin_mapper.bin_thresholds_)
