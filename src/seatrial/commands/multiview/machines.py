"""The demo's data: three parties' records of machines in six states of wear."""

from pathlib import Path

import numpy as np
import pandas as pd

_MACHINES, _HIDDEN, _WITH_SERIAL = 1500, 5, 200
_SHARES = (0.26, 0.2, 0.17, 0.15, 0.12, 0.1)
_PARTIES = {"vibration": (1500, 24), "acoustic": (1200, 32), "oil": (900, 16)}


def write_views(folder: Path, seed: int) -> list[Path]:
    """Each party measures its own mix of the same hidden quantities. The oil lab knows no serial numbers."""
    rng = np.random.default_rng(seed)
    centres = np.random.default_rng(3).normal(size=(len(_SHARES), _HIDDEN)) * 2.6
    hidden = centres[rng.choice(len(_SHARES), _MACHINES, p=_SHARES)] + rng.normal(size=(_MACHINES, _HIDDEN))
    paths = []
    for party, (rows, columns) in _PARTIES.items():
        seen = rng.permutation(_MACHINES)[:rows]
        mix = np.linalg.qr(rng.normal(size=(columns, _HIDDEN)))[0].T
        readings = hidden[seen] @ mix + rng.normal(scale=0.6, size=(rows, columns))
        table = pd.DataFrame(readings.round(3), columns=[f"{party}_{place}" for place in range(columns)])
        table.insert(0, "serial", [f"M{one:04d}" if one < _WITH_SERIAL and party != "oil" else "" for one in seen])
        paths.append(folder / f"{party}.csv")
        table.to_csv(paths[-1], index=False)
    return paths
