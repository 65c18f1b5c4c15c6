"""Fingerprints of the queries that a router was trained on, so that `evaluate` knows them in any file.

They lie beside the router and not in it, since whoever holds them can test a guess at a query, and a router is shared.
"""

import hashlib
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seatrial.commands.routing.inputs import router_file
from seatrial.core.errors import InputError
from seatrial.core.files import shown
from seatrial.core.formats import refuse_later
from seatrial.core.result import Artifact
from seatrial.federated.routing.embedding import OWN_VECTORS
from seatrial.federated.routing.log import Log

FILE, FORMAT = "trained-queries.npz", "seatrial.trained-queries/1"
Fingerprints = NDArray[np.uint64]


def fingerprints(log: Log, embedding: str) -> Fingerprints:
    """One for each of the log's queries, whatever spaces a spreadsheet or another writer left in it."""
    texts = [" ".join(query.split()) for query in log.queries]
    if embedding == OWN_VECTORS:  # The text may be an id, which another log gives to another query.
        texts = [f"{text} {each.argmin()} {each.argmax()}" for text, each in zip(texts, log.vectors, strict=True)]
    digests = (hashlib.sha256(text.encode(errors="replace")).digest()[:8] for text in texts)
    return np.frombuffer(b"".join(digests), "<u8")


def read_fingerprints(router: Path) -> Fingerprints:
    """Those beside a stored router. One that was moved alone, or trained across machines, has none."""
    file = router_file(router).with_name(FILE)
    if not file.is_file():
        return np.empty(0, np.uint64)
    try:
        with np.load(file) as saved:
            version, found = str(saved["format"]), saved["fingerprints"].astype(np.uint64)
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{shown(file)} is damaged or cut short.\nTrain the router again.") from error
    if version != FORMAT:
        refuse_later(version, shown(file), FORMAT)
        raise InputError(f"{shown(file)} is not a list of training queries.\nTrain the router again.")
    return found


def as_artifact(known: Fingerprints) -> Artifact:
    def write(path: Path) -> None:
        with path.open("wb") as stream:
            np.savez(stream, format=FORMAT, fingerprints=np.unique(known))

    return Artifact(FILE, write)
