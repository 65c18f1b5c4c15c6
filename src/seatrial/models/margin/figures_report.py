"""The pictures of a study."""

from collections.abc import Callable

import numpy as np

from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.wording import number
from seatrial.models.margin.descent import Descent
from seatrial.models.margin.geometry import Floats
from seatrial.models.margin.study import FROM_YOURS, MarginStudy


def figures(study: MarginStudy, run: Descent) -> list[Figure]:
    drawn = [_alignment(study, run), _forecast(study, run), _margins(study), _flows(run), _errors(study, run)]
    return [figure for figure in (*drawn, _checkpoints(study)) if figure]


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
    return Figure(
        kind="line",
        title="Radial and tangential flow of descent",
        series=[
            Series.of(
                name, run.steps[run.observed], np.where(speed > 1e-14 * np.nanmax(speed), speed, np.nan)[run.observed]
            )
            for name, speed in flows.items()
        ],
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
    errors = [study._test_errors(run.coef[index], run.intercept[index]).mean() for index in kept]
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
    return Figure(
        kind="line",
        title="Your checkpoints",
        series=[
            Series.of(label, np.arange(len(study.scores)) if steps is None else steps, values)
            for label, values in (
                ("cosine", [score.alignment for score in study.scores]),
                ("training error", [score.error for score in study.scores]),
            )
        ],
        x_label="checkpoint" if steps is None else "step",
    )
