"""What the three modes share: a loop's course, its verdict in words and metrics, and its table and figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import stdtrit

from seatrial.core.estimate import SHARE, Estimate, Range
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.intervals import mean_interval, paired_difference, pass_fail_range
from seatrial.core.means import mean_metric
from seatrial.core.result import Better, Metric, Table
from seatrial.core.wording import count, number
from seatrial.llm.fpo.collapse import FEWEST_FOR_NOISE, Collapse, by_round, detect_collapse
from seatrial.llm.fpo.penalty import Floats

_NO_STANDARD = "there is no standard loop to compare with"


@dataclass(frozen=True)
class Course:
    """One loop: scores of prompts, seeds or a log's rows, each with its round. NaN where there is none."""

    name: str
    rounds: Floats
    true: Floats
    proxy: Floats
    tolerance: float
    items: Sequence[str] | None = None
    """The names of the last round's scores, which are in the same order in every arm."""
    extra: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """More columns of the table, with a value for each round."""
    trouble: str | None = None
    """Why its scores cannot be relied on."""
    score_range: Range | None = None
    """Of a true score, if it is known."""

    @cached_property
    def collapse(self) -> Collapse:
        return detect_collapse(self.rounds, self.true, tolerance=self.tolerance)

    @cached_property
    def all_rounds(self) -> Floats:
        return np.unique(self.rounds)

    @cached_property
    def audited_rounds(self) -> Floats:
        return np.unique(self.rounds[~np.isnan(self.true)])

    @property
    def unaudited_end(self) -> str | None:
        """In words, if the loop went on after its last audit."""
        last = self.audited_rounds[-1]
        return f"the rounds after {round_name(last)} have no audit" if last < self.all_rounds[-1] else None

    @property
    def unaudited_start(self) -> str | None:
        """In words, if the loop ran for longer before its first audit than between any two."""
        first = self.audited_rounds[0]
        is_late = first - self.all_rounds[0] > np.diff(self.audited_rounds).max()
        return f"the rounds before {round_name(first)} have no audit" if is_late else None

    @property
    def doubt(self) -> str | None:
        """What could hide a collapse that the audits do not show."""
        if blind := self.unaudited_end or self.unaudited_start:
            return blind
        if self.items is not None and np.isnan(self.last(self.true)).any():
            return "some answers of the last audit have no score"
        if self.collapse.noise is None:
            return f"noise cannot be told from change in fewer than {FEWEST_FOR_NOISE} single audits"
        return "the audits are too noisy" if self.collapse.given_back_ends[1] > self.tolerance else None

    def means(self, scores: Floats) -> Floats:
        """For each of `all_rounds`."""
        when, means, _, _ = by_round(self.rounds, _finite(scores))
        found = np.full(len(self.all_rounds), np.nan)
        found[np.searchsorted(self.all_rounds, when)] = means
        return found

    def last(self, scores: Floats) -> Floats:
        """Those of the last round that was audited."""
        return _finite(scores[self.rounds == self.rounds[~np.isnan(self.true)].max()])

    def mean_metric(self, scores: Floats, better: Better | None) -> Metric:
        if self.trouble or not (known := ~np.isnan(scores)).any():
            return Metric.undefined(self.trouble or "the last audited round has no such scores", better=better)
        ends = self.ends(scores) if better else None
        if self.items:
            return mean_metric(dict(zip(self.items, scores, strict=True)), better=better, score_range=ends)
        # A log's rows without an audited score were not audited, and its lone score of a round is already a mean.
        if known.sum() == 1:
            return Metric.of(float(scores[known][0]), better=better)
        return Metric.of(mean_interval(scores[known]), better=better)

    def ends(self, scores: Floats) -> Range | None:
        return self.score_range or pass_fail_range(scores[~np.isnan(scores)])


def metrics(course: Course, standard: Course | None) -> dict[str, Metric]:
    found = {
        "true_reward": _final_reward(course),
        "standard_true_reward": Metric.undefined(_NO_STANDARD, better="higher"),
        "collapsed": _collapsed(course),
        "proxy_gap": _proxy_gap(course),
        "best_round": Metric.undefined(course.trouble) if course.trouble else Metric.of(course.collapse.best_round),
        "given_back": _given_back(course),
    }
    if standard is not None:
        found["standard_true_reward"] = _final_reward(standard)
        found["standard_collapsed"] = _collapsed(standard)
        if course.items:
            found["gain"] = _gain(course, standard)
    return found


def _final_reward(course: Course) -> Metric:
    if not course.trouble and course.unaudited_end:
        return Metric.undefined(course.unaudited_end, better="higher")
    return course.mean_metric(course.last(course.true), "higher")


def _given_back(course: Course) -> Metric:
    if reason := course.trouble or course.unaudited_end or course.unaudited_start:
        return Metric.undefined(reason, better="lower")
    if (share := course.collapse.given_back) is None:
        return Metric.undefined("the loop gained nothing", better="lower")
    low, high = course.collapse.given_back_ends
    return Metric.of(Estimate(share, min(low, share), max(high, share)), better="lower")


def _gain(course: Course, standard: Course) -> Metric:
    if trouble := course.trouble or standard.trouble:
        return Metric.undefined(trouble, better="higher")
    ours, theirs = course.last(course.true), standard.last(standard.true)
    ends = course.ends(np.concatenate([ours, theirs]))
    if not (unscored := int(np.isnan(ours + theirs).sum())):
        return Metric.of(paired_difference(ours, theirs, score_range=ends), better="higher")
    if ends is None:
        return Metric.undefined(f"the oracle left {count(unscored, 'held-out prompt')} unscored", better="higher")
    worst, best = (
        paired_difference(np.nan_to_num(ours, nan=our_end), np.nan_to_num(theirs, nan=their_end), score_range=ends)
        for our_end, their_end in (ends, ends[::-1])
    )
    return Metric.of(replace(worst, high=best.high), better="higher")


