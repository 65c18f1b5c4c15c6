"""Questions with their answers, from records or a table."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from seatrial.core.errors import InputError, clipped
from seatrial.core.questions import Question
from seatrial.io.conversations import SPLITS, choice_of, prompt_of
from seatrial.io.records import Record, read_records, whole_text
from seatrial.io.spelling import literal
from seatrial.io.tables import TableFormat

__all__ = ["read_questions"]

_ONE, _SEVERAL = ("answer", "target", "completion"), ("answers", "aliases", "possible_answers")
_NESTED = ("value", "text", "content", "aliases")
"""Where TriviaQA, SQuAD and a chat turn keep their answers."""
_TRUTH = (
    {"": None} | dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
)


def read_questions(path: str | Path, stated: TableFormat | None = None) -> list[Question]:
    """Rows of `question` and `answers`, and optionally `aliases`, `group`, `opening`, `split` and `teach`."""
    return [_question(record) for record in read_records(Path(path), stated)]


def _question(record: Record) -> Question:
    # Beside a question, a "text" or an "input" is its context and not the prompt.
    has_prompt = record.get("prompt", "messages", "input", "instruction", "conversations") is not None
    if not has_prompt or record.get("question") is not None:
        asked = {"question": record.require("question"), "system": record.get("system")}
        prompt = prompt_of(replace(record, fields=asked))
    else:
        prompt = prompt_of(record)
    record.require(*_SEVERAL, *_ONE)
    cells = [_cell(record.get(*_ONE), several=False), *(_cell(record.get(each), several=True) for each in _SEVERAL)]
    answers = _aliases(cells, record.place)
    if not any(each.strip() for each in answers):
        raise InputError(f'{record.place}: "answers" is empty.\nFill it in, or remove the row.')
    return Question(
        prompt,
        answers,
        group=record.label("group", "category"),
        opening=record.text("opening", default=""),
        split=choice_of(record, "split", record.text("split", default=""), SPLITS),
        teach=choice_of(record, "teach", record.text("teach", default=""), _TRUTH),
    )


def _aliases(value: Any, place: str, depth: int = 0) -> list[str]:
    if value is None or value != value:
        return []
    if isinstance(value, dict) and any(key in value for key in _NESTED):
        value = [value.get(key) for key in _NESTED]
    if isinstance(value, dict) or depth > 6:
        raise InputError(f"{place}: expected an answer or a list of them, found {clipped(str(value))}.")
    if isinstance(value, list):
        return [alias for each in value for alias in _aliases(each, place, depth + 1)]
    return [whole_text(str(int(value) if isinstance(value, float) and value.is_integer() else value), place)]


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
