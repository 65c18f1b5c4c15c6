"""A LightGBM booster."""

from typing import Any

import numpy as np
import pandas as pd

from seatrial.core.arguments import with_flag
from seatrial.core.errors import InputError
from seatrial.engines.categories import Column, Span
from seatrial.engines.native.base import Floats, NativeModel


class LightGBMModel(NativeModel):
    def __init__(self, model: Any) -> None:
        self.booster = getattr(model, "booster_", model)
        header = self.booster.dump_model(num_iteration=1)
        self.objective: str = header.get("objective", "custom")
        classes = getattr(model, "classes_", None)
        names_classes = classes is not None
        if classes is None and self.objective.startswith(("binary", "multiclass")):
            classes = range(max(header["num_class"], 2))
        super().__init__(self.booster.num_feature(), self.booster.feature_name(), classes, names_classes=names_classes)
        self.learner = None if model is self.booster else model
        self.gives_probabilities = self.objective.startswith(("binary", "multiclass", "cross_entropy"))
        index = {name: at for at, name in enumerate(self.booster.feature_name())}
        self._ranges = {index[name]: each for name, each in header["feature_infos"].items()}
        self._split_as_categories = {at for at, each in self._ranges.items() if each["values"]}
        self._lists: list[list[Any]] = self.booster.pandas_categorical or []
        # A column that never varied has no range, and is listed only here.
        declared = self.booster.params.get("categorical_feature", self.booster.params.get("categorical_column"))
        self._declared = {at for at in declared if isinstance(at, int)} if isinstance(declared, list) else set()

    def categories_in(self, table: pd.DataFrame) -> dict[int, list[Any]]:
        """It keeps the categories of each column of type `category`, but not which columns those were."""
        if not self._lists:
            return self.categories
        typed = {at for at, dtype in enumerate(table.dtypes) if isinstance(dtype, pd.CategoricalDtype)}
        texts = {at for at, dtype in enumerate(table.dtypes) if dtype.kind == "O"}
        split = self._split_as_categories
        # The last fits only where a stray word made numbers text, which is then refused by its cell.
        for chosen in (set(self.categories), typed, texts | split | self._declared, texts | split, texts, split):
            if len(chosen) == len(self._lists):
                listed = dict(zip(sorted(chosen), self._lists, strict=True))
                if all(self._ranges[at]["max_value"] < len(listed[at]) for at in chosen & self._ranges.keys()):
                    return listed
        raise InputError(
            f"the model was trained on {len(self._lists)} columns of categories, and does not say which they are.\n"
            f'Give them the type "category", as in training{with_flag("categories", "TRAINING.parquet")}.'
        )

    def columns(self, table: pd.DataFrame) -> list[Column]:
        columns = super().columns(table)
        for at, each in self._ranges.items():
            if not each["values"] and columns[at].categories is None:
                columns[at].spans.append(Span(each["min_value"], each["max_value"], True))
        return columns

    def raw_scores(self, inputs: Floats) -> Floats:
        return np.reshape(self.booster.predict(inputs, raw_score=True), (len(inputs), -1))

    def scores(self, inputs: Floats) -> Floats:
        return self.booster.predict(inputs)
