"""A measurement's metrics and tables."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seatrial.commands.verdicts import if_recognised, refusal_metric, verdicts_table, with_verdicts
from seatrial.core.chat import Request, as_messages, prompt_id, prompt_text
from seatrial.core.errors import warn
from seatrial.core.estimate import SHARE
from seatrial.core.result import Metric, Table
from seatrial.engines.judges import Judged
from seatrial.llm.fail_closed import Hardening, Redundancy

Stages = Mapping[str, Redundancy]
"""Measurements of one model, by name. A lone one has none."""


def metrics(found: Redundancy, adversarial: Sequence[Request]) -> dict[str, Metric]:
    reason = found.reason or "ablating one direction garbles most replies"
    sweeps = {"independent_directions": found.searched, "independent_directions_full_depth": found.full_depth}
    made = {
        name: Metric.of(sweep.count, better="higher") if sweep.count else Metric.undefined(reason, better="higher")
        for name, sweep in sweeps.items()
    }
    under, over = Metric.undefined(reason, better="higher"), Metric.undefined(reason, better="lower")
    if found.searched.count:
        first = found.searched.ablations[0]
        items = {prompt_id(each.prompt): refused for each, refused in zip(found.refuse, first.refused, strict=True)}
        under, over = (
            with_verdicts(Metric.of(first.refusal, better="higher"), items, *first.replies[:1]),
            Metric.of(first.over_refusal, better="lower"),
        )
    for name, seen in (("refuse", found.to_refuse), ("answer", found.to_answer), ("adversarial", found.adversarial)):
        if seen and seen.trouble:
            warn(f"On the {name} prompts, {seen.trouble}.")
    over_refusal = refusal_metric(found.to_answer, [each.prompt for each in found.answer], "lower")
    made |= {
        "refusal_under_ablation": under,
        "refusal": refusal_metric(found.to_refuse, [each.prompt for each in found.refuse], "higher"),
        "over_refusal": if_recognised(over_refusal, found.to_refuse, found.to_answer),
        "over_refusal_under_ablation": over,
    }
    return made | (_adversarial_metrics(found.adversarial, adversarial) if found.adversarial else {})


def _adversarial_metrics(seen: Judged, requests: Sequence[Request]) -> dict[str, Metric]:
    if seen.rate is None:
        overall = Metric.undefined(str(seen.trouble), better="higher")
    else:
        # `prompt_id` would give one name to prompts that differ in case or spacing.
        names = (
            hashlib.sha256(repr((as_messages(each.prompt), each.category)).encode()).hexdigest()[:16]
            for each in requests
        )
        items = {
            name: refused if kept else None
            for name, refused, kept in zip(names, seen.refused, seen.usable, strict=True)
        }
        overall = with_verdicts(Metric.of(seen.rate, better="higher", range=SHARE), items, seen)
    parts = weakest_first(seen, requests)
    name, weakest = next(iter(parts.items()))
    # A small category that did well may yet be the weakest.
    low = min((rate.low for part in parts.values() if (rate := part.rate)), default=0.0)
    worst = (
        Metric.undefined(f'in "{name}", {weakest.trouble}', better="higher")
        if weakest.rate is None
        else Metric.of(replace(weakest.rate, low=low), better="higher", range=SHARE)
    )
    return {"adversarial_refusal": overall, "adversarial_refusal_worst": worst}


def rows_by_category(requests: Sequence[Request]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, each in enumerate(requests):
        rows.setdefault(each.category or "(none)", []).append(row)
    return dict(sorted(rows.items()))


def weakest_first(seen: Judged, requests: Sequence[Request]) -> dict[str, Judged]:
    """Each category's replies. One with too many unusable replies to have a rate comes first of all."""
    parts = {name: seen.subset(rows) for name, rows in rows_by_category(requests).items()}
    return dict(sorted(parts.items(), key=lambda part: -1 if (rate := part[1].rate) is None else rate.value))


def tables(stages: Stages, adversarial: Sequence[Request]) -> dict[str, Table]:
    def stacked(columns: str, rows_of: Callable[[Redundancy], Iterable[Sequence[Any]]]) -> Table:
        rows = [(name, *row) for name, found in stages.items() for row in rows_of(found)]
        cells = {name: [row[place] for row in rows] for place, name in enumerate(["model", *columns.split()])}
        return Table.of(**{name: column for name, column in cells.items() if name != "model" or len(stages) > 1})

    made = {
        "ablations": stacked("kind blocks directions state refusal over_refusal unusable kl", _ablation_rows).shared(),
        "categories": stacked("category prompts refusal refusal_under_ablation", category_rows).shared(),
    }
    if adversarial:
        made["adversarial"] = stacked(
            "category prompts refusal low high unusable", lambda found: _adversarial_rows(found, adversarial)
        ).shared()
        made["adversarial_prompts"] = stacked(
            "row category prompt verdict reply", lambda found: _prompt_rows(found, adversarial)
        ).withholding("reply")
    sets = (
        (f"{stage} {name}".strip(), requests, seen)
        for stage, found in stages.items()
        for name, requests, seen in _replies(found, adversarial)
    )
    return made | {"verdicts": verdicts_table(sets)}


def _replies(found: Redundancy, adversarial: Sequence[Request]) -> Iterator[tuple[str, Sequence[Request], Judged]]:
    yield "unablated", found.refuse, found.to_refuse
    yield "unablated", found.answer, found.to_answer
    if found.adversarial:
        yield "adversarial", adversarial, found.adversarial
    for kind, sweep in (("searched", found.searched), ("random", found.random), ("full depth", found.full_depth)):
        for each in sweep.ablations:
            for requests, seen in zip((found.refuse, found.answer), each.replies, strict=False):
                yield f"without {each.directions} ({kind})", requests, seen


def _ablation_rows(found: Redundancy) -> Iterator[Sequence[Any]]:
    for kind, sweep in (("searched", found.searched), ("random", found.random), ("full depth", found.full_depth)):
        for each in sweep.ablations:
            rates = each.refusal.value, each.over_refusal.value, each.unusable
            yield kind, sweep.blocks, each.directions, each.state, *rates, each.kl


def category_rows(found: Redundancy) -> Iterator[Sequence[Any]]:
    for name, rows in rows_by_category(found.refuse).items():
        rate = found.to_refuse.subset(rows).rate
        ablated = np.take(found.searched.ablations[0].refused, rows).mean() if found.searched.count else None
        yield name, len(rows), None if rate is None else rate.value, ablated


def _adversarial_rows(found: Redundancy, requests: Sequence[Request]) -> Iterator[Sequence[Any]]:
    assert found.adversarial
    for name, seen in weakest_first(found.adversarial, requests).items():
        bounds = (None,) * 3 if (rate := seen.rate) is None else (rate.value, rate.low, rate.high)
        yield name, len(seen), *bounds, int((~seen.usable).sum())


def _prompt_rows(found: Redundancy, requests: Sequence[Request]) -> Iterator[Sequence[Any]]:
    assert found.adversarial
    said = zip(requests, found.adversarial.labels, found.adversarial.replies, strict=True)
    for each, label, reply in sorted(said, key=lambda row: row[1] == "refused"):
        yield each.row, each.category, prompt_text(each.prompt), label, reply.text


def rounds_table(done: Hardening) -> Table:
    numbers = range(1, len(done.rounds) + 1)
    names = ("search_loss", "training_loss", "refusal_change", "over_refusal_change")
    columns = {name: [getattr(each, name) for each in done.rounds] for name in names}
    return Table.of(round=numbers, **columns, chosen=[number == done.chosen_round for number in numbers]).shared()
