"""The pictures of a measurement and of a hardening."""

from collections.abc import Mapping, Sequence

import numpy as np

from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Guide, Series
from seatrial.models.faults.damage import Damage, Survey

_MOST_SITES = 24


def survey_figures(surveys: Mapping[str, Survey], tolerance: float) -> list[Figure]:
    """Each figure has a series for each survey. One with nothing finite to draw is left out."""
    figures = [_by_rate(surveys, tolerance), _by_site(surveys), _by_window(surveys)]
    return [each for each in figures if sum(y is not None for series in each.series for y in series.y) > 1]


def _with_intervals(label: str, x: Sequence[object], estimates: Sequence[Estimate], scale: float = 1) -> Series:
    y, low, high = ([scale * getattr(each, part) for each in estimates] for part in ("value", "low", "high"))
    return Series.of(label, x, y, low=low, high=high)


def _by_rate(surveys: Mapping[str, Survey], tolerance: float) -> Figure:
    series = []
    for label, survey in surveys.items():
        hit = [damage for damage in survey.sweep if damage.hits]
        rates = [100 * damage.faults.rate for damage in hit]
        series.append(_with_intervals(label, rates, [damage.degradation for damage in hit], 100))
    return Figure(
        kind="line",
        title="Degradation by fault rate",
        series=series,
        guides=[Guide(axis="y", value=100 * tolerance, label="tolerance")],
        x_label="failed tiles, %",
        y_label="rise in perplexity, %",
        caption="Bands are 95% intervals over the windows. The fault budget is where a line crosses the tolerance.",
    )


def _by_site(surveys: Mapping[str, Survey]) -> Figure:
    first = next(iter(surveys.values())).sites
    worst = sorted(first, key=lambda name: -np.nan_to_num(first[name].kl.value))[:_MOST_SITES]
    names = [name for name in first if name in worst and all(name in survey.sites for survey in surveys.values())]
    return Figure(
        kind="bar",
        title="Where faults hurt" if len(first) <= _MOST_SITES else f"The {_MOST_SITES} sites where faults hurt most",
        series=[
            _with_intervals(label, names, [survey.sites[name].kl for name in names])
            for label, survey in surveys.items()
        ],
        y_label="KL from the clean prediction, nats",
        caption="Only that site fails. A site without a bar gave NaN, or met no fault.",
    )


def _by_window(surveys: Mapping[str, Survey]) -> Figure:
    series = []
    for label, survey in surveys.items():
        rises = np.sort(survey.damage.faulty_losses - survey.damage.clean_losses)
        series.append(Series.of(label, 100 * (np.arange(len(rises)) + 0.5) / len(rises), rises))
    return Figure(
        kind="line",
        title="The damage, window by window",
        series=series,
        x_label="windows, from the least to the most harmed, %",
        y_label="rise in loss, nats a token",
        caption="A steep right end means that a few unlucky faults do most of the harm.",
    )


def trade_off(damages: Mapping[str, Damage]) -> Figure:
    clean = [damage.clean_perplexity.value for damage in damages.values()]
    faulty = [damage.faulty_perplexity.value for damage in damages.values()]
    return Figure(
        kind="bar",
        title="Perplexity with and without faults",
        series=[Series.of("clean", list(damages), clean), Series.of("faulty", list(damages), faulty)],
        y_label="held-out perplexity",
        caption="Judge by the faulty bar. A small gap alone proves little: a wrecked model has one too.",
    )


def training_curve(losses: Sequence[float]) -> Figure:
    steps, span = np.arange(1, len(losses) + 1), max(1, len(losses) // 20)
    smooth = np.convolve(losses, np.ones(span) / span, mode="valid")
    return Figure(
        kind="line",
        title="Training",
        series=[Series.of("each step", steps, losses, muted=True), Series.of("moving mean", steps[span - 1 :], smooth)],
        x_label="step",
        y_label="objective, nats",
    )
