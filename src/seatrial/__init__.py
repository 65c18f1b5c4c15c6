"""Measure a model, harden it, and measure again before a release."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seatrial._version import __version__
from seatrial.core.errors import InputError, SeatrialWarning

if TYPE_CHECKING:
    from seatrial.io.results import load
    from seatrial.suite.runner import check

__all__ = ["InputError", "SeatrialWarning", "__version__", "check", "load"]

# Loaded on first use, so that `seatrial --help` and `import seatrial` stay instant.
_LAZY = {"check": "seatrial.suite.runner", "load": "seatrial.io.results"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'seatrial' has no attribute {name!r}")
