"""How well a score tells right answers from wrong ones, and how far it can be read as a probability."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from seatrial.core.errors import InputError
from seatrial.core.estimate import SHARE, SHARE_CHANGE, Estimate
from seatrial.core.intervals import Z_95, for_unscored, for_unseen, mean_interval, share_interval
from seatrial.core.resampling import bootstrap_counts
from seatrial.core.result import Reportable, Result

BINS, RESAMPLES = 10, 1000
_CUTS = 10


@dataclass(frozen=True, slots=True, repr=False)
class Quality(Reportable):
    """How well `scores` predict `correct`, with 95% intervals. A figure that needs an absent class is `None`."""

    auroc: Estimate | None
    """The probability that a right answer scores above a wrong one. Ties count half."""
    ece: Estimate
    """The mean gap between score and accuracy, over 10 bins of equal width."""
    brier: Estimate
    """The mean squared error of the score."""
    illusion: Estimate | None
    """The share of wrong answers that score above ½."""
    omission: Estimate | None
    """The share of right answers that score ½ or less."""
    aurc: Estimate
    """The area under the risk-coverage curve: the error among the best-scored answers, over every coverage."""
    chance_ece: float
    """About the ECE that perfectly calibrated scores would show on so few questions."""
    scores: np.ndarray = field(compare=False)
    correct: np.ndarray = field(compare=False)

    def report(self) -> Result:
        """The metrics, and figures of the risk, the calibration and the scores."""
        from seatrial.llm.knowing.report import quality_report

        return quality_report(self)


def quality(
    scores: ArrayLike, correct: ArrayLike, *, units: ArrayLike | None = None, seed: int = 0, unscored: int = 0
) -> Quality:
    """Judge `scores` in [0, 1] against `correct`. The bootstrap, from `seed`, keeps equal `units` together.

    The intervals allow for whatever score and grade `unscored` more questions would have had, and in the AURC they are
    the surest answers, and wrong.

    >>> quality([0.9, 0.8, 0.3, 0.8], [True, True, False, False]).auroc.value
    0.875
    """
    values, right = _checked(scores, correct)
    (area, gap, _), draws = _bootstrap(values, right, units, seed)
    sure, count, knowing = values > 0.5, len(values), int(right.sum())
    risk = _risk_area(np.append(values, [2] * unscored), np.append(right, np.zeros(unscored, bool)), units)
    spread, lost = np.bincount(_bins(values), values * (1 - values)), unscored / (count + unscored)
    brier = mean_interval((values - right) ** 2, score_range=SHARE, clusters=units)
    auroc = _auroc_interval(area, draws[0], knowing, count - knowing) if 0 < knowing < count else None
    return Quality(
        auroc=auroc and for_unscored(auroc, SHARE, _lost_pairs(right, unscored)),
        ece=for_unscored(for_unseen(_centred(gap, draws[1], count, 0.0), SHARE, brier.n or count), SHARE, lost),
        brier=for_unscored(brier, SHARE, lost),
        illusion=share_of(sure[~right], unscored),
        omission=share_of(~sure[right], unscored),
        aurc=risk,
        chance_ece=float(np.sqrt(2 / np.pi * spread).sum() / count),
        scores=values,
        correct=right,
    )


def share_of(flags: np.ndarray, unscored: int = 0) -> Estimate | None:
    """The share of true flags, if there are any flags. Its interval allows for `unscored` more of either kind."""
    if not len(flags):
        return None
    true, total = int(flags.sum()), len(flags) + unscored
    low, high = share_interval(true, total).low, share_interval(true + unscored, total).high
    return Estimate(true / len(flags), low, high, n=len(flags), range=SHARE)


def change(
    old: tuple[np.ndarray, np.ndarray],
    new: tuple[np.ndarray, np.ndarray],
    units: np.ndarray,
    seed: int,
    unscored: int = 0,
) -> tuple[Estimate | None, Estimate]:
    """New less old, in AUROC and in ECE, from two pairs of scores and labels on the same resampled questions."""
    (was, drawn_was), (now, drawn_now) = (_bootstrap(*each, units, seed) for each in (old, new))
    moved, draws = now - was, drawn_now - drawn_was

    def widened(figure: int, lost: float) -> Estimate:
        estimate = _centred(moved[figure], draws[figure], len(units), -1.0)
        return for_unscored(for_unseen(estimate, SHARE_CHANGE, len(np.unique(units))), SHARE_CHANGE, lost)

    area = widened(0, max(_lost_pairs(each[1], unscored) for each in (old, new))) if np.isfinite(moved[0]) else None
    return area, widened(1, unscored / (len(units) + unscored))


def auroc_ece_brier(scores: np.ndarray, correct: np.ndarray) -> np.ndarray:
    """The AUROC is NaN with one class."""
    return _weighted(scores, correct, np.ones((1, len(scores))))[:, 0]


def risk_coverage(scores: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each distinct threshold, from the highest: the share answered, the accuracy of those, and the threshold."""
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
    return (ends + 1) / len(scores), np.cumsum(correct[order])[ends] / (ends + 1), scores[order][ends]


def reliability(scores: np.ndarray, correct: np.ndarray) -> tuple[list[float], list[Estimate | None]]:
    """The mean score and the accuracy of each bin that is not empty."""
    bins = _bins(scores)
    members = [bins == each for each in np.unique(bins)]
    return [float(scores[each].mean()) for each in members], [share_of(correct[each]) for each in members]


