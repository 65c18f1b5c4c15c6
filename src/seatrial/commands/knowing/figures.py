"""An assessment as pictures."""

from collections.abc import Mapping, Sequence

import numpy as np

from seatrial.commands.knowing.findings import name_of
from seatrial.commands.knowing.tables import groups_of
from seatrial.core.estimate import Estimate
from seatrial.core.figures import Figure, Guide, Series
from seatrial.llm.knowing import Assessment
from seatrial.llm.knowing.metrics import BINS, reliability, risk_coverage

_MOST_GROUPS = 12
_FEWEST_ANSWERS = 5
"""The risk of fewer is noise, and would set the scale of the whole figure."""


def figures_of(found: Assessment, watched: str) -> list[Figure]:
    """`watched` is the estimator whose drift is shown by group."""
    drawn = [_areas(found)] if found.auroc else []
    if watched in found.drift:
        drawn.append(_apart(found, watched))
    return [*drawn, _risk(found), _reliability(found), _spread(found)]


def training_figure(curves: Mapping[str, Sequence[float]]) -> Figure:
    names = {"knowledge": "stage 1: answers", "feeling": "stage 2: yes or no", "form": "stage 3: form of reply"}
    series = []
    for key, label in names.items():
        if losses := curves.get(key):
            parts = np.array_split(np.array(losses), min(len(losses), 30))
            series.append(Series.of(label, np.linspace(0, 1, len(parts)), [each.mean() for each in parts]))
    return Figure(
        kind="line",
        title="Training loss",
        series=series,
        x_label="share of the stage's steps",
        y_label="loss",
        caption="A loss that is still falling at the end asks for more epochs. Stage 2 near 0 has learnt by heart.",
    )


def _bars(label: str, areas: Mapping[str, Estimate | None]) -> Series:
    ends = {end: [getattr(each, end) if each else None for each in areas.values()] for end in ("value", "low", "high")}
    return Series(label=label, x=list(areas), y=ends["value"], low=ends["low"], high=ends["high"])


def _areas(found: Assessment) -> Figure:
    now = {name: each.auroc for name, each in found.qualities.items()}
    series = [_bars("", now)]
    if drift := found.drift:
        refitted = {name: None if name in drift and name not in ("probe", "calibrated") else now[name] for name in now}
        series = [
            _bars("before the update", {name: drift[name].before.auroc if name in drift else None for name in now}),
            _bars("after, unchanged", {name: drift[name].stale.auroc if name in drift else None for name in now}),
            _bars("after, fitted anew", refitted),
        ]
    return Figure(
        kind="bar",
        title="How well each score tells right from wrong",
        series=series,
        y_label="AUROC",
        guides=[Guide(axis="y", value=0.5, label="chance")],
        caption="With 95% intervals. 1 puts every right answer above every wrong one.",
    )


def _apart(found: Assessment, estimator: str) -> Figure:
    assert found.update
    drift, groups = found.drift[estimator], groups_of(found)
    known, felt = found.correct - found.update.was_correct.astype(float), drift.stale_scores - drift.old_scores
    if len(groups) < 2:
        kinds = {"gained": found.update.gained, "lost": found.update.lost, "unchanged": known == 0}
        groups = {name: np.flatnonzero(each) for name, each in kinds.items() if each.any()}
    names = sorted(groups, key=lambda name: -abs((known - felt)[groups[name]].sum()))[:_MOST_GROUPS]
    changes = {"accuracy": known, f"mean score ({estimator})": felt}
    return Figure(
        kind="bar",
        title="Where knowledge and self-assessment came apart",
        series=[
            Series.of(label, names, [each[groups[name]].mean() for name in names]) for label, each in changes.items()
        ],
        y_label="change in the update",
        caption=f"Where the two bars of a pair differ, {name_of(estimator, found)} did not follow the update.",
    )


def _shown(found: Assessment) -> list[str]:
    return [
        name for name in dict.fromkeys([found.estimator, "likelihood", "channel", "verbal"]) if name in found.scores
    ]


def _risk(found: Assessment) -> Figure:
    series = []
    for name in _shown(found):
        coverage, accuracy, _ = risk_coverage(found.scores[name], found.correct)
        kept = coverage * len(found.correct) >= _FEWEST_ANSWERS - 0.5
        series.append(Series.of(name, coverage[kept], 1 - accuracy[kept], mark="points" if kept.sum() < 3 else None))
    coverage, accuracy, _ = risk_coverage(found.correct + np.linspace(0, 0.5, len(found.correct)), found.correct)
    return Figure(
        kind="line",
        title="Risk against coverage",
        series=[*series, Series.of("a perfect score", coverage, 1 - accuracy, mark="dashed", muted=True)],
        x_label="share of questions answered, surest first",
        y_label="share of those that are wrong",
        guides=[Guide(axis="x", value=float(found.answered.mean()), label="threshold")],
        caption="Lower is better. The model answers to the left of the threshold, and abstains to its right.",
    )


def _reliability(found: Assessment) -> Figure:
    series = []
    for name in _shown(found)[:2]:
        means, shares = zip(*reliability(found.scores[name], found.correct), strict=True)
        ends = {end: [getattr(each, end) for each in shares] for end in ("low", "high") if name == found.estimator}
        series.append(Series.of(name, means, [each.value for each in shares], mark="points", **ends))
    return Figure(
        kind="line",
        title="Calibration",
        series=[*series, Series.of("calibrated exactly", [0, 1], [0, 1], mark="dashed", muted=True)],
        x_label="mean score in a bin",
        y_label="accuracy",
        caption="Points below the diagonal are overconfident. Long whiskers mark bins with few questions.",
    )


def _spread(found: Assessment) -> Figure:
    edges, scores = np.linspace(0, 1, 2 * BINS + 1), found.scores[found.estimator]
    parts = {"right": scores[found.correct], "wrong": scores[~found.correct]}
    return Figure(
        kind="histogram",
        title="The scores of right and wrong answers",
        series=[Series.of(label, edges, np.histogram(each, edges)[0]) for label, each in parts.items()],
        x_label=name_of(found.estimator, found),
        y_label="questions",
        caption="Wrong answers on the right are illusions of knowing; right ones on the left are omissions.",
    )
