"""Class labels, which a table and a model may spell differently: 1, 1.0 and true are one class."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from seatrial.core.arguments import argument
from seatrial.core.arrays import as_numpy
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, listing, suggestion

MAX_CLASSES = 100


def _meaning(label: object) -> tuple[float, str]:
    """Sorts numbers by value and before text, as scikit-learn would have seen them."""
    text = str(label).strip()
    try:
        value = float({"true": "1", "false": "0"}.get(text.casefold(), text).replace("\u2212", "-"))
    except ValueError:
        return math.inf, text
    return (value, "") if abs(value) < 2**53 else (math.inf, text)


def unified(labels: ArrayLike, where: str, known: Sequence[Any] = ()) -> tuple[list[Any], NDArray[np.object_]]:
    """The classes in order, each in the spelling that came first, and every row's class. `known` are all allowed."""
    given = as_numpy(labels).ravel().tolist()
    if (missing := pd.isna(given)).any():
        raise InputError(f"{where}, row {missing.argmax()}: the class is missing.\nRemove the row.")
    spellings: dict[tuple[float, str], Any] = {}
    spelt = {label: spellings.setdefault(_meaning(label), label) for label in dict.fromkeys([*known, *given])}
    classes = [spellings[meaning] for meaning in sorted(spellings)]
    if len({str(label).casefold() for label in classes}) < len(classes):
        raise InputError(f"{where}: some of {listing(classes)} differ only in letter case.\nSpell each in one way.")
    if known and (unknown := [label for label in classes if label not in known]):
        raise InputError(f"{where}: no training row is {listing(unknown)}.\nKeep to {listing(known)}.")
    return classes, np.array([spelt[label] for label in given], dtype=object)


def class_index(label: object, classes: Sequence[Any], where: str) -> int:
    meanings = list(map(_meaning, classes))
    if _meaning(label) not in meanings:
        raise InputError(f'{where} has no class "{label}".\n{suggestion(str(label), map(str, classes))}')
    return meanings.index(_meaning(label))


def positive_classes(classes: list[Any], positive: Any) -> list[Any]:
    """The classes to set against the rest, one at a time."""
    if positive is not None:
        return [classes[class_index(positive, classes, "labels")]]
    remedy = f"Give classes, not measurements, or choose one class with {argument('positive')}."
    require_within(len(classes), MAX_CLASSES, where="labels", unit="classes", remedy=remedy)
    return classes[1:] if len(classes) == 2 else classes
