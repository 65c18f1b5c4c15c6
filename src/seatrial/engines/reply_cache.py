"""An endpoint's replies on disk, so that an interrupted or repeated run pays for none twice."""

import hashlib
import json
import os
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

_TABLE = "replies_1"
"""The format's version is in the name."""


def default_cache_file() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seatrial" / "replies.sqlite"


class ReplyCache:
    """Requests are stored as hashes. A cache that cannot be read or written only costs the requests again."""

    def __init__(self, file: Path, identity: object) -> None:
        self._file, self._identity = file, identity
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch(mode=0o600)
        self._run(f"CREATE TABLE IF NOT EXISTS {_TABLE} (request TEXT PRIMARY KEY, reply TEXT)")

    def get(self, request: object) -> dict[str, Any] | None:
        found = self._run(f"SELECT reply FROM {_TABLE} WHERE request = ?", self._hash(request))
        return json.loads(found[0]) if found else None

    def put(self, request: object, reply: dict[str, Any]) -> None:
        self._run(f"INSERT OR REPLACE INTO {_TABLE} VALUES (?, ?)", self._hash(request), json.dumps(reply))

    def _hash(self, request: object) -> str:
        return hashlib.sha256(json.dumps([self._identity, request], sort_keys=True).encode()).hexdigest()

    def _run(self, statement: str, *values: str) -> Any:
        with suppress(sqlite3.Error), closing(sqlite3.connect(self._file, timeout=30)) as database, database:
            return database.execute(statement, values).fetchone()
        return None
