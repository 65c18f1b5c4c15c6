"""Where the numbers of each column lay in training, as far as a fitted step shows it by its splits or its scaling."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn import ensemble, preprocessing

_FEWEST_SPLITS, _MOST_TREES = 5, 100
_FORESTS = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
    ensemble.GradientBoostingClassifier,
    ensemble.GradientBoostingRegressor,
)


class Span(NamedTuple):
    """An interval that a column's training values reached into."""

    low: float
    high: float
    is_whole: bool = False
    """Whether it held them all."""

    def contradicts(self, values: np.ndarray) -> bool:
        """Whether these values cannot be a random part of the training column."""
        if self.is_whole:
            rounding = 1e-4 * max(abs(self.low), abs(self.high))  # Training may have been in single precision.
            return bool(((values < self.low - rounding) | (values > self.high + rounding)).mean() > 0.5)
        least, most = values.min(), values.max()
        # The margin is for a small part, which can lack the tail in which the model splits.
        return bool(max(self.low - most, least - self.high) > min(self.high - self.low, most - least) / 2 > 0)


def is_from(model: Any, library: str) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(model).__mro__)


def spans_of(step: Any) -> dict[int, Span]:
    """By the index of each column that the step shows one for."""
    if isinstance(step, preprocessing.StandardScaler) and step.var_ is not None:
        return dict(enumerate(map(Span, step.mean_ - step.var_**0.5, step.mean_ + step.var_**0.5)))
    if isinstance(step, preprocessing.MinMaxScaler):
        return {at: Span(step.data_min_[at], step.data_max_[at], True) for at in range(len(step.data_min_))}
    if is_from(step, "lightgbm"):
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
    if isinstance(step, _FORESTS):
        for tree in np.ravel(np.array(step.estimators_[:_MOST_TREES], object)):
            yield from _splits(tree)
    elif is_from(step, "sklearn") and hasattr(step, "tree_"):
        features = step.tree_.feature
        yield from ((int(at), step.tree_.threshold[features == at]) for at in np.unique(features[features >= 0]))
    elif hasattr(step, "_bin_mapper") and step.is_categorical_ is None:  # With categories, it reorders the columns.
        yield from enumerate(step._bin_mapper.bin_thresholds_)
    elif is_from(step, "catboost"):
        yield from step.get_borders().items()
    elif is_from(step, "xgboost") and hasattr(step, "get_booster"):
        booster = json.loads(step.get_booster().save_raw("json"))["learner"]["gradient_booster"]
        for tree in booster.get("model", {}).get("trees", [])[:_MOST_TREES]:
            nodes = zip(*map(tree.get, ("split_indices", "split_conditions", "left_children")), strict=False)
            yield from ((at, [threshold]) for at, threshold, child in nodes if child >= 0)
