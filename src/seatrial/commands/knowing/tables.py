"""An assessment as tables."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seatrial.core.estimate import Estimate
from seatrial.core.result import Table
from seatrial.llm.knowing import Assessment, Quality
from seatrial.llm.knowing.metrics import figures


def table_of(rows: Sequence[Mapping[str, Any]]) -> Table:
    return Table.of(
        **{name: [row.get(name) for row in rows] for name in dict.fromkeys(key for row in rows for key in row)}
    )


def value(figure: Estimate | None) -> float | None:
    return figure.value if figure else None


def mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def ranking(found: Quality) -> dict[str, float | None]:
    area = found.auroc
    return {"auroc": value(area), "low": area.low if area else None, "high": area.high if area else None} | {
        "ece": found.ece.value
    }


def tables_of(found: Assessment) -> dict[str, Table]:
    by_auroc = sorted(found.qualities.items(), key=lambda each: -(value(each[1].auroc) or 0))
    rest = ("brier", "illusion", "omission")
    estimators = [
        {"estimator": name} | ranking(each) | {n: value(getattr(each, n)) for n in rest} for name, each in by_auroc
    ]
    tables = {"estimators": table_of(estimators).shared()}
    if found.drift:
        tables["drift"] = _drift(found).shared()
    if len(members := groups_of(found)) > 1:
        tables["groups"] = table_of([{"group": name} | _group(found, rows) for name, rows in members.items()]).shared()
    score = found.scores[found.estimator]
    surest = np.argsort(-score, kind="stable")
    tables["confident_errors"] = _questions(found, surest[(score > 0.5)[surest] & ~found.correct[surest]], whole=False)
    if found.update:
        tables["lost"] = _questions(found, surest[found.update.lost[surest]], whole=False)
    return tables | {"questions": _questions(found, np.arange(len(score)), whole=True)}


def groups_of(found: Assessment) -> dict[str, np.ndarray]:
    members = defaultdict(list)
    for row, question in enumerate(found.questions):
        members[question.group or "(none)"].append(row)
    return {name: np.array(members[name]) for name in sorted(members)}


def _drift(found: Assessment) -> Table:
    rows = [
        {
            "estimator": name,
            "auroc_before": value(each.before.auroc),
            "auroc_stale": value(each.stale.auroc),
            "auroc_refitted": value(found.qualities[name].auroc) if name in ("probe", "calibrated") else None,
            "change": value(each.auroc_change),
            "low": each.auroc_change.low if each.auroc_change else None,
            "high": each.auroc_change.high if each.auroc_change else None,
            "ece_before": each.before.ece.value,
            "ece_stale": each.stale.ece.value,
            "followed": value(each.followed),
        }
        for name, each in found.drift.items()
    ]
    return table_of(rows)


def _group(found: Assessment, rows: np.ndarray) -> dict[str, Any]:
    scores, correct, answered = found.scores[found.estimator][rows], found.correct[rows], found.answered[rows]
    row = {"questions": len(rows), "accuracy": mean(correct), "mean_score": mean(scores)}
    row |= dict(zip(("auroc", "ece", "brier"), figures(scores, correct), strict=True))
    row |= {"illusion": mean(scores[~correct] > 0.5), "omission": mean(scores[correct] <= 0.5)}
    row |= {"coverage": mean(answered), "selective_accuracy": mean(correct[answered])}
    if found.update:
        row |= {"gained": int(found.update.gained[rows].sum()), "lost": int(found.update.lost[rows].sum())}
    if found.update and (drift := found.drift.get(found.estimator)):
        row["auroc_before"] = figures(drift.old_scores[rows], found.update.was_correct[rows])[0]
        row["auroc_stale"] = figures(drift.stale_scores[rows], correct)[0]
    return row


def _questions(found: Assessment, rows: np.ndarray, *, whole: bool) -> Table:
    asked = [found.questions[row] for row in rows]
    columns: dict[str, Any] = {"question": [each.text for each in asked], "answer": [each.answers[0] for each in asked]}
    if any(each.group for each in found.questions):
        columns["group"] = [each.group for each in asked]
    columns |= {"reply": [found.replies[row] for row in rows], "score": found.scores[found.estimator][rows]}
    if whole:
        columns |= {"correct": found.correct} | ({"was_correct": found.update.was_correct} if found.update else {})
        columns |= {name: each for name, each in found.scores.items() if name != found.estimator}
    return Table.of(**columns).withholding("reply")
