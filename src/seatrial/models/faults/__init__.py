"""Measure, and train away, the damage of silent hardware faults in a model's matrix products. Needs torch."""

from seatrial.models.faults.alignment import probe
from seatrial.models.faults.damage import Damage, measure
from seatrial.models.faults.hardening import harden
from seatrial.models.faults.injection import Injector
from seatrial.models.faults.tiles import Faults

__all__ = ["Damage", "Faults", "Injector", "harden", "measure", "probe"]
