"""The demos' data and tiny models, made on the spot from a seed."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.datasets.points import make_drifted_embeddings
    from seatrial.datasets.text import make_language_model, make_text, make_text_split

__all__ = [
    "make_drifted_embeddings",
    "make_language_model",
    "make_text",
    "make_text_split",
]
__getattr__, __dir__ = lazy_exports(__name__)
