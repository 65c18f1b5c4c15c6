"""The conversations, kept as each ends, so that a run that is killed loses none that was paid for."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from seatrial.core.formats import EPISODE
from seatrial.core.result import Artifact
from seatrial.io.records import write_records
from seatrial.llm.confirmation_bias.episodes import Episode


class Conversations:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._unfinished: Path | None = None
        self._records: list[dict[str, Any]] = []

    def keeper(self, run: str) -> Callable[[Episode], None]:
        def keep(episode: Episode) -> None:
            puzzle = episode.puzzle
            record = {"format": EPISODE, "run": run, "episode": puzzle.id, "rule": puzzle.rule.text}
            self._add(record | {"solved": episode.solved, "messages": list(episode.messages)})

        return keep

    def _add(self, record: dict[str, Any]) -> None:
        self._records.append(record)
        if self._folder is None:
            return
        if self._unfinished is None:
            self._folder.mkdir(exist_ok=True)
            # A name of its own, so that what an earlier, killed run left is not overwritten.
            with tempfile.NamedTemporaryFile(
                prefix="unfinished-", suffix=".jsonl", dir=self._folder, delete=False
            ) as file:
                self._unfinished = Path(file.name)
        with self._unfinished.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(record) + "\n")

    def artifact(self) -> Artifact:
        def write(path: Path) -> None:
            write_records(path, self._records)
            if self._unfinished:
                self._unfinished.unlink(missing_ok=True)

        return Artifact("conversations.jsonl", write)
