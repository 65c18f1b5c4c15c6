"""Splitting a pipeline after the steps that treat each column alone: those run once, not on every mixed row."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import impute, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.pipeline import Pipeline

from seatrial.models.shap.coding import Coding, Floats, Indices, differ

_COLUMNWISE = {
    impute.MissingIndicator,
    impute.SimpleImputer,
    preprocessing.Binarizer,
    preprocessing.KBinsDiscretizer,
    preprocessing.MaxAbsScaler,
    preprocessing.MinMaxScaler,
    preprocessing.OneHotEncoder,
    preprocessing.OrdinalEncoder,
    preprocessing.PowerTransformer,
    preprocessing.QuantileTransformer,
    preprocessing.RobustScaler,
    preprocessing.SplineTransformer,
    preprocessing.StandardScaler,
    preprocessing.TargetEncoder,
}
_MOST_PROBES, _MOST_WIDTH = 256, 2048


def split(model: Any) -> tuple[list[Any], Any]:
    """The leading steps that treat each column alone, and the rest of the model."""
    model = getattr(model, "best_estimator_", model)
    if type(model) is not Pipeline:
        return [], model
    steps = [step for _, step in model.steps]
    cut = next((index for index, step in enumerate(steps[:-1]) if not _is_columnwise(step)), len(steps) - 1)
    return [step for step in steps[:cut] if hasattr(step, "transform")], model[cut:] if steps[cut + 1 :] else steps[-1]


def owners(encode: Callable[[Floats], Floats], codes: Floats, coding: Coding) -> Indices | None:
    """The raw column behind each encoded one, found by moving one at a time. `None` if there is no such map."""
    if encode(codes[:1]).shape[1] > _MOST_WIDTH:
        return None
    probes = []
    for index in range(codes.shape[1]):
        values = np.unique(codes[:, index])
        if index not in coding.levels and len(values) > _MOST_PROBES:
            values = values[np.linspace(0, len(values) - 1, _MOST_PROBES).astype(np.intp)]
        if len(values) > _MOST_WIDTH:
            return None
        probes.append(np.tile(codes[0], (len(values), 1)))
        probes[-1][:, index] = values
    encoded = np.split(encode(np.concatenate(probes)), np.cumsum([len(probe) for probe in probes])[:-1])
    moved = np.array([differ(part, part[:1]).any(axis=0) for part in encoded])
    return moved.argmax(axis=0) if moved.sum(axis=0).max() <= 1 else None


def _is_columnwise(step: Any) -> bool:
    if type(step) is Pipeline:
        return all(_is_columnwise(inner) for _, inner in step.steps)
    if type(step) is ColumnTransformer:
        return all(_is_columnwise(inner) for _, inner, _ in step.transformers_)
    if type(step) is preprocessing.FunctionTransformer:
        return step.func is None or isinstance(step.func, np.ufunc)
    return step is None or isinstance(step, str | SelectorMixin) or type(step) in _COLUMNWISE
