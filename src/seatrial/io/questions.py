"""Questions with their answers, from records or a table."""

import re
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from seatrial.core.chat import Prompt
from seatrial.core.errors import InputError, clipped
from seatrial.core.questions import Question, boxed
from seatrial.io.choices import choices_of, right_choices
from seatrial.io.conversations import SPLITS, choice_of, prompt_of
from seatrial.io.records import Record, read_records, whole_text
from seatrial.io.spelling import literal
from seatrial.io.tables import TableFormat

__all__ = ["read_questions"]

_ONE, _SEVERAL = ("answer", "target", "completion", "solution"), ("answers", "aliases", "possible_answers")
_NESTED = ("value", "text", "content", "aliases")
"""Where TriviaQA, SQuAD and a chat turn keep their answers."""
_TRUTH = (
    {"": None} | dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)
)


def read_questions(path: str | PathLike[str], stated: TableFormat | None = None) -> list[Question]:
    """Rows of `question` and `answers`, and optionally `aliases`, `choices`, `group`, `opening`, `split` and `teach`.

    The layouts of MMLU, ARC, GSM8K, MATH, SimpleQA, TriviaQA and SQuAD are read as they are.
    """
    records = read_records(Path(path), stated)
    offered = [(record, choices) for record in records if (choices := choices_of(record))]
    rights = {
        record.row: (choices, right) for (record, choices), right in zip(offered, right_choices(offered), strict=True)
    }
    questions = []
    for record in records:
        if record.row in rights:
            choices, right = rights[record.row]
            questions.append(Question.multiple_choice(_prompt(record), choices.texts, right, **_optional(record)))
        else:
            questions.append(Question(_prompt(record), _answers(record), **_optional(record)))
    return questions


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
