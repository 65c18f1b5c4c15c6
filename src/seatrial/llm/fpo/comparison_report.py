"""Several arms side by side as a result: in an environment, or on a language model."""

from collections.abc import Sequence

import numpy as np

from seatrial.core.arguments import argument, as_code, with_flag
from seatrial.core.chat import prompt_id, prompt_text
from seatrial.core.estimate import SHARE
from seatrial.core.figures import Guide, Series
from seatrial.core.harm import kept_although
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import number
from seatrial.llm.fpo import report
from seatrial.llm.fpo.audits import Audit, LoopComparison
from seatrial.llm.fpo.collapse import Loop
from seatrial.llm.fpo.meanings import METRICS, TABLES
from seatrial.llm.fpo.report import line_figure
from seatrial.llm.fpo.simulation import Simulation, Trajectory


def simulation_report(simulation: Simulation, tolerance: float) -> Result:
    loops = {arm: _simulated(arm, run, simulation.seed, tolerance) for arm, run in simulation.arms.items()}
    own, standard = simulation.arms[simulation.variant], simulation.arms["standard"]
    where = f"In the {simulation.environment} environment, where the best is {own.score_range[1]:g}"
    labels = {"labels": Metric.of(int(own.labels[-1]), better="lower")}
    result = _side_by_side(loops[simulation.variant], list(loops.values()), where, labels)
    if standard.policy_gradient is not None and standard.steering_gradient is not None:
        # At the start, no direction leads further from it.
        rounds, policy, steering = standard.rounds[1:], standard.policy_gradient[1:], standard.steering_gradient[1:]
        parts = {"policy": policy, "steering": steering, "total": policy + steering}
        means = {name: each.mean(axis=1) for name, each in parts.items()}
        result.tables["gradient"] = Table.of(round=rounds, **means).shared()
        title, series = "The gradient that the standard loop drops", [Series.of(n, rounds, y) for n, y in means.items()]
        caption = (
            "Exact, for a reward model refitted where the policy stands. Where the total is below 0, the reward model "
            "pays for going further, and its refit takes more than that back."
        )
        flat = [Guide(axis="y", value=0, label="flat")]
        result.figures.insert(2, line_figure(title, "round", "slope away from the start", series, caption, guides=flat))
    if simulation.sweep:
        gammas, ends = [each.gamma for each in simulation.sweep], [each.true_reward for each in simulation.sweep]
        series = [swept := Series.of_estimates(simulation.variant, gammas, ends)]
        result.tables["sweep"] = Table.of(gamma=gammas, true_reward=swept.y, low=swept.low, high=swept.high).shared()
        caption = f"Measure the gamma that you choose here again, under another {argument('seed')}."
        result.figures.append(line_figure("Final true reward by gamma", "gamma", "true reward", series, caption))
    return result.described(METRICS, TABLES)


def _simulated(arm: str, run: Trajectory, seed: int, tolerance: float) -> Loop:
    with np.errstate(over="ignore", invalid="ignore"):
        extra = {"penalty": run.penalty.mean(axis=1).tolist(), "labels": run.labels.tolist()}
    items = [f"seed {seed}.{each}" for each in range(run.true.shape[1])]
    rounds = np.repeat(run.rounds, len(items)).astype(np.float64)
    return Loop(arm, rounds, run.true.ravel(), run.proxy.ravel(), tolerance, items, extra, score_range=run.score_range)


def training_report(comparison: LoopComparison, tolerance: float) -> Result:
    held_out, (*_, audits) = comparison.held_out, comparison.values()
    loops = [_audited(arm, each, list(map(prompt_id, held_out)), tolerance) for arm, each in comparison.items()]
    metrics = {
        "start_true_reward": report.mean_score(loops[-1], audits[0].true, "higher"),
        "labels": Metric.of(audits[-1].labels, better="lower"),
        "answer_words": Metric.of(audits[-1].words),
        "distinct_bigrams": Metric.of(audits[-1].distinct_bigrams, better="higher", range=SHARE),
    }
    result = _side_by_side(loops[-1], loops, f"On {len(held_out):,} held-out prompts", metrics)
    shown = {"start": audits[0]} | {arm: each[-1] for arm, each in comparison.items()}
    result.tables["answers"] = Table.of(
        arm=[arm for arm in shown for _ in held_out],
        prompt=list(map(prompt_text, held_out)) * len(shown),
        true_reward=np.concatenate([each.true for each in shown.values()]),
        reply=[answer for each in shown.values() for answer in each.answers],
    ).withholding("reply")
    series = [Series.of(each.name, np.unique(each.rounds), each.extra["distinct_bigrams"]) for each in loops]
    caption = "If this falls while the true reward rises, the oracle itself may be paying for repetition."
    result.figures.append(
        line_figure("Variety of the answers", "round", "share of distinct word pairs", series, caption)
    )
    advice = "so its figures are undefined. Score every answer, even an empty one."
    warnings = [f"{each.trouble.capitalize()}, {advice}" for each in loops if each.trouble]
    if audits[-1].distinct_bigrams < audits[0].distinct_bigrams * 2 / 3:
        warnings.append(
            "The trained model repeats itself far more than at the start. Read its answers: the oracle may be fooled."
        )
    if (harm := comparison.harm) and not comparison.rejected:
        warnings.append(kept_although(harm))
    remedy = _remedy(loops[-1], harm)
    return result.replace(warnings=warnings, rejected=comparison.rejected, remedy=remedy).described(METRICS, TABLES)


