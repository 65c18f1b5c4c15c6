"""How close training has come to the max-margin classifier, and how long the rest would take.

>>> from seatrial.models.margin import descend, max_margin
>>> limit = max_margin([[1.5, 2.5], [2.5, 1.5], [2.5, 2.5], [3, 3]], [0, 0, 1, 1], scale=False)
>>> round(1 / limit.margin.value**2, 6), limit.coef.round(6).tolist(), round(limit.intercept, 6)
(89.0, [2.0, 2.0], -9.0)
>>> round(limit.score([2, 2], -8.5).margin_share, 3)
0.527
>>> descend(limit, scheme="momentum", steps=1000).milestones[0.999].observed
True
"""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.models.margin.descent import Descent, Milestone, descend
    from seatrial.models.margin.limit import MaxMargin, Score, Tracker, max_margin
    from seatrial.models.margin.study import Checkpoints, MarginStudy, measure_margin

__all__ = [
    "Checkpoints",
    "Descent",
    "MarginStudy",
    "MaxMargin",
    "Milestone",
    "Score",
    "Tracker",
    "descend",
    "max_margin",
    "measure_margin",
]
__getattr__, __dir__ = lazy_exports(__name__)
