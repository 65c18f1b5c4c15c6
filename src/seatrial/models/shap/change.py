"""Did the reasons change between two versions of a model, beyond the noise of reruns?"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from seatrial.core.errors import InputError, listing
from seatrial.core.estimate import SHARE, SHARE_CHANGE, Estimate
from seatrial.core.intervals import TAIL, Z_95, Sample, mean_interval, share_interval
from seatrial.core.result import Reportable, Result
from seatrial.models.shap.coding import Flags, Floats, Indices
from seatrial.models.shap.log_odds import Output
from seatrial.models.shap.predictor import one_thread_a_call
from seatrial.models.shap.ranking import has_effect, ranks, usable_k
from seatrial.models.shap.shares import FeatureShares, row_shares
from seatrial.models.shap.versions import Attributions, Sampling, Version, VersionGames

_REFINEMENTS = (1, 2, 4)
"""The backgrounds that an undecided row adds in turn, as multiples of its first."""
_RERUN_ROWS = 200
_ROUNDING = 1e-5
"""Two exports of one model differ by about this share of a row's largest attribution, at most."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class ReasonChange(Reportable):
    """How the reasons of a new version differ from the old one's, on the same rows and backgrounds."""

    largest_gain: Estimate
    """The largest rise in a feature's share. Its interval allows for the number of features."""
    gainer: str
    """The feature that has it."""
    reasons_changed: Estimate
    """The share of rows whose top k surely differ. The upper end counts the undecided rows as changed."""
    rerun_changed: Estimate
    """The share of rows whose top k differ between two runs on the new version alone."""
    share_moved: Estimate
    """The share of a row's attribution that went to other features, averaged over rows."""
    gains: dict[str, Estimate]
    """Each feature's new share less its old, the largest first. The intervals hold for all features at once."""
    new: FeatureShares
    """The new version's shares and Shapley values."""
    old: FeatureShares
    """The old version's."""
    by_row: pd.DataFrame
    """Each row's verdict (changed, same or undecided), its old and new reasons, and the share that moved."""
    k: int
    """How many reasons were compared."""

    def report(self) -> Result:
        """What changed, by feature and by row."""
        from seatrial.models.shap.change_report import of_change

        return of_change(self)


def compare_reasons(
    model: Any,
    against: Any,
    data: Any,
    *,
    explain: Any = None,
    rows: int | None = None,
    k: int = 3,
    explain_class: Any = None,
    output: Output = "probability",
    background_size: int = 100,
    seed: int = 0,
    jobs: int | None = None,
) -> ReasonChange:
    """Tell how the reasons of `model` differ from those of the older version `against`.

    Args:
        model: The new version: a fitted estimator, or a function of rows.
        against: The old version. It may come from another library, and take other columns.
        data: The training table, with the columns of both. A model that names its columns is given only those.
        explain: The rows to explain (default: rows of `data`).
        rows: How many rows to draw and explain (default: 500).
        k: How many reasons you report for a prediction.
        explain_class: The class that is explained (default: the second of two, else the one that `model` predicts).
        output: Whether a class's "probability" is explained, or its "log-odds".
        background_size: The background rows of one run. Undecided rows draw up to eight times as many.
        seed: The source of all randomness.
        jobs: How many cores to use.

    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=["a", "b", "c"])
    >>> change = compare_reasons(lambda rows: rows.a + rows.c, lambda rows: rows.a + rows.b, data, k=2)
    >>> change.gainer, change.largest_gain.low > 0.3
    ('c', True)
    """
    new, old = (Version.of(each, data, explain, output) for each in (model, against))
    return change_between(new, old, rows, k, explain_class, background_size, seed, jobs)


def change_between(
    new: Version,
    old: Version,
    rows: int | None,
    k: int,
    explain_class: Any,
    background_size: int,
    seed: int,
    jobs: int | None,
) -> ReasonChange:
    features = list(dict.fromkeys(new.columns + old.columns))
    taken = {*new.features, *old.features}
    sampling, k = Sampling.of(new, rows, background_size, seed), usable_k(k, len(taken))
    with one_thread_a_call(new.model):
        now = VersionGames.of(new, features, sampling, explain_class, jobs)
        then = VersionGames.of(old, features, sampling, None, jobs)
        then = then.explaining(_matching_outputs(now, then))
        after, before, is_changed, is_open = _decide(now, then, k)
        rerun_changed = _rerun_changed(now, k)

    new_parts, old_parts = row_shares(after.values), row_shares(before.values)
    differences = {
        name: Sample.of_differences(new_parts[:, index], old_parts[:, index], SHARE)
        for index, name in enumerate(features)
        if name in taken
    }
    # Bonferroni's correction, as the interval of a sample that is smaller by the square of the quantiles' ratio.
    times = float(Z_95 / ndtri(TAIL / len(differences))) ** 2
    gains = {name: replace(each.interval(times), n=len(new_parts)) for name, each in differences.items()}
    gains |= {name: Estimate.exact(0, len(new_parts)) for name in features if name not in taken}
    gains = dict(sorted(gains.items(), key=lambda gain: -gain[1].value))
    gainer = next(name for name in gains if name in taken)
    # The true largest gain is below its own feature's upper end, so that end needs no correction.
    low, high = max(each.low for each in gains.values()), max(each.interval().high for each in differences.values())
    moved = np.minimum(np.abs(new_parts - old_parts).sum(axis=1) / 2, 1)
    at_most = share_interval(int((is_changed | is_open).sum()), len(moved)).high
    by_row = {
        "verdict": np.select([is_changed, is_open], ["changed", "undecided"], "same"),
        "old_reasons": _named(before.values, features, k),
        "new_reasons": _named(after.values, features, k),
        "share_moved": moved,
    }
    return ReasonChange(
        largest_gain=Estimate(gains[gainer].value, max(low, 0), high, n=len(moved), range=SHARE_CHANGE),
        gainer=gainer,
        reasons_changed=replace(share_interval(int(is_changed.sum()), len(moved)), high=at_most),
        rerun_changed=rerun_changed,
        share_moved=mean_interval(moved, score_range=SHARE),
        gains=gains,
        new=FeatureShares._of(now, after),
        old=FeatureShares._of(then, before),
        by_row=pd.DataFrame(by_row, sampling.labels),
        k=k,
    )


