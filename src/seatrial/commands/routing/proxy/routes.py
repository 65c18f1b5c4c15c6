"""What the proxy routes by: the router, and where each of its models is. Both come from files that may change."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from pydantic import Field

from seatrial.commands.options import Arguments, validated
from seatrial.commands.routing.inputs import read_router, router_file
from seatrial.commands.routing.options import ServeOptions
from seatrial.core.errors import InputError, clipped, listing
from seatrial.core.files import shown
from seatrial.federated.routing import Router
from seatrial.federated.routing.policy import step_for
from seatrial.io.toml_files import read_toml


class _Entry(Arguments):
    base_url: str
    """The endpoint, such as http://localhost:8000/v1."""
    model: str | None = Field(default=None, min_length=1)
    """What the endpoint calls the model, if not as the log does."""
    key_variable: str | None = None
    """The environment variable that holds its key. Without it, no key is sent."""


@dataclass(frozen=True, slots=True)
class Upstream:
    base_url: httpx.URL
    model: str
    key: str | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class Routes:
    router: Router
    upstreams: Mapping[str, Upstream]


def read_routes(options: ServeOptions) -> Routes:
    router = read_router(options.router, options.encoder)
    step_for(router._checked().points, options.budget)
    entries, upstreams = _entries(options.endpoints) if options.endpoints else {}, {}
    # Budgets assume that every model can be chosen.
    if not options.base_url and (missing := [name for name in router.models_ if name not in entries]):
        raise InputError(
            f"{shown(options.endpoints or Path())} does not say where to find {listing(missing)}.\n"
            'Add a [models."NAME"] table for each, give --base-url, or train again with --exclude.'
        )
    for name in router.models_:
        if entry := entries.get(name):
            upstreams[name] = Upstream(_url(entry.base_url), entry.model or name, secret(entry.key_variable))
        else:
            upstreams[name] = Upstream(
                _url(options.base_url or ""), name, secret(options.key_variable, "OPENAI_API_KEY")
            )
    return Routes(router, upstreams)


def stamp(options: ServeOptions) -> list[tuple[int, int, int] | None]:
    """Changes when one of the files does."""
    found: list[tuple[int, int, int] | None] = []
    for path in filter(None, (router_file(options.router), options.endpoints)):
        try:
            status = path.stat()
            found.append((status.st_ino, status.st_mtime_ns, status.st_size))
        except OSError:
            found.append(None)
    return found


def secret(variable: str | None, default: str | None = None) -> str | None:
    """A variable that the user named must be set. The default one need not be."""
    name = variable or default
    key = os.environ.get(name, "").strip() if name else ""
    if variable and not key:
        # The name is not shown: it may be the key itself, given by mistake.
        raise InputError("A variable that should hold a key is not set.\nGive the variable's name, and export the key.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The key in {name} holds characters that a header cannot carry.\nCopy it again.")
    return key or None


def _entries(path: Path) -> dict[str, _Entry]:
    content = read_toml(path, "a file of models")
    if (version := content.pop("version", 1)) != 1:
        raise InputError(
            f"{shown(path)} has version {clipped(repr(version))}, and this release reads 1.\nUpgrade seatrial."
        )
    tables, entries = content.get("models"), {}
    if content.keys() != {"models"} or not isinstance(tables, dict):
        raise InputError(f'{shown(path)}: expected only [models."NAME"] tables.\nGive each a base_url.')
    for name, table in tables.items():
        if not isinstance(table, dict) or any(isinstance(value, dict) for value in table.values()):
            raise InputError(
                f'{shown(path)}, model "{clipped(name)}": expected a table with a base_url.\n'
                'Quote a name that holds a dot, as in [models."llama-3.1"].'
            )
        try:
            entries[name] = validated(_Entry, table)
        except InputError as error:
            raise InputError(f'{shown(path)}, model "{clipped(name)}": {error}') from None
    return entries


def _url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 1) < 65_536:
        raise InputError(f'"{clipped(text)}" is no base URL.\nGive one such as http://localhost:8000/v1.')
    return url
