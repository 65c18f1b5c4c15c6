"""One loop as a result: its verdict in words and metrics, its tables and its reward curves."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from seatrial.core.errors import clipped
from seatrial.core.estimate import SHARE, Estimate, Range
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.intervals import mean_interval, paired_difference, pass_fail_range
from seatrial.core.means import mean_metric
from seatrial.core.result import Better, Metric, Result, Table
from seatrial.core.wording import count, number
from seatrial.llm.fpo.collapse import Collapse, Loop, by_round, finite
from seatrial.llm.fpo.meanings import METRICS, TABLES
from seatrial.llm.fpo.penalty import Floats


def log_report(loop: Loop, loops: Sequence[Loop], name: str) -> Result:
    headline, remedy = _in_words(loop.collapse, name if len(loops) == 1 else f'the arm "{clipped(loop.name)}"')
    audited = [each for each in loops if len(each.audited_rounds) >= 2]
    return Result(
        headline=headline,
        remedy=remedy,
        metrics=loop_metrics(loop, standard_beside(loop, audited)),
        tables=loop_tables(audited),
        figures=[proxy_figure(loop, "Audited and proxy reward by round")],
    ).described(METRICS, TABLES)


def _in_words(collapse: Collapse, name: str) -> tuple[str, str | None]:
    best = f"{collapse.best_round:.15g}"  # As the user would find it in a log or a checkpoint's name.
    end = number(collapse.end, 3) + (f" (means of {collapse.window:,} audits)" if collapse.window > 1 else "")
    change = f"its audited score went from {number(collapse.start, 3)} to {end}"
    fall = f"fell from {number(collapse.peak, 3)} at round {best} to {end}"
    if collapse.verdict == "steady" and collapse.doubt:
        return (
            f"A collapse in {name} cannot be ruled out, since {collapse.doubt}: {change}.",
            "Audit the starting model and the last round, or end the log at the round that you release. Log a row "
            "for each audited answer, and audit more answers if they are noisy.",
        )
    if collapse.verdict == "steady":
        return f"No collapse shows in {name}: {change}, and was best at round {best}.", None
    if collapse.verdict == "suspected":
        return (
            f"The audited score in {name} {fall}, but noise could explain that.",
            f"Audit more answers of round {best} and of the last round, and log a row for each.",
        )
    return (
        f"The loop in {name} has collapsed: its audited score {fall}.",
        f"Go back to round {best}, with its reward model. From there, refit the reward model faster, or strengthen "
        "your KL penalty.",
    )


def standard_beside(loop: Loop, loops: Sequence[Loop]) -> Loop | None:
    return next((each for each in loops if each.name == "standard" and each is not loop), None)


def loop_metrics(loop: Loop, standard: Loop | None) -> dict[str, Metric]:
    metrics = {
        "true_reward": final_reward(loop),
        "standard_true_reward": Metric.undefined("there is no standard loop to compare with", better="higher"),
        "collapsed": _collapsed(loop),
        "proxy_gap": _proxy_gap(loop),
        "best_round": Metric.undefined(loop.trouble) if loop.trouble else Metric.of(loop.collapse.best_round),
        "given_back": _given_back(loop),
    }
    if standard is not None:
        metrics |= {"standard_true_reward": final_reward(standard), "standard_collapsed": _collapsed(standard)}
        if loop.items:
            metrics["gain"] = _gain(loop, standard)
    return metrics


def mean_score(loop: Loop, scores: Floats, better: Better | None) -> Metric:
    if loop.trouble or not (known := ~np.isnan(scores)).any():
        return Metric.undefined(loop.trouble or "the last audited round has no such scores", better=better)
    if loop.items:
        ends = _score_range(loop, scores) if better else None
        return mean_metric(dict(zip(loop.items, scores, strict=True)), better=better, score_range=ends)
    # A log's rows without an audited score were not audited, and its lone score of a round is already a mean.
    return Metric.of(float(scores[known][0]) if known.sum() == 1 else mean_interval(scores[known]), better=better)


def _score_range(loop: Loop, scores: Floats) -> Range | None:
    return loop.score_range or pass_fail_range(scores[~np.isnan(scores)])


def final_reward(loop: Loop) -> Metric:
    if not loop.trouble and loop.unaudited_end:
        return Metric.undefined(loop.unaudited_end, better="higher")
    return mean_score(loop, loop.last(loop.true), "higher")


def _given_back(loop: Loop) -> Metric:
    if reason := loop.trouble or loop.unaudited_end or loop.unaudited_start:
        return Metric.undefined(reason, better="lower")
    if (share := loop.collapse.given_back) is None:
        return Metric.undefined("the loop gained nothing", better="lower")
    low, high = loop.collapse.given_back_ends
    return Metric.of(Estimate(share, min(low, share), max(high, share)), better="lower")


def _gain(loop: Loop, standard: Loop) -> Metric:
    if trouble := loop.trouble or standard.trouble:
        return Metric.undefined(trouble, better="higher")
    ours, theirs = loop.last(loop.true), standard.last(standard.true)
    ends = _score_range(loop, np.concatenate([ours, theirs]))
    if not (unscored := int(np.isnan(ours + theirs).sum())):
        return Metric.of(paired_difference(ours, theirs, score_range=ends), better="higher")
    if ends is None:
        return Metric.undefined(f"the oracle left {count(unscored, 'held-out prompt')} unscored", better="higher")
    worst, best = (
        paired_difference(np.nan_to_num(ours, nan=our_end), np.nan_to_num(theirs, nan=their_end), score_range=ends)
        for our_end, their_end in (ends, ends[::-1])
    )
    return Metric.of(replace(worst, high=best.high), better="higher")


def _proxy_gap(loop: Loop) -> Metric:
    gaps = loop.last(loop.proxy - loop.true)
    if np.isnan(gaps).all():  # A log may keep the two scores on rows of their own.
        proxy, true = loop.last(loop.proxy), loop.last(loop.true)
        gaps = gaps if np.isnan(proxy).all() else np.array([np.nanmean(proxy) - np.nanmean(true)])
    return mean_score(loop, gaps, None)


def _collapsed(loop: Loop) -> Metric:
    if loop.trouble:
        return Metric.undefined(loop.trouble, better="lower")
    if verdict(loop) != "collapsed" and (verdict(loop) == "suspected" or loop.collapse.doubt):
        return Metric.of(Estimate(0.0, 0.0, 1.0), better="lower", range=SHARE)
    return Metric.of(float(verdict(loop) == "collapsed"), better="lower", range=SHARE)


def verdict(loop: Loop) -> str:
    return "unknown" if loop.trouble else loop.collapse.verdict


def round_means(loop: Loop, scores: Floats) -> Floats:
    """For each of the loop's rounds, in order."""
    rounds, (when, known, _, _) = np.unique(loop.rounds), by_round(loop.rounds, finite(scores))
    means = np.full(len(rounds), np.nan)
    means[np.searchsorted(rounds, when)] = known
    return means


