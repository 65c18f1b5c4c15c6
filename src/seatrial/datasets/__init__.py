"""The demos' data and tiny models, made on the spot from a seed."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.datasets.points import make_drifted_embeddings

__all__ = [
    "make_drifted_embeddings",
]
__getattr__, __dir__ = lazy_exports(__name__)