def top_set(values: Floats, k: int) -> Flags:
    """Each row's reasons. A feature without effect is none."""
    return (ranks(values) < k) & has_effect(values)


def _matching_outputs(now: VersionGames, then: VersionGames) -> Indices:
    """The old version's output for each class that is explained in the new one."""
    new, old = now.games, then.games
    width, old_width = (each.model(each.rows[:1]).shape[1] for each in (new, old))
    # The attributions of two classes differ only in sign.
    if max(width, old_width) <= 2:
        return old.outputs
    names, old_names = (
        each.model.classes or list(map(str, range(size))) for each, size in ((new, width), (old, old_width))
    )
    if set(names) <= set(old_names):
        return np.array([old_names.index(name) for name in names])[new.outputs]
    # XGBoost numbers its classes, in the sorted order that other libraries name them in.
    if width == old_width and list(map(str, range(width))) in (names, old_names):
        return new.outputs
    raise InputError(
        f"the new version gives {listing(names)}, and the old one {listing(old_names)}.\n"
        "Compare versions that predict the same classes."
    )


def _decide(now: VersionGames, then: VersionGames, k: int) -> tuple[Attributions, Attributions, Flags, Flags]:
    """Both versions' attributions, the rows that surely changed, and those that more draws left undecided."""
    after, before = now.attributions(), then.attributions()
    for stream, times in enumerate(_REFINEMENTS, start=1):
        if not len(which := np.flatnonzero(_verdicts(after, before, k)[1])):
            break
        size = times * now.sampling.background_size
        after, before = (
            each if each.is_exact else each.joined(which, version.sampled(which, size, stream))
            for each, version in ((after, now), (before, then))
        )
    return after, before, *_verdicts(after, before, k)


def _verdicts(after: Attributions, before: Attributions, k: int) -> tuple[Flags, Flags]:
    """The rows where a feature is surely a reason in one version and surely none in the other, and the undecided."""
    (is_in, is_out), (was_in, was_out) = _memberships(after, k), _memberships(before, k)
    gap, scale = np.abs(after.values - before.values).max(axis=1), np.abs(after.values).max(axis=1)
    # Equal draws need no margin: whichever way a near tie falls, it falls so in both.
    is_same = ((is_in & was_in) | (is_out & was_out)).all(axis=1) | (gap <= _ROUNDING * scale)
    is_changed = ((is_in & was_out) | (is_out & was_in)).any(axis=1) & ~is_same
    return is_changed, ~is_changed & ~is_same


def _memberships(attributions: Attributions, k: int) -> tuple[Flags, Flags]:
    """Which features are surely among a row's reasons, and which are surely not."""
    if attributions.is_exact:
        return (top := top_set(attributions.values, k)), ~top
    sizes, margin = np.abs(attributions.values), attributions.margin
    effective, order = has_effect(sizes + margin), np.argsort(ranks(attributions.values), axis=1)
    row, is_top = np.arange(len(sizes)), ranks(attributions.values) < k
    is_in, is_out = np.zeros_like(is_top), ~is_top
    for leader in order[:, :k].T:
        beats = sizes[row, leader, None] - sizes > np.hypot(margin[row, leader, None], margin)
        is_in[row, leader], is_out = (beats | is_top).all(axis=1), is_out & beats
    return is_in & effective, is_out | ~effective


def _rerun_changed(version: VersionGames, k: int) -> Estimate:
    which, size = np.arange(min(len(version.games), _RERUN_ROWS)), version.sampling.background_size
    runs = (version.sampled(which, size, len(_REFINEMENTS) + run, plain=True) for run in (1, 2))
    first, second = (top_set(run.values, k) for run in runs)
    return share_interval(int((first != second).any(axis=1).sum()), len(which))


def _named(values: Floats, features: list[str], k: int) -> list[str]:
    orders, top = np.argsort(ranks(values), axis=1)[:, :k], top_set(values, k)
    return [
        ", ".join(features[index] for index in order if kept[index]) for order, kept in zip(orders, top, strict=True)
    ]
