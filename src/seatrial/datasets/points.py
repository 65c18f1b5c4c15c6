"""Point sets."""

import numpy as np
from numpy.typing import NDArray


def make_drifted_embeddings(seed: int = 0) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Production and training embeddings, (20,000, 64) each, drawn from `seed`. One in 100 of the first is new."""
    rng = np.random.default_rng(seed)
    topics = rng.normal(size=(12, 64)) * np.geomspace(4, 0.3, 64)
    training, production = topics[rng.integers(12, size=(2, 20_000))] + 0.4 * rng.normal(size=(2, 20_000, 64))
    production[rng.choice(20_000, 200, replace=False)] = 2.5 * topics[0] + rng.normal(size=(200, 64))
    return production.astype(np.float32), training.astype(np.float32)
