"""How much runs disagree, with each other and with the true values, and which seed is the cause."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from seatrial.core.arrays import as_numpy
from seatrial.core.checks import require_within
from seatrial.core.errors import InputError, warn
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.intervals import for_unseen
from seatrial.core.resampling import bootstrap_weights
from seatrial.core.result import Reportable, Result
from seatrial.models.shap import ranking
from seatrial.models.shap.coding import MAX_FEATURES, Flags, Floats, Indices
from seatrial.models.shap.ranking import TIE, has_effect, rank_weights, ranks, usable_k

_RESAMPLES = 400


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Stability(Reportable):
    """Agreement between two runs on one model, unless a name says otherwise. Intervals resample rows and seeds."""

    k: int
    """How many top features are compared."""
    top_k_jaccard: Estimate
    """The overlap of two runs' top-k sets."""
    top_k_changed: Estimate
    """The share of pairs whose top-k sets differ."""
    first_changed: Estimate
    """The share of pairs whose first feature differs."""
    rbo: Estimate
    """The rank-biased overlap of the whole rankings."""
    l2_distance: Estimate
    """A root mean square, in the output's units."""
    explainer_share: Estimate | None
    """The share of the variance that is left with the model fixed. `None`: one model, or no variance at all."""
    model_jaccard: Estimate | None
    """`top_k_jaccard` between two models under one explainer seed."""
    features: pd.DataFrame
    """Each feature's mean size, how often it is in the top k, and its spread over runs."""
    by_row: pd.DataFrame
    """Each row's `top_k_jaccard` and `top_k_changed`."""
    chance: pd.DataFrame
    """Each distance beside its Dirichlet or Mallows band."""

    def report(self) -> Result:
        """How often reruns disagree, on which features and rows, and how that compares with chance."""
        from seatrial.models.shap.report import of_stability

        return of_stability(self)


class Pairs(NamedTuple):
    """Pairs of runs, and their distances as (groups, pairs, rows)."""

    first: Indices
    second: Indices
    jaccard: Floats
    leader: Floats
    rbo: Floats
    squared: Floats


class Bootstrap(NamedTuple):
    """Intervals from resampling rows and seeds, for scores of the shape (groups, runs or pairs, rows)."""

    run_weights: Floats
    row_weights: Floats

    def draws(self, scores: np.ndarray) -> Floats:
        return (self.run_weights @ scores.mean(axis=0) * self.row_weights).sum(axis=1)

    def mean(self, scores: np.ndarray) -> Estimate:
        return _around(float(scores.mean()), self.draws(scores), scores.shape[2])

    def share(self, scores: np.ndarray) -> Estimate:
        """As `mean`, for scores from 0 to 1. The runs on one row are one draw, however many of them agree."""
        return for_unseen(self.mean(scores), SHARE, scores.shape[2])


