"""A limit, a run or a whole study as a result: its sentence, metrics, tables, figures and remedy."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from seatrial.core.arguments import argument
from seatrial.core.errors import clipped, listing
from seatrial.core.estimate import SHARE, Estimate
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.intervals import share_interval
from seatrial.core.result import ORDER_UNKNOWN, Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.models.margin.descent import LEVELS, Descent, Milestone
from seatrial.models.margin.geometry import Floats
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
    figures = []
    if run and study.limit.direction.any():
        figures = [_alignment(study, run), _forecast(study, run), _margins(study), _flows(run), _errors(study, run)]
        figures.append(_checkpoints(study))
    return Result(
        headline=_headline(study, run),
        metrics=metrics,
        tables={
            name: table if name in _LABELLED_ROWS else table.shared()
            for name, table in _tables(study, run).items()
            if table.rows
        },
        figures=list(filter(None, figures)),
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
        finding = f"{pair} are separable by a margin of {number(limit.margin.value, 3)}"
        goal = "the max-margin direction"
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

    higher = partial(Metric.of, better="higher")

    def steps(name: str, level: float = ALIGNED) -> Metric:
        if name not in study.runs or level not in study.runs[name].milestones or not limit.direction.any():
            is_futile = name == "momentum" and limit.separability == "none"
            return Metric.undefined(overlap if is_futile else "there is no such run", better="lower")
        if (value := _steps(study.runs[name].milestones[level])) is None:
            return Metric.undefined(f"not within {number(study.runs[name].steps[-1], 3)} steps", better="lower")
        return Metric.of(value, better="lower")

    if study.scores:
        score, zero = study.scores[-1], "the weights or their limit are zero"
        metrics["weights_alignment"] = higher(score.alignment, reason=zero, range=_COSINE)
        metrics["weights_margin_share"] = higher(score.margin_share, reason=zero if limit.margin.value else overlap)
        metrics["weights_steps_to_align"] = steps(FROM_YOURS)
        metrics["weights_equivalent_steps"] = steps("descent", score.alignment).model_copy(update={"better": "higher"})
    metrics |= {
        "alignment": higher(run.alignment[last], reason="descent never leaves zero", range=_COSINE),
        "margin_share": higher(run.margin[last] / (limit.margin.value or np.nan), reason=overlap),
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
            wrong = study._test @ np.append(*weights) <= 0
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
    faster = (
        f", or train with momentum, which reaches a cosine of {ALIGNED} in {count(round(steps), 'step')}"
        if steps
        else ""
    )
    remedy = f"For the full margin, take the exact weights from the `classifier` table{faster}."
    if study._test is not None:
        now, then = (metrics[f"{prefix}test_error"].estimate().value for prefix in (own, "limit_"))
        if then >= now:
            remedy += f" The held-out rows show no gain from it: their error is {now:.1%} now and {then:.1%} then."
    return remedy


def _observed(study: MarginStudy, part: Callable[[Descent], Floats]) -> list[Series]:
    return [Series.of(name, run.steps[run.observed], part(run)[run.observed]) for name, run in study.runs.items()]


def _horizon(run: Descent) -> Floats:
    """Powers of ten, up to a little past the last milestone. The rest of the forecast is NaN."""
    powers, last = np.log10(run.steps), run.milestones[0.999].steps
    end = powers[-1] if last is None else max(1.25 * np.log10(max(last, 1)), 2 * powers[run.observed][-1], 3)
    return np.where(powers <= end, powers, np.nan)


def _alignment(study: MarginStudy, run: Descent) -> Figure:
    geometry, loss = study.limit._geometry, study.limit.loss if run.scheme == "plain" else "log-exponential"
    goal = "the loss's minimiser" if study.limit.separability == "none" else "the max-margin direction"
    return Figure(
        kind="line",
        title=f"Turning towards {goal}",
        series=_observed(study, lambda run: run.alignment),
        x_label="step",
        y_label="cosine",
        x_scale="log",
        caption=f"Measured on {'standardised' if geometry.scale else 'unscaled'} features, "
        f"{'with an intercept that counts in the norm' if geometry.intercept else 'without an intercept'}. Descent "
        f"follows the {loss} loss at a learning rate of {number(run.learning_rate, 3)}.",
    )


def _forecast(study: MarginStudy, run: Descent) -> Figure | None:
    name, run = (FROM_YOURS, study.runs[FROM_YOURS]) if FROM_YOURS in study.runs else ("descent", run)
    if run.observed.all():
        return None
    powers, gap = _horizon(run), np.maximum(1 - run.alignment, 1e-6)
    ahead = (run.steps >= run.steps[run.observed][-1]) & np.isfinite(powers)
    return Figure(
        kind="line",
        title="How long the rest would take",
        series=[
            Series.of(name, powers[run.observed], gap[run.observed]),
            Series.of("forecast", powers[ahead], gap[ahead], mark="dashed"),
        ],
        guides=[Guide(axis="y", value=1 - level, label=f"cosine {level}") for level in (0.99, 0.999)],
        x_label="steps, as a power of ten",
        y_label="1 - cosine",
        y_scale="log",
        caption="Lower is closer. Each unit to the right is ten times as much training.",
    )


def _margins(study: MarginStudy) -> Figure | None:
    if study.limit.separability != "complete":
        return None
    # The first steps can be thousands of margins short, and would flatten the part that matters.
    clipped = any(run.no_errors.observed for run in study.runs.values())
    series = _observed(study, lambda run: np.maximum(run.margin / study.limit.margin.value, -1 if clipped else -np.inf))
    floor = " Shares below -1 are drawn at -1." if clipped else ""
    return Figure(
        kind="line",
        title="The margin reached",
        series=series,
        guides=[Guide(axis="y", value=1, label="maximum")],
        x_label="step",
        y_label="share of the maximum margin",
        x_scale="log",
        caption=f"A high cosine can hide a poor margin. Below 0 a row is on the wrong side.{floor}",
    )


def _flows(run: Descent) -> Figure:
    flows = {"growth of the norm": run.radial, "turning (radians)": run.turning, "gain in cosine": run.alignment_rate}
    visible = {name: np.where(speed > 1e-14 * np.nanmax(speed), speed, np.nan) for name, speed in flows.items()}
    return Figure(
        kind="line",
        title="Radial and tangential flow of descent",
        series=[Series.of(name, run.steps[run.observed], speed[run.observed]) for name, speed in visible.items()],
        x_label="step",
        y_label="change in one step",
        x_scale="log",
        y_scale="log",
        caption="Turning is the sideways step over the norm, so it dies faster. Where a line breaks, the cosine falls.",
    )


def _errors(study: MarginStudy, run: Descent) -> Figure | None:
    if study._test is None:
        return None
    powers = _horizon(run)
    kept = np.flatnonzero(np.isfinite(powers))
    errors = [(study._test @ np.append(run.coef[index], run.intercept[index]) <= 0).mean() for index in kept]
    return Figure(
        kind="line",
        title="Would longer training help?",
        series=[
            Series.of("held out", powers[kept], errors),
            Series.of("training", powers[kept], run.error[kept], muted=True),
        ],
        guides=[Guide(axis="x", value=float(np.log10(run.steps[run.observed][-1])), label="forecast from here")],
        x_label="steps of descent, as a power of ten",
        y_label="error",
        caption="A wider margin on the training rows need not mean fewer errors on new ones.",
    )


def _checkpoints(study: MarginStudy) -> Figure | None:
    if study.checkpoints is None or len(study.scores) < 2:
        return None
    steps = study.checkpoints.steps
    x = np.arange(len(study.scores)) if steps is None else steps
    return Figure(
        kind="line",
        title="Your checkpoints",
        series=[
            Series.of("cosine", x, [score.alignment for score in study.scores]),
            Series.of("training error", x, [score.error for score in study.scores]),
        ],
        x_label="checkpoint" if steps is None else "step",
    )