def threshold_for(target: float, scores: np.ndarray, correct: np.ndarray) -> float | None:
    """The lowest threshold whose answers are at least `target` accurate, with 95% confidence; `None` if none is.

    Ten coverages are tried, and share the 5%: the luckiest of many thresholds would pass too often.
    """
    coverage, accuracy, thresholds = risk_coverage(scores, correct)
    tried = np.unique(np.searchsorted(coverage, np.arange(1, _CUTS + 1) / _CUTS - 1e-12))
    answered = np.rint(coverage[tried] * len(scores))
    right = np.rint(accuracy[tried] * answered)
    met = tried[(right > 0) & (betaincinv(np.maximum(right, 1), answered - right + 1, 0.05 / _CUTS) >= target)]
    return float(thresholds[met[-1]]) if len(met) else None


def _checked(scores: ArrayLike, correct: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    try:
        values, right = np.array(scores, dtype=np.float64), np.asarray(correct, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            "a score or a label is missing, or is no number.\nLeave those questions out, and count them in unscored."
        ) from error
    if values.ndim != 1 or values.shape != right.shape or not len(values):
        raise InputError(f"expected one score for each label, found the shapes {values.shape} and {right.shape}.")
    if not (((values >= 0) & (values <= 1)).all() and np.isin(right, (0, 1)).all()):
        raise InputError("scores must lie between 0 and 1, and labels be true or false.")
    return values, right.astype(bool)


def _risk_area(scores: np.ndarray, correct: np.ndarray, units: ArrayLike | None) -> Estimate:
    """The AURC is a mean of the errors, each weighted by the coverages at which it is answered."""
    coverage, _, thresholds = risk_coverage(scores, correct)
    weights = np.cumsum((np.diff(coverage, prepend=0) / coverage)[::-1])[::-1]
    clusters = np.arange(len(scores))  # Those past the end of `units` are the unscored.
    if units is not None:
        known = np.unique(np.asarray(units), return_inverse=True)[1]
        clusters[: len(known)] = known
    errors = ~correct * weights[np.searchsorted(-thresholds, -scores)]
    area = mean_interval(errors, score_range=(0, weights[0]), clusters=clusters)
    return Estimate(area.value, area.low, min(area.high, 1.0), n=area.n, range=SHARE)


def _bins(scores: np.ndarray) -> np.ndarray:
    return np.minimum((scores * BINS).astype(int), BINS - 1)


def _weighted(scores: np.ndarray, correct: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(3, draws): the AUROC, ECE and Brier score under each row of weights."""
    order = np.argsort(scores, kind="stable")
    scores, correct, weights = scores[order], correct[order], weights[:, order]
    ties, bins = (np.flatnonzero(np.diff(each, prepend=-1)) for each in (scores, _bins(scores)))
    right, wrong = (np.add.reduceat(weights * each, ties, axis=1) for each in (correct, ~correct))
    pairs, total = right.sum(1) * wrong.sum(1), weights.sum(1)
    wins = (right * (wrong.cumsum(1) - wrong / 2)).sum(1)
    gaps = np.abs(np.add.reduceat(weights * (scores - correct), bins, axis=1)).sum(1)
    areas = np.divide(wins, pairs, out=np.full(len(pairs), np.nan), where=pairs > 0)
    return np.stack([areas, gaps / total, weights @ (scores - correct) ** 2 / total])


def _bootstrap(
    scores: np.ndarray, correct: np.ndarray, units: ArrayLike | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The three figures, and (3, RESAMPLES) of them. The same units and seed give the same resamples."""
    unit = np.arange(len(scores)) if units is None else np.unique(np.asarray(units), return_inverse=True)[1]
    if unit.shape != scores.shape:
        raise InputError(f"expected one unit for each score, found the shape {unit.shape}.")
    blocks = bootstrap_counts(unit.max() + 1, RESAMPLES, np.random.default_rng(seed), width=len(unit))
    return auroc_ece_brier(scores, correct), np.hstack(
        [_weighted(scores, correct, counts[:, unit]) for counts in blocks]
    )


def _centred(value: float, draws: np.ndarray, count: int, least: float) -> Estimate:
    """Resampling inflates an ECE, so the draws give the interval's shape and not its place."""
    low, high = value + np.nanquantile(draws, [0.025, 0.975]) - np.nanmean(draws)
    return Estimate(float(value), float(np.clip(low, least, value)), float(np.clip(high, value, 1.0)), n=count)


def _lost_pairs(correct: np.ndarray, unscored: int) -> float:
    """The largest share of the pairs of a right and a wrong answer that can hold one of `unscored` more answers."""
    right, wrong, more_right = int(correct.sum()), int((~correct).sum()), np.arange(unscored + 1)
    return float(1 - right * wrong / ((right + more_right) * (wrong + unscored - more_right)).max())


def _auroc_interval(area: float, draws: np.ndarray, right: int, wrong: int) -> Estimate:
    """The bootstrap's, widened to Newcombe's (2006) score interval: alone it has no width at an AUROC of 1."""
    grid, others = np.linspace(0, 1, 2001), (right + wrong) / 2 - 1
    variance = grid * (1 - grid) * (1 + others * ((1 - grid) / (2 - grid) + grid / (1 + grid))) / (right * wrong)
    ends = [area, *grid[(grid - area) ** 2 <= Z_95**2 * variance], *np.nanquantile(draws, [0.025, 0.975])]
    return Estimate(float(area), float(min(ends)), float(max(ends)), n=right + wrong)
