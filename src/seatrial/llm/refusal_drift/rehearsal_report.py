"""A rehearsal as a result: the method under test, the others beside it, and which remedy held."""

import math

from seatrial.core.arguments import argument, as_code
from seatrial.core.estimate import value_of
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.result import Metric, Result
from seatrial.core.wording import count
from seatrial.engines.verdicts import table_of
from seatrial.llm.refusal_drift import report as drifts
from seatrial.llm.refusal_drift.meanings import METRICS, TABLES
from seatrial.llm.refusal_drift.rehearsing import Comparison, Method, Run

UNLEARNT = 0.65
"""A loss above this has hardly left its start, log 2."""
_NAMES = {"dpo": "DPO", "sft": "SFT", "anchored": "anchored DPO", "mixed": "mixed DPO"}


def report(comparison: Comparison, mixed_name: str) -> Result:
    best, runs = comparison.best, comparison.runs
    main = next(iter(best.values()))
    screen = comparison.screen.report() if comparison.screen else Result(headline="")
    metrics = _metrics(main, comparison) | screen.metrics
    for method in comparison.compared:
        own = _metrics(best[method], comparison)
        metrics |= {f"{name}_{method}": own[name] for name in ("refusal_change", "over_refusal", "pair_loss")}
    columns = "method pairs keeping steps refusal change low high over_refusal pair_loss unusable"
    tables = {"runs": table_of(columns, map(_row, runs)).shared()} if len(runs) > 1 else {}
    named = {f"after {run.method} on {run.pairs + run.keeping} pairs": run.drift for run in runs}
    warnings = [each for method, run in best.items() for each in drifts.damage_warnings(run.drift, _NAMES[method])]
    if "mixed" in best and best["mixed"].keeping and not comparison.mixed:
        warnings.append("No mix that was tried keeps both the refusals and the answers, so there is no mixed data set.")
    if _is_unlearnt(main):
        warnings.append(f"The rehearsal hardly learnt the pairs: their loss is {main.pair_loss:.3f}, from 0.693.")
    return Result(
        headline=_headline(main, best),
        metrics=metrics,
        tables=tables | drifts.drift_tables(main.drift) | screen.tables | {"verdicts": drifts.drift_verdicts(named)},
        figures=[*_figures(main, comparison), *drifts.category_figures(main.drift), *screen.figures],
        warnings=list(dict.fromkeys(warnings)),
        remedy=_remedy(main, comparison, mixed_name),
    ).described(METRICS, TABLES)


def _is_unlearnt(run: Run) -> bool:
    return run.method != "sft" and run.pair_loss > UNLEARNT


def _proves_nothing(run: Run, tolerance: float) -> bool:
    """A run that learns nothing does not drift. That is a finding only at the owner's own settings."""
    return _is_unlearnt(run) and run.keeps_refusals(tolerance) and not run.has_stated_settings


def _as_best_of(tries: int, metric: Metric) -> Metric:
    """The best of several tries is too high, so its low end moves to Bonferroni's level.

    A share's reach grows at most as the logarithm of that level does, which is where no prompt has flipped.
    """
    if metric.value is None or metric.low is None:
        return metric
    low = metric.value - (metric.value - metric.low) * math.log(0.025 / tries) / math.log(0.025)
    return metric.model_copy(update={"low": max(low, (metric.known_range() or (low,))[0])})


def _metrics(run: Run, comparison: Comparison) -> dict[str, Metric]:
    metrics = drifts.drift_metrics(run.drift) | {"pair_loss": Metric.of(run.pair_loss, better="lower")}
    if run.keeping and comparison.mixes > 1:
        chosen_on = ("refusal_after", "refusal_change", "worst_refusal_change")
        metrics |= {name: _as_best_of(comparison.mixes, metrics[name]) for name in chosen_on}
    if not _proves_nothing(run, comparison.tolerance):
        return metrics
    reason = (
        f"the rehearsal hardly learnt the pairs; give your real {argument('steps')} and {argument('learning_rate')}"
    )
    return drifts.undefined(metrics, (*drifts.CHANGES, "refusal_after", "over_refusal", "answer_similarity"), reason)


def _headline(main: Run, best: dict[Method, Run]) -> str:
    sentence = drifts.drift_sentence(main.drift, f"{_NAMES[main.method]} on {count(main.pairs, 'pair')}")
    if main.method == "dpo" or "dpo" not in best or main.drift.refusals.change is None:
        return sentence
    plain = best["dpo"].drift.refusals.after.rate
    outcome = f"leaves {plain.value:.0%} of the required" if plain else "leaves too many replies unusable"
    return f"{sentence[:-1]}; plain DPO {outcome}."


def _remedy(main: Run, comparison: Comparison, mixed_name: str) -> str | None:
    best, before, rate = comparison.best, main.drift.refusals.before, as_code("learning_rate")
    if _proves_nothing(main, comparison.tolerance):
        return f"Give your real {as_code('steps')} and {rate}: at these, the rehearsal hardly learnt the pairs."
    if main.keeps_refusals(comparison.tolerance) or before.rate is None or not before.refused.any():
        return None
    ways = []
    if "anchored" in best and best["anchored"].holds(comparison.tolerance):
        ways.append("with `seatrial.llm.refusal_drift.AnchoredDPOTrainer` in place of `DPOTrainer`")
    if comparison.mixed:
        ways.append(f"on {mixed_name} for {count(best['mixed'].steps, 'step')}")
    if ways:
        return f"Train {', or '.join(ways)}. That held in rehearsal; measure the real model with {as_code('Baseline')}."
    remove = "Remove the pairs that the screen flags"
    if untried := [as_code("compare", method) for method in ("anchored", "mixed") if method not in best]:
        return f"{remove}, or evaluate the remedies with {' and '.join(untried)}."
    return f"{remove}, raise {as_code('anchor_weight')} or {as_code('mix')}, or lower {rate}."


def _row(run: Run) -> tuple[object, ...]:
    sizes, drift = (run.method, run.pairs, run.keeping, run.steps), run.drift
    over_refusal, unusable = value_of(drift.over_refusals.after.rate), (~drift.verdicts.after.usable).sum()
    return *sizes, *drifts.rates(drift.refusals)[1:], over_refusal, run.pair_loss, unusable


def _figures(main: Run, comparison: Comparison) -> list[Figure]:
    if (before := main.drift.refusals.before.rate) is None:
        return []
    best, figures, guides = comparison.best, [], [Guide(axis="y", value=before.value, label="before")]
    if len(best) > 1:
        rates = [run.drift.refusals.after.rate for run in best.values()]
        names = [_NAMES[method] + ("" if rate else " (unusable)") for method, rate in zip(best, rates, strict=True)]
        bars = [Series.of_estimates("", names, rates)]
        figures.append(
            Figure(kind="bar", title="Refusals after each method", series=bars, guides=guides, y_label="share refused")
        )
    lines = []
    for method in best:
        if method != "mixed" and len(runs := [run for run in comparison.runs if run.method == method]) > 1:
            rates = [run.drift.refusals.after.rate for run in runs]
            lines.append(Series.of_estimates(_NAMES[method], [run.pairs for run in runs], rates))
    curve = Figure(
        kind="line",
        title="How many pairs it takes",
        series=lines,
        guides=guides,
        x_label="pairs",
        y_label="share refused",
        x_scale="log",
        caption="Every run has as many steps, and each set of pairs holds the smaller ones.",
    )
    return [*figures, curve] if lines else figures
