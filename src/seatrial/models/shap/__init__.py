"""SHAP multiplicity: would this explanation be the same if I ran it again?

>>> import numpy as np
>>> data = np.random.default_rng(0).normal(size=(300, 5))
>>> found = audit(lambda rows: rows.sum(axis=1), data, background_size=10)
>>> found.stability.top_k_changed.value > 0.3, found.settled.share.value > 0.9
(True, True)
"""

from seatrial.models.shap.protocol import Audit, audit
from seatrial.models.shap.remedy import Settled, settle
from seatrial.models.shap.stability import Stability, audit_attributions

__all__ = ["Audit", "Settled", "Stability", "audit", "audit_attributions", "settle"]
