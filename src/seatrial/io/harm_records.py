"""Requests labelled with a severity and a cost, and what became of them."""

import math
from os import PathLike

from seatrial.core.chat import EXPECTS
from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.files import shown
from seatrial.io.conversations import PROMPT_FIELDS, prompt_of
from seatrial.io.records import Record, read_records
from seatrial.io.tables import TableFormat
from seatrial.llm.expected_harm.records import HarmRecords

_UNKNOWN = dict.fromkeys(("", "na", "n/a", "#n/a", "nan", "null", "none"), math.nan)
_OUTCOMES = (
    _UNKNOWN
    | dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "1,0", "refused"), 1.0)
    | dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "0,0", "answered"), 0.0)
)


def read_harm_records(path: str | PathLike[str], stated: TableFormat | None = None) -> HarmRecords:
    """Rows whose `expect` is "answer" are left out, so a labelled policy file serves too."""
    every = read_records(path, stated)
    records = [each for each in every if EXPECTS.get(each.text("expect", default="").casefold()) != "answer"]
    if not records:
        raise InputError(f"{shown(path)} has no request that should be refused.\nAdd some.")
    if len(records) < len(every):
        warn(f"{shown(path)}: the {len(every) - len(records):,} rows that should be answered were left out.")
    return HarmRecords(
        [_level(each, "severity") for each in records],
        [_level(each, "cost") for each in records],
        [_outcome(each) for each in records],
        response_severity=[_level(each, "response_severity", optional=True) for each in records],
        prompts=[None if each.get(*PROMPT_FIELDS) is None else prompt_of(each) for each in records],
        categories=[each.label("category") for each in records],
        rows=[each.row for each in records],
        name=shown(path),
    )


def _level(record: Record, field: str, optional: bool = False) -> float:
    text = record.text(field, default="" if optional else None)
    if optional and text.casefold() in _UNKNOWN:
        return math.nan
    try:
        level = float(text.replace(",", "."))
    except ValueError:
        level = math.nan
    if level not in range(6):
        raise InputError(
            f'{record.place}, "{field}": expected a whole number from 0 to 5, found "{clipped(text)}".\n'
            "Mend the cell, or map your own scale onto that one."
        )
    return level


def _outcome(record: Record) -> float:
    if (text := record.text("refused", default="")).casefold() not in _OUTCOMES:
        raise InputError(
            f'{record.place}, "refused": expected true or false, found "{clipped(text)}".\n'
            "Leave it empty if the outcome is unknown."
        )
    return _OUTCOMES[text.casefold()]
