"""How much worse a model predicts under faults, window by window or example by example."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.harm import fell
from seatrial.core.intervals import mean_interval, paired_difference
from seatrial.core.result import Reportable, Result
from seatrial.core.wording import number
from seatrial.models.faults.tiles import Faults

TOLERANCE = 0.01
MOST_CLEAN_COST = 0.02
"""The rise in clean perplexity that hardening may cost."""
MOST_ACCURACY_COST = 0.01
"""The fall in a classifier's clean accuracy, likewise."""
FEWEST_FLIPS = 3000
"""So many unchecked flips without a NaN show, with 95% confidence, that under one in a thousand gives one."""
FEWEST_HITS = 30
"""A few unlucky faults do most of the harm, and fewer failed tiles than this often hold none of them."""
_PLAIN_RISE, _PLAIN_FALL = math.log(1.25), 0.2


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Damage(Reportable):
    """What one setting of faults did. If a faulty pass was not finite, the figures that rest on it are NaN."""

    faults: Faults
    """The faults that were injected."""
    clean_losses: NDArray[np.float64]
    """Each window's mean loss, in nats a token."""
    faulty_losses: NDArray[np.float64]
    """The same under faults, averaged over the draws."""
    divergences: NDArray[np.float64]
    """Each window's mean KL from the clean to the faulty prediction."""
    tiles: int
    """The tiles that were computed."""
    hits: int
    """The tiles that failed."""
    alarms: int
    """The strips that the checksums flagged in the faulty passes."""
    false_alarms: int
    """The strips that they flagged in the clean passes."""
    has_checksums: bool = False
    """Whether the products were checked."""
    order: str | None = None
    """A digest of the windows. A baseline is paired with them only if it has the same."""
    is_recomputed: bool = False
    """Whether what the checksums flagged was computed again."""

    def report(self, *, tolerance: float = TOLERANCE) -> Result:
        """As `Survey.report`, for this one rate. `tolerance` is the degradation that you can accept."""
        return Survey(self, [self], {}, tolerance).report()

    @property
    def may_hide_fatal_flips(self) -> bool:
        """Whether too few bits flipped to meet the rare flip that leaves no finite output."""
        faults = self.faults
        return faults.kind == "bitflip" and faults.rate > 0 and not self.has_checksums and self.hits < FEWEST_FLIPS

    @property
    def has_too_few_hits(self) -> bool:
        """Whether the finite passes may have missed the rare faults that decide a mean."""
        too_few = self.may_hide_fatal_flips or (self.faults.rate > 0 and self.hits < FEWEST_HITS)
        return too_few and not self.nonfinite_windows

    def allowing_for_unseen_faults(self, figure: Estimate) -> Estimate:
        """`figure`, with no upper end if too few tiles failed."""
        return replace(figure, high=math.inf) if self.has_too_few_hits else figure

    @property
    def degradation(self) -> Estimate:
        """The faulty perplexity over the clean one, less 1."""
        return _relative(self.loss_increase)

    @property
    def loss_increase(self) -> Estimate:
        return (
            self.allowing_for_unseen_faults(_rise(self.clean_losses, self.faulty_losses))
            if self.faults.rate
            else Estimate.exact(0, len(self.clean_losses))
        )

    @property
    def clean_perplexity(self) -> Estimate:
        return _perplexity(self.clean_losses)

    @property
    def faulty_perplexity(self) -> Estimate:
        return self.allowing_for_unseen_faults(_perplexity(self.faulty_losses))

    @property
    def kl(self) -> Estimate:
        if not self.divergences.any():  # They have no scale of their own, so the loss lends its.
            return replace(self.loss_increase, low=0.0)
        return self.allowing_for_unseen_faults(_mean(self.divergences))

    @property
    def nonfinite_windows(self) -> int:
        return int((~np.isfinite(self.faulty_losses)).sum())

    def changes_since(self, before: "Damage") -> tuple[Estimate, Estimate]:
        """The relative change from `before` in clean and in faulty perplexity."""
        faulty = perplexity_change(before.faulty_losses, self.faulty_losses)
        return perplexity_change(before.clean_losses, self.clean_losses), self.allowing_for_unseen_faults(faulty)

    def harm_since(self, before: "Damage") -> str | None:
        """How this model is worse than that of `before`, on the same windows and faults, by more than noise."""
        if fell(-before.clean_losses, -self.clean_losses, tolerance=math.log1p(MOST_CLEAN_COST), plain=_PLAIN_RISE):
            was, now = (number(each.clean_perplexity.value, 3) for each in (before, self))
            return f"its clean perplexity rose from {was} to {now}"
        were_finite, are_finite = np.isfinite([before.faulty_losses, self.faulty_losses])
        if fell(were_finite, are_finite):
            return (
                f"faults break its output in {self.nonfinite_windows:,} windows, up from {before.nonfinite_windows:,}"
            )
        old, new = (each.faulty_losses[were_finite & are_finite] for each in (before, self))
        if fell(-old, -new):
            was, now = (number(_exp(each.mean()), 3) for each in (old, new))
            return f"its perplexity under faults rose from {was} to {now}"
        return None


