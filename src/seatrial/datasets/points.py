"""Point sets and small tables, for the methods on data."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from pandas import DataFrame

# Each reading follows one earlier reading with this correlation, so the true graph is these pairs and no other.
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


def make_drifted_embeddings(seed: int = 0) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Production and training embeddings, (20,000, 64) each, drawn from `seed`. One in 100 of the first is new."""
    rng = np.random.default_rng(seed)
    topics = rng.normal(size=(12, 64)) * np.geomspace(4, 0.3, 64)
    training, production = topics[rng.integers(12, size=(2, 20_000))] + 0.4 * rng.normal(size=(2, 20_000, 64))
    production[rng.choice(20_000, 200, replace=False)] = 2.5 * topics[0] + rng.normal(size=(200, 64))
    return production.astype(np.float32), training.astype(np.float32)


def make_seashell_scan(seed: int = 0) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """A scan (1,700, 3) and the seashell (2,000, 3) that it shows, drawn from `seed`.

    The scan is rotated, shifted, shuffled and noisy, with a fifth of the shell missing and 100 stray points added.
    """
    from scipy.spatial.transform import Rotation

    rng = np.random.default_rng(seed)
    along, around = 6 * np.pi * rng.random(2000) ** 0.4, 2 * np.pi * rng.random(2000)
    size = np.exp(along / (2 * np.pi) * 0.55)
    ring = size * (0.62 + 0.5 * np.cos(around))
    shell = np.column_stack([ring * np.cos(along), ring * np.sin(along), size * (0.6 * np.sin(around) - 2.2)])
    seen = shell[:1600] + 0.008 * rng.normal(size=(1600, 3))
    stray = shell.mean(axis=0) + 12 * rng.normal(size=(100, 3))
    scan = Rotation.from_euler("xyz", [50, 110, 20], degrees=True).apply(np.vstack([seen, stray])) + np.array([4, 0, 9])
    return rng.permutation(scan).round(6), shell


def make_clinic_sites(seed: int = 0) -> "DataFrame":
    """1,500 candidate sites for a clinic, drawn from `seed`: each one's name, latitude, longitude and operator."""
    from pandas import DataFrame

    rng = np.random.default_rng(seed)
    towns = rng.uniform((46, 8), (49, 14), size=(9, 2))
    town = rng.choice(9, 1_500, p=np.array([14, 10, 1, 1, 1, 1, 1, 1, 1]) / 31)
    latitude, longitude = (towns[town] + rng.normal(size=(len(town), 2)) * (0.16, 0.24)).round(4).T
    # Private and charity sites crowd the two cities, so their share pulls clinics away from the small towns.
    operator = np.where(town < 2, rng.choice(["private", "charity", "public"], len(town), p=[0.7, 0.2, 0.1]), "public")
    names = [f"site-{row:04}" for row in range(len(town))]
    return DataFrame({"site": names, "latitude": latitude, "longitude": longitude, "operator": operator})


def make_plant_readings(seed: int = 0) -> tuple["DataFrame", "DataFrame"]:
    """2,000 readings of a cooling plant's 18 sensors, drawn from `seed`, and the 15 edges of their true graph."""
    from pandas import DataFrame

    rng = np.random.default_rng(seed)
    readings = {name: rng.normal(size=2_000) for name in ("outdoor_temp", "occupancy", "mains_voltage")}
    for name, (earlier, correlation) in _FOLLOWS.items():
        readings[name] = correlation * readings[earlier] + np.sqrt(1 - correlation**2) * rng.normal(size=2_000)
    columns = {name: (np.exp(values) if name in _SKEWED else values).round(4) for name, values in readings.items()}
    columns["alarm"] = np.where(readings["alarm"] > 1, "on", "off")
    edges = [(earlier, name) for name, (earlier, _) in _FOLLOWS.items()]
    return DataFrame(columns), DataFrame(edges, columns=["source", "target"])
