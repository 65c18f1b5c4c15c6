"""How close training has come to the max-margin classifier, and how long the rest would take.

>>> limit = max_margin([[1.5, 2.5], [2.5, 1.5], [2.5, 2.5], [3, 3]], [0, 0, 1, 1], scale=False)
>>> round(1 / limit.margin.value**2, 6), limit.coef.round(6).tolist(), round(limit.intercept, 6)
(89.0, [2.0, 2.0], -9.0)
>>> round(limit.score([2, 2], -8.5).margin_share, 3)
0.527
>>> descend(limit, scheme="momentum", steps=1000).milestones[0.999].observed
True
"""

from seatrial.models.margin.descent import Descent, Milestone, descend
from seatrial.models.margin.limit import MaxMargin, Score, max_margin
from seatrial.models.margin.tracking import Tracker

__all__ = ["Descent", "MaxMargin", "Milestone", "Score", "Tracker", "descend", "max_margin"]
