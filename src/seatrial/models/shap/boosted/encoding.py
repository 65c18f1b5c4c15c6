"""Another library's model as a function of a matrix of numbers, which is cheap to mix and to call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from seatrial.engines.native.base import NativeModel
from seatrial.engines.native.catboost_model import UNSEEN, CatBoostModel
from seatrial.models.shap.boosted.catboost_reader import read_catboost
from seatrial.models.shap.boosted.readers import read_forest
from seatrial.models.shap.boosted.splits import Forest, Unsolvable
from seatrial.models.shap.coding import Floats


class Encoding(NamedTuple):
    encode: Callable[[Any], Floats]
    """From a table to the matrix."""
    decode: Callable[[Floats], Any]
    """From the matrix to what the library takes."""


def encoding_of(model: NativeModel, table: Any) -> tuple[Encoding, Callable[[], Forest]] | None:
    """Also how to read the trees that take that matrix. `table` holds every category that the model will meet."""
    if not isinstance(model, CatBoostModel):
        is_text = model.inputs(table[:1]).dtype == object
        return None if is_text else (Encoding(model.inputs, np.asarray), partial(read_forest, model))
    if model.texts:
        return None
    inputs = model.inputs(table)
    levels = {at: pd.Index([*inputs.iloc[:, at].cat.categories, UNSEEN]) for at in model.categorical}

    def encode(table: Any) -> Floats:
        columns = [cells for _, cells in model.inputs(table).items()]
        for at, known in levels.items():
            # A number between two categories, such as the centre of a cluster, is unseen.
            columns[at] = (known.get_indexer(columns[at].cat.categories) % len(known))[columns[at].cat.codes]
        return np.column_stack(columns).astype(np.float64)

    def decode(matrix: Floats) -> Any:
        if not levels:
            return matrix.astype(np.float32)
        columns = [
            pd.Categorical.from_codes(cells.astype(np.intp), levels[at]) if at in levels else cells.astype(np.float32)
            for at, cells in enumerate(matrix.T)
        ]
        return pd.DataFrame(dict(zip(inputs.columns, columns, strict=True)), copy=False)

    return Encoding(encode, decode), partial(read_catboost, model, {at: list(each) for at, each in levels.items()})


def forest_at_the_end(step: Any) -> Forest:
    """The trees of a pipeline's last step, which is given numbers."""
    if not isinstance(step, CatBoostModel):
        return read_forest(step)
    if step.categorical or step.texts:
        raise Unsolvable
    return read_catboost(step, {})
