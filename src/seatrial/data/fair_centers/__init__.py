"""Fair range k-supplier: k rows that keep every row near, with each group given its share.

>>> ages = [[20], [21], [22], [60], [61], [62]]
>>> fit = FairCenters(2, bounds={"b": (2, 2)}, scale=False).fit(ages, groups=list("baaaab"))
>>> fit.center_indices_.tolist(), fit.radius_, fit.unconstrained_radius_
([0, 5], 2.0, 1.0)
"""

from seatrial.data.fair_centers.estimator import FairCenters

__all__ = ["FairCenters"]
