"""A saved scikit-learn classifier as fixed features under a linear last layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from seatrial.core.arrays import as_matrix, as_numpy
from seatrial.core.errors import InputError, warn
from seatrial.engines.categories import Column, unseen_values
from seatrial.engines.model_columns import feature_names, model_columns
from seatrial.engines.native.base import column_indices
from seatrial.models.margin.geometry import Floats

_ACTIVATIONS: dict[str, Any] = {
    "identity": np.asarray,
    "logistic": expit,
    "relu": lambda values: np.maximum(values, 0),
    "tanh": np.tanh,
}


@dataclass(frozen=True, slots=True)
class LastLayer:
    columns: list[str] | None
    """The columns that it was fitted on, if it knows them."""
    transformers: list[tuple[str, Any]]
    head: Any
    model: Any

    @classmethod
    def of(cls, model: Any) -> "LastLayer":
        transformers, head = [], model
        while hasattr(head, "steps") or hasattr(head, "best_estimator_"):
            *earlier, (_, head) = getattr(head, "steps", None) or [("", head.best_estimator_)]
            # Steps that only resample act in training alone, and have no `transform`.
            transformers += [(label, step) for label, step in earlier if hasattr(step, "transform")]
        kind = type(head).__name__
        if not (hasattr(head, "classes_") and (hasattr(head, "coef_") or hasattr(head, "coefs_"))):
            raise InputError(
                f"the model, a {kind}, is not a fitted classifier with a linear last layer.\n"
                "Give one such as LogisticRegression, LinearSVC, SGDClassifier or MLPClassifier."
            )
        if len(head.classes_) > 2 and hasattr(head, "support_vectors_"):
            raise InputError(f"the model, a {kind}, sets classes against each other in pairs.\nGive a LinearSVC.")
        return cls(feature_names(model), transformers, head, model)

    def features(self, tables: dict[str, pd.DataFrame]) -> tuple[dict[str, pd.DataFrame], pd.DataFrame | None]:
        """What the last layer sees of each table, and the values in them that the model never saw in training."""
        unseen, training = None, tables["features"]
        if self.columns and not isinstance(training.columns, pd.RangeIndex):
            training = training.iloc[:, column_indices(self.columns, training.columns, "features")]
        if training.shape[1] != (expected := getattr(self.model, "n_features_in_", training.shape[1])):
            raise InputError(
                f"features has {training.shape[1]} columns, and the model takes {expected}.\n"
                "Give the table that it was trained on, without other columns."
            )
        tables = {name: table[training.columns] for name, table in tables.items()}
        if self.transformers:
            columns = model_columns(self.model, training)
            unseen = unseen_values(columns, training, {"test": tables["test"]} if "test" in tables else {})
            tables = {name: self._transformed(table, columns, name) for name, table in tables.items()}
        return {name: self._hidden(table, name) for name, table in tables.items()}, unseen

    def _hidden(self, table: pd.DataFrame, where: str) -> pd.DataFrame:
        names, values = list(table.columns), as_matrix(table, where)
        for layer, slopes in enumerate(getattr(self.head, "coefs_", [])[:-1]):
            values = _ACTIVATIONS[self.head.activation](values @ slopes + self.head.intercepts_[layer])
            names = [f"hidden_{unit}" for unit in range(values.shape[1])]
        return pd.DataFrame(values, columns=names, copy=False)

    def _transformed(self, table: pd.DataFrame, columns: list[Column], where: str) -> pd.DataFrame:
        """Under names that cannot be taken for the table's own."""
        pairs = zip(table.items(), columns, strict=True)
        table = pd.DataFrame({name: column.conform(cells) for (name, cells), column in pairs})
        values = table.set_axis(self.columns, axis=1) if self.columns else table.to_numpy()
        names = self.columns or list(map(str, table.columns))
        for label, step in self.transformers:
            try:
                values = step.transform(values)
            except Exception as error:  # The user's own steps can raise anything.
                raise InputError(
                    f'{where}: the model\'s step "{label}" cannot transform it ({error}).\n'
                    "Give the table that the model was trained on."
                ) from error
            try:
                names = list(step.get_feature_names_out(names))
            except (AttributeError, ValueError):
                names = list(map(str, range(np.shape(values)[1])))
        matrix = as_matrix(values, f"{where} as the model transforms it").astype(float, copy=False)
        return pd.DataFrame(matrix, columns=[f"{self.transformers[-1][0]}__{name}" for name in names], copy=False)

    def weights(self, index: int) -> Floats | None:
        """The coefficients, then the intercept, of the score of this class against the rest, if there is one."""
        head = self.head
        if hasattr(head, "coefs_"):
            layer = np.column_stack([head.coefs_[-1].T, head.intercepts_[-1]])
        else:
            slopes = np.atleast_2d(as_numpy(head.coef_))
            layer = np.column_stack([slopes, np.broadcast_to(head.intercept_, len(slopes))])
        if len(layer) == 1:
            return layer[0].astype(float) * (1 if index else -1)
        is_joint = type(head).__name__.startswith(("LogisticRegression", "LinearDiscriminant"))
        if is_joint or hasattr(head, "coefs_") or getattr(head, "multi_class", "") == "crammer_singer":
            warn(
                f'The model fits all classes together, so no one score sets "{head.classes_[index]}" against the '
                "rest. Its features are measured, and its weights are not."
            )
            return None
        return layer[index].astype(float)
