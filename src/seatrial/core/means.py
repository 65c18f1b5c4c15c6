"""A metric that is the mean of its items' scores. An item without a score counts against it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from seatrial.core.estimate import Range
from seatrial.core.intervals import UNBOUNDED, mean_interval
from seatrial.core.result import Better, Metric


def mean_metric(
    items: Mapping[Any, float | None],
    *,
    better: Better | None = None,
    unit: str | None = None,
    score_range: Range | None = None,
    clusters: Mapping[Any, Any] | None = None,
    order: str | None = None,
) -> Metric:
    """The mean of `items`, where `None` or NaN is an item that was not scored.

    Such an item takes the worst score of `score_range`, and the interval allows for any score that it could have had.
    With no worst score the metric is undefined. `clusters` gives each item's cluster; `order` is `Metric.order`.

    >>> mean_metric({"a": 1, "b": 1, "c": 1, "d": None}, better="higher", score_range=(0, 1)).value
    0.75
    """
    scores = np.array(list(items.values()), dtype=np.float64)
    is_scored = np.isfinite(scores)
    labels = None if clusters is None else {str(name): str(clusters[name]) for name in items}
    members = None if labels is None else list(labels.values())
    unscored = [str(name) for name, known in zip(items, is_scored, strict=True) if not known]
    scored = {str(name): score for name, score, known in zip(items, scores.tolist(), is_scored, strict=True) if known}
    least, most = score_range or UNBOUNDED
    worst = {"higher": [least], "lower": [most], None: [least, most]}[better]
    if not items:
        return Metric.undefined("there are no items", better=better, unit=unit)
    if unscored and not (np.isfinite(worst).all() and (better or is_scored.any())):
        reason = f"{len(unscored):,} of {len(items):,} items have no finite score, and no worst score is known"
        # The items stay, so that a later run cannot pass by leaving some out.
        kept = {"items": scored, "unscored": unscored, "clusters": labels, "order": order}
        return Metric.undefined(reason, better=better, unit=unit).model_copy(update=kept)

    with np.errstate(over="ignore", invalid="ignore"):  # A sum that overflows leaves the metric undefined.
        if unscored:
            floor, ceiling = (
                mean_interval(np.where(is_scored, scores, end), score_range=score_range, clusters=members)
                for end in (least, most)
            )
            value = {"higher": floor.value, "lower": ceiling.value}[better] if better else scores[is_scored].mean()
            high = ceiling.high if most < math.inf else math.inf
            estimate = replace(floor, value=float(value), high=high, range=score_range)
        else:
            estimate = mean_interval(scores, score_range=score_range, clusters=members)
    metric = Metric.of(estimate, better=better, unit=unit, items=scored, order=order)
    return metric if metric.value is None else metric.model_copy(update={"unscored": unscored, "clusters": labels})
