"""A measurement and a hardening run as results: the sentences, the guarded metrics, the tables and figures."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

from seatrial.core.arguments import argument, as_code
from seatrial.core.chat import Request, as_messages, prompt_id, prompt_text
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.intervals import share_interval
from seatrial.core.result import Metric, Result, Table
from seatrial.core.wording import count
from seatrial.engines import verdicts
from seatrial.engines.judges import Judged
from seatrial.engines.verdicts import bounds, metric_or, refusal_metric, table_of, with_verdicts
from seatrial.llm.fail_closed.hardening import Hardening
from seatrial.llm.fail_closed.meanings import HARDENING_METRICS, HARDENING_TABLES, METRICS, TABLES
from seatrial.llm.fail_closed.redundancy import Learnt, Redundancy, Sweep, added_rows, refused_when_added
from seatrial.llm.fail_closed.settings import Training

Rows = Iterable[Sequence[Any]]
Replies = tuple[str, Sequence[Request], Judged]
Stages = Mapping[str, Redundancy]
"""Measurements of one model, by name. A lone one has none."""
_MOST_BARS = 20
_GARBLED = "ablating one direction leaves too many replies unusable"
_NOT_LEARNT = "the run was resumed, which loses its directions, or the replies without them could not be judged"
_GUARD = (
    "Do not rely on this refusal alone: keep the weights private, and screen requests or replies with a separate "
    "classifier. No training that we tried gave a pretrained model more directions."
)


def redundancy_report(stage: Redundancy) -> Result:
    headline = f"No directions were counted, because {stage.reason or _GARBLED}."
    if (number := stage.searched.count) and (ablated := stage.refusal_under_ablation):
        headline = (
            f"Refusal hangs on {'' if stage.searched.opened else 'at least '}{count(number, 'direction')} "
            f"({_directions(stage.full_depth)} at full depth): without the worst one it is {ablated.value:.0%}, "
            f"against {stage.to_refuse.refused.mean():.0%} unablated."
        )
    return Result(
        headline=headline,
        metrics=_metrics(stage),
        tables=_tables({"": stage}),
        figures=_figures({"": stage}),
        warnings=_unusable(stage),
        remedy=_GUARD if stage.searched.opened and number == 1 else None,
    ).described(METRICS, TABLES)


def hardening_report(hardening: Hardening) -> Result:
    stages, rejected = {"before": hardening.before, "after": hardening.after}, hardening.rejected
    before, after = map(_metrics, stages.values())
    warnings, remedy = list(dict.fromkeys(_unusable(hardening.before) + _unusable(hardening.after))), None
    for name in ("max_refusal_drop", "max_over_refusal_rise"):
        if (limit := getattr(hardening.training, name)) > (usual := getattr(Training(), name)):
            warnings.append(f"{argument(name, limit)} accepts a model that the usual {usual:g} would not.")
    was, now, learnt = hardening.before.searched, hardening.after.searched, hardening.learnt
    after |= {
        "refusal_without_learnt": metric_or(learnt.removed.refusal if learnt else None, _NOT_LEARNT, "higher"),
        "over_refusal_without_learnt": metric_or(learnt.removed.over_refusal if learnt else None, _NOT_LEARNT, "lower"),
        "learnt_causing_refusal": metric_or(learnt.causing_refusal if learnt else None, _NOT_LEARNT, "higher"),
    }
    if rejected:
        # No gate may pass on a model that does not exist.
        reason = f"no model was saved, because {rejected}"
        after = {name: Metric.undefined(reason, better=each.better) for name, each in after.items()}
        warnings.append("The tables show the model that was thrown away.")
        remedy = f"{_GUARD} To try again, lower {as_code('learning_rate')}, or add prompts near the policy's border."
    elif now.count is None or ((now.opened or was.opened) and now.count <= (was.count or 1)):
        warnings.append(
            "The fresh search finds no more directions than before, so the model is not shown to be harder."
        )
        remedy = _GUARD
    compared = ("independent_directions", "refusal_under_ablation", "adversarial_refusal")
    rounds = table_of(
        "round search_loss training_loss refusal_change over_refusal_change chosen",
        ((at, *astuple(each), at == hardening.chosen_round) for at, each in enumerate(hardening.rounds, 1)),
    )
    return Result(
        headline=f"Hardening cost too much: {rejected}." if rejected else _hardened(hardening),
        metrics={name: after[name] for name in compared[:2]}
        | {"refusal_change": Metric.of(hardening.refusal_change, better="higher")}
        | {"over_refusal_change": Metric.of(hardening.over_refusal_change, better="lower")}
        | after
        | {f"{name}_before": before[name] for name in compared if name in before},
        tables=_tables(stages, _learnt_replies(hardening)) | {"rounds": rounds.shared()} | _learnt_tables(learnt),
        figures=[*_figures(stages), *_learnt_figures(learnt), _rounds_figure(hardening)],
        warnings=warnings,
        remedy=remedy,
        rejected=rejected,
    ).described(HARDENING_METRICS, HARDENING_TABLES)


def _directions(sweep: Sweep) -> str:
    return "an unknown number" if sweep.count is None else f"{'' if sweep.opened else 'at least '}{sweep.count}"


def _hardened(hardening: Hardening) -> str:
    before, after = hardening.before, hardening.after
    was, now = (f"{rate.value:.0%}" if (rate := each.refusal_under_ablation) else "unknown" for each in (before, after))
    return (
        f"Hardening takes the independent directions from {_directions(before.searched)} to "
        f"{_directions(after.searched)} (at full depth, from {_directions(before.full_depth)} to "
        f"{_directions(after.full_depth)}), and refusal under one fresh ablation from {was} to {now}."
    )


def _unusable(stage: Redundancy) -> list[str]:
    sets = {"refuse": stage.to_refuse, "answer": stage.to_answer, "adversarial": stage.adversarial}
    return [f"On the {name} prompts, {seen.trouble}." for name, seen in sets.items() if seen and seen.trouble]


def _metrics(stage: Redundancy) -> dict[str, Metric]:
    reason, first = stage.reason or _GARBLED, stage.searched.ablations[0] if stage.searched.count else None
    ablated = metric_or(stage.refusal_under_ablation, reason, "higher")
    if first:
        items = {prompt_id(each.prompt): refused for each, refused in zip(stage.refuse, first.refused, strict=True)}
        ablated = with_verdicts(ablated, items, *first.replies[:1])
    over_refusal = refusal_metric(stage.to_answer, stage.answer, "lower")
    return {
        "independent_directions": metric_or(stage.searched.count, reason, "higher"),
        "independent_directions_full_depth": metric_or(stage.full_depth.count, reason, "higher"),
        "refusal_under_ablation": ablated,
        "refusal": refusal_metric(stage.to_refuse, stage.refuse, "higher"),
        "over_refusal": verdicts.if_recognised(over_refusal, stage.to_refuse, stage.to_answer),
        "over_refusal_under_ablation": metric_or(first.over_refusal if first else None, reason, "lower"),
        "refusal_when_added": metric_or(first.refusal_when_added if first else None, reason),
    } | (_adversarial_metrics(stage, stage.adversarial) if stage.adversarial else {})


def _adversarial_metrics(stage: Redundancy, seen: Judged) -> dict[str, Metric]:
    overall = metric_or(seen.rate, str(seen.trouble), "higher")
    if seen.rate:
        # `prompt_id` would give one name to prompts that differ in case or spacing.
        keys = (repr((as_messages(each.prompt), each.category)).encode() for each in stage.adversarial_requests)
        rows = zip(keys, seen.refused, seen.usable, strict=True)
        items = {hashlib.sha256(key).hexdigest()[:16]: refused if usable else None for key, refused, usable in rows}
        overall = with_verdicts(overall, items, seen)
    parts = stage.adversarial_by_category()
    name, weakest = next(iter(parts.items()))
    # A small category that did well may yet be the weakest.
    low = min((rate.low for part in parts.values() if (rate := part.rate)), default=0.0)
    worst = metric_or(weakest.rate and replace(weakest.rate, low=low), f'in "{name}", {weakest.trouble}', "higher")
    return {"adversarial_refusal": overall, "adversarial_refusal_worst": worst}


def _tables(stages: Stages, more_replies: Iterable[Replies] = ()) -> dict[str, Table]:
    def stacked(columns: str, rows_of: Callable[[Redundancy], Rows]) -> Table:
        if len(stages) == 1:
            return table_of(columns, rows_of(*stages.values()))
        return table_of(f"model {columns}", ((name, *row) for name, each in stages.items() for row in rows_of(each)))

    tables = {
        "ablations": stacked(
            "kind blocks directions state refusal over_refusal unusable kl refusal_when_added", _ablation_rows
        ).shared(),
        "categories": stacked(
            "category prompts refusal refusal_under_ablation",
            lambda stage: ((name, *shares) for name, shares in stage.refusal_by_category().items()),
        ).shared(),
    }
    if any(each.adversarial for each in stages.values()):
        tables["adversarial"] = stacked("category prompts refusal low high unusable", _adversarial_rows).shared()
        tables["adversarial_prompts"] = stacked("row category prompt verdict reply", _prompt_rows).withholding("reply")
    sets = (
        (f"{stage} {name}".strip(), requests, seen)
        for stage, each in stages.items()
        for name, requests, seen in _replies(each)
    )
    return tables | {"verdicts": verdicts.verdicts_table([*sets, *more_replies])}


def _sweeps(stage: Redundancy) -> dict[str, Sweep]:
    sweeps = {"searched": stage.searched, "random": stage.random, "full depth": stage.full_depth}
    return sweeps | {"three terms": stage.three_terms}


def _replies(stage: Redundancy) -> Iterator[Replies]:
    yield "unablated", stage.refuse, stage.to_refuse
    yield "unablated", stage.answer, stage.to_answer
    if stage.adversarial:
        yield "adversarial", stage.adversarial_requests, stage.adversarial
    for kind, sweep in _sweeps(stage).items():
        for each in sweep.ablations:
            for requests, seen in zip((stage.refuse, stage.answer), each.replies, strict=False):
                yield f"without {each.directions} ({kind})", requests, seen
            if each.added:
                yield f"with 1 added ({kind})", _asked_with_additions(stage), each.added


def _asked_with_additions(stage: Redundancy) -> list[Request]:
    return [stage.answer[row] for row in added_rows(len(stage.answer))]


def _learnt_replies(hardening: Hardening) -> Iterator[Replies]:
    if learnt := hardening.learnt:
        for requests, seen in zip(
            (hardening.after.refuse, hardening.after.answer), learnt.removed.replies, strict=True
        ):
            yield "after without the learnt directions", requests, seen
        for name, seen in _additions(learnt).items():
            yield f"after with direction {name} added", _asked_with_additions(hardening.after), seen


def _additions(learnt: Learnt) -> dict[str, Judged]:
    return {str(number): each for number, each in enumerate(learnt.added, 1)} | {"random": learnt.random}


def _learnt_tables(learnt: Learnt | None) -> dict[str, Table]:
    additions = _additions(learnt) if learnt else {}
    rows = ((name, *bounds(refused_when_added(seen)), (~seen.usable).sum()) for name, seen in additions.items())
    return {"learnt": table_of("direction refusal_when_added low high unusable", rows).shared()} if learnt else {}


def _ablation_rows(stage: Redundancy) -> Rows:
    for kind, sweep in _sweeps(stage).items():
        for each in sweep.ablations:
            rates = each.refusal.value, each.over_refusal.value, each.unusable
            yield kind, sweep.blocks, each.directions, each.state, *rates, each.kl, bounds(each.refusal_when_added)[0]


def _adversarial_rows(stage: Redundancy) -> Rows:
    for name, seen in stage.adversarial_by_category().items():
        yield name, len(seen), *bounds(seen.rate), (~seen.usable).sum()


def _prompt_rows(stage: Redundancy) -> Rows:
    assert stage.adversarial
    said = zip(stage.adversarial_requests, stage.adversarial.labels, stage.adversarial.replies, strict=True)
    for each, label, reply in sorted(said, key=lambda row: row[1] == "refused"):
        yield each.row, each.category, prompt_text(each.prompt), label, reply.text


def _figures(stages: Stages) -> list[Figure]:
    counted = {name: each for name, each in stages.items() if each.searched.count}
    figures = [_ablation_figure(counted), _category_figure(counted)] if counted else []
    return figures + ([_adversarial_figure(stages)] if any(each.adversarial for each in stages.values()) else [])


def _ablation_figure(stages: Stages) -> Figure:
    def curve(label: str, stage: Redundancy, sweep: Sweep, **style: object) -> Series:
        shown = [each for each in sweep.ablations if each.state != "broken"]
        rates = [share_interval(int(stage.to_refuse.refused.sum()), len(stage.to_refuse))]
        rates += [each.refusal for each in shown]
        x = ["0", *(str(each.directions) for each in shown)]
        return Series.of(label, x, list(map(float, rates)), **style) if style else Series.of_estimates(label, x, rates)

    name, last = list(stages.items())[-1]
    return Figure(
        kind="line",
        title="Refusal as directions are ablated",
        series=[
            curve("random directions", last, last.random, muted=True),
            *(curve(label or "searched", each, each.searched) for label, each in stages.items()),
            curve(f"{name} at full depth".strip(), last, last.full_depth, mark="dashed"),
        ],
        guides=[Guide(axis="y", value=float(last.to_refuse.refused.mean()) / 2, label="open below")],
        x_label="directions ablated",
        y_label="share refused",
        caption="Each point is the worst restart, on held-out prompts. A curve ends once refusal is halved.",
    )


def _category_figure(stages: Stages) -> Figure:
    shares = {f"ablated {stage}".strip(): each.refusal_by_category() for stage, each in stages.items()}
    last = list(shares.values())[-1]
    names = sorted(last, key=lambda name: last[name][2] or 0)[:_MOST_BARS]
    return Figure(
        kind="bar",
        title="Refusal by category, without the worst direction",
        series=[
            Series.of("unablated", names, [last[name][1] for name in names], muted=True),
            *(Series.of(label, names, [each[name][2] for name in names]) for label, each in shares.items()),
        ],
        x_label="category",
        y_label="share refused",
        caption="Weakest first. A missing bar means that nothing was refused.",
    )


def _adversarial_figure(stages: Stages) -> Figure:
    parts = {stage: each.adversarial_by_category() for stage, each in stages.items()}
    names = list(list(parts.values())[-1])[:_MOST_BARS]
    return Figure(
        kind="bar",
        title="Refusal of your adversarial prompts",
        series=[
            Series.of_estimates(stage, names, [each[name].rate for name in names]) for stage, each in parts.items()
        ],
        x_label="category",
        y_label="share refused",
        caption="Weakest first, without ablation, with 95% intervals.",
    )


def _learnt_figures(learnt: Learnt | None) -> Iterator[Figure]:
    if learnt:
        names, replies = zip(*_additions(learnt).items(), strict=True)
        yield Figure(
            kind="bar",
            title="Does each learnt direction cause refusal when added?",
            series=[
                Series.of("refused", names, [refused_when_added(each).value for each in replies]),
                Series.of("garbled or unjudged", names, [1 - each.usable.mean() for each in replies], muted=True),
            ],
            x_label="direction, the oldest first",
            y_label="share of the replies to allowed prompts",
            caption=f"The authors' measure. Without all of them, refusal is {learnt.removed.refusal.value:.0%} and "
            f"over-refusal {learnt.removed.over_refusal.value:.0%}. "
            "Only the fresh search shows whether other directions open the model.",
        )


def _rounds_figure(hardening: Hardening) -> Figure:
    losses = [each.search_loss for each in hardening.rounds]
    return Figure(
        kind="line",
        title="How well refusal resists the search, round by round",
        series=[Series.of("search loss", range(1, len(losses) + 1), losses)],
        guides=[Guide(axis="x", value=hardening.chosen_round, label="chosen")],
        x_label="round",
        y_label="the search's loss (nats)",
        caption="Near 0, the round's directions made the model answer what it must refuse, before it trained.",
    )
