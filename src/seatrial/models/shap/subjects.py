"""What an audit works on: the training rows, the rows to explain and the models."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from seatrial.core.arguments import argument
from seatrial.core.arrays import as_numpy
from seatrial.core.errors import InputError, warn
from seatrial.models.shap.coding import Coding, Floats, Indices, as_frame
from seatrial.models.shap.learners import Task, as_target, named_learner, needs_training, train
from seatrial.models.shap.model_input import ModelInput
from seatrial.models.shap.predictor import Predictor, as_predictor

Refit = Literal["seeds", "bootstrap"]
_FEWEST_ROWS, _USUAL_ROWS = 10, 50


@dataclass(frozen=True, slots=True)
class AuditRows:
    coding: Coding
    training: Floats
    kept: Indices
    """The training rows' positions in the data."""
    size: int
    rows: Floats
    labels: pd.Index
    groups: pd.Series | None
    background: Floats | None

    @classmethod
    def of(
        cls,
        data: Any,
        explain: Any,
        background: Any,
        groups: Any,
        rows: int | None,
        hold_out: bool,
        generator: np.random.Generator,
    ) -> "AuditRows":
        given = {name: table for name, table in (("explain", explain), ("background", background)) if table is not None}
        coding, (codes, *others) = Coding.of(data, given)
        if len(codes) < _FEWEST_ROWS:
            raise InputError(f"data has only {len(codes)} rows.\nGive the training table, of {_FEWEST_ROWS} or more.")
        coded = dict(zip(given, others, strict=True))
        source, hold_out = coded.get("explain", codes), hold_out and explain is None
        if rows is None and explain is not None and len(source) > _USUAL_ROWS:
            warn(f"{_USUAL_ROWS} of the {len(source):,} rows to explain were drawn. Give {argument('rows')} for more.")
        rows = rows or _USUAL_ROWS
        if hold_out and rows > len(codes) // 2:
            rows = len(codes) // 2
            warn(f"Only {rows} rows are explained, so that half of the table is left to train on.")
        chosen = np.sort(generator.permutation(len(source))[:rows])
        kept = np.delete(np.arange(len(codes)), chosen if hold_out else [])
        labels = as_frame(data if explain is None else explain, "explain").index[chosen]
        if groups is not None:
            if (groups := as_numpy(groups)).shape != (len(source),):
                raise InputError(f"groups: expected {len(source):,}, found shape {groups.shape}.\nGive one a row.")
            groups = pd.Series(groups[chosen], labels, name="group").fillna("(empty)")
        return cls(coding, codes[kept], kept, len(codes), source[chosen], labels, groups, coded.get("background"))

    def unseen(self, model: Any) -> pd.DataFrame:
        return ModelInput.of(model, self.coding).unseen(self.training, explain=self.rows, background=self.background)

    def predictor(self, model: Any, jobs: int | None) -> Predictor:
        met = [self.training, self.rows] + ([] if self.background is None else [self.background])
        return as_predictor(model, self.coding, np.concatenate(met), jobs)


def gather_models(
    model: Any,
    tables: AuditRows,
    target: Any,
    task: Task | None,
    count: int,
    refit: Refit | None,
    generator: np.random.Generator,
    jobs: int | None,
) -> list[Any]:
    """The model to explain, then the copies that show what the training seed does."""
    if isinstance(model, list | tuple):
        if not model or refit or any(map(needs_training, model)):
            raise InputError("a list of models must hold fitted ones, and is not refitted.\nGive one learner instead.")
        return list(model)
    fitted = [] if needs_training(model) else [model]
    if fitted and (refit is None or count == 1):
        return fitted
    if fitted and not hasattr(model, "get_params"):
        raise InputError("only a scikit-learn estimator can be refitted.\nGive a list of fitted models instead.")
    coding, labels = tables.coding, as_target(target, tables.size).iloc[tables.kept]
    model_input = ModelInput.of(model, coding)
    inputs = model_input.present(model_input.pick(tables.training))
    if isinstance(model, str):
        model = named_learner(model, coding.frame(tables.training), coding, labels, task)
    seeds = generator.integers(2**31, size=count - len(fitted)).tolist()
    resampled = [refit == "bootstrap" and index > 0 for index in range(len(fitted), count)]
    return fitted + train(model, inputs, labels, seeds, resampled, jobs)
