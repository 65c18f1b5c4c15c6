"""The reasons not to trust a matching, each in the user's terms."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from seatrial.core.wording import count, number
from seatrial.data.procrustes.axes import Frame, has_shape, robust_centre
from seatrial.data.procrustes.judging import ROUNDING, Candidate
from seatrial.data.procrustes.landmarks import MOST_ROWS
from seatrial.data.procrustes.matching import Matching, matched
from seatrial.data.procrustes.repeats import spacings
from seatrial.data.procrustes.search import Search
from seatrial.data.procrustes.transform import Floats, middle, moved, squared_norms

Doubt = Literal["unclear", "symmetric", "few_rows", "misfit", "contradicted"]
_MOST_EXCESS = 5
_FEWEST_CONFIRMED, _FEWEST_TO_CONFIRM = 0.95, 50


def find_doubt(
    search: Search, matching: Matching, tied: bool, confirmed: NDArray[np.bool_] | None, seed: int
) -> tuple[Doubt, str] | None:
    """`tied` says that a different map fits as well as the best one, and `confirmed` is from `confirmed_pairs`."""
    best = matching.start
    if not search.stands_out(best):
        return "unclear", (
            f"partners do not stand out from the rows around them (contrast {best.contrast:.1f}, where chance gives "
            f"up to 1 and trust needs {search.needed_contrast:.1f}). "
            f"{_why_unclear(search, matching, tied)}{_other_units(search.x, search.y, search.scaled)}"
        )
    if confirmed is not None:
        if len(confirmed) < _FEWEST_TO_CONFIRM:  # A row that is left out finds its partner by elimination.
            return "few_rows", (
                f"with {count(len(confirmed), 'row')} in so many dimensions, wrong partners fit nearly as well."
                f"{_other_units(search.x, search.y, search.scaled)}"
            )
        if (share := confirmed[matching.kept].mean()) < _FEWEST_CONFIRMED:
            return "few_rows" if len(search.x) < search.width else "unclear", (
                f"only {np.floor(100 * share):.0f}% of the pairs are found again by a map that was fitted without "
                f"them, and trust needs {_FEWEST_CONFIRMED:.0%}. The clouds may have too few rows, or hold partly or "
                f"wholly different items.{_other_units(search.x, search.y, search.scaled)}"
            )
        # Noise alone can make a rough copy a little wider.
        if units := _other_units(search.x, search.y, search.scaled, ratio=1.5):
            return "unclear", f"the directions of the rows agree, but their lengths do not.{units}"
    elif _fits_by_chance(search, matching, seed):
        if units := _other_units(search.x, search.y[matching.partners], search.scaled):
            return "unclear", f"at this scale, a scrambled cloud fits about as well.{units}"
        return "few_rows", (
            f"with {count(len(search.x), 'row')}, the map has such freedom that a scrambled cloud fits about as well."
        )
    if (excess := _residual_over_noise(search, matching)) > _MOST_EXCESS:
        return "misfit", (
            f"the residual is {number(excess, 2)} times the noise that the even spacing of the rows allows, so the map "
            "lays one lattice askew on the other, or one of them is stretched."
        )
    if tied:
        return "symmetric", (
            "the shape is symmetric. A different map fits as well and pairs the rows differently, so this is one of "
            "several equally good answers."
        )
    if _may_have_slipped(search, best):
        return "misfit", (
            "the clouds repeat themselves, and some rows are left without a partner. A different map pairs nearly as "
            "many, and may be the right one."
        )
    is_pinned = search.known is not None and len(search.known) > search.width
    if len(search.y) > MOST_ROWS and not is_pinned and search.is_part_of_lattice(best):
        return "misfit", (
            f"one cloud is part of a lattice of over {MOST_ROWS:,} rows, too many to try it in every place. "
            f"It takes {search.width + 1} known pairs to rule out the others."
        )
    if not is_pinned and search.is_placed_by_outline(best):
        return "misfit", (
            "one cloud is part of a lattice, and only the outlines say where. If the other was cut too, they belong "
            f"elsewhere. It takes {search.width + 1} known pairs to place it."
        )
    if search.is_part_of_symmetric_shape(best):
        return "symmetric", (
            "one cloud is part of a symmetric shape. A different map pairs most rows as closely, and is the right one "
            "if the other cloud was cut too."
        )
    if search.known is not None and 2 * (far := contradicted_pairs(search, best)) > len(search.known):
        return "contradicted", (
            f"the map that fits best contradicts {far:,} of {count(len(search.known), 'known pair')}."
        )
    return None


def contradicted_pairs(search: Search, best: Candidate) -> int:
    """How many of the known pairs lie too far apart under the map to be the same point."""
    if search.known is None:
        return 0
    rows, partners = search.known.T
    return int((squared_norms(moved(search.x[rows], best.transform) - search.y[partners]) > best.cutoff).sum())


def _residual_over_noise(search: Search, matching: Matching) -> float:
    """Noise makes the gaps between neighbours uneven. So where they are even, they bound it with no map at all."""
    theirs = spacings(search.y, search.targets)
    residual = np.sqrt(middle(matching.squared) / search.width)
    unevenness = middle(np.abs(theirs - middle(theirs))) + np.sqrt(ROUNDING)
    if residual > _MOST_EXCESS * unevenness:
        ours = matching.scale * spacings(search.x, search.targets.among(search.x))
        unevenness += middle(np.abs(ours - middle(ours)))
    return float(residual / (1.5 * unevenness))  # 1.5 median deviations are a standard one.


def _may_have_slipped(search: Search, best: Candidate) -> bool:
    """If rows overhang, neither cloud is part of the other, and the map that pairs the most may be wrong."""
    nearest, second = best.squared[:, :2].T
    unpaired = nearest > best.reach
    # Rows far from the other cloud are clutter under any map.
    overhang = unpaired & (nearest < 9 * middle(second))
    clutter = (unpaired & ~overhang).sum()
    if overhang.sum() < 0.005 * len(nearest):  # As much of it falls near by chance.
        return False
    leads = ((each.squared[:, 0] > best.reach).sum() - unpaired.sum() for each in search.near_misses(best))
    return any(overhang.sum() > clutter or lead < 3 * overhang.sum() for lead in leads)


def _why_unclear(search: Search, matching: Matching, tied: bool) -> str:
    best = matching.start
    if (best.squared[:, 1] - best.squared[:, 0] < ROUNDING).mean() > 0.3:
        return "Many rows are copies of one another, and nothing tells copies apart."
    if matching.squared.mean() < 1e-3:
        return (
            "The shapes do fit closely, so they are sampled at different points or the noise exceeds their spacing. "
            f"The map can still be right{', though a different one fits as well' if tied else ''}."
        )
    if search.directions.is_flat:
        return "Either the spectrum is too flat to tell the axes apart at this noise, or the clouds are unrelated."
    if tied:
        return "A different map fits as well, so the clouds are unrelated, very noisy, or of a symmetric shape."
    return "Either the clouds are unrelated, or the noise exceeds the spacing of their points."


def _other_units(x: Floats, y: Floats, scaled: bool, ratio: float = 1.15) -> str:
    narrow, wide = sorted(np.sqrt(middle(squared_norms(cloud - robust_centre(cloud)))) for cloud in (x, y))
    if scaled or not wide > ratio * narrow > 0:
        return ""
    return f" One cloud is {number(wide / narrow, 3)} times as wide as the other: is it in other units?"


def _fits_by_chance(search: Search, matching: Matching, seed: int) -> bool:
    """With few rows for its d^2 / 2 angles, some map makes any matching look clear. So try one that cannot be right."""
    n, width = search.x.shape
    if (n >= max(100, 2 * width) and search.beyond_chance(matching.start)) or matching.squared.mean() < ROUNDING:
        return False
    frame = Frame.of(search.y)
    # Random signs keep each row's length and each axis's variance, and destroy the rest.
    scrambled = (search.y - frame.centre) @ frame.axes * np.random.default_rng(seed).choice([-1, 1], search.y.shape)
    if not has_shape(scrambled):
        return True
    settings = {"reflection": search.reflection, "scaled": search.scaled}
    decoy = Search(search.x, search.targets.among(scrambled), None, **settings, seed=seed)
    by_chance = matched(decoy, decoy.run())
    ours, theirs = (each.squared[matching.kept].mean() for each in (matching, by_chance))
    rank = min(width, n - 1)
    freedom = max(1.0, n * rank - rank * (rank + 1) / 2)
    # The bar falls with the degrees of freedom, since one decoy says less of a small cloud.
    return bool(ours > 0.6 * np.exp(-6 / np.sqrt(freedom)) * theirs)
