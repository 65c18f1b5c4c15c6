"""SHAP multiplicity: would this explanation be the same if I ran it again?

>>> import numpy as np
>>> from seatrial.models.shap import audit
>>> data = np.random.default_rng(0).normal(size=(300, 5))
>>> audited = audit(lambda rows: rows.sum(axis=1), data, background_size=10)
>>> audited.stability.top_k_changed.value > 0.3, audited.settled.share.value > 0.9
(True, True)
"""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.models.shap.change import ReasonChange, compare_reasons
    from seatrial.models.shap.protocol import Audit, audit
    from seatrial.models.shap.settling import Settled, settle
    from seatrial.models.shap.shares import FeatureShares, feature_shares
    from seatrial.models.shap.stability import Stability, audit_attributions

__all__ = [
    "Audit",
    "FeatureShares",
    "ReasonChange",
    "Settled",
    "Stability",
    "audit",
    "audit_attributions",
    "compare_reasons",
    "feature_shares",
    "settle",
]
__getattr__, __dir__ = lazy_exports(__name__)
