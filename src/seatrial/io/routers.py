"""A stored router, and beside it the hashes of its training queries.

They are two files because a router is shared, and whoever holds the hashes can test a guess at a query.
"""

import zipfile
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seatrial.core.arguments import argument
from seatrial.core.checks import refuse_later, require_within
from seatrial.core.errors import InputError
from seatrial.core.files import require_exists, shown
from seatrial.core.result import Artifact, Result
from seatrial.federated.routing.embedding import HASHING, OWN_VECTORS, PLAIN_POOLING
from seatrial.federated.routing.frontier import TRAINED_ON_IT
from seatrial.federated.routing.router import Router
from seatrial.io.digest import digest
from seatrial.io.results import RESULT_FILE, load

__all__ = ["read_router"]
_ROUTER_FILE, _QUERIES_FILE, _QUERIES_FORMAT = "router.safetensors", "trained-queries.npz", "seatrial.trained-queries/1"
_ADVICE = "Give the --out folder of `seatrial routing train`."


def router_file(path: Path) -> Path:
    return path / _ROUTER_FILE if path.is_dir() else path


def read_router(path: str | PathLike[str], encoder: str | None = None, *, queries: bool = True) -> Router:
    """The router in the folder or file at `path`. Give `encoder` if its sentence encoder has moved.

    With `queries`, it also gets the hashes that lie beside it, so that no evaluation uses its training queries.
    """
    file = router_file(path := Path(path))
    if path.is_dir() and not file.is_file():
        raise InputError(f"{shown(path)} holds no {_ROUTER_FILE}.\n{_ADVICE}")
    require_exists(file)
    require_within(file.stat().st_size, 1 << 30, where=shown(file), unit="bytes", remedy=_ADVICE)
    router = Router.from_bytes(file.read_bytes(), name=shown(file))
    if router.embedding not in (HASHING, OWN_VECTORS):
        router.set_params(embedding=_resolved(encoder or router.embedding))
    elif encoder:
        raise InputError(f"{shown(file)} was trained without a sentence encoder.\nLeave {argument('encoder')} out.")
    router._checked()  # A wrong encoder is found before the work starts.
    if queries and (beside := file.with_name(_QUERIES_FILE)).is_file():
        router.trained_queries_ = _read_queries(beside)
    return router


def read_router_for(path: Path, encoder: str | None, vectors: str | None, settings: Mapping[str, object]) -> Router:
    """A router that takes logs with this column of `vectors`, and has the `settings` that the user stated."""
    router = read_router(path, encoder)
    if vectors and router.embedding != OWN_VECTORS:
        raise InputError("This router embeds the queries' text by itself.\nLeave --vectors out.")
    if router.embedding == OWN_VECTORS and not vectors:
        raise InputError("This router was trained on your own vectors.\nName their column with --vectors.")
    for key, value in settings.items():
        if value not in (None, getattr(router, key)):
            raise InputError(
                f"{shown(path)} was trained with --{key} {getattr(router, key)}, which cannot change.\n"
                f"Leave --{key} out, or train a new router without --base."
            )
    return router


def embedding_of(encoder: str | None, vectors: str | None) -> str:
    return OWN_VECTORS if vectors else _resolved(encoder) if encoder else HASHING


def _resolved(name: str) -> str:
    """A folder is stored with its whole path, so that the router works from any other."""
    bare = name.removeprefix(PLAIN_POOLING)
    with suppress(OSError, ValueError):
        return name.removesuffix(bare) + str(Path(bare).resolve(strict=True))
    return name


def _read_queries(file: Path) -> NDArray[np.uint64]:
    try:
        with np.load(file) as saved:
            version, fingerprints = str(saved["format"]), saved["fingerprints"].astype(np.uint64)
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{shown(file)} is damaged or cut short.\nTrain the router again.") from error
    if version != _QUERIES_FORMAT:
        refuse_later(version, shown(file), _QUERIES_FORMAT)
        raise InputError(f"{shown(file)} is not a list of training queries.\nTrain the router again.")
    return fingerprints


def refuse_training_file(router: Path, log: Path) -> None:
    """The result beside a router names its input files, also where there are no hashes."""
    try:
        result = load(router_file(router).with_name(RESULT_FILE))
    except InputError:
        return
    if isinstance(result, Result) and result.command in ("routing train", "routing join"):
        logs = {each.sha256 for key, each in result.provenance.inputs.items() if key.startswith("log")}
        if digest(log) in logs - {None}:
            raise InputError(f"{shown(log)}: {TRAINED_ON_IT}")


def router_artifacts(router: Router) -> dict[str, Artifact]:
    def write_queries(path: Path) -> None:
        """Even if there are none, so that those of an earlier router do not stay in the folder."""
        with path.open("wb") as stream:
            np.savez(stream, format=_QUERIES_FORMAT, fingerprints=np.unique(router.trained_queries_))

    stored = Artifact(_ROUTER_FILE, lambda path: path.write_bytes(router.to_bytes()))
    return {"router": stored, "trained_queries": Artifact(_QUERIES_FILE, write_queries)}