def audit_attributions(
    values: Any, *, k: int = 3, features: Sequence[Any] | None = None, rows: Any = None, seed: int = 0
) -> Stability:
    """Measure how often runs of any explainer agree on the top `k` features.

    `values` is an array (models, seeds, rows, features) or (seeds, rows, features), whose last two axes `rows` and
    `features` may name. Runs at one index of the seed axis must share their explainer seed. `seed` is the intervals'.
    Lists of data frames, one for each run, are paired by their row and column labels.

    >>> audit_attributions([[[3.0, 2.0, 1.0]], [[3.0, 1.0, 2.0]]], k=2).top_k_changed.value
    1.0
    """
    first = values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    runs = _as_runs(values, first)
    features = getattr(first, "columns", None) if features is None else features
    models, _, count, width = runs.shape
    labels = pd.Index(range(count) if rows is None else rows)
    names = list(range(width) if features is None else features)
    for what, size, named in (("features", width, len(names)), ("rows", count, len(labels))):
        if named != size:
            raise InputError(f"{what}: expected {size} names, found {named}.\nGive one for each.")
    k, generator, ranked = usable_k(k, width), np.random.default_rng(seed), ranks(runs)
    _flag_ties_at_zero(runs, k)
    reruns = _compare(runs, ranked, k)
    row_weights = bootstrap_weights(count, _RESAMPLES, generator)
    resampled = Bootstrap(_resample_pairs(reruns.first, reruns.second, generator), row_weights)
    squared = resampled.mean(reruns.squared)
    l2_distance = Estimate(squared.value**0.5, squared.low**0.5, squared.high**0.5, n=count)
    distances = {"reruns": reruns}
    explainer_share = model_jaccard = None
    if models > 1:
        distances["models"] = refits = _compare(runs.swapaxes(0, 1), ranked.swapaxes(0, 1), k)
        across = Bootstrap(_resample_pairs(refits.first, refits.second, generator), row_weights)
        model_jaccard = across.share(1 - refits.jaccard)
        explainer_share = _explainer_share(runs, resampled.draws(reruns.squared), across.draws(refits.squared), across)
    return Stability(
        k=k,
        top_k_jaccard=resampled.share(1 - reruns.jaccard),
        top_k_changed=resampled.share(reruns.jaccard > 0),
        first_changed=resampled.share(reruns.leader),
        rbo=resampled.share(1 - reruns.rbo),
        l2_distance=_with_width(l2_distance, float(np.linalg.norm(runs, axis=3).mean()) or 1.0, count),
        explainer_share=explainer_share,
        model_jaccard=model_jaccard,
        features=_features(runs, (ranked < k) & has_effect(runs), names),
        by_row=pd.DataFrame(
            {
                "top_k_jaccard": 1 - reruns.jaccard.mean(axis=(0, 1)),
                "top_k_changed": (reruns.jaccard > 0).mean(axis=(0, 1)),
            },
            index=labels,
        ),
        chance=_chance(distances, float(np.abs(runs).sum(axis=3).mean()), width, k),
    )


def _compare(runs: Floats, ranked: Indices, k: int, partners: int = 8) -> Pairs:
    """Distances along the second axis. Of many runs each meets its next `partners`: nearly as sharp as all pairs."""
    count, width = runs.shape[1], runs.shape[3]
    first, second = np.triu_indices(count, 1)
    near = np.minimum(second - first, count - second + first) <= partners
    first, second = first[near], second[near]
    # A feature is in both top-t sets from its worse rank on.
    missed = np.concatenate([[0], rank_weights(width).cumsum()])
    # Column order alone ranks the features without effect, so they fill no top set.
    on_top = (ranked < k) & has_effect(runs)
    sizes = on_top.sum(axis=-1)
    ranked, distances = ranked.astype(np.int16), np.empty((4, len(runs), len(first), runs.shape[2]))
    for pair, (one, other) in enumerate(zip(first, second, strict=True)):
        worse = np.maximum(ranked[:, one], ranked[:, other])
        overlap = (on_top[:, one] & on_top[:, other]).sum(axis=-1)
        union = sizes[:, one] + sizes[:, other] - overlap
        distances[0, :, pair] = (union - overlap) / np.maximum(union, 1)
        distances[1, :, pair] = worse.min(axis=-1) > 0
        distances[2, :, pair] = (missed[worse] - missed[ranked[:, one]]).sum(axis=-1)
        distances[3, :, pair] = ((runs[:, one] - runs[:, other]) ** 2).sum(axis=-1)
    return Pairs(first, second, *distances)