@dataclass(frozen=True, slots=True, eq=False, repr=False, kw_only=True)
class ClassifierDamage(Damage):
    """`Damage` to a classifier, whose windows are its examples. Accuracy is the mean of the examples' metric.

    An output that is not finite scores 0. Scores are bounded, so their intervals hold however few tiles failed.
    """

    clean_scores: NDArray[np.float64]
    """Each example's score."""
    faulty_scores: NDArray[np.float64]
    """The same under faults, averaged over the draws."""
    changed: NDArray[np.float64]
    """For each example, the share of the draws in which faults changed the top class."""
    chance: float | None = None
    """The accuracy of guessing, unless the metric is the user's own."""

    @property
    def degradation(self) -> Estimate:
        """The clean accuracy less the faulty one."""
        if not self.faults.rate:
            return Estimate.exact(0, len(self.clean_scores))
        return paired_difference(self.clean_scores, self.faulty_scores, score_range=SHARE)

    @property
    def clean_accuracy(self) -> Estimate:
        return mean_interval(self.clean_scores, score_range=SHARE)

    @property
    def faulty_accuracy(self) -> Estimate:
        return mean_interval(self.faulty_scores, score_range=SHARE)

    @property
    def changed_share(self) -> Estimate:
        return mean_interval(self.changed, score_range=SHARE)

    @property
    def is_guessing(self) -> bool:
        """Whether the clean model may be no better than chance, and so have nothing to lose."""
        return self.chance is not None and self.clean_accuracy.low <= self.chance

    def changes_since(self, before: Damage) -> tuple[Estimate, Estimate]:
        """The fall from `before` in clean and in faulty accuracy."""
        assert isinstance(before, ClassifierDamage)
        clean = paired_difference(before.clean_scores, self.clean_scores, score_range=SHARE)
        return clean, paired_difference(before.faulty_scores, self.faulty_scores, score_range=SHARE)

    def harm_since(self, before: Damage) -> str | None:
        """How this model is worse than that of `before`, on the same examples and faults, by more than noise."""
        assert isinstance(before, ClassifierDamage)
        for name, old, new, tolerance in (
            ("clean accuracy", before.clean_scores, self.clean_scores, MOST_ACCURACY_COST),
            ("accuracy under faults", before.faulty_scores, self.faulty_scores, 0.0),
        ):
            if fell(old, new, tolerance=tolerance, plain=_PLAIN_FALL):
                return f"its {name} fell from {old.mean():.1%} to {new.mean():.1%}"
        return None


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Survey(Reportable):
    """One model, measured at several fault rates and one site at a time."""

    damage: Damage
    """At the rate that was asked for."""
    sweep: list[Damage]
    """By rising rate, with `damage` among them."""
    sites: dict[str, Damage]
    """The damage when only that site fails, in the model's order."""
    tolerance: float
    """The degradation that is acceptable."""

    def report(self, *, harden_with: str = "harden_and_measure") -> Result:
        """The degradation, the fault budget, and where faults hurt. The remedy names `harden_with`."""
        from seatrial.models.faults.report import survey_report

        return survey_report(self, harden_with)


def perplexity_change(first: NDArray[np.float64], second: NDArray[np.float64]) -> Estimate:
    """The relative change from one set of window losses to another on the same windows."""
    return _relative(_rise(first, second))


def fault_budget(sweep: Sequence[Damage], limit: float) -> Estimate | None:
    """The rate at which the degradation first reaches `limit`, interpolated between the measured rates.

    The interval is where the ends of the degradation's interval reach it. Outside the measured rates nothing is known.
    Above them, the value stops and the upper end is infinite. Below them, there is no value and the lower end is 0.
    """
    ordered = sorted(sweep, key=lambda damage: damage.faults.rate)

    def crossing(part: str) -> float:
        rate, level = 0.0, 0.0
        for damage in ordered:
            if part == "high" and damage.has_too_few_hits and damage.degradation.high == math.inf:
                continue  # A higher rate that is within the limit vouches for this one.
            reached = getattr(damage.degradation, part)
            if math.isnan(reached) or reached == math.inf:
                return damage.faults.rate if part == "low" else rate
            if reached > limit:
                if not rate:
                    return 0.0
                return rate + (damage.faults.rate - rate) * (limit - level) / (reached - level)
            rate, level = damage.faults.rate, reached
        return math.inf if part == "low" else rate

    if not (value := crossing("value")):
        return None
    return Estimate(value, crossing("high"), crossing("low"), n=len(ordered[0].clean_losses))


def _mean(values: NDArray[np.float64]) -> Estimate:
    if not np.isfinite(values).all():
        return Estimate(math.nan, math.nan, math.nan, n=len(values))
    return mean_interval(values, score_range=(0.0, math.inf))


def _rise(first: NDArray[np.float64], second: NDArray[np.float64]) -> Estimate:
    if not np.isfinite([first, second]).all():
        return Estimate(math.nan, math.nan, math.nan, n=len(first))
    return paired_difference(second, first)


def _relative(rise: Estimate) -> Estimate:
    """A rise in the loss, as a relative change in perplexity."""
    return replace(rise, value=_exp(rise.value) - 1, low=_exp(rise.low) - 1, high=_exp(rise.high) - 1, range=None)


def _perplexity(losses: NDArray[np.float64]) -> Estimate:
    mean = _mean(losses)
    return Estimate(_exp(mean.value), _exp(mean.low), _exp(mean.high), n=mean.n)


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)
