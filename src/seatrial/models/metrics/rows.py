"""Which rows a run measured, in an order that the next run can find again."""

import base64
import hashlib
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seatrial.core.result import Roster
from seatrial.models.metrics.groups import Grouping
from seatrial.models.metrics.outputs import class_key
from seatrial.models.metrics.predictions import Indices, Predictions
from seatrial.models.metrics.sketches import BUCKETS, packed, unpacked

MOST_LISTED = 100_000
"""A result of more rows keeps nothing for each row."""
_FEWEST_RUNS, _FEWEST_SCORES = 24, 20
_DISTINCT = 0.8
"""Labels and features tell the rows apart if they leave this share distinct. Equal rows pair in their order."""
Keys = NDArray[np.uint64]


@dataclass(frozen=True, slots=True)
class Rows:
    """A run's rows, sorted by their keys."""

    predictions: Predictions
    keys: Keys
    """A digest of each row's id, else of its label and features, else its place."""
    places: Indices
    """Where each stands in the caller's order."""
    names: NDArray[np.str_] | None
    clusters: Indices | None
    groups: list[Grouping]

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: Indices) -> Self:
        names = None if self.names is None else self.names[rows]
        clusters = None if self.clusters is None else self.clusters[rows]
        groups = [(codes[rows], group_names) for codes, group_names in self.groups]
        return type(self)(self.predictions.take(rows), self.keys[rows], self.places[rows], names, clusters, groups)

    def draws(self) -> Indices:
        """Each row's cluster, or the row itself, numbered as they first appear."""
        return np.arange(len(self)) if self.clusters is None else pd.factorize(self.clusters)[0]

    def secret(self) -> bytes:
        """What two runs on the same rows share, and a reader of their results does not know."""
        labels = _label_hashes(self.predictions).astype("<u8")
        return hashlib.sha256(labels.tobytes() + self.draws().astype("<i8").tobytes()).digest()

    def label_digest(self) -> str:
        return _digest(self.secret())

    def buckets(self) -> Indices:
        """Each row's bucket in a sketch. It depends on the secret, so that no bucket can be traced to a row."""
        salt = np.frombuffer(self.secret()[:8], "<u8")
        return (_mixed(self.draws().astype(np.uint64) + salt) % np.uint64(BUCKETS)).astype(np.intp)

    def to_text(self) -> str:
        given, file = self.predictions, io.BytesIO()
        arrays = {name: getattr(given, name) for name in ("labels", "predicted", "scores")}
        arrays |= {name: getattr(self, name) for name in ("keys", "places", "names", "clusters")}
        arrays |= {f"group{index}": codes.astype(np.int16) for index, (codes, _) in enumerate(self.groups)}
        arrays["about"] = json.dumps([given.classes, given.are_probabilities, [names for _, names in self.groups]])
        np.savez_compressed(file, **{name: each for name, each in arrays.items() if each is not None})
        return base64.b64encode(file.getvalue()).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        with np.load(io.BytesIO(base64.b64decode(text))) as file:
            held = dict(file)
        classes, are_probabilities, names = json.loads(str(held["about"]))
        given = Predictions(
            held["labels"], held.get("predicted"), held.get("scores"), tuple(classes), are_probabilities
        )
        groups = [(held[f"group{index}"].astype(np.intp), each) for index, each in enumerate(names)]
        return cls(given, held["keys"], held["places"], held.get("names"), held.get("clusters"), groups)


def enrol(
    predictions: Predictions,
    groups: list[Grouping],
    *,
    items: Any,
    clusters: Any,
    features: Mapping[str, Any],
    same_order: bool,
    from_model: bool,
) -> tuple[Rows, Roster]:
    """`from_model`: the predictions are a function of `features`, so rows that are alike there are interchangeable."""
    count, labels = len(predictions.labels), _label_hashes(predictions)
    ids = None if items is None else _hashes(pd.Series(items).astype(str), as_written=True)
    columns = [_hashes(pd.Series(cells)) for cells in features.values()]
    cluster_keys = None if clusters is None else _hashes(pd.Series(clusters).astype(str), as_written=True)
    # A sum does not depend on the order of the columns.
    contents = _mixed(labels)
    for name, column in zip(features, columns, strict=True):
        contents = contents + _mixed(column ^ _hashes(pd.Series([name]), as_written=True))
    for salt, extra in enumerate((ids, cluster_keys), 1):
        contents = contents if extra is None else contents + _mixed(extra + np.uint64(salt))

    known_by: Literal["id", "content", "position", "statement"]
    if ids is not None and len(pd.unique(ids)) == count:
        known_by, keys = "id", ids
    elif same_order:
        known_by, keys = "statement", np.arange(count, dtype=np.uint64)
    elif from_model or clusters is not None or len(pd.unique(contents)) >= _DISTINCT * max(count, _FEWEST_SCORES):
        known_by, keys = "content", contents
    else:
        known_by, keys = "position", np.arange(count, dtype=np.uint64)
    names = None if items is None else np.asarray(pd.Series(items).astype(str), dtype=object)
    units = None if cluster_keys is None else pd.factorize(cluster_keys)[0]
    short = None if names is None else np.array([name[:80] for name in names], dtype=str)
    rows = Rows(predictions, keys, np.arange(count), short, units, groups).take(np.argsort(keys, kind="stable"))

    outputs = predictions.predicted if predictions.scores is None else predictions.scores[:, -1]
    assert outputs is not None
    is_listed, errors = count <= MOST_LISTED, rows.predictions.errors()
    roster = Roster(
        rows=count,
        known_by=known_by,
        labels=rows.label_digest(),
        keys=_digest(rows.keys.astype("<u8").tobytes()),
        columns=sorted(_digest(column.astype("<u8").tobytes()) for column in columns),
        is_orderly=_is_orderly(labels, outputs) or (from_model and _show_the_order(columns)),
        is_telling=from_model or len(pd.unique(outputs)) >= max(_FEWEST_SCORES, count / 2),
        unpredicted=int(predictions.gaps().sum()),
        ids=packed(rows.keys, "<u8") if is_listed and known_by == "id" else None,
        places=packed(rows.places, "<u4") if is_listed and known_by == "content" else None,
        errors=packed(_shortened(errors), "<u2") if is_listed and errors is not None else None,
    )
    return rows, roster