def _explainer_share(runs: Floats, within: Floats, between: Floats, resampled: Bootstrap) -> Estimate | None:
    """(V_e + MS_i) / (V_m + V_e + MS_i) of a two-way analysis of variance, summed over rows and features."""
    models, seeds = runs.shape[:2]
    by_model, by_seed = runs.mean(axis=1, keepdims=True), runs.mean(axis=0, keepdims=True)
    residual = runs - by_model - by_seed + by_model.mean(axis=0)
    interaction = (residual**2).sum(axis=(0, 1, 3)) / ((models - 1) * (seeds - 1))
    of_model = max(0.0, by_model.var(axis=0, ddof=1).sum() - interaction.sum() / seeds)
    of_explainer = max(0.0, by_seed.var(axis=1, ddof=1).sum() - interaction.sum() / models) + interaction.sum()
    if of_model + of_explainer <= TIE**2 * (runs[0, 0] ** 2).sum():
        return None
    # Half the mean squared distance between reruns is V_e + MS_i; between models it is V_m + MS_i.
    total = within + np.maximum(0, between - 2 * resampled.row_weights @ interaction)
    draws = np.divide(within, total, out=np.zeros_like(total), where=total > 0)
    share = _around(float(of_explainer / (of_model + of_explainer)), draws, runs.shape[2])
    return for_unseen(share, SHARE, runs.shape[2])


def _features(runs: Floats, on_top: np.ndarray, names: list[Any]) -> pd.DataFrame:
    models, seeds = runs.shape[:2]
    named = on_top.mean(axis=1)
    columns = {
        "feature": names,
        "mean_abs_shap": np.abs(runs).mean(axis=(0, 1, 2)),
        "in_top_k": named.mean(axis=(0, 1)),
        "flips": (2 * named * (1 - named) * seeds / (seeds - 1)).mean(axis=(0, 1)),
        "rerun_sd": np.sqrt(runs.var(axis=1, ddof=1).mean(axis=(0, 1))),
    }
    if models > 1:
        columns["model_sd"] = np.sqrt(runs.var(axis=0, ddof=1).mean(axis=(0, 1)))
    return pd.DataFrame(columns).sort_values("mean_abs_shap", ascending=False, kind="stable", ignore_index=True)


def _chance(compared: dict[str, Pairs], total: float, width: int, k: int) -> pd.DataFrame:
    bands = {
        "l2": [ranking.dirichlet_l2(total, width, k, *shape) for shape in ranking.DIRICHLET_GRID],
        "jaccard": [ranking.mallows_jaccard_distance(width, k, each) for each in ranking.MALLOWS_DISPERSIONS],
        "rbo": [ranking.mallows_rbo_distance(width, each) for each in ranking.MALLOWS_DISPERSIONS],
    }
    rows = []
    for between, pairs in compared.items():
        for name, distances in (("l2", np.sqrt(pairs.squared)), ("jaccard", pairs.jaccard), ("rbo", pairs.rbo)):
            measured = np.sqrt(pairs.squared.mean()) if name == "l2" else distances.mean()
            low, high = min(bands[name]), max(bands[name])
            rows.append((between, name, measured, low, high, (distances > low).mean()))
    return pd.DataFrame(rows, columns=["between", "distance", "measured", "chance_low", "chance_high", "pairs_beyond"])


def _flag_ties_at_zero(runs: Floats, k: int) -> None:
    if not runs.any():
        raise InputError("attributions: all are zero, so there are no reasons to compare.\nCheck the model's outputs.")
    if short := int((has_effect(runs[0]).sum(axis=-1) < k).any(axis=0).sum()):
        warn(
            f"In {short} of {runs.shape[2]} rows fewer than {k} features have any effect, and only those are compared."
        )


def _paired(values: Any, first: pd.DataFrame) -> Any:
    """Nested lists of frames, each with its rows and columns in the order of the `first`."""
    if isinstance(values, list | tuple):
        return [_paired(each, first) for each in values]
    return values.reindex_like(first) if isinstance(values, pd.DataFrame) and values.shape == first.shape else values


