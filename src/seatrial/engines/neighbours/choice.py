"""Where a search runs, and with which kernel. It imports no torch."""

from typing import Literal

Kernel = Literal["torch", "triton"]
