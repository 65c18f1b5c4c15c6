"""Class labels, which a file and a model may spell differently: 1, 1.0 and true are one class."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from seatrial.core.errors import InputError, listing, suggestion
from seatrial.io.tables import DataTable


def _meaning(label: object) -> tuple[float, str]:
    """Sorts numbers by value and before text, as scikit-learn would have seen them."""
    text = str(label).strip()
    try:
        value = float({"true": "1", "false": "0"}.get(text.casefold(), text).replace("\u2212", "-"))
    except ValueError:
        return math.inf, text
    return (value, "") if abs(value) < 2**53 else (math.inf, text)


def read_classes(table: DataTable, target: str, known: Sequence[str] = ()) -> tuple[list[str], NDArray[np.object_]]:
    """The classes in order, each in the spelling that came first, and every row's class."""
    labels = table.labels(target)
    spellings: dict[tuple[float, str], str] = {}
    unified = {label: spellings.setdefault(_meaning(label), label) for label in dict.fromkeys([*known, *labels])}
    classes = [spellings[meaning] for meaning in sorted(spellings)]
    if len({label.casefold() for label in classes}) < len(classes):
        raise InputError(
            f'{table.name}, column "{target}": some of {listing(classes)} differ only in letter case.\n'
            "Spell each class in one way."
        )
    return classes, np.array([unified[label] for label in labels], dtype=object)


def place_of(label: object, classes: Iterable[object], where: str) -> int:
    names = list(map(str, classes))
    meanings = list(map(_meaning, names))
    if _meaning(label) not in meanings:
        raise InputError(f'{where} has no class "{label}".\n{suggestion(str(label), names)}')
    return meanings.index(_meaning(label))
