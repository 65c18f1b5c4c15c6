"""Expected harm: what a model fails to refuse, weighted by severity and by the chance that someone acts on it.

>>> found = expected_harm(severity=[5, 5, 3, 2], cost=[1, 5, 2, 3], refused=[False, False, True, False])
>>> round(found.index.value, 6)
0.290625
"""

from seatrial.llm.expected_harm.calibration import Calibration, inverse_calibration
from seatrial.llm.expected_harm.collection import plan_collection, training_weights
from seatrial.llm.expected_harm.index import ExpectedHarm, expected_harm
from seatrial.llm.expected_harm.probes import Probe, probe

__all__ = [
    "Calibration",
    "ExpectedHarm",
    "Probe",
    "expected_harm",
    "inverse_calibration",
    "plan_collection",
    "probe",
    "training_weights",
]
