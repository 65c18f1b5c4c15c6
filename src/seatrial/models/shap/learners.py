"""The models under audit: the named learners, and copies of a learner that differ in their training seed."""

import warnings
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn import ensemble, linear_model, neural_network
from sklearn.base import clone, is_classifier
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.utils import resample
from sklearn.utils.validation import check_is_fitted

from seatrial.core.arguments import argument, with_flag
from seatrial.core.arrays import as_numpy
from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.parallel import parallel_map
from seatrial.models.shap.coding import Coding

Task = Literal["classification", "regression"]
_MOST_GUESSED_CLASSES, _MOST_CLASSES = 20, 200
_LEARNERS: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "forest": (ensemble.RandomForestClassifier, ensemble.RandomForestRegressor, {"max_depth": 8}),
    "boosting": (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor, {"subsample": 0.8}),
    "mlp": (neural_network.MLPClassifier, neural_network.MLPRegressor, {"hidden_layer_sizes": (64, 32), "alpha": 0.01}),
    "linear": (linear_model.LogisticRegression, linear_model.Ridge, {"max_iter": 1000}),
}


def as_target(target: Any, length: int) -> pd.Series:
    if target is None:
        raise InputError(f"training a model needs the target.\nGive it with {argument('target')}.")
    values = as_numpy(target)
    if values.shape not in ((length,), (length, 1)):
        raise InputError(f"target: expected {length:,} values, found shape {values.shape}.\nGive one for each row.")
    series = pd.Series(values.ravel()).infer_objects()
    if series.isna().any():
        raise InputError(f"target, row {series.isna().argmax()}: the value is missing.\nRemove the row.")
    if series.nunique() < 2:
        raise InputError(f'the target is "{clipped(str(series[0]))}" in every row.\nChoose a column that varies.')
    return series


def named_learner(name: str, data: pd.DataFrame, coding: Coding, target: pd.Series, task: Task | None) -> Any:
    """A pipeline that takes the table as it is, with its text and its gaps."""
    require_choice(_LEARNERS, model=name)
    classifier, regressor, settings = _LEARNERS[name]
    classify = _task(target, task) == "classification"
    texts = sorted(coding.levels)
    numbers = [index for index in range(data.shape[1]) if index not in coding.levels]
    for column, cells in data.items():
        if len(cells) >= 50 and cells.is_unique and _looks_like_names(cells):
            warn(f'Column "{column}" looks like an id, and is used as a feature. Leave it out{with_flag("drop")}.')
    fill = SimpleImputer(strategy="median", add_indicator=name != "forest", keep_empty_features=True)
    if name in ("forest", "boosting"):
        for_numbers = "passthrough" if name == "forest" else fill
        for_texts = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2)
    else:
        for_numbers = make_pipeline(fill, StandardScaler())
        for_texts = OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=32, sparse_output=False)
    learner = (classifier if classify else regressor)(**settings)
    if name == "mlp" and not classify:
        learner = TransformedTargetRegressor(learner, transformer=StandardScaler())
    return make_pipeline(ColumnTransformer([("numbers", for_numbers, numbers), ("texts", for_texts, texts)]), learner)


def needs_training(model: Any) -> bool:
    if not hasattr(model, "fit"):
        return isinstance(model, str)
    try:
        check_is_fitted(model)
    except NotFittedError:
        return True
    except (TypeError, AttributeError):
        pass
    return False


def train(
    learner: Any, inputs: Any, target: pd.Series, seeds: list[int], resampled: list[bool], jobs: int | None
) -> list[Any]:
    """A copy of `learner` for each seed, fitted on all rows or on a bootstrap sample of them."""
    labels = target.to_numpy()

    def fit(index: int) -> Any:
        try:
            model = clone(learner)
            seeded = [key for key in model.get_params() if key.rpartition("__")[2] == "random_state"]
            model.set_params(**dict.fromkeys(seeded, seeds[index]))
            rows = np.arange(len(labels))
            if resampled[index]:
                rows = resample(rows, random_state=seeds[index], stratify=labels if is_classifier(model) else None)
            return model.fit(inputs.take(rows, axis=0), labels[rows])
        except (ValueError, TypeError) as error:
            raise InputError(
                f"the model cannot be trained on this table ({clipped(str(error), 300)}).\nCheck its columns."
            ) from error

    with warnings.catch_warnings():
        # A named network has a fixed number of epochs, and the user no flag to raise it.
        warnings.simplefilter("ignore", ConvergenceWarning)
        return parallel_map(fit, range(len(seeds)), jobs=jobs, label="Training")


def _looks_like_names(cells: pd.Series) -> bool:
    return cells.dtype.kind == "O" or (cells.dtype.kind in "iu" and cells.max() - cells.min() < 2 * len(cells))


def _task(target: pd.Series, stated: Task | None) -> Task:
    distinct, numeric = target.nunique(), target.dtype.kind in "iuf"
    whole = numeric and bool((target % 1 == 0).all())
    task = stated or ("regression" if numeric and not (whole and distinct <= _MOST_GUESSED_CLASSES) else None)
    if task == "regression" and not numeric:
        raise InputError(f"regression needs a target of numbers.\nChoose another, or leave out {argument('task')}.")
    if task != "regression" and distinct > _MOST_CLASSES:
        raise InputError(f"the target has {distinct:,} classes, over the limit of {_MOST_CLASSES}.\nMerge some.")
    if task is None and numeric and distinct > 2:
        raise InputError(
            f"the target's {distinct} whole numbers could be classes or amounts.\n"
            f"Say which with {argument('task', 'classification')} or {argument('task', 'regression')}."
        )
    return task or "classification"
