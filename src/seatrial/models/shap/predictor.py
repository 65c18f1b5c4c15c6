"""Any model as one function of coded rows, and of mixes of two rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numba import njit
from sklearn import config_context, impute, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.pipeline import Pipeline

from seatrial.core.arguments import argument
from seatrial.core.arrays import as_numpy
from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError, clipped, suggestion, warn
from seatrial.core.parallel import blas_threads
from seatrial.engines.categories import Column, unseen_values
from seatrial.engines.model_columns import feature_names, model_columns
from seatrial.engines.native.adapt import as_estimator
from seatrial.engines.native.base import NativeModel, column_indices
from seatrial.models.shap.boosted.encoding import encoding_of, forest_at_the_end
from seatrial.models.shap.boosted.ensemble import Ensemble
from seatrial.models.shap.boosted.splits import Forest, Unsolvable
from seatrial.models.shap.coding import Coding, Flags, Floats, Indices, differ
from seatrial.models.shap.learners import needs_training
from seatrial.models.shap.log_odds import Head, Output, log_odds_of
from seatrial.models.shap.trees import Trees, flatten, stacked

_METHODS = ("predict_proba", "decision_function", "predict")
_CELLS_A_CALL, _CELLS_IN_CACHE = 1 << 19, 1 << 17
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
_CHECKED_MIXES = 1024


@dataclass(frozen=True, slots=True)
class ModelInput:
    """Coded rows as one model takes them: its columns, in its order, with its spelling of each category."""

    order: Indices
    """The index in the data of each of the model's columns."""
    columns: list[Column]
    given: Coding
    """Those columns under the data's names and with its values."""
    taken: Coding
    """The same under the model's. It is `named` if the model takes a data frame."""

    @classmethod
    def of(cls, model: Any, coding: Coding) -> Self:
        model = as_estimator(model)
        is_fitted, width = not needs_training(model), len(coding.columns)
        names = feature_names(model) if is_fitted else None
        order = column_indices(names, coding.columns, "data") if names and coding.named else list(range(width))
        if (expected := len(names or ()) or getattr(model, "n_features_in_", 0)) not in (0, len(order)):
            raise InputError(
                f"the model takes {expected} columns, and data has {width}.\nGive those it was trained on."
            )
        given = coding.select(order)
        columns = model_columns(model, given.frame(np.empty((0, len(order))))) if is_fitted else []
        levels = {
            index: columns[index].conform(values.rename(given.columns[index])) if columns else values
            for index, values in given.levels.items()
        }
        fitted_on_an_array = hasattr(model, "n_features_in_") and names is None and not isinstance(model, NativeModel)
        named = bool(names) or (coding.named and not fitted_on_an_array) or any(each.needs_dtype for each in columns)
        return cls(
            np.array(order), columns, given, replace(given, columns=names or given.columns, levels=levels, named=named)
        )

    def pick(self, codes: Floats) -> Floats:
        return codes.take(self.order, axis=1)

    def present(self, picked: Floats) -> Any:
        """What the model is called on."""
        numbers = [
            index
            for index, column in enumerate(self.columns)
            if index not in self.taken.levels and (column.needs_dtype or column.takes_text)
        ]
        if not self.taken.named and not numbers:
            return self.taken.array(picked)
        frame = self.taken.frame(picked)
        for index in numbers:
            frame.isetitem(index, self.columns[index].conform(frame.iloc[:, index]))
        return frame if self.taken.named else frame.to_numpy()

    def unseen(self, training: Floats, **others: Floats | None) -> pd.DataFrame:
        tables = {name: self.given.frame(self.pick(codes)) for name, codes in others.items() if codes is not None}
        return unseen_values(self.columns, self.given.frame(self.pick(training)), tables)


