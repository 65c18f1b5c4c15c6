"""The log of an iterated RLHF loop: rounds, the reward model's scores, and audited scores."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing, warn
from seatrial.io.tables import DataTable, TableFormat, read_table

MAX_ARMS = 100
_NAMES = {
    "round": ("round", "iteration", "step", "global step", "epoch"),
    "proxy": ("proxy", "proxy score", "proxy reward", "reward"),
    "audited": ("audited", "audited score", "audit", "audit score", "true reward", "gold", "gold score"),
}


def read_loop_log(path: str | PathLike[str], stated: TableFormat, columns: Mapping[str, str | None]) -> dict[str, Any]:
    """The log's columns, as the arguments of `fpo.detect_collapse`. `columns` overrides their usual names."""
    table = read_table(path, stated)
    named = {role: _column(table, role, columns.get(role)) for role in _NAMES}
    if not len(table):
        raise InputError(f"{table.name} has no rows.\nGive one for each round, or for each audited answer.")
    if named["audited"] in (named["round"], named["proxy"]):
        raise InputError(
            f'{table.name}: "{named["audited"]}" cannot hold the audited scores as well.\n'
            "Name the column of scores that the loop did not train on."
        )
    rounds, proxy, audited = (_scores(table, name, gaps=role != "round") for role, name in named.items())
    arms = table.labels("arm") if table.lookup("arm") else np.full(len(table), "log", dtype=object)
    names = list(dict.fromkeys(arms))
    require_within(len(names), MAX_ARMS, where=table.name, unit="arms", remedy='Rename the column "arm".')
    for name in names:
        _require_one_try(table, rounds, (arms == name) & ~np.isnan(audited))
    return {"rounds": rounds, "audited": audited, "proxy": proxy, "arms": arms}


def _column(table: DataTable, role: str, given: str | None) -> str | None:
    if given is not None:
        return table.find(given)
    if name := next(filter(None, map(table.lookup, _NAMES[role])), None):
        return name
    if role != "proxy":
        raise InputError(
            f'{table.name} has no column "{role}", only {listing(table.columns)}.\nName it with --{role}-column.'
        )
    warn(f'{table.name} has no column "proxy". The verdict does not need one; to see it, give --proxy-column.')
    return None


def _scores(table: DataTable, column: str | None, *, gaps: bool) -> NDArray[np.float64]:
    if column is None:
        return np.full(len(table), np.nan)
    values = table.numbers([column], allow_missing=gaps)
    if values.shape[1] != 1:
        raise InputError(f'{table.name}, column "{column}": found lists.\nGive each score a row of its own.')
    return values[:, 0]


def _require_one_try(table: DataTable, rounds: NDArray[np.float64], audited: NDArray[np.bool_]) -> None:
    """A loop that was rolled back logs its rounds again, and the mean of both tries describes neither."""
    rows = np.flatnonzero(audited)
    starts = rows[np.append(True, np.diff(rounds[rows]) != 0)] if len(rows) else rows
    again = np.setdiff1d(np.arange(len(starts)), np.unique(rounds[starts], return_index=True)[1])
    if len(again):
        raise InputError(
            f"{table.place(int(starts[again[0]]))}: an earlier round comes again.\nIf the loop was rolled back, remove "
            'the abandoned rows, or tell the tries apart in a column "arm". If not, sort the rows by round.'
        )
