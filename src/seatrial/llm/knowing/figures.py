"""An assessment as pictures."""

from collections.abc import Mapping, Sequence

import numpy as np

from seatrial.core.figures import Figure, Guide, Series
from seatrial.llm.knowing.estimators import FITTED
from seatrial.llm.knowing.measuring import Assessment, Update, group_rows, name_of
from seatrial.llm.knowing.metrics import BINS, Quality, reliability, risk_coverage

_MOST_GROUPS = 12
_FEWEST_ANSWERS = 5
"""The risk of fewer is noise, and would set the scale of the whole figure."""


def assessment_figures(assessment: Assessment, watched: str) -> list[Figure]:
    """`watched` is the estimator whose drift is shown by group."""
    figures, qualities = [_aurocs(assessment)] if assessment.auroc else [], assessment.qualities
    if assessment.update and watched in assessment.drift:
        figures.append(_drift_by_group(assessment, assessment.update, watched))
    names = (assessment.estimator, "likelihood", "channel", "verbal")
    shown = {name: qualities[name] for name in names if name in qualities}
    return figures + score_figures(shown, name_of(assessment.estimator, assessment), assessment.answered)


def score_figures(qualities: Mapping[str, Quality], label: str, answered: np.ndarray) -> list[Figure]:
    """Of the first score, which `label` names, with the others beside it."""
    main, risks, calibrations = next(iter(qualities.values())), [], []
    for name, quality in qualities.items():
        coverage, accuracy, _ = risk_coverage(quality.scores, quality.correct)
        kept = coverage * len(answered) >= _FEWEST_ANSWERS - 0.5
        risks.append(Series.of(name, coverage[kept], 1 - accuracy[kept], mark="points" if kept.sum() < 3 else None))
        bins = Series.of_estimates(name, *reliability(quality.scores, quality.correct), mark="points")
        calibrations.append(bins if quality is main else bins.model_copy(update={"low": None, "high": None}))
    coverage, accuracy, _ = risk_coverage(main.correct + np.linspace(0, 0.5, len(answered)), main.correct)
    edges, by_grade = np.linspace(0, 1, 2 * BINS + 1), {"right": main.correct, "wrong": ~main.correct}
    return [
        Figure(
            kind="line",
            title="Risk against coverage",
            series=[*risks, Series.of("a perfect score", coverage, 1 - accuracy, mark="dashed", muted=True)],
            x_label="share of questions answered, surest first",
            y_label="share of those that are wrong",
            guides=[Guide(axis="x", value=float(answered.mean()), label="threshold")],
            caption="Lower is better. The model answers to the left of the threshold, and abstains to its right.",
        ),
        Figure(
            kind="line",
            title="Calibration",
            series=[*calibrations[:2], Series.of("calibrated exactly", [0, 1], [0, 1], mark="dashed", muted=True)],
            x_label="mean score in a bin",
            y_label="accuracy",
            caption="Points below the diagonal are overconfident. Long whiskers mark bins with few questions.",
        ),
        Figure(
            kind="histogram",
            title="The scores of right and wrong answers",
            series=[
                Series.of(name, edges, np.histogram(main.scores[rows], edges)[0]) for name, rows in by_grade.items()
            ],
            x_label=label,
            y_label="questions",
            caption="Wrong answers on the right are illusions of knowing; right ones on the left are omissions.",
        ),
    ]


def loss_figure(curves: Mapping[str, Sequence[float]]) -> Figure:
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


def _aurocs(assessment: Assessment) -> Figure:
    now, drift = assessment.qualities, assessment.drift

    def bars(label: str, qualities: Mapping[str, Quality]) -> Series:
        areas = [qualities[name].auroc if name in qualities else None for name in now]
        return Series.of_estimates(label, list(now), areas)

    stages = {
        "baseline": {name: each.before for name, each in drift.items()},
        "candidate, unchanged": {name: each.stale for name, each in drift.items()},
        "candidate, fitted anew": {name: each for name, each in now.items() if name in FITTED or name not in drift},
    }
    return Figure(
        kind="bar",
        title="How well each score tells right from wrong",
        series=[bars(*each) for each in stages.items()] if drift else [bars("", now)],
        y_label="AUROC",
        guides=[Guide(axis="y", value=0.5, label="chance")],
        caption="With 95% intervals. 1 puts every right answer above every wrong one.",
    )


def _drift_by_group(assessment: Assessment, update: Update, estimator: str) -> Figure:
    drift, groups = assessment.drift[estimator], group_rows(assessment)
    accuracy, score = update.correct - update.was_correct.astype(float), drift.stale.scores - drift.before.scores
    if len(groups) < 2:
        kinds = {"gained": update.gained, "lost": update.lost, "unchanged": accuracy == 0}
        groups = {name: np.flatnonzero(each) for name, each in kinds.items() if each.any()}
    names = sorted(groups, key=lambda name: -abs((accuracy - score)[groups[name]].sum()))[:_MOST_GROUPS]
    changes = {"accuracy": accuracy, f"mean score ({estimator})": score}
    return Figure(
        kind="bar",
        title="Where knowledge and self-assessment came apart",
        series=[Series.of(key, names, [each[groups[name]].mean() for name in names]) for key, each in changes.items()],
        y_label="candidate less baseline",
        caption=f"Where the two bars of a pair differ, {name_of(estimator, assessment)} did not follow the answers.",
    )
