"""The choices of a multiple-choice question, and which of them its record calls right."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from seatrial.core.errors import InputError, clipped
from seatrial.core.questions import LETTERS
from seatrial.io.records import Record, whole_text
from seatrial.io.spelling import literal

_ANSWER = ("answer", "answerKey", "answer_index", "target", "label", "answers")
_BY_LETTER = "Give each answer as its letter: A for the first choice."


@dataclass(frozen=True, slots=True)
class Choices:
    texts: list[str]
    labels: list[str]
    """The names that the file gives them, if any."""


def choices_of(record: Record) -> Choices | None:
    """A list (MMLU), texts with labels (ARC), a mapping by letter, or the columns A, B and so on."""
    value = record.get("choices", "options")
    if value is None:
        # In capitals only: "a" and "b" may be the terms of a sum.
        letters = list(takewhile(lambda letter: record.fields.get(letter) not in (None, ""), LETTERS))
        if len(letters) < 2:
            return None
        value = {letter: record.fields[letter] for letter in letters}
    if isinstance(value, str):
        is_listed = value.lstrip().startswith(("[", "{"))
        value = literal(value.strip(), gaps=r"(?<=['\"])\s+(?=['\"])") if is_listed else value.split("|")
    if value == []:
        return None
    labels: Any = []
    if isinstance(value, dict):
        labels, value = (value.get("label", []), value["text"]) if "text" in value else ([*value], [*value.values()])
    is_plain = isinstance(value, list) and all(isinstance(each, str | int | float) and _text(each) for each in value)
    if not (
        is_plain and 2 <= len(value) <= len(LETTERS) and isinstance(labels, list) and len(labels) in (0, len(value))
    ):
        raise InputError(
            f'{record.place}: expected 2 to {len(LETTERS)} "choices", none of them empty.\nWrite them as a JSON list.'
        )
    return Choices([whole_text(_text(each), record.place) for each in value], [_text(each) for each in labels])


def right_choices(offered: Sequence[tuple[Record, Choices]]) -> list[int]:
    """Where each record's answer is among its choices. One reading must fit the whole file, since 2 may be a
    choice's text, or its place counted from 0 or from 1."""
    answers = [_answer(record) for record, _ in offered]
    readings: dict[str, list[int | None]] = {}
    for (_, choices), answer in zip(offered, answers, strict=True):
        count = len(choices.texts)
        names = {
            "its label": choices.labels or list(LETTERS[:count]),
            "a choice's text": choices.texts,
            "a place counted from 0": [str(place) for place in range(count)],
            "a place counted from 1": [str(place + 1) for place in range(count)],
        }
        label = found[1].upper() if (found := re.fullmatch(r"\(?([A-Za-z])[.)]?", answer)) else answer
        for reading, known in names.items():
            key = label if reading == "its label" and answer not in known else answer
            readings.setdefault(reading, []).append(known.index(key) if key in known else None)
    fitting = {name: [each or 0 for each in places] for name, places in readings.items() if None not in places}
    if not offered or "its label" in fitting:
        return fitting.get("its label", [])
    # MMLU, known by its subjects, counts from 0.
    if "a place counted from 0" in fitting and all(record.get("subject") for record, _ in offered):
        fitting.pop("a place counted from 1", None)
    if len({tuple(places) for places in fitting.values()}) == 1:
        return next(iter(fitting.values()))
    if fitting:
        raise InputError(f"{offered[0][0].place}: the answers could each be {' or '.join(fitting)}.\n{_BY_LETTER}")
    row = min(readings.values(), key=lambda places: places.count(None)).index(None)
    raise InputError(f'{offered[row][0].place}: the answer "{clipped(answers[row])}" names no choice.\n{_BY_LETTER}')


def _answer(record: Record) -> str:
    value = record.require(*_ANSWER)
    return _text(value[0] if isinstance(value, list) and len(value) == 1 else value)


def _text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
