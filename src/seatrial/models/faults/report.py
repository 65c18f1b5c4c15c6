"""A survey or a hardening as a result: metrics, tables, pictures, the headline, cautions and the remedy."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from seatrial.core.arguments import argument, as_code
from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.harm import kept_although
from seatrial.core.intervals import share_interval
from seatrial.core.result import Better, Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.models.faults import meanings
from seatrial.models.faults.damage import (
    FEWEST_FLIPS,
    FEWEST_HITS,
    MOST_ACCURACY_COST,
    MOST_CLEAN_COST,
    ClassifierDamage,
    Damage,
    Survey,
    fault_budget,
)
from seatrial.models.faults.hardening import Hardening, TrainingRun
from seatrial.models.faults.objectives import WITHOUT_FAULTS, WITHOUT_WEIGHT

_MOST_SITES = 24
_USUAL_GAIN = 1.5
"""About how many times smaller a short hardening makes a language model's degradation."""
_UNPROVEN = "Hardening has not been shown to help a pretrained classifier."
_GUESSING = (
    "even without faults the model is not shown to beat guessing, so it may have nothing to lose; "
    "check the labels, or give more examples"
)


@dataclass(frozen=True, slots=True)
class _Terms:
    """How a report speaks of one kind of model."""

    figure: str
    better: Better
    item: str
    degradation: str
    loss: str
    most_clean_cost: float

    def levels(self, damage: Damage) -> tuple[Estimate, Estimate]:
        """The figure without faults, and with them."""
        return getattr(damage, f"clean_{self.figure}"), getattr(damage, f"faulty_{self.figure}")


_TEXT = _Terms("perplexity", "lower", "window", "rise in perplexity, %", "nats a token", MOST_CLEAN_COST)
_CLASSES = _Terms("accuracy", "higher", "example", "fall in accuracy, points", "nats", MOST_ACCURACY_COST)


def _terms(damage: Damage) -> _Terms:
    return _CLASSES if isinstance(damage, ClassifierDamage) else _TEXT


def survey_report(survey: Survey, harden_with: str) -> Result:
    return Result(
        headline=f"{_setting(survey.damage)}, {_outcome(survey.damage)}.",
        metrics=_metrics(survey),
        tables=_tables(survey),
        figures=_survey_figures({"degradation": survey}, survey.tolerance),
        warnings=list(_cautions(survey.damage)),
        remedy=_remedy(survey.damage, survey.tolerance, harden_with),
    ).described(meanings.METRICS, meanings.TABLES)


