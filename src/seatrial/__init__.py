"""Measure a model, harden it, and measure again before a release."""

from typing import TYPE_CHECKING

from seatrial._version import __version__
from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.io.results import load
    from seatrial.suite.runner import check

__all__ = ["InputError", "SeatrialWarning", "__version__", "check", "load"]

__getattr__, __dir__ = lazy_exports(__name__)
