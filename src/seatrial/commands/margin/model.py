"""A saved scikit-learn classifier as fixed features under a linear last layer."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from seatrial.commands.margin.classes import place_of
from seatrial.core.arrays import as_matrix, as_numpy
from seatrial.core.errors import InputError, listing, warn
from seatrial.engines.categories import unseen_values
from seatrial.engines.model_columns import feature_names
from seatrial.io.model_tables import ModelReader, TableFile, TextReading
from seatrial.io.tables import DataTable
from seatrial.models.margin.geometry import Floats

_ACTIVATIONS: dict[str, Any] = {
    "identity": np.asarray,
    "logistic": expit,
    "relu": lambda values: np.maximum(values, 0),
    "tanh": np.tanh,
}


def read_columns(table: DataTable, columns: list[str]) -> tuple[list[str], Floats]:
    """The features' names and values. A column of lists is many features."""
    try:
        values = table.numbers(columns)
    except InputError:
        if texts := [column for column in columns if not table.is_numeric(column)]:
            raise InputError(
                f"{table.name}: expected numbers, found text in {listing(texts)}.\n"
                f'Encode each as numbers, leave it out with --drop "{texts[0]}", or give a --model that encodes it.'
            ) from None
        raise
    return columns if values.shape[1] == len(columns) else list(table.frame(columns).columns), values


@dataclass(frozen=True, slots=True)
class LastLayer:
    name: str
    columns: list[str] | None
    """The columns that it was fitted on, if it knows them."""
    transformers: list[tuple[str, Any]]
    head: Any
    model: Any
    reader: ModelReader | None = None

    @classmethod
    def of(cls, model: Any, name: str) -> "LastLayer":
        transformers, head = [], model
        while hasattr(head, "steps") or hasattr(head, "best_estimator_"):
            *earlier, (_, head) = getattr(head, "steps", None) or [("", head.best_estimator_)]
            # Steps that only resample act in training alone, and have no `transform`.
            transformers += [(label, step) for label, step in earlier if hasattr(step, "transform")]
        kind = type(head).__name__
        if not (hasattr(head, "classes_") and (hasattr(head, "coef_") or hasattr(head, "coefs_"))):
            raise InputError(
                f"{name}: this {kind} is not a fitted classifier with a linear last layer.\n"
                "Give one such as LogisticRegression, LinearSVC, SGDClassifier or MLPClassifier."
            )
        if len(head.classes_) > 2 and hasattr(head, "support_vectors_"):
            raise InputError(f"{name}: {kind} sets classes against each other in pairs.\nGive a LinearSVC.")
        return cls(name, feature_names(model), transformers, head, model)

    def reading(self, training: TableFile, columns: list[str], stated: TextReading) -> "LastLayer":
        """This layer, set to read every table as the model was trained on `training`."""
        if not self.transformers or any(map(training.table.is_list, columns)):
            return self
        self._require_width(self.model, len(columns), training.table)
        return replace(self, reader=ModelReader.of(self.model, training, columns, stated))

    def unseen(self, training: TableFile, test: TableFile | None) -> pd.DataFrame | None:
        if self.reader is None:
            return None
        others = {"test": self.reader.frame(test)} if test else {}
        return unseen_values(self.reader.columns, self.reader.frame(training), others)

    def _require_width(self, step: Any, width: int, table: DataTable) -> None:
        if width != (expected := getattr(step, "n_features_in_", width)):
            raise InputError(
                f"{self.name} takes {expected} columns, and {table.name} gives {width}.\n"
                "Give the table that it was trained on, and --drop the other columns."
            )

    def features(self, file: TableFile, columns: list[str]) -> tuple[list[str], Floats]:
        """What the last layer sees, under names that cannot be taken for the file's own columns."""
        names, values = self._transformed(file, columns) if self.transformers else read_columns(file.table, columns)
        self._require_width(self.head, values.shape[1], file.table)
        for layer, slopes in enumerate(getattr(self.head, "coefs_", [])[:-1]):
            values = _ACTIVATIONS[self.head.activation](values @ slopes + self.head.intercepts_[layer])
            names = [f"hidden_{unit}" for unit in range(values.shape[1])]
        return names, values

    def _transformed(self, file: TableFile, columns: list[str]) -> tuple[list[str], Floats]:
        table = file.table
        frame = self.reader.conformed(file) if self.reader else table.frame(columns)
        values, names = frame.set_axis(self.columns, axis=1) if self.columns else frame.to_numpy(), list(frame.columns)
        for label, step in self.transformers:
            try:
                values = step.transform(values)
            except Exception as error:  # The user's own steps can raise anything.
                raise InputError(
                    f'{self.name}: the step "{label}" cannot transform {table.name} ({error}).\n'
                    "Give the table that the model was trained on."
                ) from error
            try:
                names = list(step.get_feature_names_out(names))
            except (AttributeError, ValueError):
                names = list(map(str, range(np.shape(values)[1])))
        matrix = as_matrix(values, f"{table.name} as {self.name} transforms it").astype(float, copy=False)
        return [f"{self.transformers[-1][0]}__{name}" for name in names], matrix

    def weights(self, positive: str) -> Floats | None:
        """The coefficients, then the intercept, of the score of `positive` against the rest, if there is one."""
        head, place = self.head, place_of(positive, self.head.classes_, self.name)
        if hasattr(head, "coefs_"):
            layer = np.column_stack([head.coefs_[-1].T, head.intercepts_[-1]])
        else:
            slopes = np.atleast_2d(as_numpy(head.coef_))
            layer = np.column_stack([slopes, np.broadcast_to(head.intercept_, len(slopes))])
        if len(layer) == 1:
            return layer[0].astype(float) * (1 if place else -1)
        is_joint = type(head).__name__.startswith(("LogisticRegression", "LinearDiscriminant"))
        if is_joint or hasattr(head, "coefs_") or getattr(head, "multi_class", "") == "crammer_singer":
            warn(
                f'{self.name} fits all classes together, so no one score sets "{positive}" against the rest. Its '
                "features are measured, and its weights are not."
            )
            return None
        return layer[place].astype(float)
