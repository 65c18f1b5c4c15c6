"""One thin adapter a method: typed options in, a `Result` out.

The names exported here are what another package needs to add a command through the `seatrial.commands` entry point.
"""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.commands.chat import ChatOptions, JudgeOptions, LocalOptions
    from seatrial.commands.contract import Command
    from seatrial.commands.options import HubModel, NameOrPath, Options, Positional, TableOptions
    from seatrial.commands.registry import Entry
    from seatrial.core.estimate import Estimate
    from seatrial.core.figures import Figure, Guide, Series
    from seatrial.core.result import Artifact, Metric, Result, Table

__all__ = [
    "Artifact",
    "ChatOptions",
    "Command",
    "Entry",
    "Estimate",
    "Figure",
    "Guide",
    "HubModel",
    "JudgeOptions",
    "LocalOptions",
    "Metric",
    "NameOrPath",
    "Options",
    "Positional",
    "Result",
    "Series",
    "Table",
    "TableOptions",
]

__getattr__, __dir__ = lazy_exports(__name__)
