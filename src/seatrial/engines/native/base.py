"""What the models of other libraries have in common: scikit-learn's interface, and what their files leave unsaid."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if

from seatrial.core.arguments import with_flag
from seatrial.core.errors import InputError, clipped, listing
from seatrial.engines.categories import Column, Span

Floats = NDArray[np.float64]
_FEWEST_SPLITS = 5


def column_indices(names: Sequence[str], columns: Iterable[Any], where: str) -> list[int]:
    """Where each of a model's `names` stands among a table's columns."""
    spelt = {str(column): index for index, column in enumerate(columns)}
    spelt = {stored: index for column, index in spelt.items() for stored in stored_names(column)} | spelt
    if missing := [name for name in names if name not in spelt]:
        raise InputError(f"{where} has no column {listing(missing)}, which was there in training.\nAdd it.")
    return [spelt[name] for name in names]


def stored_names(column: str) -> tuple[str, str]:
    """A column's name as LightGBM stores it, and as skl2onnx does.

    >>> stored_names("2nd-hand car")
    ('2nd-hand_car', '_2nd_hand_car')
    """
    return column.replace(" ", "_"), re.sub(r"[^\w+]|^(?=\d)", "_", column)


def real_names(names: Iterable[Any] | None) -> list[str] | None:
    """`None` for the numbers that LightGBM and CatBoost give to the columns of an array."""
    names = [] if names is None else [str(name) for name in names]
    return None if all(name in (str(index), f"Column_{index}") for index, name in enumerate(names)) else names


def span_of_splits(thresholds: Iterable[float]) -> list[Span]:
    # A split that only parts the gaps from the rest lies at infinity, or at float32's end.
    finite = {each for each in thresholds if abs(each) < 1e38}
    return [Span(min(finite), max(finite))] if len(finite) >= _FEWEST_SPLITS else []


class NativeModel(ABC):
    """Another library's fitted model. It takes a data frame with text and gaps, or the array that its library does."""

    learner: Any = None
    """The library's scikit-learn wrapper, which can be trained again, if the model came in one."""
    gives_probabilities = True
    """Whether a classifier's scores are probabilities."""

    def __init__(self, width: int, names: Iterable[Any] | None, classes: Any, *, names_classes: bool) -> None:
        self.n_features_in_ = width
        if stated := real_names(names):
            self.feature_names_in_ = np.array(stated, dtype=object)
        if classes is not None:
            self.classes_ = np.asarray(classes)
        self.names_classes = names_classes
        """Whether `classes_` are the labels of training, and not just 0, 1 and so on."""
        self.categories: dict[int, list[Any]] = {}
        """By column, the categories in the order of their codes."""
        self.has_plain_codes = False
        """Whether the user says that tables hold the codes of `coded_columns`."""
        self.fill: str | None = None
        """The text that stood for a gap in training, for a model that takes none among its categories."""

    @abstractmethod
    def scores(self, inputs: Any) -> Floats:
        """(rows, outputs) for what `inputs` gave. A classifier has an output for each class, or one for two."""

    def inputs(self, table: Any) -> Any:
        """What the library is called on: here a matrix, with each category as its code and NaN for an unseen one."""
        if isinstance(table, np.ndarray) and table.dtype.kind == "f":
            return table
        frame = self.in_order(table)
        matrix, categories = np.empty(frame.shape), self.categories_in(frame)
        for at, (name, cells) in enumerate(frame.items()):
            if at in categories:
                (column := Column()).learn_dtype(categories[at])
                codes = column.conform(cells).cat.codes.to_numpy()
                matrix[:, at] = np.where((codes >= 0) & (codes < len(categories[at])), codes, np.nan)
            elif isinstance(cells.dtype, pd.CategoricalDtype) and at in self.coded_columns():
                self.require_categories(at, cells.cat.categories.tolist(), name)
                matrix[:, at] = cells.cat.codes.where(cells.notna())
            else:
                matrix[:, at] = as_numbers(cells, name)
        return matrix

    def categories_in(self, table: pd.DataFrame) -> dict[int, list[Any]]:
        """`categories`, for a library that needs the table's types to tell which columns have them."""
        return self.categories

    def coded_columns(self) -> set[int]:
        """The columns that the model takes as codes of categories, without saying which category has which code."""
        return set()

    def require_categories(self, at: int, categories: list[Any], name: Any) -> None:  # noqa: B027
        """Refuse categories for one of `coded_columns` that the model shows not to be its own."""

    def columns(self, table: pd.DataFrame) -> list[Column]:
        """How the model takes each column of `table`, which has the model's columns in the model's order."""
        columns = [Column() for _ in range(self.n_features_in_)]
        for at, categories in self.categories_in(table).items():
            columns[at].learn_dtype(categories)
        for at in self.coded_columns() - self.categories.keys():
            columns[at].takes_codes = not self.has_plain_codes
        return columns

    def in_order(self, table: Any) -> pd.DataFrame:
        if not isinstance(table, pd.DataFrame):
            table = pd.DataFrame(table).infer_objects()
        elif hasattr(self, "feature_names_in_") and not isinstance(table.columns, pd.RangeIndex):
            table = table.iloc[:, column_indices(list(self.feature_names_in_), table.columns, "data")]
        if table.shape[1] != self.n_features_in_:
            raise InputError(
                f"the model takes {self.n_features_in_} columns, and data has {table.shape[1]}.\n"
                "Give those it was trained on."
            )
        return table

    def filled(self, cells: pd.Series, hint: str = "") -> pd.Series:
        """Categories without gaps."""
        if not cells.isna().any():
            return cells
        if self.fill is None:
            raise InputError(
                f'column "{cells.name}" has gaps, which the model cannot take, and it does not say which text replaced '
                f"them in training.\nPut that text in their place{with_flag('fill', 'TEXT')}.{hint}"
            )
        return cells.astype(object).fillna(self.fill)

    def name_classes(self, classes: Sequence[Any], where: str) -> None:
        """Give the classes their labels, in the order of the model's outputs."""
        if not hasattr(self, "classes_"):
            raise InputError(f"{where} is not a classifier, so it has no classes to name.\nLeave them out.")
        if len(set(classes)) != len(classes) or len(classes) != len(self.classes_):
            raise InputError(
                f"{where} has {len(self.classes_)} classes, and was given {listing(classes)}.\n"
                "Name each one once, in the order of their codes in training."
            )
        own = [str(each) for each in self.classes_]
        if self.names_classes and own != [str(each) for each in classes] and real_names(own):
            raise InputError(f"{where} names its classes itself: {listing(own)}.\nLeave them out.")
        self.classes_, self.names_classes = np.asarray(classes), True

    @available_if(lambda self: hasattr(self, "classes_") and self.gives_probabilities)
    def predict_proba(self, table: Any) -> Floats:
        return self.outputs(self.inputs(table))

    @available_if(lambda self: hasattr(self, "classes_") and not self.gives_probabilities)
    def decision_function(self, table: Any) -> Floats:
        return _squeezed(self.outputs(self.inputs(table)))

    def predict(self, table: Any) -> NDArray[Any]:
        outputs = self.outputs(inputs := self.inputs(table))
        return self.classes_[self.decide(inputs, outputs)] if hasattr(self, "classes_") else _squeezed(outputs)

    def outputs(self, inputs: Any) -> Floats:
        """`scores`, with a probability for each of two classes."""
        scores = np.asarray(self.scores(inputs), dtype=np.float64).reshape(len(inputs), -1)
        is_binary = hasattr(self, "predict_proba") and scores.shape[1] == 1
        return np.column_stack([1 - scores, scores]) if is_binary else scores

    def decide(self, inputs: Any, outputs: Floats) -> NDArray[np.intp]:
        """The index of each row's predicted class."""
        return outputs.argmax(axis=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0).astype(np.intp)

    def __sklearn_tags__(self) -> Tags:
        tags = BaseEstimator().__sklearn_tags__()
        if hasattr(self, "classes_"):
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags


def as_numbers(cells: pd.Series, name: Any) -> Floats:
    try:
        return cells.to_numpy(np.float64, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise InputError(
            f'column "{name}": the model takes numbers ({clipped(str(error), 100)}).\n'
            "Give the column as the model was trained on it."
        ) from error


def _squeezed(outputs: Floats) -> Floats:
    return outputs[:, 0] if outputs.shape[1] == 1 else outputs
