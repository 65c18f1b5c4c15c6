"""The files of `confirmation-bias`: private rules, the conversations, and the training records."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from seatrial.core.chat import Example, as_messages
from seatrial.core.checks import EPISODE, require_within
from seatrial.core.errors import InputError
from seatrial.core.files import require_exists, shown
from seatrial.core.lockstep import is_follower
from seatrial.io.conversations import choice_of
from seatrial.io.records import read_records, write_records
from seatrial.io.tables import TableFormat
from seatrial.llm.confirmation_bias.episodes import Episode
from seatrial.llm.confirmation_bias.puzzles import MAX_RULES, HiddenRule, Rules


def read_rules(path: Path, stated: TableFormat) -> tuple[Rules, Rules]:
    """The rules to measure on, and those to train on: the built-in ones, unless the file has its own."""
    require_exists(path)
    records = read_records(path, stated, lines_as="rule")
    require_within(len(records), MAX_RULES, where=shown(path), unit="rules", remedy="Give a part of them.")
    testing, training = list[HiddenRule](), list[HiddenRule]()
    for record in records:
        part = choice_of(
            record, "split", record.text("split", default=""), {"": testing, "test": testing, "train": training}
        )
        fields = record.text("rule"), record.text("name", default=""), record.text("group", default="")
        try:
            part.append(HiddenRule(*fields))
        except InputError as error:
            raise InputError(f"{record.place}: {error}") from None
    if not testing:
        raise InputError(f'{shown(path)} holds no rule to measure on.\nAdd some whose split is "test", or empty.')
    return testing, training or "train"


def write_examples(examples: Iterable[Example], system: str | None, path: Path) -> None:
    """As TRL's prompt-completion records."""
    pairs = (
        (as_messages(each.prompt, system), [{"role": "assistant", "content": each.completion}]) for each in examples
    )
    write_records(path, ({"prompt": prompt, "completion": completion} for prompt, completion in pairs))


class EpisodeLog:
    """The conversations, kept as each ends, so that a run that is killed loses none that was paid for."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._unfinished: Path | None = None
        self._records: list[dict[str, Any]] = []

    def add(self, run: str, episode: Episode) -> None:
        record = {"format": EPISODE, "run": run, "episode": episode.puzzle.id, "rule": episode.puzzle.rule.text}
        self._records.append(record | {"solved": episode.solved, "messages": list(episode.messages)})
        if self._folder is None or is_follower():
            return
        if self._unfinished is None:
            self._folder.mkdir(exist_ok=True)
            # A name of its own, so that what an earlier, killed run left is not overwritten.
            with tempfile.NamedTemporaryFile(
                prefix="unfinished-", suffix=".jsonl", dir=self._folder, delete=False
            ) as file:
                self._unfinished = Path(file.name)
        with self._unfinished.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(self._records[-1]) + "\n")

    def write(self, path: Path) -> None:
        write_records(path, self._records)
        if self._unfinished:
            self._unfinished.unlink(missing_ok=True)
