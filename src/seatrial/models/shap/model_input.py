"""Coded rows as one model takes them: its columns, in its order, with its spelling of each category."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from seatrial.core.errors import InputError
from seatrial.engines.categories import Column, unseen_values
from seatrial.engines.model_columns import column_indices, feature_names, model_columns
from seatrial.models.shap.coding import Coding, Floats, Indices
from seatrial.models.shap.learners import needs_training


@dataclass(frozen=True, slots=True)
class ModelInput:
    order: Indices
    """The index in the data of each of the model's columns."""
    columns: list[Column]
    given: Coding
    """Those columns under the data's names and with its values."""
    taken: Coding
    """The same under the model's. It is `named` if the model takes a data frame."""

    @classmethod
    def of(cls, model: Any, coding: Coding) -> Self:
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
        fitted_on_an_array = hasattr(model, "n_features_in_") and names is None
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
