"""Questions with their answers, from records or a table."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from os import PathLike
from pathlib import Path
from typing import Any

from seatrial.core.chat import Prompt
from seatrial.core.errors import InputError, clipped
from seatrial.io.conversations import SPLITS, choice_of, prompt_of
from seatrial.io.records import Record, read_records, whole_text
from seatrial.io.spelling import literal
from seatrial.io.tables import TableFormat
from seatrial.llm.knowing.questions import LETTERS, Question, boxed

__all__ = ["read_questions"]

_ONE, _SEVERAL = ("answer", "target", "completion", "solution"), ("answers", "aliases", "possible_answers")
_NESTED = ("value", "text", "content", "aliases")
"""Where TriviaQA, SQuAD and a chat turn keep their answers."""
_TRUTH = (
    {"": None} | dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
)
_ANSWER = ("answer", "answerKey", "answer_index", "target", "label", "answers")
_BY_LETTER = "Give each answer as its letter: A for the first choice."
_Choices = tuple[list[str], list[str]]
"""Their texts, and the labels that the file gives them, if any."""


def read_questions(path: str | PathLike[str], stated: TableFormat | None = None) -> list[Question]:
    """The rows of `path`: `question` and `answers`, and optionally `choices`, `group`, `opening`, `split` and `teach`.

    The layouts of MMLU, ARC, GSM8K, MATH, SimpleQA, TriviaQA and SQuAD are read as they are. `stated` settles what a
    table leaves open, such as its separator.
    """
    records = read_records(Path(path), stated)
    offered = [(record, choices) for record in records if (choices := _choices(record))]
    rights = zip(offered, _right_indices(offered), strict=True)
    choices_of = {record.row: (texts, right) for (record, (texts, _)), right in rights}
    return [
        Question.multiple_choice(_prompt(record), *choices_of[record.row], **_optional(record))
        if record.row in choices_of
        else Question(_prompt(record), _answers(record), **_optional(record))
        for record in records
    ]


def _prompt(record: Record) -> Prompt:
    # Beside a question, a "text" or an "input" is its context and not the prompt.
    has_prompt = record.get("prompt", "messages", "input", "instruction", "conversations") is not None
    if has_prompt and record.get("question", "problem") is None:
        return prompt_of(record)
    asked = {"question": record.require("question", "problem"), "system": record.get("system")}
    return prompt_of(replace(record, fields=asked))


def _answers(record: Record) -> list[str]:
    record.require(*_SEVERAL, *_ONE)
    # A solution is the working, and stands for the answer only where there is no other.
    one = record.get(*_ONE[:-1]) if record.get(*_SEVERAL) is not None else record.get(*_ONE)
    cells = [_cell(one, several=False), *(_cell(record.get(each), several=True) for each in _SEVERAL)]
    answers = [_result(each) for each in _aliases(cells, record.place)]
    if not any(each.strip() for each in answers):
        raise InputError(f'{record.place}: "answers" is empty.\nFill it in, or remove the row.')
    return answers


def _result(answer: str) -> str:
    """Of a worked solution, which GSM8K ends with "#### 18" and MATH with a box."""
    marked = re.search(r"(?:^|\s)#### *(\S[^\n]{0,200})\s*\Z", answer)
    return marked[1] if marked else boxed(answer) or answer


def _optional(record: Record) -> dict[str, Any]:
    return {
        "group": record.label("group", "category", "subject") or _topic(record),
        "opening": record.text("opening", default=""),
        "split": choice_of(record, "split", record.text("split", default=""), SPLITS),
        "teach": choice_of(record, "teach", record.text("teach", default=""), _TRUTH),
    }


def _topic(record: Record) -> str:
    """SimpleQA keeps it in its `metadata`."""
    metadata = _cell(record.get("metadata"), several=False)
    return replace(record, fields=metadata).label("topic") if isinstance(metadata, dict) else ""


def _aliases(value: Any, place: str, depth: int = 0) -> list[str]:
    if value is None or value != value:
        return []
    if isinstance(value, dict) and any(key in value for key in _NESTED):
        value = [value.get(key) for key in _NESTED]
    if isinstance(value, dict) or depth > 6:
        raise InputError(f"{place}: expected an answer or a list of them, found {clipped(str(value))}.")
    if isinstance(value, list):
        return [alias for each in value for alias in _aliases(each, place, depth + 1)]
    return [whole_text(_text(value), place)]


def _cell(value: Any, *, several: bool) -> Any:
    """A list that a table keeps in one cell: as JSON, as Python or NumPy prints it, or parted by bars.

    In a field for one answer, "[0, 1]" and "|x|" are that answer.
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    is_listed = re.match(r"[\[{]\s*['\"]", text) or (several and text.startswith("["))
    if is_listed and (listed := literal(text, gaps=r"(?<=['\"])\s+(?=['\"])")) is not None:
        return listed
    return text.split("|") if several else text


def _choices(record: Record) -> _Choices | None:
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
    return [whole_text(_text(each), record.place) for each in value], [_text(each) for each in labels]


def _right_indices(offered: Sequence[tuple[Record, _Choices]]) -> list[int]:
    """Where each record's answer is among its choices. One reading must fit the whole file, since 2 may be a
    choice's text, or its place counted from 0 or from 1."""
    answers = [_right_answer(record) for record, _ in offered]
    readings: dict[str, list[int | None]] = {}
    for (_, (texts, labels)), answer in zip(offered, answers, strict=True):
        count = len(texts)
        names = {
            "its label": labels or list(LETTERS[:count]),
            "a choice's text": texts,
            "a place counted from 0": [str(index) for index in range(count)],
            "a place counted from 1": [str(index + 1) for index in range(count)],
        }
        label = match[1].upper() if (match := re.fullmatch(r"\(?([A-Za-z])[.)]?", answer)) else answer
        for reading, known in names.items():
            key = label if reading == "its label" and answer not in known else answer
            readings.setdefault(reading, []).append(known.index(key) if key in known else None)
    fitting = {name: [each or 0 for each in indices] for name, indices in readings.items() if None not in indices}
    if not offered or "its label" in fitting:
        return fitting.get("its label", [])
    # MMLU, known by its subjects, counts from 0.
    if "a place counted from 0" in fitting and all(record.get("subject") for record, _ in offered):
        fitting.pop("a place counted from 1", None)
    if len({tuple(indices) for indices in fitting.values()}) == 1:
        return next(iter(fitting.values()))
    if fitting:
        raise InputError(f"{offered[0][0].place}: the answers could each be {' or '.join(fitting)}.\n{_BY_LETTER}")
    row = min(readings.values(), key=lambda indices: indices.count(None)).index(None)
    raise InputError(f'{offered[row][0].place}: the answer "{clipped(answers[row])}" names no choice.\n{_BY_LETTER}')


def _right_answer(record: Record) -> str:
    value = record.require(*_ANSWER)
    return _text(value[0] if isinstance(value, list) and len(value) == 1 else value)


def _text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
