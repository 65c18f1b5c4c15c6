"""One thin adapter a method: typed options in, a `Result` out.

The names exported here are what another package needs to add a command through the `seatrial.commands` entry point.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seatrial.commands.contract import Command
    from seatrial.commands.options import HubModel, NameOrPath, Options, Positional
    from seatrial.commands.registry import Entry
    from seatrial.core.estimate import Estimate
    from seatrial.core.figures import Figure, Guide, Series
    from seatrial.core.result import Artifact, Metric, Result, Table

__all__ = [
    "Artifact",
    "Command",
    "Entry",
    "Estimate",
    "Figure",
    "Guide",
    "HubModel",
    "Metric",
    "NameOrPath",
    "Options",
    "Positional",
    "Result",
    "Series",
    "Table",
]

# Loaded on first use, so that listing the commands does not import pydantic.
_HOMES = ("commands.registry", "commands.options", "commands.contract", "core.result", "core.figures")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if found := getattr(import_module(f"seatrial.{home}"), name, None):
                return found
    raise AttributeError(f"module 'seatrial.commands' has no attribute {name!r}")
