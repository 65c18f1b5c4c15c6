"""Assigning questions to splits and folds by a hash, so that their order and their repeats do not matter."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from seatrial.core.chat import Split, as_messages
from seatrial.core.checks import require_choice
from seatrial.core.errors import InputError, clipped, warn
from seatrial.core.wording import count
from seatrial.llm.knowing.questions import Question

SplitBy = Literal["question", "group"]
SHARES: dict[Split, float] = {"train": 0.55, "validation": 0.15, "test": 0.3}
FOLDS = 5


def distinct(questions: Iterable[Question]) -> list[Question]:
    """Each question once, with the answers of all its rows."""
    by_id: dict[str, Question] = {}
    repeats = 0
    for question in questions:
        if not isinstance(question, Question):
            raise InputError(f"expected a Question, found {clipped(repr(question))}.\nWrite Question(prompt, answers).")
        if (first := by_id.get(key := question.id)) is None:
            by_id[key] = question
            continue
        if first.split and question.split and first.split != question.split:
            raise InputError(
                f'"{clipped(question.text)}" is in the {first.split} split and in the {question.split} split.\n'
                "Remove one of them."
            )
        if _setting(first) != _setting(question) and not set(first.answers) & set(question.answers):
            raise InputError(
                f'"{clipped(question.text)}" has other answers under another opening, system prompt or earlier reply, '
                "and questions are told apart by the user's words.\nPut what differs into the question."
            )
        teach = question.teach if first.teach is None else first.teach
        answers = [*first.answers, *question.answers]
        by_id[key] = replace(first, answers=answers, split=first.split or question.split, teach=teach)
        repeats += 1
    if not by_id:
        raise InputError("there are no questions.\nGive some.")
    if repeats:
        warn(f"A repeated question counts once, with the answers of all its rows ({count(repeats, 'row')} merged).")
    return list(by_id.values())


def _setting(question: Question) -> list[dict[str, str]]:
    """What the model is given beside the user's words."""
    return [each for each in as_messages(question.asked) if each["role"] != "user"]


def hash_uniform(key: str, purpose: str, seed: int) -> float:
    """A uniform number in [0, 1)."""
    return int(hashlib.sha256(f"{seed} {purpose} {key}".encode(errors="replace")).hexdigest()[:13], 16) / 16**13


def units(questions: Sequence[Question], by: SplitBy, seed: int) -> np.ndarray:
    """Each question's unit, numbered from 0 in a random order. Questions of one unit stay together."""
    require_choice(SplitBy, split_by=by)
    keys = [f"group {each.group}" if by == "group" and each.group else each.id for each in questions]
    numbers = np.unique([hash_uniform(key, "unit", seed) for key in keys], return_inverse=True)[1]
    if by == "group" and (groups := len(set(keys))) < FOLDS:
        raise InputError(f"splitting by group takes {FOLDS} groups or more, found {groups}.\nSplit by question.")
    return numbers


def assign_splits(questions: Sequence[Question], by: SplitBy, seed: int) -> list[Split]:
    """Each question's split. Those without one share the splits that no question names, or else all three."""
    unit = units(questions, by, seed).tolist()
    given: dict[int, Split] = {}
    for number, question in zip(unit, questions, strict=True):
        if question.split and given.setdefault(number, question.split) != question.split:
            raise InputError(f'the group "{clipped(question.group)}" is in two splits.\nSplit by question.')
    free = sorted(set(unit) - given.keys())
    names = [name for name in SHARES if name not in given.values()] or list(SHARES)
    if not free and "validation" in names:
        # A file with only train and test still needs questions to calibrate on.
        free, names = sorted(each for each in given if given[each] == "train"), ["train", "validation"]
    edges = np.cumsum([SHARES[name] for name in names])
    indices = np.searchsorted(edges / edges[-1], (np.arange(len(free)) + 0.5) / max(1, len(free)))
    given |= {number: names[index] for number, index in zip(free, indices, strict=True)}
    return [given[number] for number in unit]


def folds(unit: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """Each question's fold. Every fold gets a like share of right answers, or its fit would be biased against it."""
    numbers = np.unique(unit, return_inverse=True)[1]
    order = np.argsort(np.bincount(numbers, correct) / np.bincount(numbers), kind="stable")
    return (np.argsort(order) % FOLDS)[numbers]
