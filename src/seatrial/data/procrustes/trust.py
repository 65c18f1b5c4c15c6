"""The reasons not to trust a matching, each in the user's terms."""

from typing import Literal

import numpy as np

from seatrial.core.wording import count, number
from seatrial.data.procrustes.axes import Frame, has_shape
from seatrial.data.procrustes.judging import ROUNDING
from seatrial.data.procrustes.matching import Matching, matched
from seatrial.data.procrustes.search import Search
from seatrial.data.procrustes.transform import middle, squared_norms

Doubt = Literal["unclear", "symmetric", "few_rows"]


def find_doubt(search: Search, found: Matching, tied: bool, seed: int) -> tuple[Doubt, str] | None:
    """`tied` says that a different map fits as well as the best one."""
    best = found.start
    if not search.stands_out(best):
        return "unclear", (
            f"partners do not stand out from the rows around them (contrast {best.contrast:.1f}, where chance gives "
            f"up to 1 and trust needs {search.needed_contrast:.1f}). "
            f"{_why_unclear(search, found, tied)}{_other_units(search)}"
        )
    if _fits_by_chance(search, found, seed):
        return "few_rows", (
            f"with {count(len(search.x), 'row')}, the map has such freedom that a scrambled cloud fits about as well."
        )
    if tied:
        return "symmetric", (
            "the shape is symmetric. A different map fits as well and pairs the rows differently, so this is one of "
            "several equally good answers."
        )
    return None


def _why_unclear(search: Search, found: Matching, tied: bool) -> str:
    best = found.start
    if (best.squared[:, 1] - best.squared[:, 0] < ROUNDING).mean() > 0.3:
        return "Many rows are copies of one another, and nothing tells copies apart."
    if found.squared.mean() < 1e-3:
        return (
            "The shapes do fit closely, so they are sampled at different points or the noise exceeds their spacing. "
            f"The map can still be right{', though a different one fits as well' if tied else ''}."
        )
    if search.directions.is_flat:
        return "Either the spectrum is too flat to tell the axes apart at this noise, or the clouds are unrelated."
    if tied:
        return "A different map fits as well, so the clouds are unrelated, very noisy, or of a symmetric shape."
    return "Either the clouds are unrelated, or the noise exceeds the spacing of their points."


def _other_units(search: Search) -> str:
    narrow, wide = sorted(np.sqrt(middle(squared_norms(cloud))) for cloud in (search.x, search.y))
    if search.scaled or not wide > 1.15 * narrow > 0:
        return ""
    return f" One cloud is {number(wide / narrow, 3)} times as wide as the other: is it in other units?"


def _fits_by_chance(search: Search, found: Matching, seed: int) -> bool:
    """With few rows for its d^2 / 2 angles, some map makes any matching look clear. So try one that cannot be right."""
    n, width = search.x.shape
    if (n >= max(100, 2 * width) and search.beyond_chance(found.start)) or found.squared.mean() < ROUNDING:
        return False
    frame = Frame.of(search.y)
    # Random signs keep each row's length and each axis's variance, and destroy the rest.
    scrambled = (search.y - frame.centre) @ frame.axes * np.random.default_rng(seed).choice([-1, 1], search.y.shape)
    if not has_shape(scrambled):
        return True
    settings = {"reflection": search.reflection, "scaled": search.scaled}
    decoy = Search(search.x, scrambled, None, **settings, seed=seed, jobs=search.targets.jobs)
    by_chance = matched(decoy, decoy.run())
    ours, theirs = (each.squared[found.kept].mean() for each in (found, by_chance))
    rank = min(width, n - 1)
    freedom = max(1.0, n * rank - rank * (rank + 1) / 2)
    # The bar falls with the degrees of freedom, since one decoy says less of a small cloud.
    return bool(ours > 0.6 * np.exp(-6 / np.sqrt(freedom)) * theirs)
