"""Measure, and train away, the damage of silent hardware faults in a model's matrix products. Needs torch."""

from typing import TYPE_CHECKING

from seatrial.core.lazy import lazy_exports

if TYPE_CHECKING:
    from seatrial.models.faults.damage import ClassifierDamage, Damage, Survey
    from seatrial.models.faults.examples import Examples
    from seatrial.models.faults.hardening import Hardening, TrainingRun, harden, harden_and_measure
    from seatrial.models.faults.injection import Injector
    from seatrial.models.faults.measuring import measure, survey
    from seatrial.models.faults.tiles import Faults

__all__ = [
    "ClassifierDamage",
    "Damage",
    "Examples",
    "Faults",
    "Hardening",
    "Injector",
    "Survey",
    "TrainingRun",
    "harden",
    "harden_and_measure",
    "measure",
    "survey",
]
__getattr__, __dir__ = lazy_exports(__name__)