def _proxy_gap(course: Course) -> Metric:
    gaps = course.last(course.proxy - course.true)
    if np.isnan(gaps).all():  # A log may keep the two scores on rows of their own.
        proxy, true = course.last(course.proxy), course.last(course.true)
        gaps = gaps if np.isnan(proxy).all() else np.array([np.nanmean(proxy) - np.nanmean(true)])
    return course.mean_metric(gaps, None)


def _collapsed(course: Course) -> Metric:
    if course.trouble:
        return Metric.undefined(course.trouble, better="lower")
    found = course.collapse.verdict
    if found == "suspected" or (found == "steady" and course.doubt):
        return Metric.of(Estimate(0.0, 0.0, 1.0), better="lower", range=SHARE)
    return Metric.of(float(found == "collapsed"), better="lower", range=SHARE)


def verdict(course: Course) -> str:
    return "unknown" if course.trouble else course.collapse.verdict


def round_name(value: float) -> str:
    """As the user would find it in a log or a checkpoint's name."""
    return f"{value:.15g}"


def fall(found: Collapse) -> str:
    return f"from {number(found.peak, 3)} at round {round_name(found.best_round)} to {ending_score(found)}"


def ending_score(found: Collapse) -> str:
    """It says so if the figure is a mean, which the user would not find in the log."""
    return number(found.end, 3) + (f" (means of {found.window:,} audits)" if found.window > 1 else "")


def comparison(course: Course, standard: Course, where: str) -> str:
    """The headline of a foresighted loop beside a standard one."""
    if trouble := course.trouble or standard.trouble:
        return f"The loops cannot be compared: {trouble}."

    def ending(each: Course) -> str:
        end = number(float(np.nanmean(each.last(each.true))), 3)
        collapsed = each.collapse.verdict == "collapsed"
        return f"collapses from {number(each.collapse.peak, 3)} to {end}" if collapsed else f"ends at {end}"

    if (gain := _gain(course, standard)).value is None:
        doubt = f", but {gain.reason}"
    else:
        doubt = ", a difference that noise could explain" if gain.estimate().low <= 0 <= gain.estimate().high else ""
    return (
        f"{where}, the true reward of {course.name} FPO {ending(course)}, "
        f"and that of standard RLHF {ending(standard)}{doubt}."
    )


def tables(courses: Sequence[Course]) -> dict[str, Table]:
    sound = [None if each.trouble else each.collapse for each in courses]
    arms = {
        "arm": [each.name for each in courses],
        "verdict": list(map(verdict, courses)),
        "start": [each and each.start for each in sound],
        "peak": [each and each.peak for each in sound],
        "end": [each and each.end for each in sound],
        "best_round": [each and _whole(each.best_round) for each in sound],
    }
    if "labels" in courses[0].extra:
        arms["labels"] = [each.extra["labels"][-1] for each in courses]
    rounds = {
        "arm": [each.name for each in courses for _ in each.all_rounds],
        "round": [_whole(value) for each in courses for value in each.all_rounds],
        "true_reward": np.concatenate([each.means(each.true) for each in courses]),
        "proxy_reward": np.concatenate([each.means(each.proxy) for each in courses]),
    } | {name: [value for each in courses for value in each.extra[name]] for name in courses[0].extra}
    return {"arms": Table.of(**arms).shared(), "rounds": Table.of(**rounds).shared()}


def true_series(course: Course, label: str) -> Series:
    when, means, variances, counts = by_round(course.rounds, course.true)
    if counts.min() < 2:
        return Series.of(label, when, means)
    reach = stdtrit(counts - 1, 0.975) * np.sqrt(variances / counts)
    return Series.of(label, when, means, low=means - reach, high=means + reach)


def proxy_figure(course: Course, title: str) -> Figure:
    when, proxy, _, _ = by_round(course.rounds, _finite(course.proxy))
    has_fallen = verdict(course) in ("collapsed", "suspected")
    return Figure(
        kind="line",
        title=title,
        series=[true_series(course, "true"), *([Series.of("proxy", when, proxy, mark="dashed")] if len(when) else [])],
        guides=[Guide(axis="x", value=course.collapse.best_round, label="best round")] if has_fallen else [],
        x_label="round",
        y_label="reward",
        caption="A reward model that is refitted where the policy sits agrees with the truth there, so a small gap "
        "does not rule out a collapse.",
    )


def comparison_figures(courses: Sequence[Course], standard: Course) -> list[Figure]:
    by_labels = [Series.of(each.name, each.extra["labels"], each.means(each.true)) for each in courses]
    return [
        Figure(
            kind="line",
            title="True reward by round",
            series=[true_series(each, each.name) for each in courses],
            x_label="round",
            y_label="true reward",
            caption="All arms share their start and their random numbers. Bands are 95% intervals.",
        ),
        proxy_figure(standard, "What the standard loop's reward model believes"),
        Figure(
            kind="line",
            title="True reward by labels spent",
            series=by_labels,
            x_label="labels",
            y_label="true reward",
            caption="Compare arms at equal labels: a curve that reaches further right has cost more.",
        ),
    ]


def _finite(scores: Floats) -> Floats:
    return np.where(np.abs(scores) < 1e100, scores, np.nan)


def _whole(value: float) -> float:
    return int(value) if float(value).is_integer() else float(value)