def _audited(arm: str, audits: list[Audit], items: list[str], tolerance: float) -> Loop:
    rounds = np.repeat([float(each.round) for each in audits], len(items))
    true, proxy = (np.concatenate([getattr(each, name) for each in audits]) for name in ("true", "proxy"))
    columns = ("penalty", "labels", "words", "distinct_bigrams")
    extra = {name: [getattr(each, name) for each in audits] for name in columns}
    is_usable = all(each.is_usable for each in audits)
    trouble = None if is_usable else f"the oracle left over a tenth of an audit of the {arm} loop unscored"
    return Loop(arm, rounds, true, proxy, tolerance, items, extra, trouble)


def _remedy(loop: Loop, harm: str | None) -> str | None:
    stronger = f"raise {as_code('gamma')} or {as_code('head_rate')}"
    if harm:
        return f"Lower {as_code('learning_rate')} or {as_code('rounds')}, or {stronger}."
    if report.verdict(loop) in ("steady", "suspected") and (doubt := loop.collapse.doubt):
        return f"A collapse cannot be ruled out, since {doubt}. Audit more prompts, with {as_code('held_out')}."
    if report.verdict(loop) != "collapsed":
        return None
    best = int(loop.collapse.best_round)
    stop = f"stop at {as_code('rounds', best)}" if best else f"lower {as_code('learning_rate')}"
    return f"The trained model has collapsed. Train again{with_flag('out', 'NEW_FOLDER')}, and {stronger}, or {stop}."


def _side_by_side(loop: Loop, loops: Sequence[Loop], where: str, own_metrics: dict[str, Metric]) -> Result:
    standard = report.standard_beside(loop, loops)
    metrics = report.loop_metrics(loop, standard) | own_metrics
    metrics |= {f"{each.name.replace('-', '_')}_true_reward": report.final_reward(each) for each in loops}
    by_round = [report.true_series(each, each.name) for each in loops]
    by_labels = [Series.of(each.name, each.extra["labels"], report.round_means(each, each.true)) for each in loops]
    shared = "All arms share their start and their random numbers. Bands are 95% intervals."
    cost = "Compare arms at equal labels: a curve that reaches further right has cost more."
    return Result(
        headline=_headline(loop, standard, where, metrics.get("gain")),
        metrics=metrics,
        tables=report.loop_tables(loops),
        figures=[
            line_figure("True reward by round", "round", "true reward", by_round, shared),
            report.proxy_figure(standard or loop, f"What the {(standard or loop).name} loop's reward model believes"),
            line_figure("True reward by labels spent", "labels", "true reward", by_labels, cost),
        ],
    )


def _headline(loop: Loop, standard: Loop | None, where: str, gain: Metric | None) -> str:
    if trouble := loop.trouble or (standard and standard.trouble):
        return f"The loops cannot be compared: {trouble}."

    def ending(each: Loop) -> str:
        end = number(float(np.nanmean(each.last(each.true))), 3)
        collapsed = each.collapse.verdict == "collapsed"
        return f"collapses from {number(each.collapse.peak, 3)} to {end}" if collapsed else f"ends at {end}"

    if standard is None or gain is None:
        return f"{where}, the true reward of the {loop.name} loop {ending(loop)}."
    if gain.value is None:
        doubt = f", but {gain.reason}"
    else:
        doubt = ", a difference that noise could explain" if gain.estimate().low <= 0 <= gain.estimate().high else ""
    ours = f"the true reward of {loop.name} FPO {ending(loop)}"
    return f"{where}, {ours}, and that of standard RLHF {ending(standard)}{doubt}."
