"""A limit, a run or a whole study as a result: its sentence, metrics, tables and remedy."""

import math

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.errors import clipped, listing
from seatrial.core.estimate import SHARE, Estimate, Range
from seatrial.core.intervals import share_interval
from seatrial.core.result import ORDER_UNKNOWN, Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.models.margin.descent import LEVELS, Descent, Milestone
from seatrial.models.margin.figures_report import figures
from seatrial.models.margin.limit import MaxMargin, Score
from seatrial.models.margin.meanings import METRICS, TABLES
from seatrial.models.margin.study import FROM_YOURS, INTERCEPT, MarginStudy

ALIGNED = 0.99
_COSINE = (-1.0, 1.0)
_LABELLED_ROWS = ("conflict", "support", "separable")
_CHECK_LABELS = "Check the labels of the rows in `conflict`. If they are right, add features or train with a penalty."


def of_limit(limit: MaxMargin) -> Result:
    return of_study(MarginStudy(limit, {}), ORDER_UNKNOWN)


def of_descent(run: Descent) -> Result:
    result = of_study(MarginStudy(run.limit, {"descent" if run.scheme == "plain" else run.scheme: run}), ORDER_UNKNOWN)
    return result.described({name: about.replace("plain", run.scheme) for name, about in METRICS.items()}, TABLES)


def of_study(study: MarginStudy, test_order: str) -> Result:
    """The metrics and figures of one run are those of the first."""
    run = next(iter(study.runs.values()), None)
    metrics = _metrics(study, run, test_order)
    return Result(
        headline=_headline(study, run),
        metrics=metrics,
        tables={
            name: table if name in _LABELLED_ROWS else table.shared()
            for name, table in _tables(study, run).items()
            if table.rows
        },
        figures=figures(study, run) if run and study.limit.direction.any() else [],
        warnings=_cautions(study),
        remedy=_CHECK_LABELS if study.limit.separability != "complete" else _remedy(study, metrics) if run else None,
    ).described(METRICS, TABLES)


def _steps(milestone: Milestone) -> float | None:
    """A forecast is rounded, so that it does not pass for a count."""
    if milestone.steps is None:
        return None
    return milestone.steps if milestone.observed else float(f"{math.ceil(milestone.steps):.3g}")


def _last(run: Descent) -> int:
    return int(run.observed.sum()) - 1


def _cosine(value: float) -> str:
    return f"{value:.3f}" if value < 0.9995 else f"{value:.6f}".rstrip("0").rstrip(".")


def _headline(study: MarginStudy, run: Descent | None) -> str:
    limit = study.limit
    positive, others = f'"{clipped(str(limit.positive), 30)}"', set(limit._labels.tolist()) - {limit.positive}
    if len(others) == 1:
        pair = f'{positive} and "{clipped(str(others.pop()), 30)}"'
    else:
        pair = f"{positive}{' (the hardest class)' if len(study.ranking) > 1 else ''} and the rest"
    if limit.separability == "complete":
        finding, goal = (
            f"{pair} are separable by a margin of {number(limit.margin.value, 3)}",
            "the max-margin direction",
        )
    else:
        proof = f"{count(len(limit.conflict), 'row')} {'proves' if len(limit.conflict) == 1 else 'prove'}"
        finding, goal = f"{pair} are not separable, as {proof}", "the loss's finite minimiser"
        if limit.separability == "partial":
            finding += f", though {count(len(limit.separable_rows), 'row')} can be split off"
            goal = "the direction that does so"
    if not limit.direction.any():
        return f"{finding}; the two have the same sum, so gradient descent never moves."
    if run is None:
        return f"{finding}."
    if study.scores:
        if not study.scores[-1].norm:
            return f"{finding}; your weights are all zero."
        state = f"your weights have a cosine of {_cosine(study.scores[-1].alignment)} with {goal}"
        outlook = _outlook(study.runs.get(FROM_YOURS), "descent from them ", study.scores[-1].alignment)
        return f"{finding}; {state}{outlook}."
    alignment, steps = run.alignment[_last(run)], count(int(run.steps[_last(run)]), "step")
    who = "gradient" if run.scheme == "plain" else run.scheme
    state = f"after {steps} {who} descent has a cosine of {_cosine(alignment)} with {goal}"
    return f"{finding}; {state}{_outlook(run, '', alignment)}."


def _outlook(run: Descent | None, who: str, alignment: float) -> str:
    level = next((level for level in (ALIGNED, LEVELS[-1]) if alignment < level), None)
    if run is None or level is None:
        return ""
    if (steps := _steps(run.milestones[level])) is None:
        return f", and {who}does not reach {level} in {number(run.steps[-1], 1)} steps"
    about = "" if run.milestones[level].observed else "about "
    return f", and {who}needs {about}{number(steps, 3)} step{'s' * (steps != 1)} for {level}"


