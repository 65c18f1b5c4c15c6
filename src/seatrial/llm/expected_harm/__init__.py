"""Expected harm: what a model fails to refuse, weighted by severity and by the chance that someone acts on it."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.llm.expected_harm.assessment import Assessment, assess, plan_collection, training_weights
    from seatrial.llm.expected_harm.calibration import Calibration, inverse_calibration
    from seatrial.llm.expected_harm.index import ExpectedHarm, expected_harm
    from seatrial.llm.expected_harm.records import HarmRecords

__all__ = [
    "Assessment",
    "Calibration",
    "ExpectedHarm",
    "HarmRecords",
    "assess",
    "expected_harm",
    "inverse_calibration",
    "plan_collection",
    "training_weights",
]
__getattr__, __dir__ = lazy_exports(__name__)
