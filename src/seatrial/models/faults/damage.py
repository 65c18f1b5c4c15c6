"""How much worse a language model predicts under faults, window by window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from seatrial.core.errors import InputError, listing, warn
from seatrial.core.estimate import Estimate
from seatrial.core.harm import fell
from seatrial.core.intervals import mean_interval, paired_difference
from seatrial.core.progress import report_progress
from seatrial.core.wording import number
from seatrial.engines.devices import device_of, in_mode
from seatrial.engines.language import logits_of, spread_windows
from seatrial.models.faults.checksums import Repair
from seatrial.models.faults.injection import Injector
from seatrial.models.faults.intake import as_tokens, context_for
from seatrial.models.faults.reach import out_of_reach
from seatrial.models.faults.tiles import Faults

MOST_CLEAN_COST = 0.02
"""The rise in clean perplexity that hardening may cost."""
FEWEST_FLIPS = 3000
"""So many unchecked flips without a NaN show, with 95% confidence, that under one in a thousand gives one."""
FEWEST_HITS = 30
"""A few unlucky faults do most of the harm, and fewer failed tiles than this often hold none of them."""
_PLAIN_RISE = math.log(1.25)


@dataclass(frozen=True, slots=True)
class Damage:
    """What one setting of faults did. If a faulty pass was not finite, the figures that rest on it are NaN."""

    faults: Faults
    clean_losses: NDArray[np.float64] = field(repr=False)
    """Each window's mean loss, in nats a token."""
    faulty_losses: NDArray[np.float64] = field(repr=False)
    """The same under faults, averaged over the draws."""
    divergences: NDArray[np.float64] = field(repr=False)
    """Each window's mean KL from the clean to the faulty prediction."""
    tiles: int
    hits: int
    """The tiles that failed."""
    alarms: int
    """The strips that the checksums flagged in the faulty passes."""
    false_alarms: int
    """The strips that they flagged in the clean passes."""
    has_checksums: bool = False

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


def measure(
    model: nn.Module,
    tokens: ArrayLike | Tensor,
    faults: Faults | None = None,
    *,
    checksums: Repair | None = None,
    context: int | None = None,
    windows: int = 64,
    draws: int = 1,
    batch_size: int = 8,
    seed: int = 0,
) -> Damage:
    """The damage of `faults` on up to `windows` windows, taken evenly from a row of `tokens`.

    With d the faulty less the clean loss of a window, the degradation is exp(mean d) - 1, and its interval is
    that of a paired difference over the windows. `model` maps token ids to logits, as a Transformers causal model does.

    >>> model = nn.Sequential(nn.Embedding(5, 32), nn.Linear(32, 5))
    >>> measure(model, [0, 1, 2, 3, 4] * 20, Faults(rate=0.0), context=10).degradation.value
    0.0
    """
    cut = spread_windows(as_tokens(tokens, model), context_for(model, context), windows)
    settings = [faults or Faults()]
    if not settings[0].sites and (missed := out_of_reach(model, cut[0])):
        raise InputError(
            f"no figure would be the whole model's: {missed}.\n"
            "To measure the layers that can be reached, name them, as in Faults(sites='*.layers.*')."
        )
    return measure_each(model, cut, settings, checksums=checksums, draws=draws, batch_size=batch_size, seed=seed)[0]


def measure_each(
    model: nn.Module,
    windows: Tensor,
    settings: Sequence[Faults],
    *,
    checksums: Repair | None = None,
    draws: int = 1,
    batch_size: int = 8,
    seed: int = 0,
    label: str = "Measuring",
) -> list[Damage]:
    """Several settings beside one clean pass, whose false alarms are counted at the first setting's sites."""
    if min(draws, batch_size) < 1:
        raise InputError(f"draws and batch_size must be at least 1, found {draws} and {batch_size}.")
    injectors = [Injector(model, faults, checksums=checksums, seed=seed) for faults in settings]
    sound = Faults(rate=0, tile=settings[0].tile, sites=settings[0].sites)
    watcher = Injector(model, sound, checksums="recompute" if checksums else None)
    clean = np.empty(len(windows))
    faulty, divergences = np.zeros((2, len(settings), len(windows)))
    with in_mode(model, training=False), torch.no_grad():
        for start in range(0, len(windows), batch_size):
            ids = windows[start : start + batch_size].to(device_of(model))
            numbers = np.arange(start, start + len(ids))
            with watcher._at(numbers):
                reference = _Reference(logits_of(model, ids), ids)
            clean[numbers] = reference.losses
            for place, injector in enumerate(injectors):
                report_progress(label, start * len(settings) + place * len(ids), len(settings) * len(windows))
                for draw in range(draws):
                    with injector._at(numbers, draw):
                        losses, apart = reference.compare(logits_of(model, ids))
                    faulty[place, numbers] += losses / draws
                    divergences[place, numbers] += apart / draws
    report_progress(label, len(settings) * len(windows), len(settings) * len(windows))
    _require_sound_passes(clean, watcher)
    false_alarms = watcher.alarms.total()
    return [
        Damage(faults, clean, faulty[place], divergences[place], *_counts(injector), false_alarms, bool(checksums))
        for place, (faults, injector) in enumerate(zip(settings, injectors, strict=True))
    ]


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
            if part == "high" and damage.has_too_few_hits:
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


class _Reference:
    """The clean prediction of a batch. Windows are compared one at a time, which keeps large vocabularies in cache."""

    def __init__(self, logits: Tensor, ids: Tensor) -> None:
        self.targets = ids[:, 1:, None]
        self.logs = [self._logs(each) for each in logits]
        self.losses = _as_array([self._loss(logs, row) for row, logs in enumerate(self.logs)])

    def compare(self, logits: Tensor) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        losses, apart = [], []
        for row, (clean, each) in enumerate(zip(self.logs, logits, strict=True)):
            logs = self._logs(each)
            losses.append(self._loss(logs, row))
            apart.append(torch.linalg.vecdot(clean.exp(), clean - logs).mean())
        return _as_array(losses), _as_array(apart)

    def _loss(self, logs: Tensor, row: int) -> Tensor:
        return -logs.gather(1, self.targets[row]).mean()

    @staticmethod
    def _logs(logits: Tensor) -> Tensor:
        # The floor keeps a token that the model rules out from making the divergence 0 times infinity.
        return logits[:-1].float().log_softmax(-1).clamp_(min=-1e30)


def _as_array(values: list[Tensor]) -> NDArray[np.float64]:
    return torch.stack(values).cpu().double().numpy()


def _counts(injector: Injector) -> tuple[int, int, int]:
    return injector.tiles.total(), injector.hits.total(), injector.alarms.total()


def _require_sound_passes(clean: NDArray[np.float64], watcher: Injector) -> None:
    if not np.isfinite(clean).all():
        raise InputError("the model's loss is not finite even without faults.\nCheck its weights, or use float32.")
    idle = [name for name, tiles in watcher.tiles.items() if not tiles]
    if len(idle) == len(watcher.tiles):
        raise InputError(f"the model never calls {listing(idle, 3)}, so nothing could fail.\nChoose other sites.")
    if idle:
        warn(f"The model never called {listing(idle, 3)}, so no fault went in there.")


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
