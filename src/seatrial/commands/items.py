"""Giving a metric its items, for a method that has worked out the interval itself."""

from collections.abc import Mapping

from seatrial.core.result import Metric


def with_items(metric: Metric, items: Mapping[str, float | None]) -> Metric:
    """`None` is an item without a score. The metric's interval must already allow for any score of those."""
    scored = {name: float(score) for name, score in items.items() if score is not None}
    return metric.model_copy(update={"items": scored, "unscored": [name for name in items if name not in scored]})
