"""What the user said about a file of scores, and the limits on one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from seatrial.core.estimate import Range
from seatrial.core.limits import require_within

MAX_METRICS = 5_000
MAX_LOG_BYTES = 512 << 20
EXPORT = "Export the scores as a table."


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoreLayout:
    """Each field is the option of `seatrial metrics` of that name."""

    item: str | None = None
    columns: Sequence[str] = ()
    cluster: str | None = None
    ranges: Mapping[str | None, Range] = field(default_factory=dict)
    """By metric; under `None`, for every other metric."""
    same_order: bool = False
    figures: bool = False
    subset: bool = False


def require_few(metrics: int, file: str) -> None:
    require_within(metrics, MAX_METRICS, where=file, unit="metrics", remedy="Keep the ones that the release needs.")
