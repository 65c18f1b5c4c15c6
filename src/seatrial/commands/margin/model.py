"""A saved scikit-learn classifier as fixed features under a linear last layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from seatrial.commands.margin.classes import place_of
from seatrial.core.arrays import as_matrix, as_numpy
from seatrial.core.errors import InputError, listing, warn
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
        fitted_on = getattr(transformers[0][1] if transformers else head, "feature_names_in_", None)
        return cls(name, None if fitted_on is None else list(fitted_on), transformers, head)

    def features(self, table: DataTable, columns: list[str]) -> tuple[list[str], Floats]:
        """What the last layer sees, under names that cannot be taken for the file's own columns."""
        names, values = self._transformed(table, columns) if self.transformers else read_columns(table, columns)
        if values.shape[1] != (expected := getattr(self.head, "n_features_in_", values.shape[1])):
            raise InputError(
                f"{self.name} takes {expected} columns, and {table.name} gives {values.shape[1]}.\n"
                "Give the table that it was trained on, and --drop the other columns."
            )
        for layer, slopes in enumerate(getattr(self.head, "coefs_", [])[:-1]):
            values = _ACTIVATIONS[self.head.activation](values @ slopes + self.head.intercepts_[layer])
            names = [f"hidden_{unit}" for unit in range(values.shape[1])]
        return names, values

    def _transformed(self, table: DataTable, columns: list[str]) -> tuple[list[str], Floats]:
        frame = table.frame(columns)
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

    def weights(self, positive: str) -> Floats:
        """The coefficients, then the intercept, of the score for `positive`."""
        head, place = self.head, place_of(positive, self.head.classes_, self.name)
        if hasattr(head, "coefs_"):
            layer = np.column_stack([head.coefs_[-1].T, head.intercepts_[-1]])
        else:
            slopes = np.atleast_2d(as_numpy(head.coef_))
            layer = np.column_stack([slopes, np.broadcast_to(head.intercept_, len(slopes))])
        if len(layer) == 1:
            return layer[0].astype(float) * (1 if place else -1)
        if hasattr(head, "coefs_") or type(head).__name__.startswith(("LogisticRegression", "LinearDiscriminant")):
            warn(f'{self.name} fits all classes together, so its score for "{positive}" is not one against the rest.')
        return layer[place].astype(float)
