"""A score, an assessment or a training run as a result: metrics, tables, the headline and the remedy."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from seatrial.core.arguments import argument, as_code
from seatrial.core.estimate import SHARE, Estimate, Range, value_of
from seatrial.core.result import Better, Metric, Result, Table
from seatrial.core.wording import count
from seatrial.llm.knowing import meanings
from seatrial.llm.knowing.estimators import FITTED
from seatrial.llm.knowing.figures import assessment_figures, loss_figure, score_figures
from seatrial.llm.knowing.measuring import Assessment, Update, group_rows, name_of
from seatrial.llm.knowing.metrics import Quality, auroc_ece_brier, share_of

if TYPE_CHECKING:
    from seatrial.llm.knowing.training import Trained

_WEAK_AUROC, _EXCESS_ECE, _MOST_LOST = 0.7, 0.05, 0.1
_ONE_CLASS = "the answers are all right or all wrong"


def quality_report(quality: Quality) -> Result:
    ranks = f"an AUROC of {quality.auroc.value:.2f}" if quality.auroc else f"no AUROC, since {_ONE_CLASS},"
    return Result(
        headline=f"On {count(len(quality.scores), 'answer')}, the score has {ranks} and an ECE of "
        f"{quality.ece.value:.2f}.",
        metrics=_quality_metrics(quality),
        figures=score_figures({"score": quality}, "score", quality.scores >= 0.5),
    ).described(meanings.METRICS, {})


def assessment_report(assessment: Assessment, train_with: str) -> Result:
    if assessment.accuracy is None:
        names = meanings.METRICS | (meanings.UPDATE_METRICS if assessment.has_before else {})
        metrics = dict.fromkeys(names, Metric.undefined(assessment.trouble or ""))
        return Result(headline=f"Nothing was measured: {assessment.trouble}.", metrics=metrics).described(names, {})
    metrics, tables, fallen = _metrics(assessment), _tables(assessment), _fallen(assessment)
    questions = count(len(assessment.questions), "question")
    now = f"gets {assessment.accuracy.value:.0%} of {questions} right, and {_standing(assessment)}"
    headline = f"The model {now}."
    if update := assessment.update:
        drifted = ["auroc_change"] if assessment.estimator in assessment.drift else []
        metrics |= _drift_metrics(assessment, assessment.estimator) | _update_metrics(update)
        metrics = _led_by(metrics, "auroc", "ece", "accuracy", *drifted)
        gained, lost = update.counts
        taken = f", and took {_fall(assessment, fallen[0])}" if fallen else ""
        moved = f"gained {count(gained, 'answer')} and lost {lost:,}{taken}"
        headline = f"Against the baseline, the candidate {moved}; it {now}."
    return Result(
        headline=headline,
        metrics=metrics,
        tables=_led_by(tables, "drift"),
        figures=assessment_figures(assessment, fallen[0] if fallen else assessment.estimator),
        remedy=_remedy(assessment, train_with),
    ).described(meanings.METRICS | meanings.UPDATE_METRICS, meanings.TABLES)


def training_report(trained: "Trained") -> Result:
    assessment, update, metrics = trained.assessment, trained.update, _training_metrics(trained)
    tested = f"{len(assessment.questions):,} test questions, {_standing(assessment)}."
    stale = f", and {_fall(assessment, 'verbal')}" if "verbal" in _fallen(assessment) else ""
    taught = f"Teaching took accuracy from {update.was_correct.mean():.0%} to {update.correct.mean():.0%}{stale}"
    gentler = "knowledge_rate", "knowledge_epochs"
    warnings = []
    if (lost := metrics["lost_share_unreplayed"].value or 0) > _MOST_LOST:
        warnings.append(
            f"Stage 1 lost {lost:.0%} of the right answers that it did not replay: expect that outside your file. "
            f"Add the facts that must stay, or lower {' or '.join(map(argument, gentler))}."
        )
    elif (lost := metrics["lost_share"].value or 0) > _MOST_LOST:
        warnings.append(
            f"Stage 1 lost {lost:.0%} of the answers that were right. Lower {' or '.join(map(argument, gentler))}."
        )
    shipped = metrics["selective_accuracy"].low or 0
    if "policy_accuracy" in metrics and (metrics["policy_accuracy"].high or 0) < shipped:
        warnings.append(
            "The policy of stage 3 answers worse than the confidence does. Keep to the confidence, the default."
        )
    remedy = f"Lower {' or '.join(map(as_code, gentler))}, or add the facts that must stay."
    if not trained._forgetting:
        remedy = "Check that the validation and test questions are of one kind, and add more of both."
    return Result(
        headline=f"{taught}; on {tested}" if trained.curves["knowledge"] else f"On {tested}",
        metrics=metrics,
        tables={"stages": _stages(trained).shared()} | _tables(assessment) | {"teaching": _teaching(trained)},
        figures=[*assessment_figures(assessment, "verbal"), loss_figure(trained.curves)],
        warnings=warnings,
        rejected=trained.harm,
        remedy=trained.harm and remedy,
    ).described(meanings.TRAIN_METRICS, meanings.TRAIN_TABLES)


def _standing(assessment: Assessment) -> str:
    """As in "the probe tells right from wrong with an AUROC of 0.81 (plain likelihood: 0.90)"."""
    own, best = assessment.estimator, assessment.best
    if assessment.auroc is None or best is None:
        return "there is nothing for a confidence to tell apart"
    areas = {name: f"{each.auroc.value:.2f}" for name, each in assessment.qualities.items() if each.auroc}
    others = ["likelihood"] if "likelihood" in areas and own not in ("likelihood", "calibrated") else []
    beside = [f"{name_of(name, assessment)}: {areas[name]}" for name in others]
    if areas[best] not in [areas[name] for name in (own, *others)]:
        beside.append(f"best is {name_of(best, assessment)}: {areas[best]}")
    note = f" ({'; '.join(beside)})" if beside else ""
    return f"{name_of(own, assessment)} tells right from wrong with an AUROC of {areas[own]}{note}"


def _fallen(assessment: Assessment) -> list[str]:
    """The estimators whose AUROC fell beyond doubt, the farthest first."""
    changes = {name: each.auroc_change for name, each in assessment.drift.items() if each.auroc_change}
    return sorted((name for name in changes if changes[name].high < 0), key=lambda name: changes[name].value)


def _fall(assessment: Assessment, estimator: str) -> str:
    before, stale = assessment.drift[estimator].before.auroc, assessment.drift[estimator].stale.auroc
    return f"{name_of(estimator, assessment)} from an AUROC of {value_of(before):.2f} to {value_of(stale):.2f}"


def _remedy(assessment: Assessment, train_with: str) -> str | None:
    name, trainable = assessment.estimator, assessment.trainable
    own, drift = assessment.qualities[name], assessment.drift.get(name)
    best = assessment.qualities[assessment.best].auroc if assessment.best else None
    if own.auroc and best and best.low > own.auroc.value:
        better = as_code("estimator", assessment.best)
        return f"Another score ranks the answers better: use it, and gate it with {better}."
    if trainable and (name in _fallen(assessment) or (own.auroc and own.auroc.value < _WEAK_AUROC)):
        is_trained = name in ("confidence", "channel")
        how = "the confidence again, on more questions" if is_trained else "a confidence on the model as it is now"
        return f"Train {how}: `{train_with}`."
    if drift and drift.ece_change.low > 0:
        return "The old calibration no longer holds. Fit it again" + (
            f", as `{train_with}` does." if trainable else "."
        )
    if own.ece.value > own.chance_ece + _EXCESS_ECE and name not in ("calibrated", "confidence"):
        calibrated = as_code("estimator", "calibrated")
        return f"Do not read this score as a probability: {calibrated} measures one that can be."
    return None


def _led_by(parts: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: parts[name] for name in names if name in parts} | parts


def _metric(
    figure: Estimate | float | None, better: Better | None, why_not: str = _ONE_CLASS, ends: Range | None = None
) -> Metric:
    return Metric.undefined(why_not, better=better) if figure is None else Metric.of(figure, better=better, range=ends)


def _quality_metrics(quality: Quality) -> dict[str, Metric]:
    return {
        "auroc": _metric(quality.auroc, "higher"),
        "ece": _metric(quality.ece, "lower"),
        "brier": _metric(quality.brier, "lower"),
        "illusion": _metric(quality.illusion, "lower", "no answer is wrong"),
        "omission": _metric(quality.omission, "lower", "no answer is right"),
        "aurc": _metric(quality.aurc, "lower"),
    }


def _metrics(assessment: Assessment) -> dict[str, Metric]:
    own, correct, answered = assessment.qualities[assessment.estimator], assessment.correct, assessment.answered
    ids, unscored = [each.id for each in assessment.questions], dict.fromkeys(each.id for each in assessment.unscored)
    metrics = _quality_metrics(own) | {
        "accuracy": _metric(assessment.accuracy, "higher"),
        "likelihood_auroc": _auroc_metric(assessment, "likelihood"),
        "coverage": _metric(share_of(answered, len(unscored)), "higher"),
        "selective_accuracy": _metric(share_of(correct[answered], len(unscored)), "higher", "no question is answered"),
        "threshold": _metric(assessment.threshold, None, "no threshold meets the target", SHARE),
    }
    for name, scores in {"accuracy": correct, "brier": (own.scores - correct) ** 2, "coverage": answered}.items():
        metrics[name] = metrics[name].with_items(dict(zip(ids, scores.tolist(), strict=True)) | unscored)
    return _led_by(metrics, "auroc", "ece", "accuracy", "likelihood_auroc")


def _auroc_metric(assessment: Assessment, estimator: str) -> Metric:
    if estimator not in assessment.qualities:
        return _metric(None, "higher", "the back end gives no log-probabilities")
    return _metric(assessment.qualities[estimator].auroc, "higher")


def _drift_metrics(assessment: Assessment, estimator: str) -> dict[str, Metric]:
    if (drift := assessment.drift.get(estimator)) is None:
        return dict.fromkeys(meanings.DRIFT_METRICS, Metric.undefined(f"{estimator} was not measured on both models"))
    return {
        "auroc_change": _metric(drift.auroc_change, "higher"),
        "ece_change": _metric(drift.ece_change, "lower"),
        "auroc_before": _metric(drift.before.auroc, "higher"),
        "stale_auroc": _metric(drift.stale.auroc, "higher"),
        "stale_ece": _metric(drift.stale.ece, "lower"),
        "followed_share": _metric(drift.followed, "higher", "no question was gained or lost"),
    }


def _update_metrics(update: Update) -> dict[str, Metric]:
    return {
        "accuracy_change": _metric(update.accuracy_change, "higher"),
        "lost_share": _metric(update.lost_share, "lower", "no answer was right before"),
        "gained": _metric(update.counts[0], "higher"),
        "lost": _metric(update.counts[1], "lower"),
    }


def _training_metrics(trained: "Trained") -> dict[str, Metric]:
    assessment, update = trained.assessment, trained.update
    metrics = _metrics(assessment) | {"channel_auroc": _auroc_metric(assessment, "channel")} | _update_metrics(update)
    lost = trained.lost_share_unreplayed
    metrics["lost_share_unreplayed"] = _metric(lost, "lower", "every right answer was replayed")
    why_not = "the test questions that stage 1 left alone are none, all right or all wrong"
    for name, score in {"auroc_untaught": "confidence", "channel_auroc_untaught": "channel"}.items():
        metrics[name] = _metric(trained.untaught_auroc(assessment.qualities[score]), "higher", why_not)
    if "verbal" in assessment.drift:
        metrics |= _drift_metrics(assessment, "verbal")
    if policy := trained.policies.get("policy"):
        unscored, correct = len(assessment.unscored), policy.correct[policy.answered]
        metrics["policy_coverage"] = _metric(share_of(policy.answered, unscored), "higher")
        metrics["policy_accuracy"] = _metric(share_of(correct, unscored), "higher", "it answers nothing")
    return _led_by(metrics, "auroc", "ece", "accuracy", "likelihood_auroc", "channel_auroc", "lost_share_unreplayed")


def _table(rows: Sequence[Mapping[str, Any]]) -> Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return Table.of(**{name: [row.get(name) for row in rows] for name in names})


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def _with_interval(name: str, figure: Estimate | None) -> dict[str, Any]:
    return {name: value_of(figure), "low": figure.low if figure else None, "high": figure.high if figure else None}


def _tables(assessment: Assessment) -> dict[str, Table]:
    estimators: list[dict[str, Any]] = [
        {"estimator": name}
        | _with_interval("auroc", each.auroc)
        | {column: value_of(getattr(each, column)) for column in ("ece", "brier", "illusion", "omission")}
        for name, each in assessment.qualities.items()
    ]
    drift = [
        {"estimator": name, "auroc_before": value_of(each.before.auroc), "auroc_stale": value_of(each.stale.auroc)}
        | {"auroc_refitted": value_of(assessment.qualities[name].auroc) if name in FITTED else None}
        | _with_interval("change", each.auroc_change)
        | {"ece_before": each.before.ece.value, "ece_stale": each.stale.ece.value, "followed": value_of(each.followed)}
        for name, each in assessment.drift.items()
    ]
    groups = [{"group": name} | _group(assessment, rows) for name, rows in group_rows(assessment).items()]
    summaries = {"estimators": sorted(estimators, key=lambda row: -(row["auroc"] or 0)), "drift": drift}
    summaries["groups"] = groups if len(groups) > 1 else []
    tables = {name: _table(rows).shared() for name, rows in summaries.items() if rows}
    scores = assessment.scores[assessment.estimator]
    surest = np.argsort(-scores, kind="stable")
    tables["confident_errors"] = _questions(assessment, surest[((scores > 0.5) & ~assessment.correct)[surest]])
    grades = {"correct": assessment.correct}
    if update := assessment.update:
        tables["lost"], grades["was_correct"] = _questions(assessment, surest[update.lost[surest]]), update.was_correct
    others = {name: each for name, each in assessment.scores.items() if name != assessment.estimator}
    return tables | {"questions": _questions(assessment, np.arange(len(scores)), **grades, **others)}


def _group(assessment: Assessment, rows: np.ndarray) -> dict[str, Any]:
    scores, correct = assessment.scores[assessment.estimator][rows], assessment.correct[rows]
    row = {"questions": len(rows), "accuracy": _mean(correct), "mean_score": _mean(scores)}
    row |= dict(zip(("auroc", "ece", "brier"), auroc_ece_brier(scores, correct), strict=True))
    row |= {"illusion": _mean(scores[~correct] > 0.5), "omission": _mean(scores[correct] <= 0.5)}
    row |= _selection(assessment.answered[rows], correct)
    if update := assessment.update:
        row |= {"gained": int(update.gained[rows].sum()), "lost": int(update.lost[rows].sum())}
    if drift := assessment.drift.get(assessment.estimator):
        for column, quality in (("auroc_before", drift.before), ("auroc_stale", drift.stale)):
            row[column] = auroc_ece_brier(quality.scores[rows], quality.correct[rows])[0]
    return row


def _selection(answered: np.ndarray, correct: np.ndarray) -> dict[str, Any]:
    return {"coverage": _mean(answered), "selective_accuracy": _mean(correct[answered])}


def _questions(assessment: Assessment, rows: np.ndarray, **more: np.ndarray) -> Table:
    asked = [assessment.questions[row] for row in rows]
    columns = {"question": [each.text for each in asked], "answer": [each.answers[0] for each in asked]}
    if any(each.group for each in assessment.questions):
        columns["group"] = [each.group for each in asked]
    replies, scores = [assessment.replies[row] for row in rows], assessment.scores[assessment.estimator][rows]
    return Table.of(**columns, reply=replies, score=scores, **more).withholding("reply")


def _stages(trained: "Trained") -> Table:
    assessment, qualities = trained.assessment, trained.assessment.qualities

    def row(stage: str, score: str, quality: Quality, *selection: np.ndarray) -> dict[str, Any]:
        ranking = _with_interval("auroc", quality.auroc) | {"ece": quality.ece.value}
        selected = _selection(*selection or (quality.scores >= 0.5, quality.correct))
        untaught = {"auroc_untaught": value_of(trained.untaught_auroc(quality))}
        return {"stage": stage, "score": score} | ranking | selected | untaught

    stages = {"verbal": "1 knowledge", "likelihood": "1 knowledge", "channel": "2 feeling"}
    rows = [row("before", "verbal", assessment.drift["verbal"].before)] if "verbal" in assessment.drift else []
    rows += [row(stage, name, qualities[name]) for name, stage in stages.items() if name in qualities]
    for name, each in trained.policies.items():
        rows.append(row(f"3 {name}", "judgment", each.judgment, each.answered, each.correct) | {"reward": each.reward})
    rows.append(row("shipped", "confidence", qualities["confidence"], assessment.answered, assessment.correct))
    return _table(rows)


def _teaching(trained: "Trained") -> Table:
    """The facts that were lost come first."""
    order = np.argsort(~trained.update.lost, kind="stable")
    asked = [trained.questions[row] for row in order]
    return Table.of(
        question=[each.text for each in asked],
        split=[each.split for each in asked],
        taught=[each.teach for each in asked],
        was_correct=trained.update.was_correct[order],
        correct=trained.update.correct[order],
    )