def are_the_same(now: Roster, then: Roster) -> bool:
    """Whether both runs hold the same rows in the same order, so that their sketches pair as they are."""
    if (now.rows, now.labels) != (then.rows, then.labels):
        return False
    if {now.known_by, then.known_by} <= {"position", "statement"}:
        return _may_pair_by_place(now, then)
    return now.keys == then.keys


def baseline_part(rows: Rows, now: Roster, then: Roster) -> Rows | None:
    """This run's rows that are the baseline's, in its order, if they are all there and have the same labels."""
    if then.ids is not None and now.known_by == "id":
        ids = unpacked(then.ids, "<u8")
        found = np.minimum(np.searchsorted(rows.keys, ids), len(rows) - 1)
        part = rows.take(found) if (rows.keys[found] == ids).all() else None
    elif now.rows == then.rows and _may_pair_by_place(now, then) and (then.places or then.known_by != "content"):
        places = np.arange(len(rows)) if then.places is None else unpacked(then.places, "<u4")
        part = rows.take(np.argsort(rows.places)[places])
    else:
        return None
    return part if part is not None and part.label_digest() == then.labels else None


def lacking(rows: Rows, then: Roster) -> int:
    """How many of the baseline's ids this run lacks."""
    return int((~np.isin(unpacked(then.ids, "<u8"), rows.keys)).sum()) if then.ids else 0


def worsened(rows: Rows, then: Roster) -> tuple[Indices, NDArray[np.float64]]:
    """The rows whose error grew, those where it grew most first, and their errors in the baseline."""
    errors = rows.predictions.errors()
    if then.errors is None or errors is None:
        return np.empty(0, np.intp), np.empty(0)
    before = _lengthened(unpacked(then.errors, "<u2"))
    grown = np.flatnonzero(_lengthened(_shortened(errors)) > before)
    grown = grown[np.lexsort((rows.places[grown], before[grown] - errors[grown]))]
    return grown, before[grown]


def _may_pair_by_place(now: Roster, then: Roster) -> bool:
    """If the labels then agree, row by row. A new release may add or change a few features."""
    if then.known_by == "id":
        return False
    is_alike = 2 * len(set(now.columns) & set(then.columns)) >= min(len(now.columns), len(then.columns))
    return now.known_by == "statement" or (now.is_orderly and then.is_orderly and is_alike)


def _is_orderly(labels: Keys, outputs: NDArray[Any]) -> bool:
    """Rows that were sorted by their scores would pair better than the models agree."""
    is_run = labels[1:] == labels[:-1]
    ups, downs = (int((is_run & moved).sum()) for moved in (outputs[1:] > outputs[:-1], outputs[1:] < outputs[:-1]))
    is_sorted = abs(ups - downs) > max(0.5 * (ups + downs), 4 * (ups + downs) ** 0.5)
    return int((~is_run).sum()) >= _FEWEST_RUNS and not is_sorted


def _show_the_order(columns: list[Keys]) -> bool:
    """A table may be sorted by its label. If most features are not, any half that two runs share fixes the order."""
    return 2 * sum(int((each[1:] != each[:-1]).sum()) >= _FEWEST_RUNS for each in columns) > len(columns)


def _shortened(errors: NDArray[np.float64]) -> NDArray[np.integer]:
    """As bfloat16."""
    return (np.minimum(errors, 1e38).astype(np.float32).view(np.uint32) + 0x8000) >> 16


def _lengthened(halves: NDArray[Any]) -> NDArray[np.float64]:
    return (halves.astype(np.uint32) << 16).view(np.float32).astype(np.float64)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _label_hashes(predictions: Predictions) -> Keys:
    if not predictions.classes:
        return _hashes(pd.Series(predictions.labels))
    return _hashes(pd.Series(predictions.classes), as_written=True)[predictions.labels]


def _hashes(cells: pd.Series, *, as_written: bool = False) -> Keys:
    """Stored results rest on these, so they depend on no library's hash. Numbers count to single precision."""
    if cells.dtype.kind in "iufb" and not as_written:
        with np.errstate(over="ignore"):
            numbers = cells.to_numpy(np.float64, na_value=np.nan).astype(np.float32) + np.float32(0)
        return _mixed(np.where(np.isnan(numbers), np.uint32(0x7FC00000), numbers.view(np.uint32)).astype(np.uint64))
    codes, distinct = pd.factorize(cells)
    texts = (class_key(each).encode(errors="replace") for each in (*distinct.tolist(), ""))
    return np.frombuffer(b"".join(hashlib.sha256(text).digest()[:8] for text in texts), "<u8")[codes]


def _mixed(keys: Keys) -> Keys:
    """The SplitMix64 finaliser."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))
