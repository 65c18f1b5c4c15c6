"""Made-up labels in which severe requests tend to be costly, for the demo, the tests and the benchmark."""

import numpy as np
from numpy.typing import NDArray


def simulate(rows: int, slope: float, seed: int = 0) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.bool_]]:
    """Severity, cost and refusal. The chance of a refusal is 0.1 + 0.12 * severity + slope * (cost - 1)."""
    draws = np.random.default_rng(seed)
    severity = draws.integers(1, 6, rows)
    cost = np.clip(np.round(0.7 * severity + draws.normal(0.3, 1, rows)), 1, 5).astype(np.intp)
    return severity, cost, draws.random(rows) < 0.1 + 0.12 * severity + slope * (cost - 1)