def training_report(run: TrainingRun) -> Result:
    loss = fmean(run.losses[-max(1, len(run.losses) // 20) :])
    return Result(
        headline=f"After {count(len(run.losses), 'step')} on {run.objective}, the training loss is {number(loss)}.",
        metrics={"training_loss": Metric.of(loss, better="lower", unit="nats")},
        figures=[_training_curve(run.losses)],
    ).described(meanings.TRAINING_METRICS, {})


def hardening_report(hardening: Hardening) -> Result:
    before, after, metrics = hardening.before.damage, hardening.after.damage, _metrics(hardening.after)
    ranking = {"before": before, **hardening.rivals, hardening.training.objective: after}
    clean, faulty = after.changes_since(before)
    first = {
        "degradation": metrics["degradation"],
        "degradation_before": _degradation(before),
        "clean_change": Metric.of(clean, better="lower"),
        "faulty_change": _faulty_metric(before if before.nonfinite_windows else after, faulty, is_outcome=True),
    }
    tables = {"objectives": _ranked(ranking)} | _tables(hardening.after)
    if cosines := hardening.cosines:
        ends = Series.of_estimates("", cosines, cosines.values())
        tables["probe"] = Table.of(objective=ends.x, cosine=ends.y, low=ends.low, high=ends.high).shared()
    surveys = {"before": hardening.before, "after": hardening.after}
    return Result(
        headline=_hardening_headline(before, after),
        metrics=first | metrics,
        tables=tables,
        figures=[
            *_survey_figures(surveys, hardening.after.tolerance),
            _trade_off(ranking),
            _training_curve(hardening.training.losses),
        ],
        warnings=[*_cautions(after), *_hardening_cautions(hardening, faulty)],
        rejected=None if hardening.is_kept else hardening.harm,
        remedy=None if hardening.is_kept else _after_harm(hardening),
    ).described(meanings.HARDENING_METRICS, meanings.HARDENING_TABLES)


def _cautions(damage: Damage) -> Iterator[str]:
    if isinstance(damage, ClassifierDamage) and damage.is_guessing:
        yield f"{_GUESSING.capitalize()}."
    if damage.hits and damage.has_too_few_hits:
        which = "intervals" if _terms(damage) is _TEXT else "intervals of `kl` and `loss_increase`"
        so = f"so the {which} have no upper end. Raise {_more(damage, argument)} until"
        yield (
            f"Only {count(damage.hits, 'bit')} flipped, which may miss the rare flip that makes the output NaN, "
            f"{so} {FEWEST_FLIPS:,} flip, or use {argument('checksums')}."
            if damage.may_hide_fatal_flips
            else f"Only {count(damage.hits, 'tile')} failed, which may miss the rare faults that do most of the harm, "
            f"{so} {FEWEST_HITS:,} fail."
        )
    if damage.false_alarms:
        strips = count(damage.false_alarms, "strip")
        yield f"The checksums flagged {strips} without faults: products round coarsely here."


def _hardening_cautions(hardening: Hardening, faulty_change: Estimate) -> Iterator[str]:
    if hardening.harm and hardening.is_kept:
        yield kept_although(hardening.harm)
    after = hardening.after.damage
    others = {"the model as it was": hardening.before.damage, "plain training": hardening.rivals.get("plain")}
    for name, other in others.items():
        cost = other and after.changes_since(other)[0].value
        if cost and cost > _terms(after).most_clean_cost:
            yield (
                f"Clean {_terms(after).figure} is {_change(after, cost)} worse than that of {name}, which flatters the "
                "degradation. "
                f"Lower {_gentler(hardening, argument)}."
            )
    if faulty_change.value > 0:
        yield f"Under faults the new model measures {_change(after, faulty_change.value)} worse than the old one."


def _gentler(hardening: Hardening, spell: Callable[[str], str]) -> str:
    """The settings to lower, of those that the objective has."""
    objective = hardening.training.objective
    names = ["weight"] * (objective not in WITHOUT_WEIGHT) + ["train_rate"] * (objective not in WITHOUT_FAULTS)
    return f"{', '.join(map(spell, names))} or " * bool(names) + spell("learning_rate")


def _after_harm(hardening: Hardening) -> str:
    if isinstance(before := hardening.before.damage, ClassifierDamage):
        return _UNPROVEN + f" {_try_recomputing()}" * (not before.is_recomputed)
    other = f"use {as_code('objective', 'distill')}, " * (hardening.training.objective != "distill")
    return f"Train on data like the held-out part, {other}or lower {_gentler(hardening, as_code)}."


def _try_recomputing() -> str:
    return f"Measure again with {as_code('checksums', 'recompute')}, to see what checking the products would save."


def _remedy(damage: Damage, tolerance: float, harden_with: str) -> str | None:
    if isinstance(damage, ClassifierDamage) and damage.is_guessing:
        return "Check that the labels are numbered or named as the model's classes are, and that there are enough."
    if damage.degradation.value <= tolerance and not damage.may_hide_fatal_flips:
        if damage.has_too_few_hits:
            return f"Raise {_more(damage, as_code)}, so that more tiles fail."
        more = f"Raise {_more(damage, as_code)}" if _terms(damage) is _TEXT else "Give more examples"
        return (
            f"{more}: the interval still reaches past the tolerance." if damage.degradation.high > tolerance else None
        )
    if damage.faults.kind == "bitflip" and not damage.has_checksums:
        strip = as_code("checksums", "strip")
        return f"Training cannot absorb bit flips. Measure again with {strip}, which erases what they hit."
    if damage.is_recomputed:
        return "The faults that remain are too small for the checksums, which see more in 32 bits than in 16."
    if isinstance(damage, ClassifierDamage):
        return f"{_try_recomputing()} {_UNPROVEN}"
    gain = "On distilgpt2 a short hardening cuts the damage by a third to a half"
    if damage.degradation.value <= _USUAL_GAIN * tolerance:
        return f"Train the damage down with `{harden_with}`, and measure the new model as this one. {gain}."
    return f"{_try_recomputing()} {gain}, and this model needs more than a third."


def _metrics(survey: Survey) -> dict[str, Metric]:
    damage = survey.damage
    rises = dict(enumerate(damage.faulty_losses - damage.clean_losses))
    metrics = {
        "degradation": _degradation(damage),
        **_levels(damage),
        "fault_budget": _budget(survey),
        "kl": _faulty_metric(damage, damage.kl, unit="nats"),
        "loss_increase": _faulty_metric(damage, damage.loss_increase, unit="nats", items=rises),
        "nonfinite_share": Metric.of(share_interval(damage.nonfinite_windows, len(rises)), better="lower")
        if damage.hits
        else Metric.undefined(_why_none_failed(damage), better="lower"),
        "failed_tiles": Metric.of(Estimate.exact(damage.hits, damage.tiles)),
    }
    if damage.has_checksums:
        metrics["false_alarms"] = Metric.of(Estimate.exact(damage.false_alarms), better="lower")
    return metrics


def _degradation(damage: Damage) -> Metric:
    if not isinstance(damage, ClassifierDamage):
        return _faulty_metric(damage, damage.degradation)
    if damage.is_guessing:
        return Metric.undefined(_GUESSING, better="lower")
    falls = dict(enumerate(damage.clean_scores - damage.faulty_scores))
    return _faulty_metric(damage, damage.degradation, items=falls, is_outcome=True)


def _levels(damage: Damage) -> dict[str, Metric]:
    if not isinstance(damage, ClassifierDamage):
        return {
            "clean_perplexity": Metric.of(damage.clean_perplexity, better="lower"),
            "faulty_perplexity": _faulty_metric(damage, damage.faulty_perplexity),
        }
    clean, faulty, changed = (
        dict(enumerate(each)) for each in (damage.clean_scores, damage.faulty_scores, damage.changed)
    )
    return {
        "clean_accuracy": Metric.of(damage.clean_accuracy, better="higher", items=clean, order=damage.order),
        "faulty_accuracy": _faulty_metric(
            damage, damage.faulty_accuracy, better="higher", items=faulty, is_outcome=True
        ),
        "changed_share": _faulty_metric(damage, damage.changed_share, items=changed, is_outcome=True),
    }


def _faulty_metric(
    damage: Damage,
    figure: Estimate,
    *,
    better: Better = "lower",
    unit: str | None = None,
    items: Any = None,
    is_outcome: bool = False,
) -> Metric:
    """Undefined, so that no threshold passes, if the faulty passes broke down or held no fault at all.

    A classifier's outcomes stay defined in the first case: they count a broken output as a wrong answer.
    """
    if damage.nonfinite_windows and not (is_outcome and isinstance(damage, ClassifierDamage)):
        reason = f"the faults made the loss NaN or infinite in {count(damage.nonfinite_windows, _terms(damage).item)}"
    elif not damage.hits:
        reason = _why_none_failed(damage)
    else:
        return Metric.of(figure, better=better, unit=unit, items=items, order=damage.order if items else None)
    return Metric.undefined(reason, better=better, unit=unit)


def _why_none_failed(damage: Damage) -> str:
    if not damage.faults.rate:
        return "no tile can fail at a rate of 0; raise `rate`"
    return f"none of the {damage.tiles:,} tiles failed; raise {_more(damage)}"


def _budget(survey: Survey) -> Metric:
    if isinstance(survey.damage, ClassifierDamage) and survey.damage.is_guessing:
        return Metric.undefined(_GUESSING, better="higher")
    if not (tried := [damage for damage in survey.sweep if damage.hits]):
        return Metric.undefined("no tile failed at any rate", better="higher")
    if (budget := fault_budget(tried, survey.tolerance)) is None:
        lowest = tried[0].faults.rate
        reason = (
            f"the degradation is past the tolerance even at {lowest:g}, the lowest rate at which a tile failed; "
            f"add lower rates to `sweep`, and raise {_more(survey.damage)}"
        )
        return Metric.undefined(reason, better="higher")
    return Metric.of(budget, better="higher")


def _tables(survey: Survey) -> dict[str, Table]:
    # Worst first by the divergence: unlike the degradation it is never negative, and far less noisy.
    sites = sorted(
        survey.sites.items(), key=lambda pair: (-pair[1].nonfinite_windows, -np.nan_to_num(pair[1].kl.value))
    )
    rates = {damage.faults.rate: damage for damage in survey.sweep}
    return {"sites": _table("site", dict(sites)), "rates": _table("rate", rates)}


def _table(key: str, damages: dict[Any, Damage]) -> Table:
    each = damages.values()
    return Table.of(
        **{key: list(damages)},
        kl=[damage.kl.value for damage in each],
        degradation=[damage.degradation.value for damage in each],
        low=[damage.degradation.low for damage in each],
        high=[damage.degradation.high for damage in each],
        failed_tiles=[damage.hits for damage in each],
        nonfinite_windows=[damage.nonfinite_windows for damage in each],
    ).shared()


def _ranked(damages: Mapping[str, Damage]) -> Table:
    terms = _terms(damages["before"])
    sign = 1 if terms.better == "lower" else -1
    names = sorted(damages, key=lambda name: np.nan_to_num(sign * terms.levels(damages[name])[1].value, nan=np.inf))
    figures = (f"faulty_{terms.figure}", f"clean_{terms.figure}", "degradation", "kl")
    return Table.of(
        objective=names, **{each: [getattr(damages[name], each).value for name in names] for each in figures}
    ).shared()


def _more(damage: Damage, spell: Callable[[str], str] = "`{}`".format) -> str:
    """What to raise so that more tiles fail. By default a classifier is measured on all its examples already."""
    return f"{spell('windows')} or {spell('draws')}" if _terms(damage) is _TEXT else spell("draws")


def _percent(share: float) -> str:
    return f"{number(100 * share, 3)}%"


def _change(damage: Damage, change: float) -> str:
    return _percent(change) if _terms(damage) is _TEXT else f"{number(100 * change, 3)} points"


def _level(damage: Damage, figure: Estimate) -> str:
    return number(figure.value) if _terms(damage) is _TEXT else _percent(figure.value)


def _broke_down(damage: Damage) -> bool:
    return bool(damage.nonfinite_windows) and _terms(damage) is _TEXT


def _setting(damage: Damage) -> str:
    """The faults, as the start of a sentence."""
    tiles = f"{_percent(damage.faults.rate)} of tiles"
    what = {"erase": f"{tiles} erased", "bitflip": f"a bit flipped in {tiles}", "noise": f"noise in {tiles}"}
    where = " at the chosen sites" if damage.faults.sites else ""
    return f"With {what[damage.faults.kind]}{where}{' and checksums on' if damage.has_checksums else ''}"


def _outcome(damage: Damage) -> str:
    """The rest of that sentence."""
    if _broke_down(damage):
        windows = count(len(damage.clean_losses), "window")
        return f"the model's output is NaN or infinite in {damage.nonfinite_windows:,} of {windows}"
    if not damage.hits:
        return f"none of the {damage.tiles:,} tiles failed"
    terms = _terms(damage)
    clean, faulty = (_level(damage, each) for each in terms.levels(damage))
    return f"{terms.figure} goes from {clean} to {faulty}, a degradation of {_change(damage, damage.degradation.value)}"


def _hardening_headline(before: Damage, after: Damage) -> str:
    if _broke_down(before) or _broke_down(after) or not after.hits:
        return f"{_setting(after)}, {_outcome(after)} after hardening."
    was, now = (_change(each, each.degradation.value) for each in (before, after))
    clean_was, clean_now = (_level(each, _terms(each).levels(each)[0]) for each in (before, after))
    return (
        f"{_setting(after)}, hardening takes the degradation from {was} to {now}, "
        f"and clean {_terms(after).figure} from {clean_was} to {clean_now}."
    )


def _survey_figures(surveys: Mapping[str, Survey], tolerance: float) -> list[Figure]:
    """Each figure has a series for each survey. One with nothing finite to draw is left out."""
    figures = [_by_rate(surveys, tolerance), _by_site(surveys), _by_window(surveys)]
    return [each for each in figures if sum(y is not None for series in each.series for y in series.y) > 1]


def _by_rate(surveys: Mapping[str, Survey], tolerance: float) -> Figure:
    series, terms = [], _terms(next(iter(surveys.values())).damage)
    for label, survey in surveys.items():
        hit = [damage for damage in survey.sweep if damage.hits]
        rates = [100 * damage.faults.rate for damage in hit]
        series.append(Series.of_estimates(label, rates, [damage.degradation for damage in hit], 100))
    return Figure(
        kind="line",
        title="Degradation by fault rate",
        series=series,
        guides=[Guide(axis="y", value=100 * tolerance, label="tolerance")],
        x_label="failed tiles, %",
        y_label=terms.degradation,
        caption=f"Bands are 95% intervals over the {terms.item}s. "
        "The fault budget is where a line crosses the tolerance.",
    )


def _by_site(surveys: Mapping[str, Survey]) -> Figure:
    first = next(iter(surveys.values())).sites
    worst = sorted(first, key=lambda name: -np.nan_to_num(first[name].kl.value))[:_MOST_SITES]
    names = [name for name in first if name in worst and all(name in survey.sites for survey in surveys.values())]
    return Figure(
        kind="bar",
        title="Where faults hurt" if len(first) <= _MOST_SITES else f"The {_MOST_SITES} sites where faults hurt most",
        series=[
            Series.of_estimates(label, names, (survey.sites[name].kl for name in names))
            for label, survey in surveys.items()
        ],
        y_label="KL from the clean prediction, nats",
        caption="Only that site fails. A site without a bar gave NaN, or met no fault.",
    )


def _by_window(surveys: Mapping[str, Survey]) -> Figure:
    series, terms = [], _terms(next(iter(surveys.values())).damage)
    for label, survey in surveys.items():
        rises = np.sort(survey.damage.faulty_losses - survey.damage.clean_losses)
        series.append(Series.of(label, 100 * (np.arange(len(rises)) + 0.5) / len(rises), rises))
    return Figure(
        kind="line",
        title=f"The damage, {terms.item} by {terms.item}",
        series=series,
        x_label=f"{terms.item}s, from the least to the most harmed, %",
        y_label=f"rise in loss, {terms.loss}",
        caption="A steep right end means that a few unlucky faults do most of the harm.",
    )


def _trade_off(damages: Mapping[str, Damage]) -> Figure:
    terms = _terms(damages["before"])
    clean, faulty = ([terms.levels(damage)[side].value for damage in damages.values()] for side in (0, 1))
    return Figure(
        kind="bar",
        title=f"{terms.figure.capitalize()} with and without faults",
        series=[Series.of("clean", list(damages), clean), Series.of("faulty", list(damages), faulty)],
        y_label=f"held-out {terms.figure}",
        caption="Judge by the faulty bar. A small gap alone proves little: a wrecked model has one too.",
    )


def _training_curve(losses: Sequence[float]) -> Figure:
    steps, span = np.arange(1, len(losses) + 1), max(1, len(losses) // 20)
    smooth = np.convolve(losses, np.ones(span) / span, mode="valid")
    return Figure(
        kind="line",
        title="Training",
        series=[Series.of("each step", steps, losses, muted=True), Series.of("moving mean", steps[span - 1 :], smooth)],
        x_label="step",
        y_label="objective, nats",
    )
