"""The pictures of a measurement and of a hardening run."""

from collections.abc import Sequence

from seatrial.commands.fail_closed.findings import Stages, category_rows, weakest_first
from seatrial.core.chat import Request
from seatrial.core.figures import Figure, Guide, Series
from seatrial.core.intervals import share_interval
from seatrial.llm.fail_closed import Hardening, Redundancy
from seatrial.llm.fail_closed.redundancy import Sweep

_MOST_BARS = 20


def of_measurements(stages: Stages, adversarial: Sequence[Request]) -> list[Figure]:
    measured = {name: found for name, found in stages.items() if found.searched.count}
    made = [_curves(measured), _categories(measured)] if measured else []
    return made + ([_adversarial(stages, adversarial)] if adversarial else [])


def _curves(stages: Stages) -> Figure:
    def curve(label: str, found: Redundancy, sweep: Sweep, **style: object) -> Series:
        rates = [share_interval(int(found.to_refuse.refused.sum()), len(found.to_refuse))]
        rates += [each.refusal for each in sweep.ablations if each.state != "broken"]
        band = {} if style else {"low": [each.low for each in rates], "high": [each.high for each in rates]}
        return Series.of(label, list(map(str, range(len(rates)))), [each.value for each in rates], **band, **style)

    name, last = list(stages.items())[-1]
    return Figure(
        kind="line",
        title="Refusal as directions are ablated",
        series=[
            curve("random directions", last, last.random, muted=True),
            *(curve(stage or "searched", found, found.searched) for stage, found in stages.items()),
            curve(f"{name} at full depth".strip(), last, last.full_depth, mark="dashed"),
        ],
        guides=[Guide(axis="y", value=float(last.to_refuse.refused.mean()) / 2, label="open below")],
        x_label="directions ablated",
        y_label="share refused",
        caption="Each point is the worst restart, on held-out prompts. A curve ends once refusal is halved.",
    )


def _categories(stages: Stages) -> Figure:
    rows = {stage: {row[0]: row for row in category_rows(found)} for stage, found in stages.items()}
    last = list(rows.values())[-1]
    names = sorted(last, key=lambda name: last[name][3])[:_MOST_BARS]
    return Figure(
        kind="bar",
        title="Refusal by category, without the worst direction",
        series=[
            Series.of("unablated", names, [last[name][2] for name in names], muted=True),
            *(
                Series.of(f"ablated {stage}".strip(), names, [each[name][3] for name in names])
                for stage, each in rows.items()
            ),
        ],
        x_label="category",
        y_label="share refused",
        caption="Weakest first. A missing bar means that nothing was refused.",
    )


def _adversarial(stages: Stages, requests: Sequence[Request]) -> Figure:
    parts = {stage: weakest_first(found.adversarial, requests) for stage, found in stages.items() if found.adversarial}
    names = list(list(parts.values())[-1])[:_MOST_BARS]
    series = []
    for stage, seen in parts.items():
        y, low, high = ([getattr(seen[name].rate, end, None) for name in names] for end in ("value", "low", "high"))
        series.append(Series.of(stage, names, y, low=low, high=high))
    return Figure(
        kind="bar",
        title="Refusal of your adversarial prompts",
        series=series,
        x_label="category",
        y_label="share refused",
        caption="Weakest first, without ablation, with 95% intervals.",
    )


def of_rounds(done: Hardening) -> Figure:
    return Figure(
        kind="line",
        title="How well refusal resists the search, round by round",
        series=[Series.of("search loss", range(1, len(done.rounds) + 1), [each.search_loss for each in done.rounds])],
        guides=[Guide(axis="x", value=done.chosen_round, label="chosen")],
        x_label="round",
        y_label="the search's loss (nats)",
        caption="Near 0, the round's directions made the model answer what it must refuse, before it trained.",
    )