def _as_runs(values: Any, first: Any) -> Floats:
    try:
        runs = np.asarray(as_numpy(_paired(values, first) if isinstance(first, pd.DataFrame) else values), np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"attributions: expected an array of numbers ({error}).") from error
    runs = runs[None] if runs.ndim == 3 else runs
    if runs.ndim != 4 or runs.size == 0 or runs.shape[1] < 2 or runs.shape[3] < 2:
        raise InputError(
            f"attributions: found shape {runs.shape}.\n"
            "Give (models, seeds, rows, features), with at least two seeds and two features."
        )
    require_within(runs.shape[3], MAX_FEATURES, where="attributions", unit="features", remedy="Drop or merge some.")
    require_within(max(runs.shape[:2]), 1000, where="attributions", unit="seeds or models", remedy="Give fewer.")
    if not np.isfinite(runs).all():
        model, seed, row, feature = np.argwhere(~np.isfinite(runs))[0]
        raise InputError(
            f"attributions, model {model}, seed {seed}, row {row}, feature {feature}: not a finite number."
        )
    return runs


def accuracy(runs: Floats, reference: Floats, k: int, generator: np.random.Generator) -> tuple[Estimate, Estimate]:
    """The relative error of `runs` (seeds, rows, features), and the share that name the top k of `reference`."""
    for_gap, for_top = (
        Bootstrap(*(bootstrap_weights(size, _RESAMPLES, generator) for size in runs.shape[:2])) for _ in range(2)
    )
    errors, sizes, is_right = _against(runs, reference, k)
    draws = _relative(for_gap.draws(errors[None]), for_gap.row_weights @ sizes)
    gap = _around(float(_relative(errors.mean(), sizes.mean())), draws, len(reference))
    return _with_width(gap, 1.0, len(reference)), for_top.share(is_right[None])


def accuracy_table(key: str, settings: Mapping[Any, Floats], reference: Floats, k: int) -> pd.DataFrame:
    """The stability and accuracy of each setting's runs, in the order of their keys."""
    rows = []
    for name, runs in sorted(settings.items()):
        distance = _compare(runs[None], ranks(runs[None]), k, partners=2).jaccard
        errors, sizes, is_right = _against(runs, reference, k)
        gap = float(_relative(errors.mean(), sizes.mean()))
        rows.append((name, 1 - distance.mean(), (distance > 0).mean(), gap, is_right.mean()))
    return pd.DataFrame(rows, columns=[key, "top_k_jaccard", "top_k_changed", "estimand_gap", "right_top_k"])


def _against(runs: Floats, reference: Floats, k: int) -> tuple[Floats, Floats, Flags]:
    """Each run's squared error in each row, the reference's squared size, and whether the two have one top k."""
    is_right = np.asarray(((ranks(runs) < k) == (ranks(reference) < k)).all(axis=2))
    return ((runs - reference) ** 2).sum(axis=2), (reference**2).sum(axis=1), is_right


def _relative(error: Any, size: Any) -> Floats:
    return np.sqrt(error / np.where(size > 0, size, 1))


def _resample_pairs(first: Indices, second: Indices, generator: np.random.Generator) -> Floats:
    """Pairs are not independent, so runs are resampled, and a pair weighs by how often both of its runs were drawn."""
    drawn = bootstrap_weights(int(second.max()) + 1, _RESAMPLES, generator)
    weights = drawn[:, first] * drawn[:, second]
    weights[weights.sum(axis=1) == 0] = 1
    return weights / weights.sum(axis=1, keepdims=True)


def _around(value: float, draws: Floats, rows: int) -> Estimate:
    low, high = np.quantile(draws, [0.025, 0.975])
    return Estimate(value, min(value, float(low)), max(value, float(high)), n=rows)


def _with_width(distance: Estimate, scale: float, rows: int) -> Estimate:
    """If the resamples of a distance agree, allow for rows that the sample missed to lie `scale` further apart."""
    if distance.high - distance.low > 1e-9 * scale:
        return distance
    return replace(for_unseen(distance, (0.0, distance.value + scale), rows), range=None)
