"""A CatBoost model. It keeps only hashes of its categories, so their spelling has to be that of training."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.core.errors import InputError, listing
from seatrial.engines.categories import Column
from seatrial.engines.native.base import Floats, NativeModel, as_numbers, span_of_splits

_USUAL_FILLS = ["", "nan", "NaN", "NA", "N/A", "<NA>", "None", "none", "null", "NULL", "?", "-1", "-999"]
_USUAL_FILLS += ["missing", "Missing", "MISSING", "__missing__", "unknown", "Unknown", "UNKNOWN"]
UNSEEN = "a category that no table has"


class CatBoostModel(NativeModel):
    def __init__(self, model: Any) -> None:
        self.booster = model
        self.loss: str = model.get_all_params().get("loss_function", "").partition(":")[0]
        classes = (
            model.classes_ if len(model.classes_) and not self.loss.startswith(("MultiLog", "MultiCross")) else None
        )
        names_classes = classes is not None
        if classes is None and self.loss in ("Logloss", "CrossEntropy"):
            classes = range(2)
        super().__init__(len(model.feature_names_), model.feature_names_, classes, names_classes=names_classes)
        self.learner = model if model.n_features_in_ else None
        if model.get_embedding_feature_indices():
            raise InputError(
                "the model has embedding features, which a table's cell cannot hold.\nGive a function of rows."
            )
        self.categorical: list[int] = model.get_cat_feature_indices()
        self.texts: list[int] = model.get_text_feature_indices()
        self.prediction_type = "RawFormulaVal"
        if classes is not None or self.loss.startswith(("MultiLog", "MultiCross")):
            self.prediction_type = "Probability"
        elif self.loss in ("Poisson", "Tweedie"):
            self.prediction_type = "Exponent"
        elif self.loss == "RMSEWithUncertainty":
            self.prediction_type = self.loss

    def columns(self, table: pd.DataFrame) -> list[Column]:
        columns = super().columns(table)
        for at in [*self.categorical, *self.texts]:
            columns[at].is_opaque = True
        for at in self.categorical:
            columns[at].recognises = partial(self.recognises, at)
        for at, borders in self.booster.get_borders().items():
            columns[at].spans += span_of_splits(borders)
        return columns

    def inputs(self, table: Any) -> pd.DataFrame:
        columns = {}
        for at, (name, cells) in enumerate(self.in_order(table).items()):
            if at not in self.categorical and at not in self.texts:
                columns[at] = as_numbers(cells, name).astype(np.float32)
                continue
            codes, distinct = pd.factorize(cells, use_na_sentinel=False)
            distinct = pd.Series(np.asarray(distinct, dtype=object), dtype=object, name=name)
            hint = self._hint(at, distinct) if self.fill is None and distinct.isna().any() else ""
            texts = pd.Categorical([_text(value) for value in self.filled(distinct, hint)]).take(codes)
            columns[at] = texts if at in self.categorical else np.asarray(texts, dtype=object)
        return pd.DataFrame(columns, copy=False).set_axis(self.booster.feature_names_, axis=1)

    def recognises(self, at: int, texts: Sequence[str]) -> NDArray[np.bool_]:
        """Which of these texts some split tells from an unseen category, which shows that training had them."""
        words = {*self.categorical, *self.texts}
        probe = [
            [UNSEEN if index in words else 0.0 for index in range(self.n_features_in_)] for _ in range(len(texts) + 1)
        ]
        for row, text in zip(probe, texts, strict=False):
            row[at] = text
        scores = self.raw_scores(probe)
        return (scores[:-1] != scores[-1]).any(axis=1)

    def _hint(self, at: int, present: pd.Series) -> str:
        fills = [each for each in _USUAL_FILLS if each not in set(present)]
        known = [each for each, is_known in zip(fills, self.recognises(at, fills), strict=True) if is_known]
        return f" The model knows {listing(known)}, which the column does not hold." if known else ""

    def dump(self, levels: dict[int, list[str]]) -> dict[str, Any]:
        """The model as CatBoost writes it in JSON, with its hash of each of these categories."""
        from catboost import Pool

        rows = max(map(len, levels.values()), default=1)
        cells = {
            at: np.resize(np.array(levels[at], object), rows) if at in levels else np.zeros(rows)
            for at in range(self.n_features_in_)
        }
        pool = Pool(pd.DataFrame(cells).set_axis(self.booster.feature_names_, axis=1), cat_features=self.categorical)
        with TemporaryDirectory() as folder:
            self.booster.save_model(str(path := Path(folder, "model.json")), format="json", pool=pool)
            return json.loads(path.read_bytes())

    def raw_scores(self, inputs: Any) -> Floats:
        return np.reshape(self._predict(inputs, "RawFormulaVal"), (len(inputs), -1))

    def scores(self, inputs: pd.DataFrame) -> Floats:
        return self._predict(inputs, self.prediction_type)

    def decide(self, inputs: pd.DataFrame, outputs: Floats) -> NDArray[np.intp]:
        if (threshold := dict(self.booster.get_metadata()).get("binclass_probability_threshold")) is not None:
            return (outputs[:, 1] > float(threshold)).astype(np.intp)
        return super().decide(inputs, outputs)

    def _predict(self, inputs: Any, kind: str) -> Floats:
        from catboost import CatBoost

        return CatBoost.predict(self.booster, inputs, prediction_type=kind)  # A ranker's own takes no type.


def _text(value: Any) -> str:
    """CatBoost takes whole numbers as their digits, and no others. pandas makes them floats beside a gap."""
    return (
        str(int(value))
        if isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())
        else str(value)
    )
