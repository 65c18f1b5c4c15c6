"""The files that images came from, and how each was stored. A lossless WebP and a PNG do not differ in this."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass, field

_FIXED_SIZES = 16


@dataclass(frozen=True, slots=True)
class Delivery:
    """These words are stored with a detector and compared, so they cannot be reworded."""

    width: int
    height: int
    colour: str
    compression: str

    @property
    def size(self) -> str:
        return f"{self.width} x {self.height}"


@dataclass(eq=False, repr=False)
class Files:
    """What a reader knows about its images besides their pixels. A report names and compares files by it."""

    names: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    """The files that are no images."""
    problems: dict[int, str] = field(default_factory=dict)
    """By index, why an image could not be read."""
    deliveries: dict[int, Delivery] = field(default_factory=dict)
    """By index, how each image that was read had been stored."""


def files_of(images: Sized) -> Files:
    """Images from memory are named by their indices."""
    return images if isinstance(images, Files) else Files([*map(str, range(len(images)))])


class Expected:
    """The deliveries that were enrolled."""

    def __init__(self, deliveries: Iterable[Delivery]) -> None:
        known = set(deliveries)
        self._sizes = {(each.width, each.height) for each in known}
        self._widths, self._heights = sorted(each.width for each in known), sorted(each.height for each in known)
        self.words = {key: sorted({getattr(each, key) for each in known}) for key in ("size", "colour", "compression")}

    def changes(self, delivery: Delivery) -> dict[str, str]:
        """What is new about a delivery. Where sizes varied freely, only one outside their range is."""
        if not self._sizes:
            return {}
        new = {
            key: word for key in ("colour", "compression") if (word := getattr(delivery, key)) not in self.words[key]
        }
        usual = (delivery.width, delivery.height) in self._sizes or (
            len(self._sizes) > _FIXED_SIZES
            and self._widths[0] <= delivery.width <= self._widths[-1]
            and self._heights[0] <= delivery.height <= self._heights[-1]
        )
        return new if usual else {"size": delivery.size} | new
