"""An XGBoost booster."""

import json
from collections import defaultdict
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from seatrial.core.errors import InputError
from seatrial.engines.categories import Column
from seatrial.engines.native.base import Floats, NativeModel, span_of_splits


class XGBoostModel(NativeModel):
    def __init__(self, model: Any) -> None:
        is_wrapper = hasattr(model, "get_booster")
        self.booster = model.get_booster() if is_wrapper else model
        self.stored = json.loads(self.booster.save_raw("json"))["learner"]
        self.objective: str = self.stored["objective"]["name"]
        sizes = self.stored["learner_model_param"]
        # Only a file that a wrapper saved has this attribute.
        wrapper = json.loads(self.booster.attr("scikit_learn") or "{}")
        classifies = self.objective.startswith(("binary:", "multi:")) or (
            self.objective == "reg:logistic" and (hasattr(model, "classes_") or "classifier" in wrapper.values())
        )
        count = max(int(sizes["num_class"]), 2) if classifies and int(sizes.get("num_target", 1)) == 1 else None
        super().__init__(
            self.booster.num_features(), self.booster.feature_names, count and range(count), names_classes=False
        )
        self.learner = model if is_wrapper else None
        self.gives_probabilities = self.objective != "binary:hinge"
        missing = model.missing if is_wrapper else wrapper.get("missing")
        self.missing = np.nan if missing is None else float(missing)
        self.all_rounds: int = self.booster.num_boosted_rounds()
        best = self.booster.attr("best_iteration")
        is_linear = self.stored["gradient_booster"]["name"] == "gblinear"
        self.best_rounds = self.all_rounds if best is None or is_linear else int(best) + 1
        self.is_from_wrapper = is_wrapper or bool(wrapper)
        # After early stopping a wrapper predicts with the best rounds, and a Booster with them all.
        self.rounds = self.best_rounds if self.is_from_wrapper else self.all_rounds
        # Before 3.1 it kept no categories.
        self._listed: list[dict[str, list[int]]] = self.forest.get("cats", {}).get("enc", [])
        for at, listed in enumerate(self._listed):
            if categories := _categories(listed):
                self.categories[at] = categories

    @property
    def forest(self) -> dict[str, Any]:
        booster = self.stored["gradient_booster"]
        return booster.get("gbtree", booster)["model"]

    def coded_columns(self) -> set[int]:
        return {at for at, kind in enumerate(self.booster.feature_types or ()) if kind == "c"}

    def require_categories(self, at: int, categories: list[Any], name: Any) -> None:
        stored = _text(self._listed[at]) if at < len(self._listed) else b""
        if not "".join(map(str, categories)).encode().startswith(stored):
            raise InputError(
                f'column "{name}": its categories are not those of training, or not in that order.\n'
                'Give it the type "category" that it had in training, which a Parquet file keeps.'
            )

    def columns(self, table: pd.DataFrame) -> list[Column]:
        columns, thresholds = super().columns(table), defaultdict(list)
        for tree in self.forest.get("trees", ()):
            for at, threshold, child in zip(
                *map(tree.get, ("split_indices", "split_conditions", "left_children")), strict=False
            ):
                if child >= 0:
                    thresholds[at].append(threshold)
        for at in thresholds.keys() - self.coded_columns():
            columns[at].spans += span_of_splits(thresholds[at])
        return columns

    def raw_scores(self, inputs: Floats) -> Floats:
        return self._predict(inputs, raw=True)

    def scores(self, inputs: Floats) -> Floats:
        if self.objective == "multi:softmax":
            return softmax(self.raw_scores(inputs), axis=1)
        if self.objective == "binary:logitraw":
            return expit(self.raw_scores(inputs))
        return self._predict(inputs, raw=self.objective == "binary:hinge")

    def _predict(self, inputs: Floats, *, raw: bool) -> Floats:
        if "trees" in self.forest:
            answers = self.booster.inplace_predict(
                inputs,
                iteration_range=(0, self.rounds),
                predict_type="margin" if raw else "value",
                missing=self.missing,
                validate_features=False,
            )
        else:
            from xgboost import DMatrix

            matrix = DMatrix(inputs, missing=self.missing)
            answers = self.booster.predict(matrix, output_margin=raw, validate_features=False)
        return np.asarray(answers, dtype=np.float64).reshape(len(inputs), -1)


def _categories(listed: dict[str, list[int]]) -> list[Any]:
    """A column's categories, which are stored as numbers, or as bytes with the offsets of each text."""
    if "offsets" not in listed:
        return listed["values"]
    # XGBoost 3.2 counts a pandas column's letters and stores that many bytes, which loses the end of any other text.
    if not (text := _text(listed)).isascii():
        return []
    return [text[start:stop].decode() for start, stop in pairwise(listed["offsets"])]


def _text(listed: dict[str, list[int]]) -> bytes:
    return bytes(each % 256 for each in listed["values"]) if "offsets" in listed else b""
