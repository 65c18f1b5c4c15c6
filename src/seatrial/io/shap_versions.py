"""The tables of `seatrial shap --shares` and `--against`, as each version of a model takes them."""

from pathlib import Path
from typing import Any

from seatrial.io.model_tables import feature_columns, find_stored
from seatrial.io.shap_inputs import read_audit_inputs
from seatrial.io.tables import TableFormat, read_table
from seatrial.models.shap.versions import Version


def read_version(
    path: Path, stated: TableFormat, model: Any, *, target: str | None, drop: list[str], **reading: Any
) -> Version:
    """`reading` holds `explain`, `by_position`, `na` and `spaces`, as for `read_audit_inputs`."""
    tables = read_audit_inputs(
        path, stated, model, target=target, drop=drop, background="random", group=None, refit=None, **reading
    )
    table, left_out = read_table(path, stated), [*drop, *([target] if target else [])]
    # Under the table's spelling, since libraries differ in theirs. A column of lists is read as many features.
    named = {name: find_stored(table, name) for name in feature_columns(table, model, left_out)}
    features = [named.get(name, str(name)) for name in tables["data"].columns]
    others = [column for column in table.without(left_out) if column not in named.values()]
    return Version(model, tables["data"], tables["explain"], features, features + others)