@dataclass(frozen=True, slots=True)
class Predictor:
    encode: Callable[[Floats], Floats]
    """From codes to what `head` takes. Each encoded column depends on one feature, its `owner`."""
    owner: Indices
    head: Callable[[Floats], Floats]
    """From encoded rows to (rows, outputs)."""
    estimator: Any
    """The object behind `head`."""
    classes: list[str] | None
    """The name of each output, if they are the classes' probabilities or log-odds."""
    jobs: int | None
    trees: Trees | None = None
    """For a plain sum of trees."""
    ensemble: Ensemble | None = None
    """For boosted trees. With `trees` too, it only says which side a row takes at each split."""
    is_log_odds: bool = False

    def points(self, rows: Floats, background: Floats) -> Any:
        """Encoded rows as `trees` take them."""
        return (self.ensemble.stacked if self.ensemble else stacked)(rows, background)

    def solver(self, most_steps: float) -> Ensemble | None:
        """What solves boosted trees that are no plain sum, if a pair of rows takes it no more than this."""
        return self.ensemble if self.ensemble and self.trees is None and self.ensemble.steps <= most_steps else None

    def __call__(self, codes: Floats) -> Floats:
        step = self.rows_a_call
        return np.concatenate([self.head(self.encode(codes[at : at + step])) for at in range(0, len(codes), step)])

    @property
    def rows_a_call(self) -> int:
        # A network or linear model is cheap to call, and twice as fast on a batch that stays in the cache.
        dense = hasattr(self.estimator, "coefs_") or hasattr(self.estimator, "coef_")
        return max(2048, (_CELLS_IN_CACHE if dense else _CELLS_A_CALL) // max(32, len(self.owner)))

    def mixed(
        self, rows: Floats, others: Floats, row: Indices, other: Indices, masks: Flags, outputs: Indices
    ) -> Floats:
        """For each i, the output for `rows[row[i]]` on `masks[i]` and `others[other[i]]` elsewhere, both encoded."""
        values = np.empty(len(row))
        for start in range(0, len(row), self.rows_a_call):
            part = slice(start, start + self.rows_a_call)
            answers = self.head(_mix(rows, others, row[part], other[part], masks[part], self.owner))
            values[part] = answers[np.arange(len(answers)), outputs[row[part]]]
        return values

    def outputs_for(self, predictions: Floats, wanted: Any) -> Indices:
        """Which output to explain in each row: the wanted class, the second of two, or else the predicted one."""
        width = predictions.shape[1]
        if wanted is None:
            return predictions.argmax(axis=1) if width > 2 else np.full(len(predictions), width - 1)
        names = self.classes or [str(index) for index in range(width)]
        if str(wanted) not in names:
            raise InputError(f'the model has no class "{wanted}".\n{suggestion(str(wanted), names)}')
        return np.full(len(predictions), names.index(str(wanted)))


class _Route(NamedTuple):
    """One way to the model's probabilities or values, with what else lies on it."""

    predictor: Predictor
    scores: Head | None
    """From encoded rows to the scores behind the probabilities."""
    forest: Callable[[], Forest] | None = None


def as_predictor(
    model: Any, coding: Coding, codes: Floats, jobs: int | None, output: Output = "probability"
) -> Predictor:
    """Wrap an estimator or a callable. `codes` holds every row that it will meet."""
    require_choice(Output, output=output)
    model = as_estimator(model)
    method = next((name for name in _METHODS if hasattr(model, name)), None)
    if method is None and not callable(model):
        raise InputError(f"a {type(model).__name__} cannot predict.\nGive a fitted estimator or a function of rows.")
    if method == "decision_function":
        warn("The model gives no probabilities, so its decision function is explained.")
    model_input = ModelInput.of(model, coding)
    function = getattr(model, method) if method else model
    # Only scikit-learn's own models are known to be safe on several threads. For others the caller must ask.
    whole = Predictor(
        model_input.pick,
        model_input.order,
        lambda rows: _checked(function, model_input.present(rows)),
        model,
        None,
        jobs if _is_scikit_learn(model) else jobs or 1,
    )
    generator = np.random.default_rng(0)
    first, second = codes[generator.integers(len(codes), size=(2, 256))]
    masks = generator.random(first.shape) < 0.5
    expected = whole(np.where(masks, first, second))
    whole = replace(whole, classes=_classes(model, method, expected))
    route = _Route(whole, _scores(model, model_input.present))
    # The short cut is taken only where it gives the model's own answers.
    with suppress(ValueError, TypeError):
        if method and (short := _short_cut(whole, method, model_input, coding, codes)):
            encode, owner = short.predictor.encode, short.predictor.owner
            answers = short.predictor.head(np.where(masks[:, owner], encode(first), encode(second)))
            if np.allclose(answers, expected, rtol=0, atol=1e-6 * np.ptp(expected)):
                route = short
    first, second = codes[generator.integers(len(codes), size=(2, _CHECKED_MIXES))]
    mixed = np.where(generator.random(first.shape) < 0.5, first, second)
    predictor = route.predictor if output == "probability" else _on_log_odds(route, mixed[:256])
    if route.forest is not None and route.predictor.trees is None:
        with suppress(Unsolvable):
            rows, owner = predictor.encode(mixed), predictor.owner
            ensemble = Ensemble.of(route.forest(), owner, codes.shape[1], rows, route.predictor.head(rows), jobs)
            ensemble = ensemble.as_log_odds() if predictor.is_log_odds else ensemble
            if (trees := ensemble.as_trees()) is not None:
                return replace(predictor, ensemble=ensemble, trees=trees, jobs=jobs)
            return replace(predictor, ensemble=ensemble.measured(predictor.encode(first), predictor.encode(second)))
    return predictor


def _on_log_odds(route: _Route, sample: Floats) -> Predictor:
    if (predictor := route.predictor).classes is None:
        raise InputError(
            f"the model gives no probabilities of classes, so it has no log-odds.\nLeave out {argument('output')}."
        )
    head = log_odds_of(predictor.head, route.scores, predictor.encode(sample))
    return replace(predictor, head=head, trees=None, is_log_odds=True)


def _scores(model: Any, present: Callable[[Floats], Any]) -> Head | None:
    if isinstance(native := as_estimator(model), NativeModel) and hasattr(native, "raw_scores"):
        return lambda rows: _checked(native.raw_scores, native.inputs(present(rows)))
    return (
        (lambda rows: _checked(model.decision_function, present(rows))) if hasattr(model, "decision_function") else None
    )


def one_thread_a_call(model: Any) -> AbstractContextManager[Any]:
    """We run a scikit-learn model on several threads, which its BLAS must not multiply."""
    return blas_threads(1) if isinstance(model, str) or _is_scikit_learn(model) else nullcontext()


def _is_scikit_learn(model: Any) -> bool:
    return type(model).__module__.startswith("sklearn.")


def _native_route(whole: Predictor, model_input: ModelInput, codes: Floats) -> _Route | None:
    model = whole.estimator
    if (found := encoding_of(model, model_input.present(model_input.pick(codes)))) is None:
        return None
    (encode, decode), forest = found
    predictor = replace(
        whole,
        encode=lambda rows: np.asarray(encode(model_input.present(model_input.pick(rows))), dtype=np.float64),
        head=lambda rows: _checked(model.outputs, decode(rows)),
        estimator=getattr(model, "booster", model),
    )
    scores = (lambda rows: _checked(model.raw_scores, decode(rows))) if hasattr(model, "raw_scores") else None
    return _Route(predictor, scores, forest)


def _short_cut(whole: Predictor, method: str, model_input: ModelInput, coding: Coding, codes: Floats) -> _Route | None:
    if isinstance(whole.estimator, NativeModel):
        return _native_route(whole, model_input, codes)
    if not _is_scikit_learn(whole.estimator):
        return None
    steps, rest = _split(whole.estimator)

    def encode(rows: Floats) -> Floats:
        table = model_input.present(model_input.pick(rows))
        for step in steps:
            table = step.transform(table)
        return np.ascontiguousarray(as_numpy(table), dtype=np.float64)

    if (owner := _owners(encode, codes, coding) if steps else whole.owner) is None:
        return None
    names = getattr(rest, "feature_names_in_", None)
    label = np.asarray if names is None else partial(pd.DataFrame, columns=names, copy=False)
    function = getattr(rest, method)
    predictor = replace(
        whole,
        encode=encode,
        owner=owner,
        head=lambda rows: _checked(function, label(rows)),
        estimator=rest,
        trees=flatten(rest, owner),
    )
    return _Route(predictor, _scores(rest, label), lambda: forest_at_the_end(as_estimator(rest)))


def _checked(function: Callable[[Any], Any], rows: Any) -> Floats:
    try:
        with config_context(skip_parameter_validation=True):
            answers = np.asarray(as_numpy(function(rows)), dtype=np.float64)
    except InputError:
        raise
    except Exception as error:  # LightGBM and CatBoost have errors of their own.
        raise InputError(
            f"the model gives no numbers for these rows ({clipped(' '.join(str(error).split()), 300)}).\n"
            "Give the columns that it was trained on, with the same types."
        ) from error
    if answers.ndim not in (1, 2) or len(answers) != len(rows):
        raise InputError(f"the model gave shape {answers.shape} for {len(rows)} rows.\nReturn one output a row.")
    if not np.isfinite(answers).all():
        raise InputError("the model gave NaN or infinity for a mix of two rows.\nSHAP needs a number for every mix.")
    return answers.reshape(len(rows), -1)


def _classes(model: Any, method: str | None, sample: Floats) -> list[str] | None:
    are_probabilities = sample.shape[1] > 1 and sample.min() >= 0 and np.allclose(sample.sum(axis=1), 1, atol=1e-4)
    if method == "predict_proba" or (method is None and are_probabilities):
        return [str(name) for name in getattr(model, "classes_", range(sample.shape[1]))]
    return None


@njit(cache=True, nogil=True)
def _mix(rows: Floats, others: Floats, row: Indices, other: Indices, masks: Flags, owner: Indices) -> Floats:
    mixed = np.empty((len(row), len(owner)))
    for index in range(len(row)):
        for column in range(len(owner)):
            own, foreign = rows[row[index], column], others[other[index], column]
            mixed[index, column] = own if masks[index, np.uint64(owner[column])] else foreign
    return mixed


def _split(model: Any) -> tuple[list[Any], Any]:
    """The leading steps that treat each column alone, which run once and not on every mixed row, and the rest."""
    model = getattr(model, "best_estimator_", model)
    if type(model) is not Pipeline:
        return [], model
    steps = [step for _, step in model.steps]
    cut = next((index for index, step in enumerate(steps[:-1]) if not _is_columnwise(step)), len(steps) - 1)
    return [step for step in steps[:cut] if hasattr(step, "transform")], model[cut:] if steps[cut + 1 :] else steps[-1]


def _owners(encode: Callable[[Floats], Floats], codes: Floats, coding: Coding) -> Indices | None:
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