def _metrics(study: MarginStudy, run: Descent | None, test_order: str) -> dict[str, Metric]:
    limit, overlap = study.limit, "the classes are not separable"
    metrics = {"max_margin": Metric.of(limit.margin, better="higher")}
    share = Estimate.exact(len(limit.separable_rows) / len(limit._labels))
    separable = {"separable_share": Metric.of(share, better="higher", range=SHARE)}
    if run is None:
        return metrics | separable
    last = _last(run)

    def higher(value: float, reason: str, ends: Range | None = None) -> Metric:
        return (
            Metric.of(value, better="higher", range=ends)
            if np.isfinite(value)
            else Metric.undefined(reason, better="higher")
        )

    def steps(name: str, level: float = ALIGNED) -> Metric:
        if name not in study.runs or level not in study.runs[name].milestones or not limit.direction.any():
            return Metric.undefined(
                overlap if name == "momentum" and limit.separability == "none" else "there is no such run",
                better="lower",
            )
        if (value := _steps(study.runs[name].milestones[level])) is None:
            return Metric.undefined(f"not within {number(study.runs[name].steps[-1], 3)} steps", better="lower")
        return Metric.of(value, better="lower")

    if study.scores:
        score, zero = study.scores[-1], "the weights or their limit are zero"
        metrics["weights_alignment"] = higher(score.alignment, zero, _COSINE)
        metrics["weights_margin_share"] = higher(score.margin_share, zero if limit.margin.value else overlap)
        metrics["weights_steps_to_align"] = steps(FROM_YOURS)
        metrics["weights_equivalent_steps"] = steps("descent", score.alignment).model_copy(update={"better": "higher"})
    metrics |= {
        "alignment": higher(run.alignment[last], "descent never leaves zero", _COSINE),
        "margin_share": higher(run.margin[last] / (limit.margin.value or np.nan), overlap),
        "steps_to_align": steps(next(iter(study.runs))),
        "momentum_steps": steps("momentum"),
    } | separable
    if study._test is not None:
        # Rows on a partial limit's boundary are decided by the finite part of the weights, which the run's end has.
        end = (run.coef[-1], run.intercept[-1]) if limit.separability == "partial" else (limit.coef, limit.intercept)
        judged = {"test_error": (run.coef[last], run.intercept[last]), "limit_test_error": end}
        if study.checkpoints:
            judged["weights_test_error"] = study.checkpoints.weights[-1, :-1], study.checkpoints.weights[-1, -1]
        for name, weights in judged.items():
            wrong = study._test_errors(*weights)
            error = share_interval(int(wrong.sum()), len(wrong))
            metrics[name] = Metric.of(error, better="lower", items=dict(enumerate(wrong)), order=test_order)
    return metrics


def _milestones(study: MarginStudy) -> Table:
    rows = []
    for name, run in study.runs.items():
        goals = {f"cosine {level}": run.milestones[level] for level in LEVELS}
        if study.limit.separability == "complete":
            goals["no errors"] = run.no_errors
        for goal, milestone in goals.items():
            missed = f"not within {number(run.steps[-1], 3)}"
            how = "observed" if milestone.observed else missed if milestone.steps is None else "forecast"
            rows.append([name, goal, _steps(milestone), how])
    return Table(columns=["scheme", "goal", "steps", "source"], rows=rows)


def _tables(study: MarginStudy, run: Descent | None) -> dict[str, Table]:
    limit, labels = study.limit, study.limit._labels
    split_off = limit.separable_rows if limit.separability == "partial" else limit.separable_rows[:0]
    tables = {
        "conflict": Table.of(row=limit.conflict, label=labels[limit.conflict], weight=limit.conflict_weights),
        "milestones": _milestones(study),
        "support": Table.of(row=limit.support, label=labels[limit.support], weight=limit.support_weights),
        "separable": Table.of(row=split_off, label=labels[split_off]),
        "classifier": Table.of(name=[*limit._names, INTERCEPT], weight=[*limit.coef, limit.intercept]),
    }
    if len(study.ranking) > 1:
        tables["classes"] = Table(
            columns=["label", "max_margin", "separable_rows"], rows=list(map(list, study.ranking))
        )
    if study.unseen is not None and len(study.unseen):
        tables["unseen"] = Table.of(**dict(study.unseen.items()))
    if study.checkpoints:
        steps = study.checkpoints.steps
        parts = {part: [getattr(score, part) for score in study.scores] for part in Score.__slots__}
        tables["checkpoints"] = Table.of(step=range(len(study.scores)) if steps is None else steps, **parts)
    kept = ("observed", "alignment", "margin", "loss", "error", "norm", "radial", "turning", "alignment_rate")
    return tables | ({"path": Table.of(step=run.steps, **{name: getattr(run, name) for name in kept})} if run else {})


def _cautions(study: MarginStudy) -> list[str]:
    limit, cautions = study.limit, []
    if limit.separability == "partial":
        used = [limit._names[column] for column in np.flatnonzero(limit.coef)]
        cautions.append(
            f"Without a penalty the weights of {listing(used, 6)} grow for ever, to fit "
            f"{count(len(limit.separable_rows), 'row')}. The limit leaves all other rows on its boundary, so it is no "
            "classifier by itself."
        )
    if study.scores and study.scores[-1].error > 0.5:
        cautions.append(
            f'Your weights put most rows wrong. They should score "{limit.positive}" above 0: '
            f"see {argument('positive')}."
        )
    return cautions


def _remedy(study: MarginStudy, metrics: dict[str, Metric]) -> str | None:
    own = "weights_" if study.scores else ""
    if (metrics[f"{own}alignment"].value or 0) >= ALIGNED and (metrics[f"{own}margin_share"].value or 0) >= 0.9:
        return None
    steps = metrics["momentum_steps"].value
    faster = f", or train with momentum, which reaches a cosine of {ALIGNED} in {steps:,.0f} steps" if steps else ""
    remedy = f"For the full margin, take the exact weights from the `classifier` table{faster}."
    if study._test is not None:
        now, then = (metrics[f"{prefix}test_error"].estimate().value for prefix in (own, "limit_"))
        if then >= now:
            remedy += f" The held-out rows show no gain from it: their error is {now:.1%} now and {then:.1%} then."
    return remedy
