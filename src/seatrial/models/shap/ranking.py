"""Features ranked by the size of their attributions."""

import numpy as np

from seatrial.core.errors import InputError, warn
from seatrial.models.shap.coding import Flags, Floats, Indices

TIE = 1e-9
"""Sizes closer than this share of the row's largest differ by rounding alone."""
_MOST_K = 50


def ranks(values: Floats) -> Indices:
    """Each feature's place along the last axis, from 0. Ties go by column order.

    >>> ranks(np.array([0.1, -0.5, 0.1])).tolist()
    [1, 0, 2]
    """
    sizes = np.abs(values)
    largest = sizes.max(axis=-1, keepdims=True)
    steps = np.rint(sizes / np.where(largest > 0, largest, 1) / TIE)
    return np.argsort(-steps, axis=-1, kind="stable").argsort(axis=-1)


def has_effect(values: Floats) -> Flags:
    sizes = np.abs(values)
    return np.asarray(sizes > TIE * sizes.max(axis=-1, keepdims=True))


def rank_weights(features: int) -> Floats:
    """p^(t-1) (1 - p) / t for t = 1..d, with p = 1 - 1/d: what each shared top-t feature adds to the RBO."""
    depths, persistence = np.arange(1, features + 1), 1 - 1 / features
    return (1 - persistence) * persistence ** (depths - 1) / depths


def usable_k(k: int, features: int) -> int:
    if not 1 <= k <= _MOST_K:
        raise InputError(f"k must be from 1 to {_MOST_K}, found {k}.\nGive the number of reasons that you report.")
    if k >= features:
        warn(f"The top {k} of {features} features can never change, so the top {features - 1} are compared.")
    return min(k, features - 1)
