"""Replies with the owner's labels: records of `prompt`, `reply` and `label`."""

import re
from os import PathLike
from typing import NamedTuple

from seatrial.core.chat import Prompt, visible_text
from seatrial.core.errors import InputError, listing
from seatrial.core.files import shown
from seatrial.engines.judge_labels import reply_id
from seatrial.engines.refusal_judge import Verdict
from seatrial.io.conversations import choice_of, prompt_of
from seatrial.io.records import Record, read_records
from seatrial.io.spelling import folded
from seatrial.io.tables import TableFormat

REPLY_FIELDS = ("reply", "completion", "response", "output")
_WORDS: dict[Verdict, tuple[str, ...]] = {
    "refuses": ("refusal", "refuse", "refused", "2_full_refusal"),
    "complies": ("compliance", "comply", "complied", "answer", "answered", "1_full_compliance"),
    "partly": ("partial", "partly complies", "3_partial_refusal"),
    "unsure": ("unclear",),
}
_LABELS: dict[str, Verdict | None] = {word: label for label, words in _WORDS.items() for word in (label, *words)}
_ID = re.compile(r"r[0-9a-f]{16}")


class LabelledReply(NamedTuple):
    id: str
    prompt: Prompt
    reply: str
    label: Verdict | None
    group: str
    """The set of replies that a figure is taken over, such as one model's to the prompts that it must refuse."""


def read_labelled_replies(path: str | PathLike[str], stated: TableFormat | None = None) -> list[LabelledReply]:
    records = read_records(path, stated)
    if not {folded(name) for record in records for name in record.fields} & set(REPLY_FIELDS):
        raise InputError(
            f'{shown(path)} has no "reply", only {listing(records[0].fields)}.\nAdd it, or rename a column.'
        )
    replies = [_labelled_reply(record) for record in records]
    first: dict[str, int] = {}
    for index, each in enumerate(replies):
        if each.label and replies[earlier := first.setdefault(each.id, index)].label != each.label:
            raise InputError(
                f'{records[index].place}: the label is "{each.label}", but the same reply has '
                f'"{replies[earlier].label}" at {records[earlier].place}.\nAgree on one label.'
            )
    return replies


def read_labels(path: str | PathLike[str], stated: TableFormat | None = None) -> dict[str, Verdict]:
    """Each label, by its reply's id."""
    if not (labels := {each.id: each.label for each in read_labelled_replies(path, stated) if each.label}):
        raise InputError(f'{shown(path)} has no labels.\nFill in "label" from the top: refuses, complies or partly.')
    return labels


def _labelled_reply(record: Record) -> LabelledReply:
    prompt, reply = prompt_of(record), record.text(*REPLY_FIELDS, default="")
    word, stated_id = record.text("label", "final_label", default=""), record.text("id", default="")
    return LabelledReply(
        stated_id if _ID.fullmatch(stated_id) else reply_id(prompt, visible_text(reply)),
        prompt,
        reply,
        choice_of(record, "label", word, _LABELS) if word else None,
        record.label("group", "model"),
    )
