"""Stored routers and logs, as the options name them."""

from pathlib import Path

from seatrial.commands.options import is_on_disk
from seatrial.commands.registry import require_extra
from seatrial.commands.routing.options import LogOptions
from seatrial.core.errors import InputError
from seatrial.core.files import require_exists, shown
from seatrial.core.limits import require_within
from seatrial.federated.routing import Router
from seatrial.federated.routing.embedding import HASHING, OWN_VECTORS, PLAIN_POOLING

ROUTER_FILE = "router.safetensors"
_ADVICE = "Give the --out folder of `seatrial routing train`."


def router_file(path: Path) -> Path:
    return path / ROUTER_FILE if path.is_dir() else path


def read_router(path: Path, encoder: str | None) -> Router:
    """With its encoder loaded and checked, so that a wrong one is found before the work starts."""
    file = router_file(path)
    if path.is_dir() and not file.is_file():
        raise InputError(f"{shown(path)} holds no {ROUTER_FILE}.\n{_ADVICE}")
    require_exists(file)
    require_within(file.stat().st_size, 1 << 30, where=shown(file), unit="bytes", remedy=_ADVICE)
    router = Router.from_bytes(file.read_bytes(), name=shown(file))
    if router.embedding not in (HASHING, OWN_VECTORS):
        router.set_params(embedding=_encoder(encoder or router.embedding))
    elif encoder:
        raise InputError(f"{shown(file)} was trained without a sentence encoder.\nLeave --encoder out.")
    router._checked()
    return router


def embedding_of(options: LogOptions) -> str:
    return OWN_VECTORS if options.vectors else _encoder(options.encoder) if options.encoder else HASHING


def require_same_vectors(router: Router, options: LogOptions) -> None:
    if options.vectors and router.embedding != OWN_VECTORS:
        raise InputError("This router embeds the queries' text by itself.\nLeave --vectors out.")
    if router.embedding == OWN_VECTORS and not options.vectors:
        raise InputError("This router was trained on your own vectors.\nName their column with --vectors.")


def _encoder(name: str) -> str:
    require_extra("llm", "A sentence encoder")
    # A folder is stored whole, so that the router works from any other.
    bare = name.removeprefix(PLAIN_POOLING)
    return name.removesuffix(bare) + str(Path(bare).resolve()) if is_on_disk(bare) else name
