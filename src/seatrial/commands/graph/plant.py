"""The demo's table: simulated sensors of a cooling plant, whose true graph is known."""

from pathlib import Path

import numpy as np

from seatrial.core.result import Table
from seatrial.io.results import write_table

ROWS = 2_000
# Each reading follows one earlier reading, so the true graph is these pairs and no other.
_FOLLOWS = {
    "cooling_load": ("outdoor_temp", 0.8),
    "humidity": ("outdoor_temp", -0.6),
    "fan_speed": ("outdoor_temp", 0.7),
    "fan_noise": ("fan_speed", 0.8),
    "condensate": ("humidity", 0.7),
    "compressor_power": ("cooling_load", 0.85),
    "pump_speed": ("cooling_load", 0.75),
    "flow_rate": ("pump_speed", 0.9),
    "supply_temp": ("flow_rate", -0.5),
    "vibration": ("compressor_power", 0.6),
    "oil_temp": ("compressor_power", 0.7),
    "oil_pressure": ("oil_temp", -0.75),
    "alarm": ("vibration", 0.7),
    "lighting_power": ("occupancy", 0.8),
    "co2": ("occupancy", 0.7),
}
_SKEWED = ("vibration", "condensate", "co2", "occupancy")


def write_plant(readings_path: Path, edges_path: Path, seed: int) -> None:
    rng = np.random.default_rng(seed)
    readings = {name: rng.normal(size=ROWS) for name in ("outdoor_temp", "occupancy", "mains_voltage")}
    for name, (earlier, correlation) in _FOLLOWS.items():
        readings[name] = correlation * readings[earlier] + np.sqrt(1 - correlation**2) * rng.normal(size=ROWS)
    columns = {name: (np.exp(values) if name in _SKEWED else values).round(4) for name, values in readings.items()}
    columns["alarm"] = np.where(readings["alarm"] > 1, "on", "off")
    write_table(Table.of(**columns), readings_path)
    write_table(Table.of(source=[earlier for earlier, _ in _FOLLOWS.values()], target=_FOLLOWS), edges_path)