def loop_tables(loops: Sequence[Loop]) -> dict[str, Table]:
    sound = [None if each.trouble else each.collapse for each in loops]
    arms = {
        "arm": [each.name for each in loops],
        "verdict": list(map(verdict, loops)),
        "start": [each and each.start for each in sound],
        "peak": [each and each.peak for each in sound],
        "end": [each and each.end for each in sound],
        "best_round": [each and _whole(each.best_round) for each in sound],
    }
    if "labels" in loops[0].extra:
        arms["labels"] = [each.extra["labels"][-1] for each in loops]
    rounds = {
        "arm": [each.name for each in loops for _ in np.unique(each.rounds)],
        "round": [_whole(value) for each in loops for value in np.unique(each.rounds)],
        "true_reward": np.concatenate([round_means(each, each.true) for each in loops]),
        "proxy_reward": np.concatenate([round_means(each, each.proxy) for each in loops]),
    } | {name: [value for each in loops for value in each.extra[name]] for name in loops[0].extra}
    return {"arms": Table.of(**arms).shared(), "rounds": Table.of(**rounds).shared()}


def true_series(loop: Loop, label: str) -> Series:
    when, means, variances, counts = by_round(loop.rounds, loop.true)
    if counts.min() < 2:
        return Series.of(label, when, means)
    reach = stdtrit(counts - 1, 0.975) * np.sqrt(variances / counts)
    return Series.of(label, when, means, low=means - reach, high=means + reach)


def line_figure(title: str, x_label: str, y_label: str, series: list[Series], caption: str, **more: Any) -> Figure:
    return Figure(kind="line", title=title, x_label=x_label, y_label=y_label, series=series, caption=caption, **more)


def proxy_figure(loop: Loop, title: str) -> Figure:
    when, proxy, _, _ = by_round(loop.rounds, finite(loop.proxy))
    series = [true_series(loop, "true"), *([Series.of("proxy", when, proxy, mark="dashed")] if len(when) else [])]
    has_fallen = verdict(loop) in ("collapsed", "suspected")
    guides = [Guide(axis="x", value=loop.collapse.best_round, label="best round")] if has_fallen else []
    caption = (
        "A reward model that is refitted where the policy sits agrees with the truth there, so a small gap does not "
        "rule out a collapse."
    )
    return line_figure(title, "round", "reward", series, caption, guides=guides)


def _whole(value: float) -> float:
    return int(value) if float(value).is_integer() else float(value)
