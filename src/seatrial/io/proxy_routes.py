"""What the proxy routes by: the router, and where each of its models is. Both come from files that may change."""

import os
from dataclasses import dataclass
from pathlib import Path

from seatrial.core.addresses import DEFAULT_KEY
from seatrial.core.errors import InputError, clipped, listing, suggestion
from seatrial.core.files import shown
from seatrial.federated.routing.proxy.forwarding import Endpoint
from seatrial.federated.routing.router import Router
from seatrial.io.documents import read_toml
from seatrial.io.routers import read_router, router_file

_KEYS = ("base_url", "model", "key_variable")


@dataclass
class RouteFiles:
    """The models that the `endpoints` file does not list are at `base_url`."""

    router: Path
    endpoints: Path | None = None
    base_url: str | None = None
    key_variable: str | None = None
    encoder: str | None = None
    _read_at: object = None

    def read(self) -> tuple[Router, dict[str, Endpoint]]:
        self._read_at = self._stamp()
        router, endpoints = read_router(self.router, self.encoder, queries=False), {}
        tables = _tables(self.endpoints) if self.endpoints else {}
        if not self.base_url and (missing := [name for name in router.models_ if name not in tables]):
            raise InputError(
                f"{shown(self.endpoints or Path())} does not say where to find {listing(missing)}.\n"
                'Add a [models."NAME"] table for each, give --base-url, or train again with --exclude.'
            )
        for name in router.models_:
            if table := tables.get(name):
                endpoints[name] = Endpoint(table["base_url"], table.get("model"), read_key(table.get("key_variable")))
            else:
                endpoints[name] = Endpoint(self.base_url or "", key=read_key(self.key_variable, DEFAULT_KEY))
        return router, endpoints

    def read_if_changed(self) -> tuple[Router, dict[str, Endpoint]] | None:
        return None if self._stamp() == self._read_at else self.read()

    def _stamp(self) -> object:
        try:
            statuses = [path.stat() for path in (router_file(self.router), self.endpoints) if path]
        except OSError:
            return None
        return [(each.st_ino, each.st_mtime_ns, each.st_size) for each in statuses]


def read_key(variable: str | None, default: str | None = None) -> str | None:
    """A variable that the user named must be set. The default one need not be."""
    name = variable or default
    key = os.environ.get(name, "").strip() if name else ""
    if variable and not key:
        # The name is not shown: it may be the key itself, given by mistake.
        raise InputError("A variable that should hold a key is not set.\nGive the variable's name, and export the key.")
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"The key in {name} holds characters that a header cannot carry.\nCopy it again.")
    return key or None


def _tables(path: Path) -> dict[str, dict[str, str]]:
    content = read_toml(path, "a file of models")
    if (version := content.pop("version", 1)) != 1:
        raise InputError(
            f"{shown(path)} has version {clipped(repr(version))}, and this release reads 1.\nUpgrade seatrial."
        )
    if content.keys() != {"models"} or not isinstance(tables := content["models"], dict):
        raise InputError(f'{shown(path)}: expected only [models."NAME"] tables.\nGive each a base_url.')
    for name, table in tables.items():
        where = f'{shown(path)}, model "{clipped(name)}"'
        if not isinstance(table, dict) or any(isinstance(value, dict) for value in table.values()):
            raise InputError(
                f"{where}: expected a table with a base_url.\n"
                'Quote a name that holds a dot, as in [models."llama-3.1"].'
            )
        for key in (*table, "base_url"):
            if key not in _KEYS:
                raise InputError(f'{where}: unknown key "{clipped(key)}". {suggestion(key, _KEYS)}')
            if not isinstance(table.get(key), str):
                raise InputError(f"{where}: expected {key} as text in quotes.")
    return tables
